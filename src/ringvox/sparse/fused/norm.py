# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The four steps of `sparse.torch_norm`, each in one pass over the rows."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringvox.sparse.autograd import Epilogue
from ringvox.sparse.fused import ceil_div, launch, power_of_two

_PROGRAMS = 528  # the most that share a sum; four for each multiprocessor of an H100


def moments(rows: Tensor, centre: Tensor) -> Tensor:
    grid, sizes = _plan(rows, _PROGRAMS)
    parts = rows.new_empty(grid[1], 4, rows.shape[1], dtype=torch.float32)
    launch(_moments, grid, rows, centre, parts, len(rows), *sizes)
    return parts.sum(0)


def normalise_by(
    rows: Tensor, sums: Tensor, steps: Epilogue, momentum: float, batches: Tensor
) -> Tensor:
    (grid, sizes), result = _plan(rows, 8 * _PROGRAMS), torch.empty_like(rows)
    launch(_normalise, grid, rows, result, sums, batches, momentum, *steps, len(rows), *sizes)
    return result


def gradient_sums(grad: Tensor, rows: Tensor, sums: Tensor, steps: Epilogue, ranks: int) -> Tensor:
    grid, sizes = _plan(rows, _PROGRAMS)
    parts = sums.new_empty(grid[1], 2, rows.shape[1])
    launch(
        _backward,
        grid,
        grad,
        rows,
        sums,
        parts,
        None,
        None,
        float(ranks),
        *steps,
        len(rows),
        *sizes,
    )
    return parts.sum(0)


def input_gradients(
    grad: Tensor, rows: Tensor, sums: Tensor, steps: Epilogue, ranks: int, totals: Tensor
) -> tuple[Tensor, Tensor | None]:
    (grid, sizes), residual = _plan(rows, 8 * _PROGRAMS), steps.residual
    results = torch.empty_like(rows), None if residual is None else torch.empty_like(residual)
    launch(
        _backward, grid, grad, rows, sums, totals, *results, float(ranks), *steps, len(rows), *sizes
    )
    return results


def _plan(rows: Tensor, programs: int) -> tuple[tuple[int, int], tuple[int, int, int]]:
    sizes = channels, height, width = _block(rows.shape[1])
    across = ceil_div(channels, width)
    return (across, min(ceil_div(len(rows), 4 * height), ceil_div(programs, across))), sizes


@cache
def _block(channels: int) -> tuple[int, int, int]:
    width = min(power_of_two(channels), 128)
    return channels, 2048 // width, width


@triton.jit(do_not_specialize=["count"])
def _moments(
    rows, centres, parts, count, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    channel, share = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(1)
    centre = tl.load(centres + channel, channel < C, 0.0).to(tl.float32)
    total, squares = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(share * HEIGHT, count, tl.num_programs(1) * HEIGHT):
        places, inside = _places(first, count, channel, C, HEIGHT)
        x = tl.where(inside, tl.load(rows + places, inside, 0.0) - centre[None, :], 0.0)
        total += x
        squares += x * x
    own = parts + share * 4 * C + channel
    tl.store(own, tl.sum(total, 0), channel < C)
    tl.store(own + C, tl.sum(squares, 0), channel < C)
    counted = tl.where(share == 0, count, 0).to(tl.float32)
    tl.store(own + 2 * C, counted, channel < C)
    tl.store(own + 3 * C, counted * centre, channel < C)


@triton.jit(do_not_specialize=["count"])
def _normalise(
    rows, result, sums, batches, momentum,
    bias, gain, running_mean, running_variance, eps, residual, RELU: tl.constexpr,  # an `Epilogue`
    count, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    channel, share = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(1)
    real = channel < C
    mean, variance, everyone = _statistics(sums, channel, C)
    scale = tl.load(gain + channel, real, 0.0) * tl.rsqrt(variance + eps)
    shift = tl.load(bias + channel, real, 0.0)
    for first in range(share * HEIGHT, count, tl.num_programs(1) * HEIGHT):
        places, inside = _places(first, count, channel, C, HEIGHT)
        y = (tl.load(rows + places, inside, 0.0) - mean[None, :]) * scale[None, :] + shift[None, :]
        if residual is not None:
            y += tl.load(residual + places, inside, 0.0)
        if RELU:
            y = tl.where(y < 0, 0.0, y)  # which keeps a NaN
        tl.store(result + places, y, inside)
    if share == 0:
        unbiased, moves = variance * everyone / tl.maximum(everyone - 1, 1), real & (everyone > 1)
        old_mean = tl.load(running_mean + channel, real)
        old_variance = tl.load(running_variance + channel, real)
        tl.debug_barrier()  # several threads may hold one channel
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), moves)
        tl.store(
            running_variance + channel, old_variance + momentum * (unbiased - old_variance), moves
        )
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad, rows, sums, totals, to_rows, to_residual, ranks,
    bias, gain, running_mean, running_variance, eps, residual, RELU: tl.constexpr,  # an `Epilogue`
    count, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Without `to_rows`, it writes each program's part of the `totals`. With it, it reads those."""
    channel, share = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(1)
    real = channel < C
    mean, variance, everyone = _statistics(sums, channel, C)
    inverse = tl.rsqrt(variance + eps)
    scale, shift = tl.load(gain + channel, real, 0.0) * inverse, tl.load(bias + channel, real, 0.0)
    if to_rows is None:
        total, moment = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    else:
        level = tl.load(totals + channel, real, 0.0) * ranks / everyone
        slope = tl.load(totals + C + channel, real, 0.0) * ranks / everyone * inverse
    for first in range(share * HEIGHT, count, tl.num_programs(1) * HEIGHT):
        places, inside = _places(first, count, channel, C, HEIGHT)
        centred = tl.load(rows + places, inside, 0.0) - mean[None, :]
        passed = tl.load(grad + places, inside, 0.0).to(tl.float32)
        if RELU:
            y = centred * scale[None, :] + shift[None, :]
            if residual is not None:
                y += tl.load(residual + places, inside, 0.0)
            passed = tl.where(y > 0, passed, 0.0)
        if to_rows is None:
            total += passed
            moment += passed * centred
        else:
            slopes = (passed - level[None, :] - centred * slope[None, :]) * scale[None, :]
            tl.store(to_rows + places, slopes, inside)
            if residual is not None:
                tl.store(to_residual + places, passed, inside)
    if to_rows is None:
        tl.store(totals + share * 2 * C + channel, tl.sum(total, 0) / ranks, real)
        tl.store(totals + share * 2 * C + C + channel, tl.sum(moment, 0) * inverse / ranks, real)


@triton.jit
def _places(first, count, channel, C: tl.constexpr, HEIGHT: tl.constexpr):
    row = first + tl.arange(0, HEIGHT)
    inside = (row < count)[:, None] & (channel < C)[None, :]
    return row.to(tl.int64)[:, None] * C + channel[None, :], inside


@triton.jit
def _statistics(sums, channel, C: tl.constexpr):
    count = tl.load(sums + 2 * C + channel, channel < C, 1.0)
    offset = tl.load(sums + channel, channel < C, 0.0) / count
    variance = tl.load(sums + C + channel, channel < C, 0.0) / count - offset * offset
    mean = offset + tl.load(sums + 3 * C + channel, channel < C, 0.0) / count
    return mean, tl.where(variance < 0, 0.0, variance), count
