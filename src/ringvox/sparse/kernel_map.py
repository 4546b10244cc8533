"""Kernel maps, and the search among sorted voxel keys that builds them.

A kernel map says which input voxel lies under each tap (offset) of a kernel, for each output voxel.
A key packs a voxel's frame, x, y and z into one int64, so that keys sort in that order.
"""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar

import numba
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import constant, in_threads
from ringvox.jit import cached_jit

Shape = tuple[int, int, int]
Layout = TypeVar("Layout")

KEY_BITS = 18  # for each coordinate, which leaves 9 for the frame; see structures.MAX_FRAMES
_BIAS = 1 << (KEY_BITS - 1)  # added to a coordinate, so that its field is not negative
_ORIGIN = sum(_BIAS << axis * KEY_BITS for axis in range(3))  # the first frame's (0, 0, 0)
_LIMIT = _BIAS - 64  # the largest coordinate, with a margin for a kernel's offsets
QUERIES_PER_THREAD = 1024  # the fewest that are worth a CPU thread


class Pairs(NamedTuple):
    """A kernel map as a list of P (input row, output row) pairs, sorted by tap and output row."""

    inputs: Tensor  # (P,) int32
    outputs: Tensor  # (P,) int32
    counts: list[int]  # the number of pairs of each tap


class KernelMap:
    """The table that connects a sparse convolution's input rows to its output rows.

    Args:
        sources: (taps, V_out) int32: the input row under each tap of each output row, or -1 where
            that voxel is empty. Taps are in C order over the kernel's three axes.
        num_inputs: The number of input rows.
        centred: True if inputs and outputs are the same voxels and the kernel's sizes are odd, so
            that the middle tap pairs each row with itself.
    """

    def __init__(self, sources: Tensor, num_inputs: int, centred: bool) -> None:
        self.sources = sources
        self.centred = centred
        self.num_inputs = num_inputs
        self.num_outputs = sources.shape[1]
        self._layouts: dict[Callable, Any] = {}

    @cached_property
    def pairs(self) -> Pairs:
        """The map's occupied entries as a list."""
        sources = self.sources.flatten()  # a CPU finds and reads entries faster along one axis
        found = (sources >= 0).nonzero()[:, 0]
        tap_edges = torch.arange(len(self.sources) + 1, device=found.device) * self.num_outputs
        counts = torch.searchsorted(found, tap_edges).diff().tolist()
        return Pairs(sources[found], (found % self.num_outputs).int(), counts)

    @cached_property
    def transposed(self) -> "KernelMap":
        """The map with inputs and outputs swapped, as a transposed convolution needs."""
        # A source of -1 is written to a spare first column.
        targets = self.sources.new_full((len(self.sources), 1 + self.num_inputs), -1)
        rows = torch.arange(self.num_outputs, dtype=torch.int32, device=self.sources.device)
        targets.scatter_(1, self.sources.long() + 1, rows.expand_as(self.sources))
        return KernelMap(targets[:, 1:].contiguous(), self.num_outputs, self.centred)

    def layout(self, arrange: Callable[["KernelMap"], Layout]) -> Layout:
        """Return `arrange(self)`, a back end's own form of this map, computing it only once."""
        if arrange not in self._layouts:
            self._layouts[arrange] = arrange(self)
        return self._layouts[arrange]

    def adjoint(self, weight: Tensor) -> tuple[Tensor, "KernelMap"]:
        """Return the weight and map that convolve an output's gradient into the input's."""
        if weight.dim() == 3:
            weight = weight.mT
        if self.centred:  # such a map is its own transpose, with its taps reversed
            return weight.flip(0), self
        return weight, self.transposed


def within_limits(coords: Tensor) -> Tensor:
    """Clamp integer coordinates to those that a key can hold."""
    return coords.clamp(-_LIMIT, _LIMIT)


def pack(frame: Tensor, coords: Tensor, periods: Shape) -> Tensor:
    """Pack (...) frames and (..., 3) coordinates into (...) keys. An axis with a period wraps."""
    keys = frame
    for values, period in zip(within_limits(coords).unbind(-1), periods, strict=True):
        keys = torch.add(values % period if period else values, keys, alpha=1 << KEY_BITS)
    return keys.add_(_ORIGIN)


