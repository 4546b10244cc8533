"""Measures the paper-size models' parameters and FLOPs, and how they scale with the points."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from measure import Bench, Row, count_flops, in_new_process, recipe_network
from ringvox.datasets.nuscenes.drive import CAMERAS
from ringvox.geometry import azimuth, rotate_z
from ringvox.structures import Batch, Frame, Scan

_SECTORS = 10  # `scaling` compares one such sector of a scan with a whole turn of copies of it


def sizes(bench: Bench) -> Iterator[Row]:
    """PVP's parameters, and the FLOPs of one prediction's products. A multiply-add is two."""
    for name in ("", "-fusion", "-paper"):
        recipe = f"occ/openoccupancy{name}"
        reader = bench.reader("openoccupancy", cameras=CAMERAS if "fusion" in name else ())
        network = recipe_network(recipe, reader.label_space)  # which fetches no image weights
        network.to(bench.device).eval()
        batch = Batch.collate([reader.frame(reader.frame_ids[-1])]).to(bench.device)
        with torch.no_grad():
            total = count_flops(partial(network, batch))
            backbone = count_flops(partial(network.encode, network.index(batch)))
        yield {
            "recipe": recipe,
            "parameters": f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.1f} M",
            "GFLOPs before the head": f"{backbone / 1e9:,.0f}",
            "in the head": f"{(total - backbone) / 1e9:,.0f}",
        }


def scaling(bench: Bench) -> Iterator[Row]:
    """A prediction on a tenth of a scan's azimuths, and on ten rotated copies of that tenth."""
    for name in ("C-RAPiD-Seg", "PVP"):
        few, few_seconds, few_bytes = in_new_process(_time_copies, bench, name, 1)
        many, many_seconds, many_bytes = in_new_process(_time_copies, bench, name, _SECTORS)
        yield {
            "model": name,
            "points": f"{few:,} to {many:,}",
            "time": f"{many_seconds / few_seconds:.1f}x",
            "memory above the loaded model": f"{many_bytes / max(few_bytes, 1):.1f}x",
        }


def _time_copies(bench: Bench, name: str, copies: int) -> tuple[int, float, int]:
    """Predict on copies of a sector. Return the points, the seconds and the added peak memory."""
    bench.prepare()
    recipe = "occ/openoccupancy" if name == "PVP" else "seg/semantickitti"
    reader = bench.reader(recipe.partition("/")[2])
    network = recipe_network(recipe, reader.label_space).to(bench.device).eval()
    scan = reader.scan(reader.frame_ids[-1])
    angle = 2 * torch.pi / _SECTORS
    sector = scan.select((azimuth(scan.xyz) - 1).abs() < angle / 2)
    rotated = [replace(sector, xyz=rotate_z(sector.xyz, n * angle)) for n in range(copies)]

    @torch.inference_mode()
    def time_prediction(points: Scan) -> float:
        batch = Batch.collate([Frame("", points)]).to(bench.device)
        start = bench.now()
        with bench.autocast(bench.dtypes[-1]):
            network.predictions(batch)
        return bench.now() - start

    # Warm up on a few points. That would already set PVP's peak, which is its dense volume.
    if name != "PVP":
        time_prediction(sector.map(lambda column: column[:100]))
    before = bench.peak_bytes()
    points = Scan.concatenate(rotated)
    seconds = min(time_prediction(points) for _ in range(2))
    return len(points), seconds, bench.peak_bytes() - before
