"""The neighbour search on a CPU: a k-d tree for each region, compiled by numba.

The points of a leaf search together, one in each SIMD lane, in loops without branches. Node i has
the children 2i + 1 and 2i + 2. Indices are cast to unsigned so that numba does not test them for
being negative, which would stop a loop from being vectorised.
"""

from itertools import pairwise
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import in_threads
from ringvox.jit import cached_jit

_LANES = 16  # points in every leaf but a region's last
_RANKS_AT_ONCE = 5  # ranks of the best neighbours that are updated together, in registers
# A candidate neighbour is one float64: its squared distance, with the difference in reflectivity
# in the lowest 24 bits. That breaks ties, and leaves the distance more precise than a float32.
_REFLECTIVITY_MASK = (1 << 24) - 1
_INDEX_MASK = (1 << 32) - 1
_STACK_SIZE = 128  # more than the depth of any tree

_POINTS_PER_THREAD = 4096  # fewer are not worth another thread
_LARGE_REGION = 6000  # points; all threads search a larger region together. A laser ring is smaller
_CHUNK = 1024  # points of a large region that go to one thread at a time


class Tree(NamedTuple):
    """A k-d tree over the n points of one region, which are sorted by leaf."""

    rows: NDArray  # (n,) each point's row in the batch
    xyz: NDArray  # (3, n + _LANES) in metres, padded so that the last leaf fills its lanes
    reflectivity: NDArray  # (n + _LANES,) as 24-bit integers
    spans: NDArray  # (nodes, 2) the start and stop of each node's points
    boxes: NDArray  # (nodes, 6) the lower and upper corner of each node's bounding box


def nearest_on_cpu(
    xyz: Tensor, reflectivity: Tensor, region: Tensor, frame: Tensor, k: int, max_distance: float
) -> tuple[Tensor, Tensor]:
    """Run `neighbours.nearest_neighbours` on CPU tensors, with as many threads as torch may use."""
    cloud = xyz.numpy(), reflectivity.numpy()
    distances, differences = np.empty((2, len(xyz), k), np.float32)
    # Taking the largest region first lets the threads finish together.
    waiting = iter(sorted(_rows_by_region(region.numpy(), frame.numpy()), key=len, reverse=True))
    large_trees = []

    def build_all_and_search_small(*_: int) -> None:
        for rows in waiting:
            tree = Tree(*_build_tree(*cloud, rows))
            if len(rows) > _LARGE_REGION:
                large_trees.append(tree)
            else:
                _search_tree(*tree, max_distance, distances, differences, _LANES, 0, 1)

    threads = len(xyz) // _POINTS_PER_THREAD
    in_threads(build_all_and_search_small, most=threads)
    for tree in large_trees:
        in_threads(_search_tree, *tree, max_distance, distances, differences, _LANES, most=threads)
    return torch.from_numpy(distances), torch.from_numpy(differences)


def _rows_by_region(region: NDArray, frame: NDArray) -> list[NDArray]:
    """List the rows of the points in each region of each scan."""
    if region.dtype.kind in "iu" and 0 <= region.min() <= region.max() < 2**16:
        region = region.astype(np.uint16)  # numpy sorts these in linear time
    order = region.argsort(kind="stable")
    region = region[order]
    frame = frame[order]
    starts = np.flatnonzero((region[1:] != region[:-1]) | (frame[1:] != frame[:-1])) + 1
    return [order[start:stop] for start, stop in pairwise([0, *starts, len(order)])]


