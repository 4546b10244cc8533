# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201
"""The two Triton kernels. The number of rows is their only size that is not compiled in.

Output rows come in tiles of TILE, in the `order` that sorts them by which taps they have.
`sources` is (TAPS, rows) in that order, and `active` (tiles, TAPS) says which taps a tile has.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def convolve_tiles(
    features,  # (V_in, C_IN)
    weight,  # (TAPS, C_IN, C_OUT)
    result,  # (rows, C_OUT)
    sources,
    order,
    active,
    rows,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    TILE: tl.constexpr,
    INS: tl.constexpr,
    OUTS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program makes OUTS channels of one tile."""
    tile = tl.program_id(0).to(tl.int64)
    row, outs = tile * TILE + tl.arange(0, TILE), tl.program_id(1) * OUTS + tl.arange(0, OUTS)
    total = tl.full((TILE, OUTS), 0, tl.float32)
    for tap in range(TAPS):
        if tl.load(active + tile * TAPS + tap) != 0:
            source = tl.load(sources + tap * rows.to(tl.int64) + row, row < rows, -1).to(tl.int64)
            for first in range(0, C_IN, INS):
                ins = first + tl.arange(0, INS)
                present = (source >= 0)[:, None] & (ins < C_IN)[None, :]
                gathered = tl.load(features + source[:, None] * C_IN + ins[None, :], present, 0.0)
                places = (tap * C_IN + ins[:, None]) * C_OUT + outs[None, :]
                part = tl.load(
                    weight + places, (ins < C_IN)[:, None] & (outs < C_OUT)[None, :], 0.0
                )
                total = tl.dot(gathered, part, total, input_precision=PRECISION)
    target = tl.load(order + row, row < rows, 0)
    wanted = (row < rows)[:, None] & (outs < C_OUT)[None, :]
    tl.store(result + target[:, None] * C_OUT + outs[None, :], total, wanted)


@triton.jit(do_not_specialize=["rows"])
def correlate_tiles(
    features,  # (V_in, C_IN)
    grad,  # (rows, C_OUT)
    result,  # (shares, TAPS, C_IN, C_OUT) float32, to be summed, which needs no atomics
    sources,
    order,
    active,
    rows,
    TAPS: tl.constexpr,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    TILE: tl.constexpr,
    INS: tl.constexpr,
    OUTS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program makes INS x OUTS of one tap's gradient, from its share of the tiles."""
    patch, tap, share = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    across: tl.constexpr = (C_OUT + OUTS - 1) // OUTS
    ins, outs = (
        patch // across * INS + tl.arange(0, INS),
        patch % across * OUTS + tl.arange(0, OUTS),
    )
    total = tl.full((INS, OUTS), 0, tl.float32)
    tile = share.to(tl.int64)
    while tile * TILE < rows:
        if tl.load(active + tile * TAPS + tap) != 0:
            row = tile * TILE + tl.arange(0, TILE)
            source = tl.load(sources + tap * rows.to(tl.int64) + row, row < rows, -1).to(tl.int64)
            target, paired = tl.load(order + row, row < rows, 0), (source >= 0)[:, None]
            places = source[:, None] * C_IN + ins[None, :]
            gathered = tl.load(features + places, paired & (ins < C_IN)[None, :], 0.0)
            places = target[:, None] * C_OUT + outs[None, :]
            partners = tl.load(grad + places, paired & (outs < C_OUT)[None, :], 0.0)
            total = tl.dot(tl.trans(gathered), partners, total, input_precision=PRECISION)
        tile += tl.num_programs(2)
    cells = ((share * TAPS + tap) * C_IN + ins[:, None]) * C_OUT + outs[None, :]
    tl.store(result + cells, total, (ins < C_IN)[:, None] & (outs < C_OUT)[None, :])
