# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Exact nearest neighbours within regions. Points are cut into runs, and a program searches for
one run: through the others, nearest box first, until no box is nearer than its worst neighbour."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringvox.sparse.fused import ceil_div, launch, power_of_two

_RUN = 32  # points
_BOXES = 64  # looked at together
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
        k, power_of_two(k), _RUN, _BOXES, num_warps=2,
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
    K: tl.constexpr, SLOTS: tl.constexpr, RUN: tl.constexpr, BOXES: tl.constexpr,
):  # fmt: skip
    run, runs = tl.program_id(0), tl.num_programs(0)
    lane, slot, place = tl.arange(0, RUN), tl.arange(0, SLOTS)[None, :], tl.arange(0, BOXES)
    point = tl.minimum(run * RUN + lane, count - 1)
    x, y, z, level = _point(points, point)
    start, stop = tl.load(starts + point).to(tl.int32), tl.load(stops + point).to(tl.int32)
    reach = _bits(tl.load(limit))
    best = tl.where(slot < K, tl.full((RUN, SLOTS), 0, tl.int64) + reach, -1)
    worst = tl.max(best, 1)

    first, last = tl.min(start, 0) // RUN, (tl.max(stop, 0) - 1) // RUN
    spanned = last - first + 1
    left, right, back, front, bottom, top = _sides(boxes, run, runs)
    # The first look is centred on this run, which soon gives a tight bound.
    home = tl.maximum(run - first - BOXES // 2, 0)
    for looked in range(0, spanned, BOXES):
        others = first + (home + looked + place) % spanned
        x0, x1, y0, y1, z0, z1 = _sides(boxes, others, runs)
        apart = _outside(left, right, x0, x1) + _outside(back, front, y0, y1)
        apart += _outside(bottom, top, z0, z1)
        # Like a candidate, with a rank in its lowest bits: runs nearer in the order come first.
        rank = tl.minimum(tl.abs(others - run), 4095) * BOXES + place
        queue = tl.where(looked + place < spanned, _bits(apart) | rank, _TAKEN)
        head, visits = tl.min(queue, 0), 0
        while (head & ~_LEVELS) <= tl.max(worst, 0):
            chosen = first + (home + looked + (head % BOXES).to(tl.int32)) % spanned
            other = chosen * RUN + lane
            ox, oy, oz, other_level = _point(points, tl.minimum(other, count - 1))
            dx, dy, dz = (
                x[:, None] - ox[None, :],
                y[:, None] - oy[None, :],
                z[:, None] - oz[None, :],
            )
            found = _bits(dx * dx + dy * dy + dz * dz)
            found |= tl.abs(level[:, None] - other_level[None, :])
            fellow = (other[None, :] >= start[:, None]) & (other[None, :] < stop[:, None])
            found = tl.where(fellow & (other[None, :] != point[:, None]), found, _TAKEN)
            least, column = tl.min(found, 1, return_indices=True)
            while tl.max((least < worst).to(tl.int32), 0) > 0:
                replaced = (slot == tl.argmax(best, 1)[:, None]) & (least < worst)[:, None]
                best = tl.where(replaced, least[:, None], best)
                worst = tl.max(best, 1)
                found = tl.where(lane[None, :] == column[:, None], _TAKEN, found)
                least, column = tl.min(found, 1, return_indices=True)
            queue, visits = tl.where(queue == head, _TAKEN, queue), visits + 1
            if (visits & (visits - 1)) == 0:  # now and then, drop the boxes that no one point needs
                each = _outside(x[:, None], x[:, None], x0[None, :], x1[None, :])
                each += _outside(y[:, None], y[:, None], y0[None, :], y1[None, :])
                each += _outside(z[:, None], z[:, None], z0[None, :], z1[None, :])
                ours = (others[None, :] >= start[:, None] // RUN) & (
                    others[None, :] * RUN < stop[:, None]
                )
                needed = tl.min(
                    tl.where(ours & (_bits(each) < worst[:, None]), _bits(each), _TAKEN), 0
                )
                queue = tl.where(queue == _TAKEN, _TAKEN, needed | rank)
            head = tl.min(queue, 0)

    best, row, real = (
        tl.where(slot < K, best, _TAKEN),
        tl.load(order + point),
        run * RUN + lane < count,
    )
    for index in range(K):
        kept, at = tl.min(best, 1, return_indices=True)
        best = tl.where(slot == at[:, None], _TAKEN, best)
        distance = (kept & ~_LEVELS).to(tl.float64, bitcast=True).to(tl.float32)
        step = (kept & _LEVELS).to(tl.float32) / _LEVELS
        tl.store(squared + row * K + index, tl.where(kept < reach, distance, float("inf")), real)
        tl.store(contrast + row * K + index, step * step, real)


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
