"""A key packs a frame and three coordinates into one int64 that sorts as they do."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import constant, in_threads, on_host
from ringvox.jit import cached_jit
from ringvox.sparse.choice import uses_triton

Shape = tuple[int, int, int]

_BITS = 18  # which leaves 9 for the frame; see structures.MAX_FRAMES
_BIAS = 1 << (_BITS - 1)
_LIMIT = _BIAS - 64  # leaves room for a kernel's reach


def pack(frame: Tensor, coords: Tensor, periods: Shape) -> Tensor:
    """(N,) and (N, 3) to (N,)."""
    keys = frame
    for values, period in zip(coords.clamp(-_LIMIT, _LIMIT).unbind(1), periods, strict=True):
        keys = torch.add(values % period if period else values, keys, alpha=1 << _BITS)
    return keys.add_(sum(_BIAS << axis * _BITS for axis in range(3)))


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    fields = keys[:, None] >> constant((2 * _BITS, _BITS, 0), keys)
    return keys >> (3 * _BITS), fields.bitwise_and_((1 << _BITS) - 1).sub_(_BIAS)


def find_around(
    keys: Tensor, periods: Shape, frame: Tensor, anchors: Tensor, kernel: Shape, centred: bool
) -> Tensor:
    """(taps, Q) int32: where `anchors` + tap - (kernel - 1) // 2 is in sorted `keys`, or -1.

    `centred` says that the anchors are the keys' own voxels, and the kernel is odd.
    """
    if uses_triton(keys) and len(frame):
        from ringvox.sparse.fused import maps

        return maps.find_around(keys, periods, frame, anchors, kernel, _BITS)
    if on_host(keys):
        rows = keys.new_full((int(np.prod(kernel)), len(frame)), -1, dtype=torch.int32)
        arrays = [part.contiguous().numpy() for part in (keys, frame, anchors, rows)]
        in_threads(_walk, *arrays, periods, kernel, centred, most=len(frame) // 1024)
        return rows
    steps = (torch.arange(size, device=keys.device)[:, None] - (size - 1) // 2 for size in kernel)
    x, y, z = map(_field, map(torch.add, anchors.unbind(1), steps), range(3), periods)
    wanted = (((frame << (3 * _BITS)) + x)[:, None, None] + y[:, None] + z).flatten(0, 2)
    rows = torch.searchsorted(keys, wanted, out_int32=True)
    padded = torch.nn.functional.pad(keys, (0, 1), value=-1)  # a search may run off the end
    return rows.where(padded[rows] == wanted, -1)


def _field(coordinate: Tensor, axis: int, period: int) -> Tensor:
    return ((coordinate % period if period else coordinate) + _BIAS) << ((2 - axis) * _BITS)


@cached_jit(nogil=True)
def _walk(
    keys: NDArray,
    frame: NDArray,
    anchors: NDArray,
    rows: NDArray,
    periods: Shape,
    kernel: Shape,
    centred: bool,
    thread: int,
    threads: int,
) -> None:
    """Anchors come nearly in order, so each search starts where the last one ended."""
    taps, depth = len(rows), kernel[2]
    # In a centred kernel, opposite taps hold the same pairs, reversed.
    searched = taps // 2 + 1 if centred else taps
    for first in range(0, searched, depth):
        step_x = first // depth // kernel[1] - (kernel[0] - 1) // 2
        step_y = first // depth % kernel[1] - (kernel[1] - 1) // 2
        start = 0
        for query in range(thread * len(frame) // threads, (thread + 1) * len(frame) // threads):
            x, y = anchors[query, 0] + step_x, anchors[query, 1] + step_y
            column = column_key(frame[query], x, y, periods)
            lowest = anchors[query, 2] - (depth - 1) // 2
            row = start = seek(keys, column + biased(lowest, periods[2]), start)
            for tap in range(first, min(first + depth, searched)):
                wanted = column + biased(lowest + tap - first, periods[2])
                if periods[2]:
                    row = seek(keys, wanted, row)
                elif row == len(keys) or keys[row] >= wanted + depth:
                    break
                if row < len(keys) and keys[row] == wanted:
                    rows[tap, query] = row
                    if centred:
                        rows[taps - 1 - tap, row] = query
                    row += 1


@numba.njit(inline="always")
def column_key(frame: int, x: int, y: int, periods: Shape) -> int:
    """What a key is without its z."""
    return (((frame << _BITS) + biased(x, periods[0]) << _BITS) + biased(y, periods[1])) << _BITS


@numba.njit(inline="always")
def biased(coordinate: int, period: int) -> int:
    return (coordinate % period if period and not 0 <= coordinate < period else coordinate) + _BIAS


@numba.njit(inline="always")
def seek(keys: NDArray, wanted: int, near: int) -> int:
    """`searchsorted`, galloping out from a guess."""
    if (
        near + 4 <= len(keys)
        and (near == 0 or keys[near - 1] < wanted)
        and keys[near + 3] >= wanted
    ):
        return near + (keys[near] < wanted) + (keys[near + 1] < wanted) + (keys[near + 2] < wanted)
    low, high, stride = near, near, 4
    while low > 0 and keys[low - 1] >= wanted:
        low, high, stride = max(low - stride, 0), low, 2 * stride
    while high < len(keys) and keys[high] < wanted:
        low, high, stride = high + 1, min(high + stride, len(keys)), 2 * stride
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if keys[middle] < wanted else (low, middle)
    return low
