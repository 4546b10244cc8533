"""RAPiD, the range-aware pointwise distance distribution.

A region is one laser ring (R-RAPiD) or one class (C-RAPiD). For point j, with position p_j and
reflectivity r_j, and its l-th nearest neighbour jl in its region:

    rho[j, l] = || [ p_j - p_jl , g(r_j) - g(r_jl) ] ||       for l = 1 .. k
    g(r)      = D_min + (D_max - D_min) * (r - r_min) / (r_max - r_min)

r_min and r_max are the scan's least and greatest reflectivity, and D_min and D_max are its least
and greatest neighbour distance. k depends on the point's range. Each row of rho is then sorted.

`rapid_rows` computes this for a batch. `rapid` is the public function for one scan, and
`Descriptor` scales the rows for the network.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import constant, on_host, uncompiled
from ringvox.errors import ConfigError
from ringvox.jit import cached_jit
from ringvox.neighbours import nearest_neighbours

Array = TypeVar("Array", np.ndarray, Tensor)

_LOG_UNIT = 0.01  # metres; the `log` normalisation is log(1 + rho / _LOG_UNIT)
_SCAN_MAX_OUTLIER = 0.9  # `scan_max` replaces entries above this fraction of the scan's largest
_BLOCK = 256  # points that the CPU loop works on together, so that the compiler vectorises it


@uncompiled
def rapid_rows(
    xyz: Tensor,
    reflectivity: Tensor,
    region: Tensor,
    frame: Tensor,
    num_frames: int,
    k_by_band: Sequence[int],
    band_edges: Sequence[float],
    max_distance: float,
    geometry: bool,
) -> Tensor:
    """Compute the sorted rows of rho for a batch of scans, as (N, largest k) float32 metres.

    `frame` (N,) is the index of each point's scan, in ascending order, and `max_distance` may be
    infinite. `rapid` describes the other arguments.
    """
    if len(k_by_band) != len(band_edges) + 1 or min(k_by_band) < 1:
        raise ConfigError(f"k is {k_by_band}. Give one positive count, or {len(band_edges) + 1}.")
    largest_k = max(k_by_band)
    if not len(xyz):
        return xyz.new_zeros(0, largest_k, dtype=torch.float32)
    xyz = xyz.double().contiguous()

    # A point's range band gives its k.
    x, y, z = xyz.unbind(1)
    squared_range = (x * x).addcmul_(y, y).addcmul_(z, z)
    squared_edges = constant([edge**2 for edge in band_edges], xyz)
    band = torch.bucketize(squared_range, squared_edges, right=True)
    k = constant(k_by_band, band).take(band)

    # With r scaled to [0, 1], g(r_j) - g(r_jl) is (D_max - D_min) * (r_j - r_jl).
    r = reflectivity.double()
    r_min, r_max = _scan_range(r, r, frame, num_frames)
    r = (r - r_min) / (r_max - r_min).clamp(min=1e-300)

    # || p_j - p_jl ||^2 and (r_j - r_jl)^2, each (N, largest k).
    dp_squared, dr_squared = nearest_neighbours(xyz, r, region, frame, largest_k, max_distance)
    if on_host(xyz):  # the rest of this function, as one compiled loop
        return _rho_on_cpu(dp_squared, dr_squared, k, frame, num_frames, max_distance, geometry)

    rank = torch.arange(largest_k, device=xyz.device)
    beyond_k = rank >= k[:, None]
    missing = beyond_k | (dp_squared == torch.inf)
    nearest = dp_squared[:, 0]
    farthest = dp_squared.masked_fill(missing, 0).amax(1)
    d_min, d_max = (each.sqrt() for each in _scan_range(nearest, farthest, frame, num_frames))

    rho_squared = (d_max - d_min).square()[..., None] * dr_squared
    if geometry:
        rho_squared += dp_squared
    rho = rho_squared.sqrt_().masked_fill_(missing, max_distance).clamp_(max=max_distance)

    # Sort each point's k values, and fill the rest of its row with the last of them.
    rho = rho.masked_fill_(beyond_k, torch.inf).sort(1).values
    return rho.gather(1, rank.minimum(k[:, None] - 1))


def _scan_range(
    lows: Tensor, highs: Tensor, frame: Tensor, num_frames: int
) -> tuple[Tensor, Tensor]:
    """Return the least of the (N,) `lows` and the greatest of the `highs` in each point's scan.

    The results are (N,), or scalars for a batch of one scan.
    """
    if num_frames == 1:
        return lows.min(), highs.max()
    offsets = torch.searchsorted(frame, torch.arange(num_frames + 1, device=frame.device))
    least = torch.segment_reduce(lows, "min", offsets=offsets, unsafe=True)
    greatest = torch.segment_reduce(highs, "max", offsets=offsets, unsafe=True)
    return least[frame], greatest[frame]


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
    """Compute the RAPiD descriptor of one scan, as (N, largest k) float32 metres.

    Row j holds point j's distances in ascending order. A point with a smaller k repeats its last
    value to fill the row.

    Args:
        xyz: (N, 3) metres, with the sensor at the origin. The result has its type and device.
        reflectivity: (N,) on any scale. A constant leaves only the geometry.
        region: (N,) each point's ring, or its class.
        k: The number of neighbours: one number, or one for each range band from near to far.
        band_edges: The ranges in metres at which one band ends and the next begins.
        max_distance: The outlier threshold in metres. Larger values are clipped to it, and a
            missing neighbour has this value. Neighbours beyond it do not count towards D_max.
            None turns the threshold off, and a missing neighbour is then infinitely far.
        geometry: False leaves out the distance in space, so that rho is the difference in g alone.
        sort_rows: Sort the rows lexicographically, which gives the paper's matrix: the same for
            any order of the points.
    """
    points, intensity, regions = map(_as_tensor, (xyz, reflectivity, region))
    if points.shape[1:] != (3,) or not intensity.shape == regions.shape == points.shape[:1]:
        raise ConfigError(
            "rapid wants xyz (N, 3), reflectivity (N,) and region (N,), "
            f"not {tuple(points.shape)}, {tuple(intensity.shape)} and {tuple(regions.shape)}."
        )
    # A single NaN or infinity makes the sum not finite.
    total = points.sum(dtype=torch.float64) + intensity.sum(dtype=torch.float64).to(points)
    if not total.isfinite():
        raise ConfigError("rapid wants finite points. Drop the rows that hold NaN or infinity.")
    k_by_band = np.broadcast_to(k, len(band_edges) + 1) if np.ndim(k) == 0 else np.asarray(k)
    rows = rapid_rows(
        points,
        intensity.to(points.device),
        regions.to(points.device),
        frame=points.new_zeros(len(points), dtype=torch.long),
        num_frames=1,
        k_by_band=k_by_band.tolist(),
        band_edges=band_edges,
        max_distance=math.inf if max_distance is None else float(max_distance),
        geometry=geometry,
    )
    if sort_rows:
        for column in reversed(range(rows.shape[1])):
            rows = rows[rows[:, column].argsort(stable=True)]
    return rows if isinstance(xyz, Tensor) else rows.numpy()


def _as_tensor(values: np.ndarray | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    values = np.asarray(values)
    if values.dtype.kind in "USO":  # regions may be given by name
        values = np.unique(values, return_inverse=True)[1]
    return torch.from_numpy(np.array(values, np.float64 if values.dtype.kind == "f" else np.int64))


@dataclass(frozen=True)
class Descriptor:
    """The options of the RAPiD descriptor as the network uses it, with rows scaled to [0, 1].

    Args:
        k: The number of neighbours in the near, middle and far range band.
        band_edges: The ranges in metres at which one band ends and the next begins.
        max_distance: The outlier threshold in metres.
        normalisation: `log` and `linear` map 0..max_distance onto 0..1. `scan_max` follows the
            authors' code, which has no threshold: it divides by the scan's largest value, and
            replaces each entry above 0.9 with the largest remaining entry of its row.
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
        num_frames: int = 1,
    ) -> Tensor:
        """Compute the (N, largest k) RAPiD rows of (N, 3) points in metres, scaled to [0, 1].

        `reflectivity` and `region` are (N,). A batch of several scans also needs `frame` (N,), the
        index of each point's scan in ascending order.
        """
        if frame is None:
            frame = torch.zeros_like(region, dtype=torch.long)
        if not self.reflectivity:
            reflectivity = torch.zeros_like(reflectivity)
        threshold = math.inf if self.normalisation == "scan_max" else float(self.max_distance)
        scans = xyz, reflectivity, region, frame, num_frames
        rho = rapid_rows(*scans, self.k, self.band_edges, threshold, self.geometry)
        if self.normalisation == "log":
            # Most neighbours are centimetres away; a linear scale would crowd them near 0.
            return rho.div_(_LOG_UNIT).add_(1).log_().div_(math.log1p(threshold / _LOG_UNIT))
        if self.normalisation == "linear" or not len(rho):
            return rho / self.max_distance
        row_max = rho.nan_to_num(posinf=0).amax(1)
        _, scan_max = _scan_range(row_max, row_max, frame, num_frames)
        rho = rho / scan_max.clamp(min=1e-9)[..., None]
        outlier = rho > _SCAN_MAX_OUTLIER
        return torch.where(outlier, rho.masked_fill(outlier, 0).amax(1, keepdim=True), rho)


