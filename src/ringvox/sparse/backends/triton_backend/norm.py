# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Training-mode batch norm in Triton, with one pass over the rows for each of its four steps.

The steps take and return the same as the functions of the same names in `torch_backend`.
In the kernels, `count` is the number of rows, and `real` points to the number without padding.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ringvox.sparse.backends import Epilogue
from ringvox.sparse.backends.triton_backend import ceil_div, launch, next_power_of_two

_SUM_PROGRAMS = 528  # the most that compute a sum: four per multiprocessor of an H100
_WRITE_PROGRAMS = 8 * _SUM_PROGRAMS  # the most that write rows
_VALUES = 2048  # rows times channels in one step of a program
_MAX_CHANNELS = 128  # in one program


def moments(rows: Tensor, centre: Tensor, count: Tensor | None) -> Tensor:
    """Return the (4, C) float32 sums from which a batch norm gets its mean and variance."""
    grid, sizes = _plan(rows.shape, _SUM_PROGRAMS)
    parts = rows.new_empty(grid[1], 4, rows.shape[1], dtype=torch.float32)
    launch(_moments, grid, rows, centre, parts, count, *sizes)
    return parts.sum(0)


def normalise_by(
    rows: Tensor,
    sums: Tensor,
    epilogue: Epilogue,
    momentum: float,
    batches: Tensor,
    count: Tensor | None,
) -> Tensor:
    """Apply the epilogue with the batch statistics in `sums`, and update the running ones."""
    grid, sizes = _plan(rows.shape, _WRITE_PROGRAMS)
    result = torch.empty_like(rows)
    launch(_normalise, grid, rows, result, sums, batches, momentum, *epilogue, count, *sizes)
    return result


def gradient_sums(
    grad: Tensor, rows: Tensor, sums: Tensor, epilogue: Epilogue, ranks: int, count: Tensor | None
) -> Tensor:
    """Return (2, C): this rank's gradients of a batch norm's bias and scale, divided by `ranks`."""
    grid, sizes = _plan(rows.shape, _SUM_PROGRAMS)
    parts = sums.new_empty(grid[1], 2, rows.shape[1])
    launch(
        _backward, grid,
        grad, rows, sums, parts, None, None, float(ranks), *epilogue, count, *sizes,
    )  # fmt: skip
    return parts.sum(0)


