# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Finding neighbouring voxels, and laying a kernel map out for the convolution's kernels."""

from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringvox.sparse.fused import ceil_div, launch, power_of_two
from ringvox.sparse.kernel_map import KernelMap

TILE = 128  # output rows that are convolved together
_BLOCK = 256


def find_around(
    keys: Tensor, periods: tuple, frame: Tensor, anchors: Tensor, kernel: tuple, bits: int
) -> Tensor:
    """As `keys.find_around`, for keys that have so many `bits` for each coordinate."""
    rows = keys.new_empty((prod(kernel), len(frame)), dtype=torch.int32)
    grid = ceil_div(len(frame), _BLOCK), kernel[0] * kernel[1]
    tensors = keys, frame.contiguous(), anchors.contiguous(), rows
    sizes = len(keys), len(keys).bit_length(), len(frame)
    launch(_search, grid, *tensors, *sizes, *periods, *kernel, bits, _BLOCK)
    return rows


@triton.jit(do_not_specialize=["count", "halvings", "queries", "period_x", "period_y", "period_z"])
def _search(
    keys, frame, anchors, rows, count, halvings, queries, period_x, period_y, period_z,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one column of the kernel: a binary search, and then a walk up it."""
    query, column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    asked = query < queries
    x = tl.load(anchors + 3 * query, asked, 0) + column // Y - (X - 1) // 2
    y = tl.load(anchors + 3 * query + 1, asked, 0) + column % Y - (Y - 1) // 2
    z = tl.load(anchors + 3 * query + 2, asked, 0) - (Z - 1) // 2
    base = (tl.load(frame + query, asked, 0) << BITS) + _biased(x, period_x, BITS)
    base = ((base << BITS) + _biased(y, period_y, BITS)) << BITS
    row = tl.zeros((BLOCK,), tl.int32)
    for step in range(Z):
        wanted = base + _biased(z + step, period_z, BITS)
        if (step == 0) | (period_z > 0):
            row = tl.zeros((BLOCK,), tl.int32)
            for halving in range(halvings):
                ahead = row + (1 << (halvings - 1 - halving))
                below = tl.load(keys + ahead - 1, ahead <= count, wanted) < wanted
                row = tl.where(below, ahead, row)
        found = tl.load(keys + row, row < count, -1) == wanted
        tap = (column * Z + step).to(tl.int64)
        tl.store(rows + tap * queries + query, tl.where(found, row, -1), asked)
        row += found.to(tl.int32)


@triton.jit
def _biased(coordinate, period, BITS: tl.constexpr):
    coordinate = coordinate.to(tl.int32)
    if period > 0:
        coordinate = (coordinate % period + period) % period
    return coordinate + (1 << (BITS - 1))


def tiles(kernel_map: KernelMap) -> Tensor:
    """(tiles, length) int32. Rows with the same taps go together, so that a tile can skip the rest.

    A tile lists its TILE output rows; then TILE input rows for each tap that it has; and, after
    room for all the taps, how many it has and which. A row of -1 is none.
    """
    sources, (taps, rows) = kernel_map.sources.contiguous(), kernel_map.sources.shape
    patterns = sources.new_empty(rows, dtype=torch.int16 if taps < 16 else torch.int32)
    span = power_of_two(taps)
    launch(
        _patterns, (ceil_div(rows, _BLOCK),), sources, patterns, rows, taps, min(span, 32), _BLOCK
    )
    order = patterns.argsort(stable=True, descending=True)  # so that the longest tiles start first
    laid_out = sources.new_empty(ceil_div(rows, TILE), (taps + 1) * TILE + 16 * (taps // 16 + 1))
    launch(
        _tile, (len(laid_out),), sources, order, laid_out, rows, laid_out.shape[1], taps, span, TILE
    )
    return laid_out


@triton.jit(do_not_specialize=["rows"])
def _patterns(sources, patterns, rows, TAPS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr):
    """A bit for each of a row's middle taps. The rarest are the highest, since they gain most from
    being kept together. Every program ranks them by the same sample of rows."""
    index = tl.arange(0, SPAN)
    used: tl.constexpr = TAPS if TAPS < 31 else 31
    taps = sources + (index + (TAPS - used) // 2).to(tl.int64)[:, None] * rows
    real = (index < used)[:, None]
    sample = tl.arange(0, 128).to(tl.int64) * rows // 128
    counts = tl.sum((tl.load(taps + sample[None, :], real, 0) >= 0).to(tl.int32), 1) * SPAN + index
    rank = tl.sum(((counts[None, :] > counts[:, None]) & (index < used)[None, :]).to(tl.int32), 1)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(taps + row[None, :], real & (row < rows)[None, :], -1) >= 0
    tl.store(patterns + row, tl.sum(found.to(tl.int32) << rank[:, None], 0), row < rows)


@triton.jit(do_not_specialize=["rows"])
def _tile(
    sources, order, tiles, rows,
    LENGTH: tl.constexpr, TAPS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    tile, lane, tap = tl.program_id(0).to(tl.int64), tl.arange(0, TILE), tl.arange(0, SPAN)
    target = tl.load(order + tile * TILE + lane, tile * TILE + lane < rows, -1)
    places = tap.to(tl.int64)[:, None] * rows + target[None, :]
    source = tl.load(sources + places, (tap < TAPS)[:, None] & (target >= 0)[None, :], -1)
    active = tl.max(source, 1) >= 0
    slot, own = tl.cumsum(active.to(tl.int32), 0), tiles + tile * LENGTH  # slots count from 1
    tl.store(own + lane, target)
    tl.store(own + slot[:, None] * TILE + lane[None, :], source, active[:, None])
    tl.store(own + (TAPS + 1) * TILE, tl.max(slot, 0))
    tl.store(own + (TAPS + 1) * TILE + slot, tap, active)


class PairList(NamedTuple):
    """As `Pairs`, but with room for all that there might be, so that the host need not count."""

    inputs: Tensor  # (taps * V_out,) int32
    outputs: Tensor
    ends: Tensor  # (taps,) int32: of each tap's pairs


def pair_list(kernel_map: KernelMap) -> PairList:
    sources, (taps, rows) = kernel_map.sources.contiguous(), kernel_map.sources.shape
    ranks = (sources.view(-1) >= 0).cumsum(0, dtype=torch.int32)
    pairs = PairList(torch.empty_like(ranks), torch.empty_like(ranks), ranks.new_empty(taps))
    launch(_list, (ceil_div(rows, 4 * _BLOCK), taps), sources, ranks, *pairs, rows, 4 * _BLOCK)
    return pairs


@triton.jit(do_not_specialize=["rows"])
def _list(sources, ranks, inputs, outputs, ends, rows, BLOCK: tl.constexpr):
    row, tap = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    source = tl.load(sources + tap * rows + row, row < rows, -1)
    rank = tl.load(ranks + tap * rows + row, row < rows, 0)
    tl.store(inputs + rank - 1, source, source >= 0)
    tl.store(outputs + rank - 1, row, source >= 0)
    tl.store(ends + tap + 0 * row, rank, row == rows - 1)
