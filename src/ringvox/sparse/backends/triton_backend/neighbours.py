# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Exact k-nearest-neighbour search within regions, in Triton.

The sorted points are cut into runs, and each program searches for the points of one run. It visits
the other runs, nearest bounding box first, until no box is nearer than its worst neighbour.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringvox.sparse.backends.triton_backend import ceil_div, launch

_RUN = 32  # consecutive points that one program searches for
_BOXES = 128  # bounding boxes that a program ranks at once
# A candidate neighbour is one int64, which sorts by distance: the bits of its float64 squared
# distance, with the lowest 24 replaced by its difference in quantised intensity.
_LEVELS = tl.constexpr((1 << 24) - 1)
_NONE = tl.constexpr((1 << 63) - 1)  # sorts after every candidate


def nearest(
    points: Tensor, region: Tensor, order: Tensor, k: int, limit: Tensor
) -> tuple[Tensor, Tensor]:
    """Find each point's k nearest neighbours in its own region.

    Args:
        points: (N, 4) float64, sorted by region: x, y, z, and an intensity in [0, 1].
        region: (N,) each point's region, ascending.
        order: (N,) the row of the results that each point is written to.
        k: The number of neighbours.
        limit: (1,) float64, the square of the largest distance that counts.

    Returns:
        (N, k) squared distances, with inf where a neighbour is lacking, and (N, k) squared
        differences in intensity.
    """
    count = len(points)
    runs = ceil_div(count, _RUN)
    boxes = points.new_empty(6, runs)
    launch(_bounding_box, (runs,), points, boxes, count, _RUN, num_warps=1)
    ends = torch.searchsorted(region, region), torch.searchsorted(region, region, right=True)
    squared, intensity_gap = points.new_empty(2, count, k, dtype=torch.float32)
    launch(
        _search, (runs,), points, boxes, *ends, order, limit, squared, intensity_gap, count,
        k, _RUN, _BOXES, num_warps=1,
    )  # fmt: skip
    return squared, intensity_gap


@triton.jit(do_not_specialize=["count"])
def _bounding_box(points, boxes, count, RUN: tl.constexpr):
    """Write one run's column of the (6, runs) `boxes`: its lowest and highest x, y and z."""
    run, runs = tl.program_id(0), tl.num_programs(0)
    point = tl.minimum(run * RUN + tl.arange(0, RUN), count - 1)
    for axis in tl.static_range(3):
        values = tl.load(points + 4 * point + axis)
        tl.store(boxes + 2 * axis * runs + run, tl.min(values, 0))
        tl.store(boxes + (2 * axis + 1) * runs + run, tl.max(values, 0))


@triton.jit(do_not_specialize=["count"])
def _search(
    points, boxes, starts, stops, order, limit, squared, intensity_gap, count,
    K: tl.constexpr, RUN: tl.constexpr, BOXES: tl.constexpr,
):  # fmt: skip
    """Search for one run. Each thread has one point, and its K `best` candidates in registers."""
    run, runs, place = tl.program_id(0), tl.num_programs(0), tl.arange(0, BOXES)
    point = run * RUN + tl.arange(0, RUN)
    valid, point = point < count, tl.minimum(point, count - 1)
    x, y, z, level = _point(points, point)
    start, stop = tl.load(starts + point).to(tl.int32), tl.load(stops + point).to(tl.int32)
    reach, best = _sort_key(tl.load(limit)), ()
    for _ in tl.static_range(K):
        best += (tl.zeros((RUN,), tl.int64) + reach,)

    first, last = tl.min(start, 0) // RUN, (tl.max(stop, 0) - 1) // RUN
    spanned = last - first + 1
    left, right, back, front, bottom, top = _sides(boxes, run, runs)
    # The first boxes are those around this run, which soon give a tight bound.
    offset = tl.maximum(run - first - BOXES // 2, 0)
    for scanned in range(0, spanned, BOXES):
        others = first + (offset + scanned + place) % spanned
        gap = _box_gap(left, right, back, front, bottom, top, boxes, others, runs)
        # A box sorts by its gap, and then by a rank in the lowest bits: nearby runs come first.
        rank = tl.minimum(tl.abs(others - run), 4095) * BOXES + place
        queue = tl.where(scanned + place < spanned, gap | rank, _NONE)
        head = tl.min(queue, 0)
        while (head & ~_LEVELS) < tl.max(best[K - 1], 0):
            chosen = first + (offset + scanned + (head % BOXES).to(tl.int32)) % spanned
            begin, end = chosen * RUN, tl.minimum(chosen * RUN + RUN, count)
            near = _box_gap(x, x, y, y, z, z, boxes, chosen, runs) < best[K - 1]
            needed = tl.max((near & (start < end) & (begin < stop)).to(tl.int32), 0)
            for other in range(begin, tl.where(needed > 0, end, begin)):
                ox, oy, oz, other_level = _point(points, other)
                new = _sort_key((x - ox) * (x - ox) + (y - oy) * (y - oy) + (z - oz) * (z - oz))
                in_region = (start <= other) & (other < stop) & (other != point)
                new, kept = tl.where(in_region, new | tl.abs(level - other_level), _NONE), ()
                for slot in tl.static_range(K):
                    kept += (tl.minimum(best[slot], new),)
                    new = tl.maximum(best[slot], new)
                best = kept
            queue = tl.where(queue == head, _NONE, queue)
            head = tl.min(queue, 0)

    row = tl.load(order + point) * K
    for slot in tl.static_range(K):
        distance = (best[slot] & ~_LEVELS).to(tl.float64, bitcast=True).to(tl.float32)
        step = (best[slot] & _LEVELS).to(tl.float32) / _LEVELS
        tl.store(squared + row + slot, tl.where(best[slot] < reach, distance, float("inf")), valid)
        tl.store(intensity_gap + row + slot, step * step, valid)


@triton.jit
def _box_gap(left, right, back, front, bottom, top, boxes, run, runs):
    """Return the squared gap between a box and a run's bounding box, as a `_sort_key`."""
    x0, x1, y0, y1, z0, z1 = _sides(boxes, run, runs)
    gaps = _range_gap(left, right, x0, x1) + _range_gap(back, front, y0, y1)
    return _sort_key(gaps + _range_gap(bottom, top, z0, z1))


@triton.jit
def _point(points, index):
    """Load a point's x, y, z and quantised intensity."""
    at = points + 4 * index
    level = (tl.load(at + 3) * _LEVELS + 0.5).to(tl.int32)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), level


@triton.jit
def _sides(boxes, run, runs):
    """Load a run's bounding box: its lowest and highest x, then y, then z."""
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
def _range_gap(low, high, other_low, other_high):
    """Return the squared gap between two intervals, which is 0 if they overlap."""
    gap = tl.maximum(tl.maximum(low - other_high, other_low - high), 0.0)
    return gap * gap


@triton.jit
def _sort_key(squared):
    """Reinterpret a float64 squared distance as an int64, with the lowest 24 bits cleared."""
    return squared.to(tl.int64, bitcast=True) & ~_LEVELS
