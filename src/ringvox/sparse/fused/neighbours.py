# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Exact nearest neighbours within regions. Points are cut into runs, and a program searches for
one run: through the others, nearest box first, until no box is nearer than its worst neighbour."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringvox.sparse.fused import ceil_div, launch

_RUN = 32  # points
_BOXES = 128  # looked at together
# A candidate is one int64: its squared distance's bits, with the step in intensity as the lowest.
_LEVELS = tl.constexpr((1 << 24) - 1)
_TAKEN = tl.constexpr((1 << 63) - 1)


def nearest(
    points: Tensor, region: Tensor, order: Tensor, k: int, limit: Tensor
) -> tuple[Tensor, Tensor]:
    """(N, k) squared distances, inf where none is in reach, and squared steps in intensity.

    `points` are (N, 4) float64: x, y, z, and an intensity in [0, 1]. They and their `region` (N,)
    are sorted by region, and point i is row `order[i]` of the results. `limit` is (1,) float64,
    the reach squared.
    """
    count, runs = len(points), ceil_div(len(points), _RUN)
    boxes = points.new_empty(6, runs)
    launch(_box, (runs,), points, boxes, count, _RUN, num_warps=1)
    ends = torch.searchsorted(region, region), torch.searchsorted(region, region, right=True)
    squared, contrast = points.new_empty(2, count, k, dtype=torch.float32)
    launch(
        _search, (runs,), points, boxes, *ends, order, limit, squared, contrast, count,
        k, _RUN, _BOXES, num_warps=1,
    )  # fmt: skip
    return squared, contrast


@triton.jit(do_not_specialize=["count"])
def _box(points, boxes, count, RUN: tl.constexpr):
    run, runs = tl.program_id(0), tl.num_programs(0)
    point = tl.minimum(run * RUN + tl.arange(0, RUN), count - 1)
    for axis in tl.static_range(3):
        values = tl.load(points + 4 * point + axis)
        tl.store(boxes + 2 * axis * runs + run, tl.min(values, 0))
        tl.store(boxes + (2 * axis + 1) * runs + run, tl.max(values, 0))


@triton.jit(do_not_specialize=["count"])
def _search(
    points, boxes, starts, stops, order, limit, squared, contrast, count,
    K: tl.constexpr, RUN: tl.constexpr, BOXES: tl.constexpr,
):  # fmt: skip
    """Each thread has one point, and keeps its K `best` candidates sorted in registers."""
    run, runs, place = tl.program_id(0), tl.num_programs(0), tl.arange(0, BOXES)
    point = run * RUN + tl.arange(0, RUN)
    real, point = point < count, tl.minimum(point, count - 1)
    x, y, z, level = _point(points, point)
    start, stop = tl.load(starts + point).to(tl.int32), tl.load(stops + point).to(tl.int32)
    reach, best = _bits(tl.load(limit)), ()
    for _ in tl.static_range(K):
        best += (tl.zeros((RUN,), tl.int64) + reach,)

    first, last = tl.min(start, 0) // RUN, (tl.max(stop, 0) - 1) // RUN
    spanned = last - first + 1
    left, right, back, front, bottom, top = _sides(boxes, run, runs)
    # The first look is centred on this run, which soon gives a tight bound.
    home = tl.maximum(run - first - BOXES // 2, 0)
    for looked in range(0, spanned, BOXES):
        others = first + (home + looked + place) % spanned
        apart = _apart(left, right, back, front, bottom, top, boxes, others, runs)
        # Like a candidate, with a rank in its lowest bits: runs nearer in the order come first.
        rank = tl.minimum(tl.abs(others - run), 4095) * BOXES + place
        queue = tl.where(looked + place < spanned, apart | rank, _TAKEN)
        head = tl.min(queue, 0)
        while (head & ~_LEVELS) < tl.max(best[K - 1], 0):
            chosen = first + (home + looked + (head % BOXES).to(tl.int32)) % spanned
            begin, end = chosen * RUN, tl.minimum(chosen * RUN + RUN, count)
            near = _apart(x, x, y, y, z, z, boxes, chosen, runs) < best[K - 1]
            needed = tl.max((near & (start < end) & (begin < stop)).to(tl.int32), 0)
            for other in range(begin, tl.where(needed > 0, end, begin)):
                ox, oy, oz, other_level = _point(points, other)
                new = _bits((x - ox) * (x - ox) + (y - oy) * (y - oy) + (z - oz) * (z - oz))
                fellow = (start <= other) & (other < stop) & (other != point)
                new, kept = tl.where(fellow, new | tl.abs(level - other_level), _TAKEN), ()
                for slot in tl.static_range(K):
                    kept += (tl.minimum(best[slot], new),)
                    new = tl.maximum(best[slot], new)
                best = kept
            queue = tl.where(queue == head, _TAKEN, queue)
            head = tl.min(queue, 0)

    row = tl.load(order + point) * K
    for slot in tl.static_range(K):
        distance = (best[slot] & ~_LEVELS).to(tl.float64, bitcast=True).to(tl.float32)
        step = (best[slot] & _LEVELS).to(tl.float32) / _LEVELS
        tl.store(squared + row + slot, tl.where(best[slot] < reach, distance, float("inf")), real)
        tl.store(contrast + row + slot, step * step, real)


@triton.jit
def _apart(left, right, back, front, bottom, top, boxes, run, runs):
    """The `_bits` of the squared gap between a box and a run's."""
    x0, x1, y0, y1, z0, z1 = _sides(boxes, run, runs)
    gaps = _outside(left, right, x0, x1) + _outside(back, front, y0, y1)
    return _bits(gaps + _outside(bottom, top, z0, z1))


@triton.jit
def _point(points, index):
    own = points + 4 * index
    level = (tl.load(own + 3) * _LEVELS + 0.5).to(tl.int32)
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), level


@triton.jit
def _sides(boxes, run, runs):
    x, y, z = boxes + run, boxes + 2 * runs + run, boxes + 4 * runs + run
    return (
        tl.load(x),
        tl.load(x + runs),
        tl.load(y),
        tl.load(y + runs),
        tl.load(z),
        tl.load(z + runs),
    )


@triton.jit
def _outside(low, high, other_low, other_high):
    """The gap between two ranges, squared."""
    gap = tl.maximum(tl.maximum(low - other_high, other_low - high), 0.0)
    return gap * gap


@triton.jit
def _bits(squared):
    return squared.to(tl.int64, bitcast=True) & ~_LEVELS
