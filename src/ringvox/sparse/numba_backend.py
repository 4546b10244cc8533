"""Sparse convolution on a CPU in float32, with gathering and scattering inside the matrix product.

Both products are made of tiles of 6 rows by WIDTH columns, which stay in registers. Output rows
are taken a block at a time through all the taps, so that they stay in the cache.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ringvox.errors import ConfigError
from ringvox.sparse.autograd import Convolution, Kernels
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.simd import WIDTH, add_to, load, multiply_add, store, zeros

_ROWS = 6
_BLOCK = 1024  # output rows
_CHUNK = 96  # pairs that meet every column before the next ones are read
_DEPTH = 192  # pairs summed in one pass over a tap's gradient


def convolve(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    if not features.is_cpu:
        raise ConfigError("The numba back end runs on a CPU only. Use `auto`.")
    kernels = Kernels.of_products(_convolve, _correlate)
    return Convolution.apply(features.float(), weight.float(), kernel_map, kernels).to(weight.dtype)


class _Blocks(NamedTuple):
    inputs: NDArray[np.int32]  # (P,)
    outputs: NDArray[np.int32]  # (P,)
    starts: NDArray[np.int64]  # (blocks + 1, taps): each tap's first pair in each block


def _blocks(kernel_map: KernelMap) -> _Blocks:
    inputs, outputs, counts = kernel_map.pairs
    edges = np.arange(0, kernel_map.num_outputs + _BLOCK, _BLOCK, dtype=np.int32)
    by_tap = zip(accumulate([0, *counts]), outputs.split(counts), strict=False)
    starts = np.stack([first + rows.numpy().searchsorted(edges) for first, rows in by_tap], 1)
    return _Blocks(inputs.numpy(), outputs.numpy(), starts)


def _convolve(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    blocks, channels = kernel_map.layout(_blocks), weight.shape[2]
    # (taps, panels, C_in, WIDTH), so that a tile reads its weights in order.
    panels = _whole_panels(weight).unflatten(2, (-1, WIDTH)).transpose(1, 2).contiguous().numpy()
    result = features.new_empty(kernel_map.num_outputs, panels.shape[1] * WIDTH)
    arrays = features.numpy(), panels, result.numpy(), *blocks
    _share_out(lambda first, step: _convolve_blocks(*arrays, first, step), blocks)
    return result[:, :channels].clone() if channels % WIDTH else result


def _correlate(features: Tensor, grad: Tensor, kernel_map: KernelMap) -> Tensor:
    blocks, channels = kernel_map.layout(_blocks), grad.shape[1]
    arrays = features.numpy(), _whole_panels(grad).numpy()

    def share(first: int, step: int) -> Tensor:
        total = grad.new_zeros(len(kernel_map.sources), features.shape[1], arrays[1].shape[1])
        _correlate_blocks(*arrays, total.numpy(), *blocks, first, step)
        return total[:, :, :channels]

    total, *others = _share_out(share, blocks)
    return sum(others, total)


def _whole_panels(values: Tensor) -> Tensor:
    return pad(values, (0, -values.shape[-1] % WIDTH)) if values.shape[-1] % WIDTH else values


def _share_out(work: Callable[[int, int], Any], blocks: _Blocks) -> list[Any]:
    """`work(first block, step)` on as many threads as torch may use."""
    threads = min(torch.get_num_threads(), len(blocks.starts) - 1)
    others = [_pool(os.getpid()).submit(work, first, threads) for first in range(1, threads)]
    return [work(0, threads), *(other.result() for other in others)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count())


@numba.njit(cache=True, nogil=True)
def _convolve_blocks(
    features: NDArray,
    panels: NDArray,
    result: NDArray,
    inputs: NDArray,
    outputs: NDArray,
    starts: NDArray,
    first: int,
    step: int,
) -> None:
    taps, count, depth, _ = panels.shape
    lefts, targets = np.empty((2, _CHUNK + _ROWS), np.int64)
    for block in range(first, len(starts) - 1, step):
        result[block * _BLOCK : (block + 1) * _BLOCK] = 0
        for tap in range(taps):
            for start in range(starts[block, tap], starts[block + 1, tap], _CHUNK):
                rows = min(_CHUNK, starts[block + 1, tap] - start)
                for row in range(rows):
                    lefts[row] = inputs[start + row] * depth
                    targets[row] = outputs[start + row] * count * WIDTH
                lefts[rows : rows + _ROWS] = 0
                for panel in range(count):
                    right = (tap * count + panel) * depth * WIDTH
                    _add_product(
                        features,
                        lefts,
                        1,
                        panels,
                        right,
                        depth,
                        result,
                        targets,
                        panel * WIDTH,
                        rows,
                    )


@numba.njit(cache=True, nogil=True)
def _correlate_blocks(
    features: NDArray,
    grad: NDArray,
    total: NDArray,
    inputs: NDArray,
    outputs: NDArray,
    starts: NDArray,
    first: int,
    step: int,
) -> None:
    taps, rows, width = total.shape
    # A stride that is a power of two would put a column in a few sets of the cache.
    stride, count, whole = (
        (-(-rows // WIDTH) | 1) * WIDTH + WIDTH * 2,
        width // WIDTH,
        rows // WIDTH,
    )
    gathered = np.zeros((_DEPTH, stride), np.float32)
    panels = np.empty((count, _DEPTH + 1, WIDTH), np.float32)
    lefts, targets = np.arange(rows + _ROWS), np.arange(rows) * width
    for block in range(first, len(starts) - 1, step):
        for tap in range(taps):
            for start in range(starts[block, tap], starts[block + 1, tap], _DEPTH):
                depth = min(_DEPTH, starts[block + 1, tap] - start)
                for pair in range(depth):
                    source, output = inputs[start + pair], outputs[start + pair]
                    for column in range(0, whole * WIDTH, WIDTH):
                        store(
                            gathered, pair * stride + column, load(features, source * rows + column)
                        )
                    for column in range(whole * WIDTH, rows):
                        gathered[pair, column] = features[source, column]
                    for panel in range(count):
                        part = load(grad, output * width + panel * WIDTH)
                        store(panels, (panel * (_DEPTH + 1) + pair) * WIDTH, part)
                for panel in range(count):
                    right, shift = panel * (_DEPTH + 1) * WIDTH, tap * rows * width + panel * WIDTH
                    _add_product(
                        gathered, lefts, stride, panels, right, depth, total, targets, shift, rows
                    )


@numba.njit(inline="always")
def _add_product(
    left: NDArray,
    lefts: NDArray,
    stride: int,
    right: NDArray,
    start: int,
    depth: int,
    result: NDArray,
    targets: NDArray,
    shift: int,
    rows: int,
) -> None:
    """For each row i, with j running over WIDTH, and offsets into the flattened arrays:

    result[targets[i] + shift + j] += sum_k left[lefts[i] + k stride] right[start + k WIDTH + j]

    `lefts` must be valid up to the next multiple of 6.
    """
    for row in range(0, rows, _ROWS):
        a, b, c = lefts[row], lefts[row + 1], lefts[row + 2]
        d, e, f = lefts[row + 3], lefts[row + 4], lefts[row + 5]
        sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = zeros()
        for k in range(depth):
            vector = load(right, start + k * WIDTH)
            sum_a = multiply_add(left, a + k * stride, vector, sum_a)
            sum_b = multiply_add(left, b + k * stride, vector, sum_b)
            sum_c = multiply_add(left, c + k * stride, vector, sum_c)
            sum_d = multiply_add(left, d + k * stride, vector, sum_d)
            sum_e = multiply_add(left, e + k * stride, vector, sum_e)
            sum_f = multiply_add(left, f + k * stride, vector, sum_f)
        add_to(result, targets[row] + shift, sum_a)
        if row + 1 < rows:
            add_to(result, targets[row + 1] + shift, sum_b)
        if row + 2 < rows:
            add_to(result, targets[row + 2] + shift, sum_c)
        if row + 3 < rows:
            add_to(result, targets[row + 3] + shift, sum_d)
        if row + 4 < rows:
            add_to(result, targets[row + 4] + shift, sum_e)
        if row + 5 < rows:
            add_to(result, targets[row + 5] + shift, sum_f)
