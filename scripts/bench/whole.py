"""The paper-size models' sizes, and how they scale with the points."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import yaml

from measure import Bench, Row, count_flops, in_new_process
from ringvox.cli.recipes import find_recipe
from ringvox.datasets import Reader
from ringvox.datasets.nuscenes.index import CAMERAS
from ringvox.geometry import azimuth, rotate_z
from ringvox.models import PVP, RapidSeg
from ringvox.models.pvp.camera_branch import CameraOptions
from ringvox.structures import Batch, Frame, Scan
from ringvox.training import OccupancyTask, SegmentationTask, Task


def sizes(bench: Bench) -> Iterator[Row]:
    """PVP's parameters, and the FLOPs of one prediction's products; a multiply-add is two."""
    recipe = yaml.safe_load(find_recipe("occ/openoccupancy").read_bytes())
    options = recipe["model"]["init_args"]["network"]["init_args"]
    fusion = CameraOptions("resnet50.a1_in1k", weights="random")
    for name, camera, cameras in (("LiDAR", CameraOptions(), ()), ("fusion", fusion, CAMERAS)):
        reader = bench.reader("openoccupancy", cameras=cameras)
        network = PVP(reader.label_space, **options, camera=camera).to(bench.device).eval()
        batch = Batch.collate([reader.frame(reader.frame_ids[-1])]).to(bench.device)
        with torch.no_grad():
            (frame,), _ = network.encode(batch)
            backbone, head = (
                count_flops(partial(network.encode, batch)),
                count_flops(partial(network.head.predict, frame)),
            )
        yield {
            "PVP": name,
            "parameters": f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.1f} M",
            "GFLOPs before the head": f"{backbone / 1e9:,.0f}",
            "in the head": f"{head / 1e9:,.0f}",
        }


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
