"""Trilinear samples of sparse features, without a (Q, 8, C) tensor."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from ringvox.devices import in_threads, uncompiled
from ringvox.jit import cached_jit
from ringvox.sparse.choice import uses_numba, uses_triton
from ringvox.sparse.keys import Shape, biased, column_key, seek
from ringvox.sparse.simd import add_multiple
from ringvox.sparse.voxels import SparseTensor


@uncompiled
def sample(x: SparseTensor, frame: Tensor, position: Tensor, normalised: bool = False) -> Tensor:
    """(Q, C) float32 at (Q, 3) positions, where voxel i has its features at i.

    An empty voxel counts as zero; or, if the weights are to be `normalised`, not at all. Only the
    features get a gradient.
    """
    table = x.features
    if not len(table) or not len(frame):
        return table[:0].float().sum(0).expand(len(frame), -1)
    if uses_numba(table):
        where = x.voxels.keys, frame, position.T
        arrays = [*(part.contiguous().numpy() for part in where), x.voxels.periods, normalised]
        return _Sample.apply(table, len(frame), arrays)
    low = position.floor()
    lowest = low.to(torch.long, memory_format=torch.contiguous_format)
    rows = x.voxels.around(frame, lowest, (2, 2, 2))
    # Triton's gradient is summed in no fixed order.
    if uses_triton(table) and not torch.are_deterministic_algorithms_enabled():
        from ringvox.sparse.fused.blend import Blend

        return Blend.apply(table, rows, position, normalised)
    upper = (position - low).T
    along_x, along_y, along_z = torch.stack([1 - upper, upper], 1)
    weights = (along_x[:, None, None] * along_y[:, None] * along_z).flatten(0, 2) * (rows >= 0)
    weights = weights / weights.sum(0) if normalised else weights
    return embedding_bag(
        rows.T.clamp(min=0), table.float(), per_sample_weights=weights.T, mode="sum"
    )


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, count: int, arrays: list[Any]) -> Tensor:
        ctx.arrays, ctx.shape, result = arrays, table.shape, table.new_zeros(count, table.shape[1])
        features = table.detach().contiguous().numpy()
        in_threads(_blend, features, result.numpy(), False, *arrays, most=count // 1024)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        to_table = grad.new_zeros(ctx.shape)
        _blend(to_table.numpy(), grad.detach().contiguous().numpy(), True, *ctx.arrays, 0, 1)
        return to_table, None, None


@cached_jit(nogil=True, error_model="numpy")
def _blend(
    table: NDArray, samples: NDArray, backward: bool, keys: NDArray, frame: NDArray,
    position: NDArray, periods: Shape, normalised: bool, thread: int, threads: int,
) -> None:  # fmt: skip
    """Queries that follow each other mostly share their four columns, which are then not sought."""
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
                starts[side] = seek(keys, columns[side], starts[side])
                stops[side], beyond = starts[side], columns[side] + 2 * biased(0, 0)
                if starts[side] < len(keys) and keys[np.uint64(starts[side])] < beyond:
                    stops[side], filled = seek(keys, beyond, starts[side]), True
        if not filled:
            continue
        found, total = 0, np.float32(0)
        far_x, far_y, far_z = position[0, at] - x, position[1, at] - y, position[2, at] - z
        for side in range(4):
            start, stop = starts[side], stops[side]
            if start == stop:
                continue
            share = (far_x if side // 2 else one - far_x) * (far_y if side % 2 else one - far_y)
            for above in range(2):
                wanted = columns[side] + biased(int(z) + above, periods[2])
                # It is here if the column has no gaps, and otherwise lower.
                row = min(start + max(wanted - keys[np.uint64(start)], 0), stop - 1)
                while row > start and keys[np.uint64(row)] > wanted:
                    row -= 1
                if keys[np.uint64(row)] == wanted:
                    weight = share * (far_z if above else one - far_z)
                    rows[found], weights[found] = row, weight
                    found, total = found + 1, total + weight
        for corner in range(found):
            weight = weights[corner] / total if normalised else weights[corner]
            if backward:
                add_multiple(table, rows[corner] * width, weight, samples, query * width, width)
            else:
                add_multiple(samples, query * width, weight, table, rows[corner] * width, width)
