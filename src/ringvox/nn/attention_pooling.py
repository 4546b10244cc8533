"""Sums of each group's rows under softmax weights: the arithmetic of set attention."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import in_threads, uncompiled
from ringvox.jit import cached_jit
from ringvox.nn.pooling import group_softmax, group_sum
from ringvox.sparse.choice import uses_numba
from ringvox.sparse.simd import add_multiple, raise_to


@uncompiled
def attention_pool(
    scores: Tensor, values: Tensor, group: Tensor, num_groups: int, mean: bool = False
) -> Tensor:
    """(num_groups, slots, C) float32 from (N, slots) `scores` and (N, C) `values`.

    With `mean`, the slots are averaged into one.
    """
    slots = 1 if mean else scores.shape[1]
    if not torch.is_grad_enabled() and uses_numba(scores) and uses_numba(values):
        weights, result = scores.clone(), values.new_empty(num_groups, slots, values.shape[1])
        shares, rows, groups, sums = (
            part.detach().contiguous().numpy() for part in (weights, values, group, result)
        )
        in_threads(_lower_by_peaks, shares, groups, num_groups, most=num_groups // 1024)
        torch.from_numpy(shares).exp_()
        in_threads(_pool, shares, rows, groups, sums, most=num_groups // 1024)
        return result
    weights = group_softmax(scores, group, num_groups)
    weights = weights.mean(1, keepdim=True) if mean else weights
    products = (weights.contiguous()[:, :, None] * values[:, None]).flatten(1)
    return group_sum(products, group, num_groups).unflatten(1, (slots, values.shape[1]))


# Each thread has a range of the groups, and passes over the others' rows.
@cached_jit(nogil=True)
def _lower_by_peaks(scores: NDArray, group: NDArray, count: int, thread: int, threads: int) -> None:
    first, stop, slots = thread * count // threads, (thread + 1) * count // threads, scores.shape[1]
    peaks = np.full((stop - first, slots), -np.inf, np.float32)
    for row in range(len(group)):
        if first <= group[row] < stop:
            raise_to(peaks, (group[row] - first) * slots, scores, row * slots, slots)
    for row in range(len(group)):
        if first <= group[row] < stop:
            add_multiple(scores, row * slots, -1, peaks, (group[row] - first) * slots, slots)


@cached_jit(nogil=True, error_model="numpy")
def _pool(
    weights: NDArray, values: NDArray, group: NDArray, result: NDArray, thread: int, threads: int
) -> None:
    (count, kept, width), slots = result.shape, weights.shape[1]
    first, stop = thread * count // threads, (thread + 1) * count // threads
    totals = np.zeros((stop - first, slots), np.float32)
    for row in range(len(group)):
        if first <= group[row] < stop:
            add_multiple(totals, (group[row] - first) * slots, 1, weights, row * slots, slots)
    inverses = np.float32(kept / slots) / totals
    result[first:stop] = 0
    for row in range(len(group)):
        own, share = group[row], np.float32(0)
        if not first <= own < stop:
            continue
        for slot in range(slots):
            share += weights[row, slot] * inverses[np.uint64(own - first), slot]
            if slot >= slots - kept:
                target = (own * kept + slot - (slots - kept)) * width
                add_multiple(result, target, share, values, row * width, width)
                share = np.float32(0)