@cached_jit(nogil=True, error_model="numpy")
def _build_tree(xyz: NDArray, reflectivity: NDArray, rows: NDArray) -> tuple[NDArray, ...]:
    """Return the fields of a `Tree` over the points `rows`, halving each node's longest side."""
    points = xyz[rows]
    count = len(rows)
    leaves = 1
    while leaves * _LANES < count:
        leaves *= 2
    spans = np.zeros((2 * leaves - 1, 2), np.int64)
    spans[0, 1] = count
    boxes = np.empty((len(spans), 6))
    # A key has a point's position along the split axis in its high bits, and the point's index in
    # its low bits, so no two keys are equal.
    keys = np.arange(count)
    for node in range(len(spans)):
        start, stop = spans[node]
        x0 = y0 = z0 = np.inf
        x1 = y1 = z1 = -np.inf
        for key in keys[start:stop]:
            index = np.uint64(key & _INDEX_MASK)
            x, y, z = points[index, 0], points[index, 1], points[index, 2]
            x0, y0, z0 = _lesser(x, x0), _lesser(y, y0), _lesser(z, z0)
            x1, y1, z1 = _greater(x, x1), _greater(y, y1), _greater(z, z1)
        boxes[node] = x0, y0, z0, x1, y1, z1
        if stop - start <= _LANES:
            continue

        extent = max(x1 - x0, y1 - y0, z1 - z0)
        axis = 2
        if extent == x1 - x0:
            axis = 0
        elif extent == y1 - y0:
            axis = 1
        low = boxes[node, axis]
        scale = 2.0**30 / (extent + 1e-30)
        for i in range(np.uint64(start), np.uint64(stop)):
            point = keys[i] & _INDEX_MASK
            keys[i] = int((points[np.uint64(point), axis] - low) * scale) << 32 | point
        # The left child takes half of the points, rounded up to whole leaves.
        middle = start + (stop - start + 2 * _LANES - 1) // (2 * _LANES) * _LANES
        _partition(keys, start, middle, stop)
        spans[2 * node + 1] = start, middle
        spans[2 * node + 2] = middle, stop

    rows = rows[keys & _INDEX_MASK]
    sorted_xyz = np.zeros((3, count + _LANES))
    levels = np.zeros(count + _LANES, np.int64)
    for i, row in enumerate(rows):
        for axis in range(3):
            sorted_xyz[axis, i] = xyz[row, axis]
        levels[i] = reflectivity[row] * _REFLECTIVITY_MASK + 0.5
    return rows, sorted_xyz, levels, spans, boxes


@numba.njit(inline="always")
def _partition(keys: NDArray, start: int, middle: int, stop: int) -> None:
    """Move the smallest of `keys[start:stop]` before `middle`, by a quickselect."""
    while start < middle < stop:
        # The pivot is chosen by a hash, since a fixed position is slow on some regular scans.
        chosen = start + (keys[start] * 2654435761 >> 7 & 0x7FFFFFFF) % (stop - start)
        pivot = keys[chosen]
        keys[chosen] = keys[stop - 1]
        boundary = start  # the keys before it are smaller than the pivot
        for i in range(np.uint64(start), np.uint64(stop - 1)):
            key = keys[i]
            keys[i] = keys[np.uint64(boundary)]
            keys[np.uint64(boundary)] = key
            boundary += key < pivot
        keys[stop - 1] = keys[boundary]
        keys[boundary] = pivot
        if boundary < middle:
            start = boundary + 1
        else:
            stop = boundary


@cached_jit(nogil=True, error_model="numpy")
def _search_tree(
    rows: NDArray, xyz: NDArray, reflectivity: NDArray, spans: NDArray, boxes: NDArray,
    max_distance: float, distances: NDArray, differences: NDArray,
    lanes: int, thread: int, threads: int,
) -> None:  # fmt: skip
    """Search from this thread's leaves of a `Tree`, and fill their rows of the (N, k) results.

    `lanes` is always `_LANES`. Loops over a constant would be unrolled instead of vectorised.
    """
    k = distances.shape[1]
    limit = max_distance * max_distance
    xs, ys, zs = xyz[0], xyz[1], xyz[2]
    ranks = (k + _RANKS_AT_ONCE - 1) // _RANKS_AT_ONCE * _RANKS_AT_ONCE
    best = np.empty(ranks * _LANES)  # each lane's nearest candidates, rank after rank
    kth_best = best[(k - 1) * _LANES :]
    candidates = np.empty(_LANES)
    stack = np.empty(_STACK_SIZE, np.int64)
    for leaf in range(len(spans)):
        first = spans[leaf, 0]
        size = spans[leaf, 1] - first
        if not 0 < size <= lanes or first // _CHUNK % threads != thread:
            continue
        best[:] = limit
        kth_best[size:lanes] = 0  # an unused lane accepts no candidate
        stack[0] = ancestor = leaf
        depth = 1
        seen = 0
        while depth or ancestor:
            if not depth:  # go outward from the leaf, to the sibling of its next ancestor
                stack[0] = ancestor + 1 if ancestor % 2 else ancestor - 1
                depth = 1
                ancestor = (ancestor - 1) // 2
            depth -= 1
            node = stack[depth]

            # Skip a node whose box is farther from every lane than the lane's k-th neighbour.
            x0, y0, z0 = boxes[node, 0], boxes[node, 1], boxes[node, 2]
            x1, y1, z1 = boxes[node, 3], boxes[node, 4], boxes[node, 5]
            nearer = 0
            for lane in range(lanes):
                i = np.uint64(first + lane)
                dx, dy, dz = (
                    _outside(xs[i], x0, x1),
                    _outside(ys[i], y0, y1),
                    _outside(zs[i], z0, z1),
                )
                nearer += _candidate(dx, dy, dz, 0) < kth_best[lane]
            if not nearer:
                continue

            if spans[node, 1] - spans[node, 0] > lanes:  # visit the nearer child first
                far, near = 2 * node + 1, 2 * node + 2
                if _box_distance(boxes, leaf, far) < _box_distance(boxes, leaf, near):
                    far, near = near, far
                stack[depth] = far
                stack[depth + 1] = near
                depth += 2
                continue

            for j in range(np.uint64(spans[node, 0]), np.uint64(spans[node, 1])):
                x, y, z, level = xs[j], ys[j], zs[j], reflectivity[j]
                seen += 1
                nearer = 0
                for lane in range(lanes):
                    i = np.uint64(first + lane)
                    candidate = _candidate(xs[i] - x, ys[i] - y, zs[i] - z, reflectivity[i] - level)
                    candidates[lane] = candidate
                    nearer += candidate < kth_best[lane]
                if node == leaf:  # a point is not its own neighbour
                    candidates[np.int64(j) - first] = np.inf
                _insert(candidates, best, min(k, seen) if nearer else 0, lanes)
        _unpack(best, limit, rows[first : first + size], distances, differences)


