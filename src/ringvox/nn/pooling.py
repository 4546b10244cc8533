"""Reductions of (N, C) rows over groups, such as the points of each voxel.

In every function, `group` (N,) is the index of each row's group, below `num_groups`.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import in_threads, tally, uncompiled
from ringvox.jit import cached_jit
from ringvox.sparse.choice import uses_numba
from ringvox.sparse.simd import add_multiple, raise_to

_GROUPS_PER_THREAD = 1024  # fewer are not worth another thread


def group_sum(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Sum each group's rows, as (num_groups, C) float32. Half precision would lose terms."""
    rows = rows.float()
    return rows.new_zeros(num_groups, rows.shape[1]).index_add_(0, group, rows)


def group_mean(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Average each group's rows, as (num_groups, C) float32. An empty group gives 0."""
    sizes = tally(group, num_groups).clamp(min=1)
    return group_sum(rows, group, num_groups) / sizes[:, None]


def group_softmax(scores: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Take the softmax of each column of (N, C) scores within each group."""
    # The groups go along the last axis, since a GPU is slow at gathering short rows.
    scores = scores.T.to(torch.float32, memory_format=torch.contiguous_format)
    index = group.expand_as(scores)
    zeros = scores.new_zeros(len(scores), num_groups)
    peaks = zeros.scatter_reduce(1, index, scores.detach(), "amax", include_self=False)
    weights = (scores - peaks.gather(1, index)).exp()
    return (weights / zeros.scatter_add(1, index, weights).gather(1, index)).T


def group_majority(labels: Tensor, group: Tensor, num_groups: int, num_classes: int) -> Tensor:
    """Find each group's most common class among (N,) `labels`. A group without any gets 0."""
    columns = num_classes + 1
    votes = tally(group * columns + labels, num_groups * columns)
    votes = votes.view(num_groups, columns)
    votes[:, 0] = 0  # unlabelled rows have no vote
    return votes.argmax(1)


def group_max(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Take the maximum of each group's rows, as (num_groups, C). An empty group gives 0."""
    return rows.new_zeros(num_groups, rows.shape[1]).scatter_reduce(
        0, group[:, None].expand_as(rows), rows, "amax", include_self=False
    )


def group_min(rows: Tensor, group: Tensor, num_groups: int) -> Tensor:
    """Take the minimum of each group's rows, as (num_groups, C). An empty group gives 0."""
    return -group_max(-rows, group, num_groups)


@uncompiled
def attention_pool(
    scores: Tensor, values: Tensor, group: Tensor, num_groups: int, mean: bool = False
) -> Tensor:
    """Average each group's (N, C) `values` once for each slot, weighted by a softmax of `scores`.

    `scores` is (N, slots), and the result is (num_groups, slots, C) float32. With `mean`, the slots
    are averaged into one.
    """
    slots = 1 if mean else scores.shape[1]
    if not torch.is_grad_enabled() and uses_numba(scores) and uses_numba(values):
        result = values.new_empty(num_groups, slots, values.shape[1])
        weights, rows, groups, pooled = (
            each.detach().contiguous().numpy() for each in (scores.clone(), values, group, result)
        )
        threads = num_groups // _GROUPS_PER_THREAD
        in_threads(_subtract_group_max, weights, groups, num_groups, most=threads)
        torch.from_numpy(weights).exp_()
        in_threads(_weighted_means, weights, rows, groups, pooled, most=threads)
        return result
    softmax = group_softmax(scores, group, num_groups)
    if mean:
        softmax = softmax.mean(1, keepdim=True)
    products = (softmax.contiguous()[:, :, None] * values[:, None]).flatten(1)
    return group_sum(products, group, num_groups).unflatten(1, (slots, values.shape[1]))


# In the two CPU loops below, each thread takes a range of the groups and skips all other rows.
@cached_jit(nogil=True)
def _subtract_group_max(
    scores: NDArray, group: NDArray, num_groups: int, thread: int, threads: int
) -> None:
    """Subtract from the (N, slots) `scores`, in place, the maximum of each slot in their group."""
    first, stop = thread * num_groups // threads, (thread + 1) * num_groups // threads
    slots = scores.shape[1]
    maxima = np.full((stop - first, slots), -np.inf, np.float32)
    for row in range(len(group)):
        if first <= group[row] < stop:
            raise_to(maxima, (group[row] - first) * slots, scores, row * slots, slots)
    for row in range(len(group)):
        if first <= group[row] < stop:
            add_multiple(scores, row * slots, -1, maxima, (group[row] - first) * slots, slots)


@cached_jit(nogil=True, error_model="numpy")
def _weighted_means(
    weights: NDArray, values: NDArray, group: NDArray, result: NDArray, thread: int, threads: int
) -> None:
    """Fill `result` with each group's means of (N, C) `values` under (N, slots) `weights`.

    `result` is (num_groups, slots, C), or (num_groups, 1, C) for the average of the slots.
    """
    num_groups, out_slots, width = result.shape
    slots = weights.shape[1]
    first, stop = thread * num_groups // threads, (thread + 1) * num_groups // threads
    totals = np.zeros((stop - first, slots), np.float32)
    for row in range(len(group)):
        if first <= group[row] < stop:
            add_multiple(totals, (group[row] - first) * slots, 1, weights, row * slots, slots)
    scales = np.float32(out_slots / slots) / totals
    result[first:stop] = 0
    for row in range(len(group)):
        own = group[row]
        if not first <= own < stop:
            continue
        weight = np.float32(0)
        for slot in range(slots):
            weight += weights[row, slot] * scales[np.uint64(own - first), slot]
            out_slot = slot - (slots - out_slots)  # when averaging, only the last slot is written
            if out_slot >= 0:
                target = (own * out_slots + out_slot) * width
                add_multiple(result, target, weight, values, row * width, width)
                weight = np.float32(0)
