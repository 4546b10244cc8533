"""The nearest candidates of LANES points at once, in loops without branches, which vectorise.

`points` is (3, n) and `levels` (n,) are intensities as integers. `best` has a run of LANES
candidates for each rank. Were `lanes` a constant, its loops would be unrolled and not vectorised.
"""

import numba
import numpy as np
from numpy.typing import NDArray

LANES = 16
_SLOTS = 5  # sorted at once, in registers
# A candidate is one float64: its squared distance, with the step in intensity as the lowest bits.
# That breaks ties, and leaves the distance more precise than a float32.
_LEVELS = (1 << 24) - 1


@numba.njit(inline="always")
def gather(xyz: NDArray, intensity: NDArray, rows: NDArray) -> tuple[NDArray, NDArray]:
    """The `points` and `levels` of those rows, which go round again for LANES more."""
    count = len(rows)
    points, levels = np.empty((3, count + LANES)), np.empty(count + LANES, np.int64)
    for i in range(count + LANES):
        row = rows[i if i < count else i % count]
        points[0, i], points[1, i], points[2, i] = xyz[row, 0], xyz[row, 1], xyz[row, 2]
        levels[i] = intensity[row] * _LEVELS + 0.5
    return points, levels


@numba.njit(inline="always")
def buffers(k: int) -> tuple[NDArray, NDArray, NDArray]:
    """`best`; its k-th rank, which a candidate must beat; and room for one more in each lane."""
    best = np.empty(-(-k // _SLOTS) * _SLOTS * LANES)
    return best, best[(k - 1) * LANES :], np.empty(LANES)


@numba.njit(inline="always")
def candidate(dx: float, dy: float, dz: float, step: int) -> np.float64:
    # The last term keeps a duplicate's zero from being a denormal.
    bits = np.float64(dx * dx + dy * dy + dz * dz + 1e-99).view(np.int64)
    return np.int64(bits & ~_LEVELS | abs(step)).view(np.float64)


@numba.njit(inline="always")
def insert(new: NDArray, best: NDArray, ranks: int, lanes: int) -> None:
    """Each lane's new candidate, among its first so many."""
    for first in range(0, ranks, _SLOTS):
        for lane in range(lanes):
            b = new[lane]
            for slot in range(_SLOTS):
                place = np.uint64((first + slot) * LANES + lane)
                a = best[place]
                best[place], b = (b if b < a else a), (a if a > b else b)
            new[lane] = b


@numba.njit(inline="always")
def write(
    best: NDArray, limit: float, squared: NDArray, contrast: NDArray, at: int, lanes: int
) -> None:
    """As the columns of `neighbours.Gaps`, from `at` on."""
    for slot in range(len(squared)):
        for lane in range(lanes):
            found, column = best[np.uint64(slot * LANES + lane)], np.uint64(at + lane)
            bits = np.float64(found).view(np.int64)
            gap = np.int64(bits & ~_LEVELS).view(np.float64)
            squared[slot, column] = gap if found < limit else np.inf
            step = np.float32(np.int32(bits & _LEVELS)) * np.float32(1 / _LEVELS)
            contrast[slot, column] = step * step
