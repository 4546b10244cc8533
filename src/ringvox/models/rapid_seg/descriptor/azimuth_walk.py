"""Nearest neighbours in a laser ring, by walking outward both ways round it.

A point at planar range r is at least r sin(gap) from any point a gap further round, so a walk ends
when that exceeds the k-th best distance. Adjacent points walk together, in lanes, through loops
without branches, which the compiler vectorises.
"""

import numba
import numpy as np
from numpy.typing import NDArray

_LANES = 16
_STRIDE = 4  # steps between checks of whether to go on
_SLOTS = 5  # sorted at once, in registers
# A candidate is one float64: its squared distance, with the step in intensity as the lowest bits.
# That breaks ties, and leaves the distance more precise than a float32.
_LEVELS = (1 << 24) - 1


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
    # Were the lanes a constant, their loops would be unrolled and not vectorised.
    _walk(*_sorted_ring(xyz, intensity, rows), reach, squared, contrast, at, _LANES)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _sorted_ring(xyz: NDArray, intensity: NDArray, rows: NDArray) -> tuple[NDArray, NDArray]:
    """(3, n + _LANES) points that go round again at the end, and their levels as integers."""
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
    ring, levels = np.empty((3, count + _LANES)), np.empty(count + _LANES, np.int64)
    for i in range(count + _LANES):
        row = rows[i if i < count else i % count]
        ring[0, i], ring[1, i], ring[2, i] = xyz[row, 0], xyz[row, 1], xyz[row, 2]
        levels[i] = intensity[row] * _LEVELS + 0.5
    return ring, levels


@numba.njit(cache=True, nogil=True, error_model="numpy")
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
    best, new = np.empty(-(-k // _SLOTS) * _SLOTS * _LANES), np.empty(lanes)
    worst, ends, going = best[(k - 1) * _LANES :], np.empty(2, np.int64), np.empty(2, np.bool_)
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
                    # The last term keeps a duplicate's zero from being a denormal.
                    gap = (xs[i] - xs[j]) ** 2 + (ys[i] - ys[j]) ** 2 + (zs[i] - zs[j]) ** 2 + 1e-99
                    bits = np.float64(gap).view(np.int64) & ~_LEVELS | abs(levels[i] - levels[j])
                    new[lane] = candidate = np.int64(bits).view(np.float64)
                    nearer += candidate < worst[lane]
                for slot in range(0, min(k, seen) if nearer else 0, _SLOTS):
                    _sink(new, best, slot, lanes)
            ends[side], going[side] = other, _may_find_nearer(xs, ys, worst, first, other, lanes)
        for slot in range(k):
            for lane in range(min(lanes, count - first)):
                found, column = best[np.uint64(slot * _LANES + lane)], np.uint64(at + first + lane)
                bits = np.float64(found).view(np.int64)
                gap = np.int64(bits & ~_LEVELS).view(np.float64)
                squared[slot, column] = gap if found < limit else np.inf
                contrast[slot, column] = (
                    np.float32(np.int32(bits & _LEVELS)) * np.float32(1 / _LEVELS)
                ) ** 2


@numba.njit(inline="always")
def _sink(new: NDArray, best: NDArray, first_slot: int, lanes: int) -> None:
    """Insert each lane's candidate among _SLOTS sorted ones, and leave the largest in its place."""
    for lane in range(lanes):
        b = new[lane]
        for slot in range(_SLOTS):
            place = np.uint64((first_slot + slot) * _LANES + lane)
            a = best[place]
            best[place], b = (b if b < a else a), (a if a > b else b)
        new[lane] = b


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
