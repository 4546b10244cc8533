"""Weighted sums of a table's rows: the arithmetic of interpolation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from ringvox.devices import tally, uncompiled


@uncompiled
def blend_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """(Q, C) = sum over k of weights[q, k] * table[rows[q, k]], skipping rows of -1.

    It makes no (Q, K, C) tensor. Only the table gets a gradient.
    """
    slots = (rows.flatten() >= 0).nonzero()[:, 0]
    sources, shares = (part.flatten().index_select(0, slots) for part in (rows, weights))
    return _Blend.apply(table, sources.long(), slots // rows.shape[1], shares, len(rows))


class _Blend(torch.autograd.Function):
    """Backward is the same sum with the roles swapped, which beats `embedding_bag`'s own."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, sources: Tensor, targets: Tensor, shares: Tensor, count: int
    ) -> Tensor:
        ctx.save_for_backward(sources, targets, shares)
        ctx.table_rows = len(table)
        return _sum_by_target(table, sources, targets, shares, count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        order = ctx.saved_tensors[0].int().argsort(stable=True)
        sources, targets, shares = (part.index_select(0, order) for part in ctx.saved_tensors)
        return (
            _sum_by_target(grad, targets, sources, shares, ctx.table_rows),
            None,
            None,
            None,
            None,
        )


def _sum_by_target(
    table: Tensor, sources: Tensor, sorted_targets: Tensor, shares: Tensor, count: int
) -> Tensor:
    if not len(sources):
        return table.new_zeros(count, table.shape[1])
    sizes = tally(sorted_targets, count)
    starts = sizes.cumsum(0) - sizes
    return embedding_bag(sources, table.contiguous(), starts, mode="sum", per_sample_weights=shares)
