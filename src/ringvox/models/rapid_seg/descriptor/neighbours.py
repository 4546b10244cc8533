"""Exact nearest neighbours within regions on a CPU, without an n x n matrix."""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from ringvox.models.rapid_seg.descriptor.azimuth_walk import walk_by_azimuth

TIE_SCALE = 1e-5  # as a fourth coordinate, in metres, intensity then only breaks ties
_LONGEST_WALK = 6000  # points in a region; a laser ring has fewer


class Gaps(NamedTuple):
    """From each point to its nearest others, nearest first. Column c is the point `order[c]`."""

    order: NDArray[np.int64]  # (N,)
    squared: NDArray[np.float32]  # (k, N) distances squared; inf where there is none in reach
    contrast: NDArray[np.float32]  # (k, N) differences in intensity, squared


def nearest_in_region(
    xyz: NDArray, intensity: NDArray, region: NDArray, k: int, reach: float
) -> Gaps:
    """Of two at the same distance, the one closer in `intensity` (N,), in [0, 1], comes first."""
    if region.dtype.kind in "iu" and len(region) and 0 <= region.min() <= region.max() < 2**16:
        region = region.astype(np.uint16)  # which sorts in linear time
    order = region.argsort(kind="stable")
    grouped = region[order]
    stops = [*(np.flatnonzero(grouped[1:] != grouped[:-1]) + 1), len(order)]
    squared, contrast = np.empty((2, k, len(order)), np.float32)
    for start, stop in zip([0, *stops], stops if len(order) else [], strict=False):
        rows = order[start:stop]
        if len(rows) <= _LONGEST_WALK:
            walk_by_azimuth(xyz, intensity, rows, reach, squared, contrast, start)
        else:
            points = np.column_stack([xyz[rows], intensity[rows] * np.float64(TIE_SCALE)])
            _, found = cKDTree(points, balanced_tree=False).query(points, k + 1, 0, 2, reach)
            # The first is the point itself, or a twin in all four values, which is the same.
            _measure(points, found[:, 1:], squared, contrast, start)
    return Gaps(order, squared, contrast)


@numba.njit(cache=True, nogil=True)
def _measure(points: NDArray, found: NDArray, squared: NDArray, contrast: NDArray, at: int) -> None:
    for row in range(len(found)):
        for slot, other in enumerate(found[row]):
            distance, intensity = np.inf, 0.0
            if other < len(points):
                distance, intensity = 0.0, (points[row, 3] - points[other, 3]) / TIE_SCALE
                for axis in range(3):
                    distance += (points[row, axis] - points[other, axis]) ** 2
            squared[slot, at + row], contrast[slot, at + row] = distance, intensity**2
