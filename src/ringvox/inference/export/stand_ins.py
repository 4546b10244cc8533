"""The forms that a few functions take while a network is traced for ONNX.

They are the index phase, the convolution, and whatever else sorts, searches or has a CPU loop.
Everything else is traced as it is.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringvox import devices, neighbours
from ringvox.inference.export import chunks, operators
from ringvox.inference.export.ring_search import nearest_in_ring
from ringvox.models.pvp.additions import returns
from ringvox.nn import pooling
from ringvox.sparse import Epilogue, KernelMap, Shape, VoxelSet
from ringvox.sparse.backends import torch_backend
from ringvox.sparse.kernel_map import pack
from ringvox.sparse.voxels import NO_VOXEL


@contextmanager
def standing_in() -> Iterator[None]:
    """Replace these functions throughout ringvox, within the block."""
    functions: dict[Any, Any] = {
        devices.in_chunks: chunks.in_chunks,
        devices.thinned: _thinned,
        neighbours.nearest_neighbours: nearest_in_ring,
        pooling.group_max: _group_max,
        pooling.attention_pool: _attention_pool,
        returns.count_each: _count_each,
        torch_backend.convolve_every_tap: _convolve,
        torch_backend.interpolate: _interpolate,
        torch.nn.functional.batch_norm: _batch_norm,
    }
    by_id = {id(original): stand_in for original, stand_in in functions.items()}
    with ExitStack() as stack:
        for module in [each for name, each in sys.modules.items() if name.startswith("ringvox.")]:
            stack.enter_context(patch.object(module, "len", _length, create=True))
            for name, value in list(vars(module).items()):
                if id(value) in by_id:
                    stack.enter_context(patch.object(module, name, by_id[id(value)]))
        stack.enter_context(patch.object(Tensor, "unique", _unique))
        stack.enter_context(patch.object(VoxelSet, "with_levels", staticmethod(_with_levels)))
        stack.enter_context(patch.object(VoxelSet, "_find_around", _find_around))
        yield


def _length(sized: Any) -> Any:
    """Return a length that may stay unknown until the file runs, which `len` does not allow."""
    return sized.shape[0] if isinstance(sized, Tensor) else sized.__len__()


def _thinned(wanted: Tensor, *tensors: Tensor) -> list[Tensor]:
    rows = operators.rows_where(wanted)
    return [tensor.index_select(0, rows) for tensor in tensors]


def _unique(keys: Tensor, return_inverse: bool) -> tuple[Tensor, Tensor]:
    return operators.distinct(keys)


def _count_each(values: Tensor) -> tuple[Tensor, Tensor]:
    distinct, rows = operators.distinct(values)
    return distinct, devices.tally(rows, distinct.shape[0])


def _with_levels(
    frame: Tensor,
    coords: Tensor,
    _steps: object,
    periods: Shape = (0, 0, 0),
    wanted: Tensor | None = None,
) -> tuple[VoxelSet, Tensor]:
    """Find the finest voxels. As on a CPU, each coarser level is found when it is first used."""
    if wanted is None:
        return VoxelSet.of(frame, coords, periods)
    keys = pack(frame, coords, periods).where(wanted, NO_VOXEL)
    keys, rows = operators.distinct(torch.cat([keys, devices.constant([NO_VOXEL], keys)]))
    (keys,) = _thinned(keys < NO_VOXEL, keys)
    return VoxelSet(keys, periods), rows[:-1]


def _find_around(
    voxels: VoxelSet, _frame: Tensor, anchors: Tensor, kernel: Shape, centred: bool
) -> Tensor:
    return operators.rows_around(voxels.coords, anchors, kernel, voxels.periods)


def _is_dense(rows: Tensor) -> bool:
    """Tell whether features are a whole volume's. Only then is their number known in advance."""
    return isinstance(rows.shape[0], int)


def _convolve(
    features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue
) -> Tensor:
    if _is_dense(features):
        return epilogue(operators.convolve_dense(features, weight, kernel_map.sources))
    sources, centred = kernel_map.sources, kernel_map.centred
    return epilogue(operators.convolve_pairs(features, weight, sources, centred))


def _interpolate(table: Tensor, corners: Tensor, position: Tensor, normalised: bool) -> Tensor:
    """Sample by one small product for each position, leaving out those among empty voxels."""

    def sampled(corners: Tensor, position: Tensor) -> Tensor:
        weights = torch_backend.trilinear_weights(corners, position, normalised)
        return operators.weighted_rows(pad(table, (0, 0, 0, 1)), corners, weights)

    if _is_dense(table) or normalised:
        return sampled(corners, position)
    near = corners.amax(0) >= 0
    rows = operators.rows_where(near)
    samples = sampled(corners.gather(1, rows.expand(8, -1)), position.index_select(0, rows))
    return pad(samples, (0, 0, 1, 0)).index_select(0, near.cumsum(0) * near)


def _group_max(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    lowest = rows.new_full((num_groups, rows.shape[1]), -(2**60))
    highest = operators.index_max(lowest, group, rows)
    return highest * (devices.tally(group, num_groups) > 0)[:, None]


def _attention_pool(
    scores: Tensor, values: Tensor, group: Tensor, num_groups: int, mean: bool = False
) -> Tensor:
    """Pool one slot at a time, which takes a fraction of the memory."""
    weights = (scores - _group_max(scores, group, num_groups).index_select(0, group)).exp()
    weights = weights / pooling.group_sum(weights, group, num_groups).index_select(0, group)
    slots = [weights.mean(1, keepdim=True)] if mean else weights.split(1, 1)
    return torch.stack([pooling.group_sum(each * values, group, num_groups) for each in slots], 1)


def _batch_norm(
    rows: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """Scale and shift (V, C) rows, on which `BatchNormalization` is slow."""
    factor = scale * (variance + eps).rsqrt()
    return rows * factor + (bias - mean * factor)
