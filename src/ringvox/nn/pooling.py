"""Reductions of (N, C) rows over groups, such as the points of a voxel. `group` is (N,)."""

import torch
from torch import Tensor

from ringvox.devices import tally


def group_sum(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """(num_groups, C) float32: half precision would stall on a large group."""
    rows = rows.float()
    return rows.new_zeros(num_groups, rows.shape[1]).index_add_(0, group, rows)


def group_mean(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    sizes = tally(group, num_groups).clamp(min=1)
    return group_sum(rows, group, num_groups) / sizes[:, None]


def group_softmax(scores: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """(N, C) weights that sum to 1 over each group, column by column."""
    # With the groups along the last axis, since a GPU is slow at gathering short rows.
    scores = scores.T.to(torch.float32, memory_format=torch.contiguous_format)
    index, zeros = group.expand_as(scores), scores.new_zeros(len(scores), num_groups)
    peaks = zeros.scatter_reduce(1, index, scores.detach(), "amax", include_self=False)
    weights = (scores - peaks.gather(1, index)).exp()
    return (weights / zeros.scatter_add(1, index, weights).gather(1, index)).T


def group_majority(labels: Tensor, group: Tensor, num_groups: int, num_classes: int) -> Tensor:
    """Each group's commonest class in 1..num_classes; 0 if it has none."""
    columns = num_classes + 1
    votes = tally(group * columns + labels, num_groups * columns)
    votes = votes.view(num_groups, columns)
    votes[:, 0] = 0
    return votes.argmax(1)


def group_max(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """(num_groups, C); 0 for an empty group."""
    return rows.new_zeros(num_groups, rows.shape[1]).scatter_reduce(
        0, group[:, None].expand_as(rows), rows, "amax", include_self=False
    )


def group_min(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    return -group_max(-rows, group, num_groups)
