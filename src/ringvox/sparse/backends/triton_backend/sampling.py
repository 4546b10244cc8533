# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Trilinear interpolation of sparse features, in one launch forward and one backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringvox.sparse.backends.triton_backend import ceil_div, launch, next_power_of_two

_VALUES = 1024  # queries times channels in one program
_MAX_CHANNELS = 32  # in one program


class Interpolate(torch.autograd.Function):
    """Trilinear samples of a (V, C) table, with the arguments of `torch_backend.interpolate`."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, corners: Tensor, position: Tensor, normalised: bool
    ) -> Tensor:
        ctx.save_for_backward(corners, position)
        ctx.shape = table.shape
        ctx.normalised = normalised
        result = position.new_empty(len(position), table.shape[1])
        _launch(table.contiguous(), result, corners, position, normalised, backward=False)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        table_grad = grad.new_zeros(ctx.shape)
        _launch(table_grad, grad.contiguous(), *ctx.saved_tensors, ctx.normalised, backward=True)
        return table_grad, None, None, None


def _launch(
    table: Tensor, samples: Tensor, rows: Tensor, position: Tensor, normalised: bool, backward: bool
) -> None:
    count, channels = samples.shape
    width = min(next_power_of_two(channels), _MAX_CHANNELS)
    height = _VALUES // width
    launch(
        _interpolate, (ceil_div(count, height), ceil_div(channels, width)),
        table, samples, rows, position, count, *position.stride(),
        channels, height, width, normalised, backward,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "query_step", "axis_step"])
def _interpolate(
    table, samples, rows, position, count, query_step, axis_step, C: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, NORMALISED: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Write HEIGHT samples of WIDTH channels, or with BACKWARD add their gradients to `table`."""
    query = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    channel = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    sample_at, valid = (
        samples + query[:, None] * C + channel,
        (query < count)[:, None] & (channel < C),
    )
    x = tl.load(position + query * query_step, query < count, 0.0)
    y = tl.load(position + query * query_step + axis_step, query < count, 0.0)
    z = tl.load(position + query * query_step + 2 * axis_step, query < count, 0.0)
    x, y, z = x - tl.floor(x), y - tl.floor(y), z - tl.floor(z)
    weight_sum = tl.full((HEIGHT,), 0 if NORMALISED else 1, tl.float32)
    for corner in tl.static_range(8 if NORMALISED else 0):
        row = tl.load(rows + corner * count + query, query < count, 0)
        weight_sum += tl.where(row >= 0, _corner_weight(x, y, z, corner), 0.0)
    scale = (1 / weight_sum)[:, None]
    total = (
        tl.load(sample_at, valid, 0.0) * scale
        if BACKWARD
        else tl.zeros((HEIGHT, WIDTH), tl.float32)
    )
    for corner in tl.static_range(8):
        row = tl.load(rows + corner * count + query, query < count, -1)[:, None]
        row_at, weight = (
            table + row.to(tl.int64) * C + channel,
            _corner_weight(x, y, z, corner)[:, None],
        )
        if BACKWARD:
            tl.atomic_add(row_at, total * weight, valid & (row >= 0), sem="relaxed")
        else:
            total += tl.load(row_at, valid & (row >= 0), 0.0) * weight
    if not BACKWARD:
        tl.store(sample_at, total * scale, valid)


@triton.jit
def _corner_weight(x, y, z, CORNER: tl.constexpr):
    """Return the trilinear weight of corner 0-7, from a position's fractional coordinates."""
    return (
        (x if CORNER // 4 else 1 - x)
        * (y if CORNER // 2 % 2 else 1 - y)
        * (z if CORNER % 2 else 1 - z)
    )
