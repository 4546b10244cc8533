"""Nearest neighbours in a laser ring, by walking outward both ways round it.

A point at planar range r is at least r sin(gap) from any point a gap further round, so a walk ends
when that exceeds the k-th best distance. Adjacent points walk together, in lanes.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from ringvox.jit import cached_jit
from ringvox.neighbours.lanes import (
    LANES,
    buffers,
    candidate,
    gather,
    insert,
    write,
)

_STRIDE = 4  # steps between checks of whether to go on


def walk_by_azimuth(
    xyz: NDArray,
    intensity: NDArray,
    rows: NDArray,
    reach: float,
    squared: NDArray,
    contrast: NDArray,
    at: int,
) -> None:
    """Sort `rows` in place, and fill their columns of `neighbours.Gaps`, from `at` on."""
    _walk(*_sorted_ring(xyz, intensity, rows), reach, squared, contrast, at, LANES)


@cached_jit(nogil=True, error_model="numpy")
def _sorted_ring(xyz: NDArray, intensity: NDArray, rows: NDArray) -> tuple[NDArray, NDArray]:
    """The `points` and `levels` by azimuth."""
    count, unsorted = len(rows), rows.copy()
    bearings = np.empty(count)  # rises with the azimuth from 0 to 1, without an arctangent
    for i, row in enumerate(rows):
        x, y = xyz[row, 0], xyz[row, 1]
        lean = x / (abs(x) + abs(y)) if x else 0.0
        bearings[i] = (3 + lean if y < 0 else 1 - lean) / 4
    # A bucket sort, which an insertion sort finishes.
    low, scale = bearings.min(), (count - 1) / (bearings.max() - bearings.min() + 1e-12)
    starts, keys = np.zeros(count + 1, np.int64), np.empty(count)
    for bearing in bearings:
        starts[int((bearing - low) * scale) + 1] += 1
    starts = starts.cumsum()
    for i, bearing in enumerate(bearings):
        bucket = int((bearing - low) * scale)
        keys[starts[bucket]], rows[starts[bucket]] = bearing, unsorted[i]
        starts[bucket] += 1
    for i in range(1, count):
        while i and keys[i - 1] > keys[i]:
            keys[i - 1], keys[i], rows[i - 1], rows[i] = keys[i], keys[i - 1], rows[i], rows[i - 1]
            i -= 1
    return gather(xyz, intensity, rows)


@cached_jit(nogil=True, error_model="numpy")
def _walk(
    ring: NDArray,
    levels: NDArray,
    reach: float,
    squared: NDArray,
    contrast: NDArray,
    at: int,
    lanes: int,
) -> None:
    k, count = len(squared), len(levels) - lanes
    xs, ys, zs, limit = ring[0], ring[1], ring[2], reach * reach
    (best, worst, new), ends, going = buffers(k), np.empty(2, np.int64), np.empty(2, np.bool_)
    for first in range(0, count, lanes):
        best[:] = limit
        ends[:], going[:], side, seen = first, True, 0, 0
        while seen < count - 1 and (going[0] or going[1]):
            side = 1 - side if going[1 - side] else side
            other = ends[side]
            for _ in range(min(_STRIDE, count - 1 - seen)):
                other += 2 * side - 1
                other, seen = 0 if other == count else count - 1 if other < 0 else other, seen + 1
                nearer = 0
                for lane in range(lanes):
                    i, j = np.uint64(first + lane), np.uint64(other + lane)
                    new[lane] = near = candidate(
                        xs[i] - xs[j], ys[i] - ys[j], zs[i] - zs[j], levels[i] - levels[j]
                    )
                    nearer += near < worst[lane]
                insert(new, best, min(k, seen) if nearer else 0, lanes)
            ends[side], going[side] = other, _may_find_nearer(xs, ys, worst, first, other, lanes)
        write(best, limit, squared, contrast, at + first, min(lanes, count - first))


@numba.njit(inline="always")
def _may_find_nearer(
    xs: NDArray, ys: NDArray, worst: NDArray, first: int, other: int, lanes: int
) -> bool:
    unsettled = 0
    for lane in range(lanes):
        i, j = np.uint64(first + lane), np.uint64(other + lane)
        x, y, ox, oy = xs[i], ys[i], xs[j], ys[j]
        far = (x * oy - y * ox) ** 2 > worst[lane] * (ox * ox + oy * oy)
        # Past 90 degrees, the axis itself is nearer.
        unsettled += not (far | (x * ox + y * oy < 0) & (x * x + y * y > worst[lane]))
    return unsettled > 0
