# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Builds kernel maps on a GPU, and lays them out for Triton's convolution."""

from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringvox.sparse.backends.triton_backend import ceil_div, launch, next_power_of_two
from ringvox.sparse.kernel_map import KEY_BITS, KernelMap, Shape

TILE = 128  # output rows that are convolved together
_BLOCK = 256  # rows in one program


def find_around(
    keys: Tensor, periods: Shape, frame: Tensor, anchors: Tensor, kernel: Shape
) -> Tensor:
    """Return the (taps, Q) rows of the voxels around `anchors`, like `kernel_map.find_around`."""
    rows = keys.new_empty((prod(kernel), len(frame)), dtype=torch.int32)
    grid = ceil_div(len(frame), _BLOCK), kernel[0] * kernel[1]
    tensors = keys, frame.contiguous(), anchors.contiguous(), rows
    sizes = len(keys), len(keys).bit_length(), len(frame)
    launch(_search, grid, *tensors, *sizes, *periods, *kernel, KEY_BITS, _BLOCK)
    return rows


@triton.jit(do_not_specialize=["count", "halvings", "queries", "period_x", "period_y", "period_z"])
def _search(
    keys, frame, anchors, rows, count, halvings, queries, period_x, period_y, period_z,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Look up one z column of the kernel for BLOCK anchors: a binary search, then a walk up."""
    query, column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    valid = query < queries
    x = tl.load(anchors + 3 * query, valid, 0) + column // Y - (X - 1) // 2
    y = tl.load(anchors + 3 * query + 1, valid, 0) + column % Y - (Y - 1) // 2
    z = tl.load(anchors + 3 * query + 2, valid, 0) - (Z - 1) // 2
    base = (tl.load(frame + query, valid, 0) << BITS) + _key_field(x, period_x, BITS)
    base = ((base << BITS) + _key_field(y, period_y, BITS)) << BITS
    row = tl.zeros((BLOCK,), tl.int32)
    for step in range(Z):
        wanted = base + _key_field(z + step, period_z, BITS)
        if (step == 0) | (period_z > 0):
            row = tl.zeros((BLOCK,), tl.int32)
            for halving in range(halvings):
                ahead = row + (1 << (halvings - 1 - halving))
                below = tl.load(keys + ahead - 1, ahead <= count, wanted) < wanted
                row = tl.where(below, ahead, row)
        found = tl.load(keys + row, row < count, -1) == wanted
        tap = (column * Z + step).to(tl.int64)
        tl.store(rows + tap * queries + query, tl.where(found, row, -1), valid)
        row += found.to(tl.int32)


@triton.jit
def _key_field(coordinate, period, BITS: tl.constexpr):
    """Wrap a coordinate by its period, and offset it to be non-negative, as a key stores it."""
    coordinate = coordinate.to(tl.int32)
    if period > 0:
        coordinate = (coordinate % period + period) % period
    return coordinate + (1 << (BITS - 1))


def tiles(kernel_map: KernelMap) -> Tensor:
    """Lay a kernel map out as (tiles, length) int32, in tiles of TILE output rows.

    Rows with the same occupied taps are sorted together, so that a tile can skip the other taps.
    A tile holds its TILE output rows; then TILE input rows for each tap that it uses; and, after
    room for all the taps, the number of taps that it uses and their indices. -1 marks no row.
    """
    sources = kernel_map.sources.contiguous()
    taps, rows = sources.shape
    patterns = sources.new_empty(rows, dtype=torch.int16 if taps < 16 else torch.int32)
    span = next_power_of_two(taps)
    launch(
        _tap_patterns,
        (ceil_div(rows, _BLOCK),),
        sources,
        patterns,
        rows,
        taps,
        min(span, 32),
        _BLOCK,
    )
    order = patterns.argsort(stable=True, descending=True)  # so that the longest tiles start first
    length = (taps + 1) * TILE + 16 * (taps // 16 + 1)  # a multiple of 16, for aligned loads
    laid_out = sources.new_empty(ceil_div(rows, TILE), length)
    launch(_fill_tile, (len(laid_out),), sources, order, laid_out, rows, length, taps, span, TILE)
    return laid_out


@triton.jit(do_not_specialize=["rows"])
def _tap_patterns(
    sources, patterns, rows, TAPS: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr
):
    """Write each row's sort key: a bit for each occupied tap, of the middle 31 taps at most.

    The rarest taps get the highest bits, since they gain most from being sorted together. Every
    program ranks the taps by the same sample of 128 rows.
    """
    index = tl.arange(0, SPAN)
    used: tl.constexpr = TAPS if TAPS < 31 else 31
    taps = sources + (index + (TAPS - used) // 2).to(tl.int64)[:, None] * rows
    valid = (index < used)[:, None]
    sample = tl.arange(0, 128).to(tl.int64) * rows // 128
    counts = tl.sum((tl.load(taps + sample[None, :], valid, 0) >= 0).to(tl.int32), 1) * SPAN + index
    rank = tl.sum(((counts[None, :] > counts[:, None]) & (index < used)[None, :]).to(tl.int32), 1)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(taps + row[None, :], valid & (row < rows)[None, :], -1) >= 0
    tl.store(patterns + row, tl.sum(found.to(tl.int32) << rank[:, None], 0), row < rows)


@triton.jit(do_not_specialize=["rows"])
def _fill_tile(
    sources, order, tiles, rows,
    LENGTH: tl.constexpr, TAPS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write one tile in the layout that `tiles` describes, from the output rows' sorted `order`."""
    tile, lane, tap = tl.program_id(0).to(tl.int64), tl.arange(0, TILE), tl.arange(0, SPAN)
    target = tl.load(order + tile * TILE + lane, tile * TILE + lane < rows, -1)
    offsets = tap.to(tl.int64)[:, None] * rows + target[None, :]
    source = tl.load(sources + offsets, (tap < TAPS)[:, None] & (target >= 0)[None, :], -1)
    active = tl.max(source, 1) >= 0
    slot, tile_at = tl.cumsum(active.to(tl.int32), 0), tiles + tile * LENGTH  # slots count from 1
    tl.store(tile_at + lane, target)
    tl.store(tile_at + slot[:, None] * TILE + lane[None, :], source, active[:, None])
    tl.store(tile_at + (TAPS + 1) * TILE, tl.max(slot, 0))
    tl.store(tile_at + (TAPS + 1) * TILE + slot, tap, active)


class PairList(NamedTuple):
    """A kernel map's pairs by tap, in buffers of full size, so the host never waits for a count."""

    inputs: Tensor  # (taps * V_out,) int32
    outputs: Tensor  # (taps * V_out,) int32
    ends: Tensor  # (taps,) int32: the position at which each tap's pairs end


def pair_list(kernel_map: KernelMap) -> PairList:
    sources = kernel_map.sources.contiguous()
    taps, rows = sources.shape
    ranks = (sources.view(-1) >= 0).cumsum(0, dtype=torch.int32)
    pairs = PairList(torch.empty_like(ranks), torch.empty_like(ranks), ranks.new_empty(taps))
    launch(
        _write_pairs, (ceil_div(rows, 4 * _BLOCK), taps), sources, ranks, *pairs, rows, 4 * _BLOCK
    )
    return pairs


@triton.jit(do_not_specialize=["rows"])
def _write_pairs(sources, ranks, inputs, outputs, ends, rows, BLOCK: tl.constexpr):
    """Copy BLOCK entries of one tap into a `PairList`, at the 1-based positions in `ranks`."""
    row, tap = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    source = tl.load(sources + tap * rows + row, row < rows, -1)
    rank = tl.load(ranks + tap * rows + row, row < rows, 0)
    tl.store(inputs + rank - 1, source, source >= 0)
    tl.store(outputs + rank - 1, row, source >= 0)
    tl.store(ends + tap + 0 * row, rank, row == rows - 1)
