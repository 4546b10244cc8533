"""Both models at paper size, from the files to the score."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from measure import Bench, Row, in_new_process, require_agreement
from ringvox.datasets import Reader
from ringvox.datasets.nuscenes.index import CAMERAS
from ringvox.geometry import azimuth, rotate_z
from ringvox.models import PVP, RapidSeg
from ringvox.models.pvp.camera_branch import CameraOptions
from ringvox.models.pvp.returns import Returns
from ringvox.models.rapid_seg.descriptor.rapid import Descriptor
from ringvox.sparse import Backend, KernelMap, VoxelSet, use_backend
from ringvox.structures import Batch, Frame, Scan
from ringvox.training import OccupancyTask, SegmentationTask, Task

_PHASES = ("read", "features", "maps", "forward", "backward", "optimiser", "scoring")
_INSIDE_THE_NETWORK = {
    "features": [(Descriptor, "rows"), (Returns, "__init__")],
    "maps": [(VoxelSet, name) for name in ("of", "_build_map")] + [(KernelMap, "layout")],
}


class Stopwatch:
    """Seconds in each phase, without those of the phases inside it."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.seconds, self.open = bench, Counter(), []

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self.bench.now()
        self.open.append(name)
        yield
        spent = self.bench.now() - start
        self.seconds[self.open.pop()] += spent
        if self.open:
            self.seconds[self.open[-1]] -= spent

    def timing(self, name: str, function: Callable) -> Callable:
        return self.phase(name)(function)


def models(bench: Bench) -> Iterator[Row]:
    """A training step and a prediction on one frame, in ms. The weights are random, so PVP refines
    the blocks that hold a return and no others."""
    dtype = bench.dtypes[-1]
    for name in ("C-RAPiD-Seg", "PVP"):
        losses = []
        for backend in bench.backends(dtype)[: None if bench.on_gpu else 1]:
            for job in ("training", "prediction"):
                seconds, peak, loss = in_new_process(_time_model, bench, name, backend, job, dtype)
                if loss is not None:
                    losses.append(torch.tensor(loss))
                    require_agreement(backend, losses[-1:], losses[:1], dtype)
                row = {"model": name, "job": job, "back end": backend, "dtype": str(dtype)[6:]}
                row |= {phase: f"{1000 * seconds[phase]:,.0f}" for phase in (*_PHASES, "whole")}
                yield row | {"peak GB": f"{peak / 1e9:.1f}"}


def sizes(bench: Bench) -> Iterator[Row]:
    """PVP's parameters, and the FLOPs of one prediction's products; a multiply-add is two."""
    use_backend("torch")  # whose products the counter can see
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    fusion = CameraOptions("resnet50.a1_in1k", weights="random")
    for name, camera, cameras in (("LiDAR", CameraOptions(), ()), ("fusion", fusion, CAMERAS)):
        reader = bench.reader("openoccupancy", cameras=cameras)
        network = PVP(reader.label_space, camera=camera).to(bench.device).eval()
        batch = Batch.collate([reader.frame(reader.frame_ids[-1])]).to(bench.device)
        with torch.no_grad():
            with FlopCounterMode(display=False, custom_mapping=in_place) as backbone:
                (frame,), _ = network.encode(batch)
            with FlopCounterMode(display=False) as head:
                network.head.predict(frame)
        yield {
            "PVP": name,
            "parameters": f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.1f} M",
            "GFLOPs before the head": f"{backbone.get_total_flops() / 1e9:,.0f}",
            "in the head": f"{head.get_total_flops() / 1e9:,.0f}",
        }
    use_backend("auto")


def scaling(bench: Bench) -> Iterator[Row]:
    """A prediction on a tenth of a scan's azimuths, and on ten rotated copies of that tenth."""
    for name in ("C-RAPiD-Seg", "PVP"):
        few, many = (in_new_process(_time_copies, bench, name, copies) for copies in (1, 10))
        yield {
            "model": name,
            "points": f"{few[0]:,} to {many[0]:,}",
            "time": f"{many[1] / few[1]:.1f}x",
            "memory above the loaded model": f"{many[2] / max(few[2], 1):.1f}x",
        }


def _build(bench: Bench, name: str) -> tuple[Task, Reader]:
    bench.prepare()
    reader = bench.reader("openoccupancy" if name == "PVP" else "semantickitti")
    task, network = (OccupancyTask, PVP) if name == "PVP" else (SegmentationTask, RapidSeg)
    return task(network(reader.label_space)).to(bench.device), reader


def _time_model(
    bench: Bench, name: str, backend: Backend, job: str, dtype: torch.dtype
) -> tuple[Counter, int, float | None]:
    task, reader = _build(bench, name)
    bench.backends(dtype)
    use_backend(backend)
    optimiser, watch = task.optimiser.build(task.network), Stopwatch(bench)
    task.train(job == "training")

    def run(phase: Callable[[str], Any]) -> Tensor | None:
        with phase("read"):
            batch = Batch.collate([reader.frame(reader.frame_ids[-1])]).to(bench.device)
        if job == "prediction":
            with phase("forward"), bench.autocast(dtype), torch.inference_mode():
                (prediction,) = task.predict(batch.without_labels())[task.task]
            with phase("scoring"):
                task.confusions[task.task].update(prediction, batch.frames()[0].labels[task.task])
            return None
        with phase("forward"), bench.autocast(dtype):
            loss = sum(task.network.losses(batch).values())
        with phase("backward"):
            loss.backward()
        with phase("optimiser"):
            optimiser.step()
            optimiser.zero_grad()
        return loss.detach()

    first = run(Stopwatch(bench).phase)  # compiles and allocates
    with ExitStack() as patches:
        for phase, functions in _INSIDE_THE_NETWORK.items():
            for owner, method in functions:
                timed = watch.timing(phase, getattr(owner, method))
                patches.enter_context(patch.object(owner, method, timed))
        run(watch.phase)
    watch.seconds["whole"] = watch.seconds.total()
    if bench.on_gpu:  # where waiting for each phase slows the whole
        watch.seconds["whole"] = bench.race({"": lambda: run(lambda _: ExitStack())})[""]
    return watch.seconds, bench.peak_bytes(), None if first is None else float(first)


def _time_copies(bench: Bench, name: str, copies: int) -> tuple[int, float, int]:
    task, reader = _build(bench, name)
    scan = reader.scan(reader.frame_ids[-1])
    tenth = scan.select((azimuth(scan.xyz) - 1).abs() < torch.pi / 10)
    rotated = [replace(tenth, xyz=rotate_z(tenth.xyz, n * torch.pi / 5)) for n in range(copies)]
    tiny = tenth.map(lambda column: column[:100])

    @torch.inference_mode()
    def predict(points: Scan) -> float:
        batch, start = Batch.collate([Frame("", points)]).to(bench.device), bench.now()
        with bench.autocast(bench.dtypes[-1]):
            task.eval().predict(batch)
        return bench.now() - start

    if name != "PVP":  # whose dense volume is as large for any number of points
        predict(tiny)
    before, points = bench.peak_bytes(), Scan.concatenate(rotated)
    seconds = min(predict(points) for _ in range(2))
    return len(points), seconds, bench.peak_bytes() - before
