# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Weighted sums of a table's rows, in one launch each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringvox.sparse.fused import ceil_div, launch, power_of_two


class Blend(torch.autograd.Function):
    """(Q, C) = sum over k of weights[k, q] * table[rows[k, q]], skipping rows of -1."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.shape, result = table.shape, weights.new_empty(rows.shape[1], table.shape[1])
        _launch(table.contiguous(), result, rows, weights, backward=False)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        to_table = grad.new_zeros(ctx.shape)
        _launch(to_table, grad.contiguous(), *ctx.saved_tensors, backward=True)
        return to_table, None, None


def _launch(table: Tensor, blended: Tensor, rows: Tensor, weights: Tensor, backward: bool) -> None:
    (corners, count), channels = rows.shape, table.shape[1]
    width = min(power_of_two(channels), 32)
    grid = ceil_div(count, 1024 // width), ceil_div(channels, width)
    launch(
        _blend, grid, table, blended, rows, weights, count,
        corners, channels, 1024 // width, width, backward,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _blend(
    table, blended, rows, weights, count,
    CORNERS: tl.constexpr, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    channel = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    own, asked = blended + query[:, None] * C + channel, (query < count)[:, None] & (channel < C)
    total = tl.load(own, asked, 0.0) if BACKWARD else tl.zeros((HEIGHT, WIDTH), tl.float32)
    for corner in tl.static_range(CORNERS):
        row = tl.load(rows + corner * count + query, query < count, -1)
        share = tl.load(weights + corner * count + query, row >= 0, 0.0)
        places, found = table + row.to(tl.int64)[:, None] * C + channel, asked & (row >= 0)[:, None]
        if BACKWARD:
            tl.atomic_add(places, total * share[:, None], found, sem="relaxed")
        else:
            total += tl.load(places, found, 0.0) * share[:, None]
    if not BACKWARD:
        tl.store(own, total, asked)