def input_gradients(
    grad: Tensor,
    rows: Tensor,
    sums: Tensor,
    epilogue: Epilogue,
    ranks: int,
    count: Tensor | None,
    totals: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of a batch norm's rows and residual, from all ranks' `gradient_sums`."""
    grid, sizes = _plan(rows.shape, _WRITE_PROGRAMS)
    rows_grad = torch.empty_like(rows)
    residual_grad = None if epilogue.residual is None else torch.empty_like(epilogue.residual)
    launch(
        _backward, grid,
        grad, rows, sums, totals, rows_grad, residual_grad, float(ranks), *epilogue,
        count, *sizes,
    )  # fmt: skip
    return rows_grad, residual_grad


@lru_cache(maxsize=256)  # a level's layers ask again and again
def _plan(shape: tuple[int, int], programs: int) -> tuple[tuple[int, int], tuple[int, ...]]:
    """Return a launch grid of about `programs` at most, and the kernels' last four arguments."""
    rows, channels = shape
    width = min(next_power_of_two(channels), _MAX_CHANNELS)
    height = _VALUES // width
    across = ceil_div(channels, width)
    grid = across, min(ceil_div(rows, 4 * height), ceil_div(programs, across))
    return grid, (rows, channels, height, width)


@triton.jit(do_not_specialize=["count"])
def _moments(
    rows, centres, parts, real, count, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    """Write one program's part of the four sums, for WIDTH channels and a split of the rows."""
    channel, split = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(1)
    if real is not None:
        count = tl.load(real)
    centre = tl.load(centres + channel, channel < C, 0.0).to(tl.float32)
    total, squares = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(split * HEIGHT, count, tl.num_programs(1) * HEIGHT):
        offsets, inside = _offsets(first, count, channel, C, HEIGHT)
        x = tl.where(inside, tl.load(rows + offsets, inside, 0.0) - centre[None, :], 0.0)
        total += x
        squares += x * x
    part = parts + split * 4 * C + channel
    tl.store(part, tl.sum(total, 0), channel < C)
    tl.store(part + C, tl.sum(squares, 0), channel < C)
    counted = tl.where(split == 0, count, 0).to(tl.float32)
    tl.store(part + 2 * C, counted, channel < C)
    tl.store(part + 3 * C, counted * centre, channel < C)


@triton.jit(do_not_specialize=["count"])
def _normalise(
    rows, result, sums, batches, momentum,
    bias, scale, running_mean, running_variance, eps, residual, RELU: tl.constexpr,  # an `Epilogue`
    real, count, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Normalise a split of the rows. The first split also updates the running statistics."""
    channel, split = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(1)
    valid = channel < C
    mean, variance, all_rows = _statistics(sums, channel, C)
    factor = tl.load(scale + channel, valid, 0.0) * tl.rsqrt(variance + eps)
    shift = tl.load(bias + channel, valid, 0.0)
    for first in range(split * HEIGHT, count, tl.num_programs(1) * HEIGHT):
        offsets, inside = _offsets(first, count, channel, C, HEIGHT)
        centred = tl.load(rows + offsets, inside, 0.0) - mean[None, :]
        y = centred * factor[None, :] + shift[None, :]
        if residual is not None:
            y += tl.load(residual + offsets, inside, 0.0)
        if RELU:
            y = tl.where(y < 0, 0.0, y)  # unlike tl.maximum, this keeps a NaN
        if real is not None:
            y = tl.where(_is_real(first, real, HEIGHT), y, 0.0)
        tl.store(result + offsets, y, inside)
    if split == 0:
        unbiased, update = variance * all_rows / tl.maximum(all_rows - 1, 1), valid & (all_rows > 1)
        old_mean = tl.load(running_mean + channel, valid)
        old_variance = tl.load(running_variance + channel, valid)
        tl.debug_barrier()  # several threads may hold one channel
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), update)
        tl.store(
            running_variance + channel, old_variance + momentum * (unbiased - old_variance), update
        )
        if tl.program_id(0) == 0:
            tl.store(batches, tl.load(batches) + 1)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad, rows, sums, totals, rows_grad, residual_grad, ranks,
    bias, scale, running_mean, running_variance, eps, residual, RELU: tl.constexpr,  # an `Epilogue`
    real, count, C: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Compute either backward step of a batch norm, for WIDTH channels and a split of the rows.

    Without `rows_grad`, it writes its part of the parameters' gradients to `totals`. With it, it
    reads the summed `totals`, and writes the gradients of the rows and the residual.
    """
    channel, split = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.program_id(1)
    valid = channel < C
    mean, variance, all_rows = _statistics(sums, channel, C)
    inverse_std = tl.rsqrt(variance + eps)
    factor, shift = (
        tl.load(scale + channel, valid, 0.0) * inverse_std,
        tl.load(bias + channel, valid, 0.0),
    )
    if rows_grad is None:
        total, moment = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    else:
        mean_grad = tl.load(totals + channel, valid, 0.0) * ranks / all_rows
        slope = tl.load(totals + C + channel, valid, 0.0) * ranks / all_rows * inverse_std
    for first in range(split * HEIGHT, count, tl.num_programs(1) * HEIGHT):
        offsets, inside = _offsets(first, count, channel, C, HEIGHT)
        centred = tl.load(rows + offsets, inside, 0.0) - mean[None, :]
        dy = tl.load(grad + offsets, inside, 0.0).to(tl.float32)
        if RELU:
            y = centred * factor[None, :] + shift[None, :]
            if residual is not None:
                y += tl.load(residual + offsets, inside, 0.0)
            dy = tl.where(y > 0, dy, 0.0)
        if real is not None:
            dy = tl.where(_is_real(first, real, HEIGHT), dy, 0.0)
        if rows_grad is None:
            total += dy
            moment += dy * centred
        else:
            dx = (dy - mean_grad[None, :] - centred * slope[None, :]) * factor[None, :]
            if real is not None:
                dx = tl.where(_is_real(first, real, HEIGHT), dx, 0.0)
            tl.store(rows_grad + offsets, dx, inside)
            if residual is not None:
                tl.store(residual_grad + offsets, dy, inside)
    if rows_grad is None:
        tl.store(totals + split * 2 * C + channel, tl.sum(total, 0) / ranks, valid)
        tl.store(
            totals + split * 2 * C + C + channel, tl.sum(moment, 0) * inverse_std / ranks, valid
        )


@triton.jit
def _offsets(first, count, channel, C: tl.constexpr, HEIGHT: tl.constexpr):
    """Return the offsets of HEIGHT rows from `first`, and a mask of those inside the tensor."""
    row = first + tl.arange(0, HEIGHT)
    inside = (row < count)[:, None] & (channel < C)[None, :]
    return row.to(tl.int64)[:, None] * C + channel[None, :], inside


@triton.jit
def _is_real(first, real, HEIGHT: tl.constexpr):
    """Return a mask of the HEIGHT rows from `first` that are not padding."""
    return (first + tl.arange(0, HEIGHT) < tl.load(real))[:, None]


@triton.jit
def _statistics(sums, channel, C: tl.constexpr):
    """Turn the four sums into the channels' mean, biased variance and number of rows."""
    count = tl.maximum(tl.load(sums + 2 * C + channel, channel < C, 1.0), 1.0)
    offset = tl.load(sums + channel, channel < C, 0.0) / count
    variance = tl.load(sums + C + channel, channel < C, 0.0) / count - offset * offset
    mean = offset + tl.load(sums + 3 * C + channel, channel < C, 0.0) / count
    return mean, tl.where(variance < 0, 0.0, variance), count
