"""RAPiD, the range-aware pointwise distance distribution.

For point j and its l-th nearest neighbour in its region (a laser ring, or a class):

    rho[j, l] = || [ p_j - p_jl , g(r_j) - g(r_jl) ] ||

where g maps the scan's reflectivities linearly onto the range of its neighbour distances.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.errors import ConfigError
from ringvox.models.rapid_seg.neighbours import nearest_in_region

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
    points, shade, regions = (
        a.detach().cpu().numpy() if isinstance(a, Tensor) else np.asarray(a)
        for a in (xyz, reflectivity, region)
    )
    points, shade = np.ascontiguousarray(points, np.float64), shade.astype(np.float64)
    if points.shape[1:] != (3,) or not shade.shape == regions.shape == points.shape[:1]:
        raise ConfigError(
            "rapid wants xyz (N, 3), reflectivity (N,) and region (N,), "
            f"not {points.shape}, {shade.shape} and {regions.shape}."
        )
    if not (np.isfinite(points).all() and np.isfinite(shade).all()):
        raise ConfigError("rapid wants finite points. Drop the rows that hold NaN or infinity.")
    by_band = np.broadcast_to(k, len(band_edges) + 1) if np.ndim(k) == 0 else np.asarray(k)
    if len(by_band) != len(band_edges) + 1 or by_band.min() < 1:
        raise ConfigError(f"k is {k}. Give one positive count, or {len(band_edges) + 1} of them.")

    if len(shade) and np.ptp(shade):
        shade = (shade - shade.min()) / np.ptp(shade)
    reach = math.inf if max_distance is None else float(max_distance)
    ranges = np.sqrt(np.einsum("ij,ij->i", points, points))
    counts = by_band[np.searchsorted(band_edges, ranges, side="right")]
    neighbours = nearest_in_region(points, shade, regions, int(by_band.max()), reach)
    rows = _distance_rows(points, shade, neighbours, counts, reach, geometry)
    if sort_rows:
        rows = rows[np.lexsort(rows.T[::-1])]
    return torch.from_numpy(rows).to(xyz.device) if isinstance(xyz, Tensor) else rows


@numba.njit(cache=True, nogil=True)
def _distance_rows(
    xyz: NDArray, shade: NDArray, neighbours: NDArray, counts: NDArray, reach: float, geometry: bool
) -> NDArray[np.float32]:
    squared = np.zeros(neighbours.shape)
    least, greatest = np.inf, 0.0
    for j in range(len(xyz)):
        for n in range(counts[j]):
            if neighbours[j, n] >= 0:
                for axis in range(3):
                    squared[j, n] += (xyz[j, axis] - xyz[neighbours[j, n], axis]) ** 2
                least, greatest = min(least, squared[j, n]), max(greatest, squared[j, n])
    slope_of_g = math.sqrt(greatest) - math.sqrt(least)

    rows = np.empty(neighbours.shape, np.float32)
    for j in range(len(xyz)):
        for n in range(counts[j]):
            rho = reach
            if neighbours[j, n] >= 0:
                contrast = slope_of_g * (shade[j] - shade[neighbours[j, n]])
                rho = min(math.sqrt(squared[j, n] * geometry + contrast**2), reach)
            slot = n
            while slot and rows[j, slot - 1] > rho:  # insertion sort
                rows[j, slot] = rows[j, slot - 1]
                slot -= 1
            rows[j, slot] = rho
        rows[j, counts[j] :] = rows[j, counts[j] - 1]
    return rows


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

    def rows(self, xyz: Tensor, reflectivity: Tensor, region: Tensor) -> Tensor:
        """(N, largest k) for one scan."""
        shade = reflectivity if self.reflectivity else torch.zeros_like(reflectivity)
        cut = None if self.normalisation == "scan_max" else self.max_distance
        rho = rapid(xyz, shade, region, self.k, self.band_edges, cut, self.geometry)
        if self.normalisation == "log":
            # Most neighbours are centimetres away; a linear scale would crowd them near 0.
            return (rho / 0.01).log1p() / math.log1p(self.max_distance / 0.01)
        if self.normalisation == "linear" or not len(rho):
            return rho / self.max_distance
        rho = rho / rho.nan_to_num(posinf=0).max().clamp(min=1e-9)
        survivors = rho.masked_fill(rho > 0.9, 0)
        return torch.where(rho > 0.9, survivors.amax(1, keepdim=True), rho)