def _rho_on_cpu(
    dp_squared: Tensor,
    dr_squared: Tensor,
    k: Tensor,
    frame: Tensor,
    num_frames: int,
    max_distance: float,
    geometry: bool,
) -> Tensor:
    """Finish `rapid_rows` on a CPU, where torch is slow at sorting many short rows."""
    rho = np.empty(dp_squared.shape, np.float32)
    starts = np.searchsorted(frame.numpy(), range(1, num_frames))
    arrays = rho, dp_squared.numpy(), dr_squared.numpy(), k.numpy()
    for scan in zip(*(np.split(array, starts) for array in arrays), strict=True):
        _fill_rho(*scan, max_distance, geometry)
    return torch.from_numpy(rho)


@cached_jit(nogil=True, error_model="numpy")
def _fill_rho(
    rho: NDArray,
    dp_squared: NDArray,
    dr_squared: NDArray,
    k: NDArray,
    max_distance: float,
    geometry: bool,
) -> None:
    """Write the (N, largest k) sorted rows of one scan into `rho`. `k` (N,) is each point's own."""
    count, largest_k = rho.shape
    nearest, farthest = np.inf, 0.0
    for point in range(count):
        last = k[point] - 1
        while last and dp_squared[point, last] == np.inf:
            last -= 1
        if dp_squared[point, last] < np.inf:
            nearest = min(nearest, dp_squared[point, 0])
            farthest = max(farthest, dp_squared[point, last])
    slope_of_g = math.sqrt(farthest) - math.sqrt(nearest) if nearest < np.inf else 0.0

    dp_weight = np.float32(geometry)
    dr_weight = np.float32(slope_of_g**2)
    threshold = np.float32(max_distance)
    block = np.empty((largest_k, _BLOCK), np.float32)  # a sorted column for each point
    new = np.empty(_BLOCK, np.float32)
    for first in range(0, count, _BLOCK):
        size = min(_BLOCK, count - first)
        dp, dr, block_k = dp_squared[first:], dr_squared[first:], k[first:]
        for rank in range(largest_k):
            for i in range(size):
                new[i] = dp[i, rank] * dp_weight + dr[i, rank] * dr_weight
            for i in range(size):
                value = np.sqrt(new[i])  # infinite or NaN for a missing neighbour
                new[i] = value if value < threshold else threshold
            for i in range(size):
                new[i] = new[i] if rank < block_k[i] else np.float32(np.inf)
            for place in range(rank):  # one step of an insertion sort
                for i in range(size):
                    held, value = block[place, i], new[i]
                    block[place, i] = value if value < held else held
                    new[i] = held if value < held else value
            for i in range(size):
                block[rank, i] = new[i]
        for i in range(size):
            last = block_k[i] - 1
            for rank in range(largest_k):
                rho[np.uint64(first + i), rank] = block[np.uint64(min(rank, last)), i]
