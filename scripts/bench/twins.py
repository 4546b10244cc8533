"""What each CPU loop saves of a whole job, beside the tensor code that a GPU runs in its place."""

import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
import yaml

from measure import Bench, Row
from ringvox.checkpoint.spec import ModelSpec
from ringvox.cli.recipes import find_recipe
from ringvox.datasets.predictions import score
from ringvox.structures import NOISE, Batch

# The module that chooses each loop, and the job in which it counts most.
_LOOPS = {
    "sparse.keys": "prediction",
    "sparse.kernel_map": "prediction",
    "models.rapid_seg.descriptor.rapid": "prediction",
    "losses": "training step",
    "metrics.voxel_counts": "ringvox score",
}


def twins(bench: Bench) -> Iterator[Row]:
    """R-RAPiD-Seg of `seg/semantickitti-cpu` on one scan, and scoring two occupancy frames."""
    points, voxels = bench.reader("semantickitti"), bench.reader("openoccupancy").spread(2)
    recipe = yaml.safe_load(find_recipe("seg/semantickitti-cpu").read_bytes())
    spaces = {"seg": points.label_space}
    network = ModelSpec(
        network=recipe["model"]["init_args"]["network"], label_spaces=spaces
    ).build()
    network.begin_stage("ring")
    batch = Batch.collate([points[0]])
    with tempfile.TemporaryDirectory() as scratch:
        for frame_id in voxels.frame_ids:
            truth = voxels.truth(frame_id)
            truth.labels[truth.labels == NOISE] = 1
            voxels.write_prediction(Path(scratch), frame_id, truth)
        jobs = {
            "prediction": torch.inference_mode()(lambda: network.eval()(batch)),
            "training step": lambda: sum(network.train().losses(batch).values()).backward(),
            "ringvox score": lambda: score(voxels, Path(scratch)),
        }
        for module, job in _LOOPS.items():
            without = patch.object(import_module(f"ringvox.{module}"), "on_host", lambda _: False)
            jobs[job]()
            seconds = bench.race({"loop": jobs[job], "tensors": without(jobs[job])})
            saved = 1 - seconds["loop"] / seconds["tensors"]
            yield {"loop in": module, "job": job, "saves": f"{saved:.1%}"}