def origin_key(frame: int) -> int:
    """Return the key of the voxel (0, 0, 0) of a frame."""
    return (frame << 3 * KEY_BITS) + _ORIGIN


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack (N,) keys into (N,) frames and (N, 3) coordinates."""
    fields = keys[:, None] >> constant((2 * KEY_BITS, KEY_BITS, 0), keys)
    return keys >> (3 * KEY_BITS), fields.bitwise_and_((1 << KEY_BITS) - 1).sub_(_BIAS)


def find_around(
    keys: Tensor, periods: Shape, frame: Tensor, anchors: Tensor, kernel: Shape
) -> Tensor:
    """Look up the voxels in a kernel's window around (Q, 3) `anchors`, in plain PyTorch.

    Returns (taps, Q) int32: the index in the sorted `keys` of the voxel at
    `anchor + tap - (kernel - 1) // 2` in the anchor's `frame`, or -1 where there is none.
    """
    fields = []
    for axis, (size, period) in enumerate(zip(kernel, periods, strict=True)):
        offsets = torch.arange(size, device=keys.device)[:, None] - (size - 1) // 2
        coordinate = anchors[:, axis] + offsets
        if period:
            coordinate = coordinate % period
        fields.append((coordinate + _BIAS) << ((2 - axis) * KEY_BITS))
    x, y, z = fields
    wanted = (((frame << (3 * KEY_BITS)) + x)[:, None, None] + y[:, None] + z).flatten(0, 2)
    rows = torch.searchsorted(keys, wanted, out_int32=True)
    padded = torch.nn.functional.pad(keys, (0, 1), value=-1)  # a search may run off the end
    return rows.where(padded[rows] == wanted, -1)


def find_around_on_cpu(
    keys: Tensor, periods: Shape, frame: Tensor, anchors: Tensor, kernel: Shape, centred: bool
) -> Tensor:
    """Compute `find_around` in a numba loop, in which each search starts where the last ended.

    `centred` promises that the anchors are the keys' own voxels and the kernel's sizes are odd,
    so that only half of the taps need a search.
    """
    rows = keys.new_full((prod(kernel), len(frame)), -1, dtype=torch.int32)
    arrays = [part.contiguous().numpy() for part in (keys, frame, anchors, rows)]
    in_threads(_walk_keys, *arrays, periods, kernel, centred, most=len(frame) // QUERIES_PER_THREAD)
    return rows


@cached_jit(nogil=True)
def _walk_keys(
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
    """Fill this thread's part of the (taps, Q) `rows`, one z column of the kernel at a time."""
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
            row = start = search_near(keys, column + key_field(lowest, periods[2]), start)
            for tap in range(first, min(first + depth, searched)):
                wanted = column + key_field(lowest + tap - first, periods[2])
                if periods[2]:
                    row = search_near(keys, wanted, row)
                elif row == len(keys) or keys[row] >= wanted + depth:
                    break
                if row < len(keys) and keys[row] == wanted:
                    rows[tap, query] = row
                    if centred:
                        rows[taps - 1 - tap, row] = query
                    row += 1


@numba.njit(inline="always")
def column_key(frame: int, x: int, y: int, periods: Shape) -> int:
    """Pack a frame, x and y into the lowest key of that vertical column of voxels."""
    return (
        ((frame << KEY_BITS) + key_field(x, periods[0]) << KEY_BITS) + key_field(y, periods[1])
    ) << KEY_BITS


@numba.njit(inline="always")
def key_field(coordinate: int, period: int) -> int:
    """Wrap a coordinate by its period, and offset it to be non-negative, as a key stores it."""
    return (coordinate % period if period and not 0 <= coordinate < period else coordinate) + _BIAS


@numba.njit(inline="always")
def search_near(keys: NDArray, wanted: int, near: int) -> int:
    """Return `searchsorted(keys, wanted)`, by an exponential search from the index `near`."""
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
