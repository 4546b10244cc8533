"""Nearest neighbours in a region of any shape, by a k-d tree whose leaves search together.

Node i has the children 2i + 1 and 2i + 2, and every leaf but the last has LANES points.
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

_SHARE = 1024  # points that one thread takes in turn


@cached_jit(nogil=True, error_model="numpy")
def build_tree(
    xyz: NDArray, intensity: NDArray, rows: NDArray
) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """It sorts `rows` in place by leaf. It gives their `points` and `levels`; each node's first
    point and end; and its box."""
    own, leaves = xyz[rows], 1
    while leaves * LANES < len(rows):
        leaves *= 2
    spans, boxes = np.zeros((2 * leaves - 1, 2), np.int64), np.empty((2 * leaves - 1, 6))
    # A key is a place along the axis that is split, above a row of `own`. So no two are equal.
    spans[0, 1], keys, index = len(rows), np.arange(len(rows)), (1 << 32) - 1
    for node in range(len(spans)):
        start, stop = spans[node]
        x0 = y0 = z0 = np.inf
        x1 = y1 = z1 = -np.inf
        for key in keys[start:stop]:
            row = np.uint64(key & index)
            x, y, z = own[row, 0], own[row, 1], own[row, 2]
            x0, y0, z0 = x if x < x0 else x0, y if y < y0 else y0, z if z < z0 else z0
            x1, y1, z1 = x if x > x1 else x1, y if y > y1 else y1, z if z > z1 else z1
        boxes[node] = x0, y0, z0, x1, y1, z1
        if stop - start <= LANES:
            continue
        extent = max(x1 - x0, y1 - y0, z1 - z0)
        axis = 0 if extent == x1 - x0 else 1 if extent == y1 - y0 else 2
        low, scale = boxes[node, axis], 2.0**30 / (extent + 1e-30)
        for i in range(np.uint64(start), np.uint64(stop)):
            row = keys[i] & index
            keys[i] = int((own[np.uint64(row), axis] - low) * scale) << 32 | row
        middle = start + (stop - start + 2 * LANES - 1) // (2 * LANES) * LANES
        _select(keys, start, middle, stop)
        spans[2 * node + 1], spans[2 * node + 2] = (start, middle), (middle, stop)
    rows[:] = rows[keys & index]
    points, levels = gather(xyz, intensity, rows)
    return points, levels, spans, boxes


@numba.njit(inline="always")
def _select(keys: NDArray, start: int, middle: int, stop: int) -> None:
    """Quickselect without branches: move the lesser keys before `middle`."""
    while start < middle < stop:
        # Pivots from a fixed place would be slow on some regular scans.
        chosen = start + (keys[start] * 2654435761 >> 7 & 0x7FFFFFFF) % (stop - start)
        pivot, keys[chosen], lesser = keys[chosen], keys[stop - 1], start
        for i in range(np.uint64(start), np.uint64(stop - 1)):
            key = keys[i]
            keys[i], keys[np.uint64(lesser)] = keys[np.uint64(lesser)], key
            lesser += key < pivot
        keys[stop - 1], keys[lesser] = keys[lesser], pivot
        start, stop = (lesser + 1, stop) if lesser < middle else (start, lesser)


@cached_jit(nogil=True, error_model="numpy")
def search_tree(
    points: NDArray, levels: NDArray, spans: NDArray, boxes: NDArray, reach: float,
    squared: NDArray, contrast: NDArray, at: int, lanes: int, thread: int, threads: int,
) -> None:  # fmt: skip
    """Fill the points' columns of `neighbours.Gaps`, from `at` on."""
    k, limit, xs, ys, zs = len(squared), reach * reach, points[0], points[1], points[2]
    (best, worst, new), pending = buffers(k), np.empty(128, np.int64)
    for leaf in range(len(spans)):
        first, size = spans[leaf, 0], spans[leaf, 1] - spans[leaf, 0]
        if not 0 < size <= lanes or first // _SHARE % threads != thread:
            continue
        best[:] = limit
        worst[size:lanes] = 0  # idle lanes want nothing
        pending[0], waiting, ancestor, seen = leaf, 1, leaf, 0
        while waiting or ancestor:
            if not waiting:  # outward from the leaf, through each ancestor's sibling
                pending[0], waiting = ancestor + (1 if ancestor % 2 else -1), 1
                ancestor = (ancestor - 1) // 2
            waiting -= 1
            node = pending[waiting]
            x0, y0, z0 = boxes[node, 0], boxes[node, 1], boxes[node, 2]
            x1, y1, z1, nearer = boxes[node, 3], boxes[node, 4], boxes[node, 5], 0
            for lane in range(lanes):
                i = np.uint64(first + lane)
                gaps = _outside(xs[i], x0, x1), _outside(ys[i], y0, y1), _outside(zs[i], z0, z1)
                nearer += candidate(gaps[0], gaps[1], gaps[2], 0) < worst[lane]
            if not nearer:
                continue
            if spans[node, 1] - spans[node, 0] > lanes:
                left, right = 2 * node + 1, 2 * node + 2
                if _apart(boxes, leaf, left) < _apart(boxes, leaf, right):
                    left, right = right, left
                pending[waiting], pending[waiting + 1], waiting = left, right, waiting + 2
                continue
            for j in range(np.uint64(spans[node, 0]), np.uint64(spans[node, 1])):
                x, y, z, level, nearer, seen = xs[j], ys[j], zs[j], levels[j], 0, seen + 1
                for lane in range(lanes):
                    i = np.uint64(first + lane)
                    new[lane] = near = candidate(xs[i] - x, ys[i] - y, zs[i] - z, levels[i] - level)
                    nearer += near < worst[lane]
                if node == leaf:
                    new[np.int64(j) - first] = np.inf
                insert(new, best, min(k, seen) if nearer else 0, lanes)
        write(best, limit, squared, contrast, at + first, size)


@numba.njit(inline="always")
def _outside(value: float, low: float, high: float) -> float:
    value_or_low = value if value > low else low
    return value - (value_or_low if value_or_low < high else high)


@numba.njit(inline="always")
def _apart(boxes: NDArray, one: int, other: int) -> float:
    """From the middle of one box to the other box, squared."""
    total = 0.0
    for axis in range(3):
        middle = (boxes[one, axis] + boxes[one, axis + 3]) / 2
        total += _outside(middle, boxes[other, axis], boxes[other, axis + 3]) ** 2
    return total
