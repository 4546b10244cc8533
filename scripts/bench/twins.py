"""Measures what each CPU loop saves of a whole job, against the tensor code that a GPU runs."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch

from measure import Bench, Row, recipe_network
from ringvox.datasets.predictions import score
from ringvox.structures import NOISE, Batch

# Each loop, the job in which it matters most, and the module that chooses it on a CPU.
_LOOPS = [
    ("RAPiD's neighbour search", "R's prediction", "neighbours"),
    ("RAPiD's rows", "R's prediction", "models.rapid_seg.descriptor"),
    ("finding neighbouring voxels", "R's prediction", "sparse.voxels"),
    ("set attention's pooling", "R's prediction", "nn.pooling"),
    ("the returns around a voxel", "PVP's prediction", "models.pvp.additions.returns"),
    ("trilinear sampling", "PVP's prediction", "sparse.sampling"),
    ("narrow linear layers", "PVP's prediction", "nn.sparse_layers"),
    ("Lovász-softmax, class by class", "R's training step", "losses"),
    ("counting voxels", "`ringvox score` on occupancy", "metrics.confusion"),
]


def twins(bench: Bench) -> Iterator[Row]:
    """The fraction of a job that each CPU loop saves, with the models of the `-cpu` recipes."""
    seg_reader = bench.reader("semantickitti")
    occ_reader = bench.reader("openoccupancy").spread(2)
    rapid_seg = recipe_network("seg/semantickitti-cpu", seg_reader.label_space)
    rapid_seg.begin_stage("ring")
    pvp = recipe_network("occ/openoccupancy-cpu", occ_reader.label_space)
    seg_batch = Batch.collate([seg_reader[0]])
    occ_batch = Batch.collate([occ_reader[-1]])
    with tempfile.TemporaryDirectory() as scratch:
        for frame_id in occ_reader.frame_ids:
            truth = occ_reader.truth(frame_id)
            truth.labels[truth.labels == NOISE] = 1
            occ_reader.write_prediction(Path(scratch), frame_id, truth)

        def training_step() -> None:
            sum(rapid_seg.train().losses(seg_batch).values()).backward()

        jobs = {
            "R's prediction": torch.inference_mode()(lambda: rapid_seg.eval()(seg_batch)),
            "PVP's prediction": torch.inference_mode()(lambda: pvp.eval()(occ_batch)),
            "R's training step": training_step,
            "`ringvox score` on occupancy": lambda: score(occ_reader, Path(scratch)),
        }
        for loop, job, module in _LOOPS:
            run = jobs[job]
            run()  # compile the loops
            runners = {"loop": run, "tensors": partial(_without_loop, module, run)}
            seconds = bench.median_seconds(runners)
            saved = 1 - seconds["loop"] / seconds["tensors"]
            yield {"loop": loop, "job": job, "saves": f"{saved:.1%}"}


def _without_loop(name: str, job: Callable[[], object]) -> None:
    """Run a job while one module of ringvox takes the branch that it takes on a GPU."""
    module = import_module(f"ringvox.{name}")
    switch = "on_host" if hasattr(module, "on_host") else "uses_numba"
    with patch.object(module, switch, lambda _: False):
        job()
