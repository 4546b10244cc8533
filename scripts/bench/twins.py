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
from ringvox.datasets import Reader
from ringvox.datasets.predictions import score
from ringvox.models import Network
from ringvox.structures import NOISE, Batch

# The module that chooses each loop, and the job in which it counts most.
_LOOPS = {
    "sparse.keys": "prediction",
    "sparse.kernel_map": "prediction",
    "models.rapid_seg.descriptor.rapid": "prediction",
    "nn.attention_pooling": "prediction",
    "nn.linear": "PVP's prediction",
    "sparse.sampling": "PVP's prediction",
    "models.pvp.returns": "PVP's prediction",
    "losses": "training step",
    "metrics.voxel_counts": "ringvox score",
}


def twins(bench: Bench) -> Iterator[Row]:
    """R-RAPiD-Seg of `seg/semantickitti-cpu` on one scan, the PVP of `occ/openoccupancy-cpu` on one
    frame, and scoring two occupancy frames."""
    points, voxels = bench.reader("semantickitti"), bench.reader("openoccupancy").spread(2)
    network, pvp = (
        _network("seg/semantickitti-cpu", points),
        _network("occ/openoccupancy-cpu", voxels),
    )
    network.begin_stage("ring")
    batch, frame = Batch.collate([points[0]]), Batch.collate([voxels[-1]])
    with tempfile.TemporaryDirectory() as scratch:
        for frame_id in voxels.frame_ids:
            truth = voxels.truth(frame_id)
            truth.labels[truth.labels == NOISE] = 1
            voxels.write_prediction(Path(scratch), frame_id, truth)
        jobs = {
            "prediction": torch.inference_mode()(lambda: network.eval()(batch)),
            "PVP's prediction": torch.inference_mode()(lambda: pvp.eval()(frame)),
            "training step": lambda: sum(network.train().losses(batch).values()).backward(),
            "ringvox score": lambda: score(voxels, Path(scratch)),
        }
        for module, job in _LOOPS.items():
            owner = import_module(f"ringvox.{module}")
            switch = "on_host" if hasattr(owner, "on_host") else "uses_numba"
            without = patch.object(owner, switch, lambda _: False)
            jobs[job]()
            seconds = bench.race({"loop": jobs[job], "tensors": without(jobs[job])})
            saved = 1 - seconds["loop"] / seconds["tensors"]
            yield {"loop in": module, "job": job, "saves": f"{saved:.1%}"}


def _network(recipe: str, reader: Reader) -> Network:
    options = yaml.safe_load(find_recipe(recipe).read_bytes())["model"]["init_args"]["network"]
    spaces = {reader.label_space.task: reader.label_space}
    return ModelSpec(network=options, label_spaces=spaces).build()