@numba.njit(inline="always")
def _candidate(dx: float, dy: float, dz: float, reflectivity_difference: int) -> np.float64:
    """Pack a squared distance and a difference in reflectivity into one sortable float64."""
    # The last term keeps a duplicate point's candidate from being a denormal, which is slow.
    bits = np.float64(dx * dx + dy * dy + dz * dz + 1e-99).view(np.int64)
    return np.int64(bits & ~_REFLECTIVITY_MASK | abs(reflectivity_difference)).view(np.float64)


@numba.njit(inline="always")
def _insert(candidates: NDArray, best: NDArray, ranks: int, lanes: int) -> None:
    """Insert each lane's candidate into the lane's first `ranks` sorted entries of `best`."""
    for first_rank in range(0, ranks, _RANKS_AT_ONCE):
        for lane in range(lanes):
            candidate = candidates[lane]
            for rank in range(_RANKS_AT_ONCE):
                place = np.uint64((first_rank + rank) * _LANES + lane)
                held = best[place]
                best[place] = _lesser(candidate, held)
                candidate = _greater(held, candidate)
            candidates[lane] = candidate


@numba.njit(inline="always")
def _unpack(
    best: NDArray, limit: float, rows: NDArray, distances: NDArray, differences: NDArray
) -> None:
    """Write a leaf's best candidates as squared distances and squared reflectivity differences."""
    for lane in range(len(rows)):
        row = np.uint64(rows[lane])
        for rank in range(distances.shape[1]):
            candidate = best[np.uint64(rank * _LANES + lane)]
            bits = np.float64(candidate).view(np.int64)
            squared = np.int64(bits & ~_REFLECTIVITY_MASK).view(np.float64)
            distances[row, rank] = squared if candidate < limit else np.inf
            levels = np.float32(np.int32(bits & _REFLECTIVITY_MASK))
            difference = levels * np.float32(1 / _REFLECTIVITY_MASK)
            differences[row, rank] = difference * difference


@numba.njit(inline="always")
def _box_distance(boxes: NDArray, one: int, other: int) -> float:
    """Return the squared distance from the centre of one node's box to another node's box."""
    total = 0.0
    for axis in range(3):
        centre = (boxes[one, axis] + boxes[one, axis + 3]) / 2
        total += _outside(centre, boxes[other, axis], boxes[other, axis + 3]) ** 2
    return total


@numba.njit(inline="always")
def _outside(value: float, low: float, high: float) -> float:
    """Return the signed distance from the interval [low, high] to `value`; 0 inside it."""
    return value - _lesser(_greater(value, low), high)


# Unlike `min` and `max`, which handle NaN, these two compile to one instruction each.
@numba.njit(inline="always")
def _lesser(a: float, b: float) -> float:
    return a if a < b else b


@numba.njit(inline="always")
def _greater(a: float, b: float) -> float:
    return a if a > b else b
