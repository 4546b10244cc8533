# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Trilinear sums of a table's rows, in one launch each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringvox.sparse.fused import ceil_div, launch, power_of_two


class Blend(torch.autograd.Function):
    """`sampling.sample`, from the (8, Q) `rows` of the corners around each position."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, rows: Tensor, position: Tensor, normalised: bool
    ) -> Tensor:
        ctx.save_for_backward(rows, position)
        ctx.shape, ctx.normalised = table.shape, normalised
        result = position.new_empty(len(position), table.shape[1])
        _launch(table.contiguous(), result, rows, position, normalised, backward=False)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        to_table = grad.new_zeros(ctx.shape)
        _launch(to_table, grad.contiguous(), *ctx.saved_tensors, ctx.normalised, backward=True)
        return to_table, None, None, None


def _launch(
    table: Tensor, samples: Tensor, rows: Tensor, position: Tensor, normalised: bool, backward: bool
) -> None:
    count, channels = samples.shape
    width = min(power_of_two(channels), 32)
    grid = ceil_div(count, 1024 // width), ceil_div(channels, width)
    launch(
        _blend, grid, table, samples, rows, position, count, *position.stride(),
        channels, 1024 // width, width, normalised, backward,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "query_step", "axis_step"])
def _blend(
    table, samples, rows, position, count, query_step, axis_step, C: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, NORMALISED: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    channel = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    own, asked = samples + query[:, None] * C + channel, (query < count)[:, None] & (channel < C)
    x = tl.load(position + query * query_step, query < count, 0.0)
    y = tl.load(position + query * query_step + axis_step, query < count, 0.0)
    z = tl.load(position + query * query_step + 2 * axis_step, query < count, 0.0)
    x, y, z = x - tl.floor(x), y - tl.floor(y), z - tl.floor(z)
    whole = tl.full((HEIGHT,), 0 if NORMALISED else 1, tl.float32)
    for corner in tl.static_range(8 if NORMALISED else 0):
        row = tl.load(rows + corner * count + query, query < count, 0)
        whole += tl.where(row >= 0, _share(x, y, z, corner), 0.0)
    scale = (1 / whole)[:, None]
    total = tl.load(own, asked, 0.0) * scale if BACKWARD else tl.zeros((HEIGHT, WIDTH), tl.float32)
    for corner in tl.static_range(8):
        row = tl.load(rows + corner * count + query, query < count, -1)[:, None]
        places, share = table + row.to(tl.int64) * C + channel, _share(x, y, z, corner)[:, None]
        if BACKWARD:
            tl.atomic_add(places, total * share, asked & (row >= 0), sem="relaxed")
        else:
            total += tl.load(places, asked & (row >= 0), 0.0) * share
    if not BACKWARD:
        tl.store(own, total * scale, asked)


@triton.jit
def _share(x, y, z, CORNER: tl.constexpr):
    return (
        (x if CORNER // 4 else 1 - x)
        * (y if CORNER // 2 % 2 else 1 - y)
        * (z if CORNER % 2 else 1 - z)
    )
