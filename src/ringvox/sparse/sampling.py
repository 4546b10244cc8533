"""Trilinear interpolation of sparse features, without building a (Q, 8, C) tensor of corners."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringvox.devices import in_threads, uncompiled
from ringvox.jit import cached_jit
from ringvox.sparse.backends import torch_backend
from ringvox.sparse.choice import uses_numba, uses_triton
from ringvox.sparse.convolution import SparseTensor
from ringvox.sparse.kernel_map import QUERIES_PER_THREAD, Shape, column_key, key_field, search_near
from ringvox.sparse.simd import add_multiple


@uncompiled
def sample(x: SparseTensor, frame: Tensor, position: Tensor, normalised: bool = False) -> Tensor:
    """Interpolate `x` trilinearly, and return (Q, C) float32. Only the features get a gradient.

    Args:
        x: The features to sample.
        frame: (Q,) the frame of the batch that each query belongs to.
        position: (Q, 3) in voxels. The voxel with coordinates i has its features exactly at i.
        normalised: Rescale the weights of the occupied corners to sum to 1. Otherwise an empty
            corner counts as zero features.
    """
    table = x.features
    if not len(table) or not len(frame):  # zeros that stay in the autograd graph
        return table[:0].float().sum(0).expand(len(frame), -1)
    if uses_numba(table):
        arrays = [part.contiguous().numpy() for part in (x.voxels.keys, frame, position.T)]
        return _InterpolateOnCpu.apply(table, len(frame), (*arrays, x.voxels.periods, normalised))
    lowest = position.floor().to(torch.long, memory_format=torch.contiguous_format)
    corners = x.voxels.around(frame, lowest, (2, 2, 2))
    # Triton's gradient is summed in no fixed order.
    if uses_triton(table) and not torch.are_deterministic_algorithms_enabled():
        from ringvox.sparse.backends.triton_backend.sampling import Interpolate

        return Interpolate.apply(table, corners, position, normalised)
    return torch_backend.interpolate(table, corners, position, normalised)


class _InterpolateOnCpu(torch.autograd.Function):
    """Autograd for the numba loop. `queries` holds its arguments from `keys` to `normalised`."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, count: int, queries: tuple) -> Tensor:
        ctx.queries = queries
        ctx.shape = table.shape
        features = table.detach().contiguous().numpy()
        result = table.new_zeros(count, table.shape[1])
        threads = count // QUERIES_PER_THREAD
        in_threads(_interpolate, features, result.numpy(), False, *queries, most=threads)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        table_grad = grad.new_zeros(ctx.shape)
        # One thread does it all, since several queries may add to one row.
        _interpolate(
            table_grad.numpy(), grad.detach().contiguous().numpy(), True, *ctx.queries, 0, 1
        )
        return table_grad, None, None


@cached_jit(nogil=True, error_model="numpy")
def _interpolate(
    table: NDArray, samples: NDArray, backward: bool, keys: NDArray, frame: NDArray,
    position: NDArray, periods: Shape, normalised: bool, thread: int, threads: int,
) -> None:  # fmt: skip
    """Add this thread's trilinear samples of `table` to `samples`. `position` is (3, Q).

    With `backward`, it adds the gradients in `samples` to `table` instead. Consecutive queries
    mostly lie between the same four vertical columns of voxels, which are then found only once.
    """
    width, one = table.shape[1], np.float32(1)
    columns, starts, stops = np.zeros((3, 4), np.int64)
    rows, weights, cell, filled = np.empty(8, np.int64), np.empty(8, np.float32), (-1, 0, 0), False
    for query in range(thread * len(frame) // threads, (thread + 1) * len(frame) // threads):
        at = np.uint64(query)
        x, y, z = np.floor(position[0, at]), np.floor(position[1, at]), np.floor(position[2, at])
        if (frame[at], int(x), int(y)) != cell:
            cell, filled = (frame[at], int(x), int(y)), False
            for side in range(4):
                columns[side] = column_key(
                    cell[0], cell[1] + side // 2, cell[2] + side % 2, periods
                )
                starts[side] = search_near(keys, columns[side], starts[side])
                stops[side], beyond = starts[side], columns[side] + 2 * key_field(0, 0)
                if starts[side] < len(keys) and keys[np.uint64(starts[side])] < beyond:
                    stops[side], filled = search_near(keys, beyond, starts[side]), True
        if not filled:
            continue
        found, total = 0, np.float32(0)
        frac_x, frac_y, frac_z = position[0, at] - x, position[1, at] - y, position[2, at] - z
        for side in range(4):
            start, stop = starts[side], stops[side]
            if start == stop:
                continue
            weight_xy = (frac_x if side // 2 else one - frac_x) * (
                frac_y if side % 2 else one - frac_y
            )
            for above in range(2):
                wanted = columns[side] + key_field(int(z) + above, periods[2])
                # The voxel is at this row if the column has no gaps, and otherwise before it.
                row = min(start + max(wanted - keys[np.uint64(start)], 0), stop - 1)
                while row > start and keys[np.uint64(row)] > wanted:
                    row -= 1
                if keys[np.uint64(row)] == wanted:
                    weight = weight_xy * (frac_z if above else one - frac_z)
                    rows[found], weights[found] = row, weight
                    found, total = found + 1, total + weight
        for corner in range(found):
            weight = weights[corner] / total if normalised else weights[corner]
            if backward:
                add_multiple(table, rows[corner] * width, weight, samples, query * width, width)
            else:
                add_multiple(samples, query * width, weight, table, rows[corner] * width, width)
