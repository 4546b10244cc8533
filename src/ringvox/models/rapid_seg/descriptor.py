"""RAPiD, the range-aware pointwise distance distribution.

For point j and its l-th nearest neighbour in its region (a laser ring, or a class):

    rho[j, l] = || [ p_j - p_jl , g(r_j) - g(r_jl) ] ||

where g maps the scan's reflectivities linearly onto the range of its neighbour distances.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from ringvox.devices import constant, on_host, uncompiled
from ringvox.errors import ConfigError
from ringvox.neighbours.distance_rows import (
    rows_on_device,
    rows_on_host,
    scan_range,
)
from ringvox.neighbours.search import nearest_in_region
from ringvox.neighbours.torch_search import nearest_on_device

Array = TypeVar("Array", np.ndarray, Tensor)


def rapid(
    xyz: Array,
    reflectivity: Array,
    region: Array,
    k: int | Sequence[int] = (10, 7, 5),
    band_edges: Sequence[float] = (20.0, 35.0),
    max_distance: float | None = 2.0,
    geometry: bool = True,
    sort_rows: bool = False,
) -> Array:
    """The descriptor of one scan: (N, largest k) float32 metres, ascending along each row.

    Row j belongs to point j. Where a point's k is smaller, its last value fills the row.

    Args:
        xyz: (N, 3) metres, with the sensor at the origin. The result has its type and device.
        reflectivity: (N,) on any scale. A constant leaves only the geometry.
        region: (N,) each point's ring, or its class.
        k: How many neighbours: one number, or one for each range band from near to far.
        band_edges: The ranges in metres at which one band gives way to the next.
        max_distance: Larger values, and neighbours that a small region lacks, count as this and
            do not stretch g. With None, nothing is cut and a lacking neighbour is infinitely far.
        geometry: If False, rho is the difference in g alone.
        sort_rows: Sort the rows lexicographically, which gives the paper's matrix: the same for
            any order of the points.
    """
    points, intensity, regions = map(_as_tensor, (xyz, reflectivity, region))
    if points.shape[1:] != (3,) or not intensity.shape == regions.shape == points.shape[:1]:
        raise ConfigError(
            "rapid wants xyz (N, 3), reflectivity (N,) and region (N,), "
            f"not {tuple(points.shape)}, {tuple(intensity.shape)} and {tuple(regions.shape)}."
        )
    # One value that is not finite spoils the sum.
    if not (
        points.sum(dtype=torch.float64) + intensity.sum(dtype=torch.float64).to(points)
    ).isfinite():
        raise ConfigError("rapid wants finite points. Drop the rows that hold NaN or infinity.")
    by_band = np.broadcast_to(k, len(band_edges) + 1) if np.ndim(k) == 0 else np.asarray(k)
    intensity, regions = intensity.to(points.device), regions.to(points.device)
    scan = points, intensity, regions, regions.new_zeros(len(points), dtype=torch.long), 1
    rows = _rows(*scan, by_band.tolist(), band_edges, max_distance, geometry)
    if sort_rows:
        for column in reversed(range(rows.shape[1])):
            rows = rows[rows[:, column].argsort(stable=True)]
    return rows if isinstance(xyz, Tensor) else rows.numpy()


def _as_tensor(values: np.ndarray | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    values = np.asarray(values)
    if values.dtype.kind in "USO":  # regions may have names
        values = np.unique(values, return_inverse=True)[1]
    return torch.from_numpy(np.array(values, np.float64 if values.dtype.kind == "f" else np.int64))


@uncompiled
def _rows(
    xyz: Tensor,
    intensity: Tensor,
    region: Tensor,
    frame: Tensor,
    frames: int,
    by_band: Sequence[int],
    band_edges: Sequence[float],
    max_distance: float | None,
    geometry: bool,
) -> Tensor:
    if len(by_band) != len(band_edges) + 1 or min(by_band) < 1:
        raise ConfigError(f"k is {by_band}. Give one positive count, or {len(band_edges) + 1}.")
    xyz, intensity, k = xyz.double().contiguous(), intensity.double(), max(by_band)
    if not len(xyz):
        return xyz.new_zeros(0, k, dtype=torch.float32)
    least, greatest = scan_range(intensity, intensity, frame, frames)
    intensity = (intensity - least) / (greatest - least).clamp(min=1e-300)
    reach = math.inf if max_distance is None else float(max_distance)
    x, y, z = xyz.unbind(1)
    edges = constant([edge**2 for edge in band_edges], xyz)
    band = torch.bucketize((x * x).addcmul_(y, y).addcmul_(z, z), edges, right=True)
    counts = constant(by_band, band).take(band)
    if not on_host(xyz):
        squared, contrast = nearest_on_device(xyz, intensity, region, frame, k, reach)
        return rows_on_device(squared, contrast, counts, frame, frames, reach, geometry)
    ends, rows = np.searchsorted(frame.numpy(), range(1, frames)), []
    columns = (np.split(column.numpy(), ends) for column in (xyz, intensity, region, counts))
    for points, levels, regions, own_counts in zip(*columns, strict=True):
        gaps = nearest_in_region(points, levels, regions, k, reach)
        rows.append(rows_on_host(*gaps, own_counts, reach, geometry))
    return torch.from_numpy(np.concatenate(rows) if rows[1:] else rows[0])


@dataclass(frozen=True)
class Descriptor:
    """The RAPiD rows as the network takes them, scaled to [0, 1].

    Args:
        k: Neighbours in the near, middle and far band.
        band_edges: Where the bands meet, in metres.
        max_distance: The outlier threshold in metres.
        normalisation: `log` and `linear` map 0..max_distance onto 0..1. `scan_max` is the authors'
            code: no threshold; divide by the scan's largest value, then replace entries above 0.9
            with the row's largest survivor.
        geometry: Use the distances between points.
        reflectivity: Use the differences in reflectivity.
    """

    k: tuple[int, int, int] = (10, 7, 5)
    band_edges: tuple[float, float] = (20.0, 35.0)
    max_distance: float = 2.0
    normalisation: Literal["log", "linear", "scan_max"] = "log"
    geometry: bool = True
    reflectivity: bool = True

    def rows(
        self,
        xyz: Tensor,
        reflectivity: Tensor,
        region: Tensor,
        frame: Tensor | None = None,
        frames: int = 1,
    ) -> Tensor:
        """(N, largest k) for one scan; or for several `frames`, with each point's (N,) in order."""
        frame = torch.zeros_like(region, dtype=torch.long) if frame is None else frame
        intensity = reflectivity if self.reflectivity else torch.zeros_like(reflectivity)
        cut = None if self.normalisation == "scan_max" else self.max_distance
        rho = _rows(
            xyz, intensity, region, frame, frames, self.k, self.band_edges, cut, self.geometry
        )
        if self.normalisation == "log":
            # Most neighbours are centimetres away; a linear scale would crowd them near 0.
            return rho.div_(0.01).add_(1).log_().div_(math.log1p(self.max_distance / 0.01))
        if self.normalisation == "linear" or not len(rho):
            return rho / self.max_distance
        largest = rho.nan_to_num(posinf=0).amax(1)
        rho = rho / scan_range(largest, largest, frame, frames)[1].clamp(min=1e-9)[..., None]
        survivors = rho.masked_fill(rho > 0.9, 0)
        return torch.where(rho > 0.9, survivors.amax(1, keepdim=True), rho)
