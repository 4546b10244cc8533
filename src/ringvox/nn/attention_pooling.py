"""Sums of each group's rows under softmax weights: the arithmetic of set attention."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import in_threads, uncompiled
from ringvox.nn.pooling import group_softmax, group_sum
from ringvox.sparse.choice import uses_numba
from ringvox.sparse.simd import add_multiple


@uncompiled
def attention_pool(
    scores: Tensor, values: Tensor, group: Tensor, num_groups: int, mean: bool = False
) -> Tensor:
    """(num_groups, slots, C) float32 from (N, slots) `scores` and (N, C) `values`.

    With `mean`, the slots are averaged into one.
    """
    slots = 1 if mean else scores.shape[1]
    if not torch.is_grad_enabled() and uses_numba(scores) and uses_numba(values):
        result = values.new_empty(num_groups, slots, values.shape[1])
        arrays = [part.detach().contiguous().numpy() for part in (scores, values, group, result)]
        in_threads(_pool, *arrays, most=num_groups // 1024)
        return result
    weights = group_softmax(scores, group, num_groups)
    weights = weights.mean(1, keepdim=True) if mean else weights
    products = (weights[:, :, None] * values[:, None]).flatten(1)
    return group_sum(products, group, num_groups).unflatten(1, (slots, values.shape[1]))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _pool(
    scores: NDArray, values: NDArray, group: NDArray, result: NDArray, thread: int, threads: int
) -> None:
    (count, kept, width), slots = result.shape, scores.shape[1]
    first, stop = thread * count // threads, (thread + 1) * count // threads
    # Each of this thread's groups is a chain of rows.
    heads, following = np.full(stop - first, -1, np.int32), np.empty(len(group), np.int32)
    for row in range(len(group) - 1, -1, -1):
        if first <= group[row] < stop:
            following[row], heads[group[row] - first] = heads[group[row] - first], row
    members, weights, shares = (
        np.empty(len(group), np.uint32),
        np.empty(len(group), np.float32),
        np.zeros(len(group), np.float32),
    )
    result[first:stop] = 0
    for own in range(first, stop):
        size, row = 0, heads[own - first]
        while row >= 0:
            members[size], size, row = row, size + 1, following[row]
        if size == 1:
            for slot in range(kept):
                add_multiple(
                    result, (own * kept + slot) * width, 1, values, members[0] * width, width
                )
            continue
        for slot in range(slots):
            peak, total = np.float32(-np.inf), np.float32(0)
            for i in range(size):
                peak = max(peak, scores[members[i], slot])
            for i in range(size):
                weights[i] = np.exp(scores[members[i], slot] - peak)
                total += weights[i]
            for i in range(size):
                shares[i] += weights[i] / total * np.float32(kept / slots)
                if kept == slots or slot == slots - 1:
                    target = (own * kept + min(slot, kept - 1)) * width
                    add_multiple(result, target, shares[i], values, members[i] * width, width)
                    shares[i] = 0
