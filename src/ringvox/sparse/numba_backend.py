"""Sparse convolution on a CPU in float32, with gathering and scattering inside the matrix product.

The products are made of tiles that stay in 12 registers: 6 rows of two, or 4 rows of three. Output
rows are taken a block at a time through all the taps and the epilogue, so that they stay in cache.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ringvox.devices import in_threads
from ringvox.sparse.autograd import Epilogue, Kernels
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.simd import LANES, add_multiple, add_products, add_tile, copy, move_out

_NARROW, _WIDE = 2 * LANES, 3 * LANES  # a tile's columns
_BLOCK = 1024  # output rows at most
_CHUNK = 96  # pairs that meet every column before the next ones are read
_DEPTH = 192  # pairs summed in one pass over a tap's gradient


class _Blocks(NamedTuple):
    inputs: NDArray[np.int32]  # (P,)
    outputs: NDArray[np.int32]  # (P,)
    starts: NDArray[np.int64]  # (blocks + 1, taps): each tap's first pair in each block
    size: int  # output rows in a block


def _blocks(kernel_map: KernelMap) -> _Blocks:
    inputs, outputs, counts = kernel_map.pairs
    size = min(max(-(-kernel_map.num_outputs // 4), _CHUNK), _BLOCK)  # several, for the threads
    edges = np.arange(0, kernel_map.num_outputs + size, size, dtype=np.int32)
    by_tap = zip(accumulate([0, *counts]), outputs.split(counts), strict=False)
    starts = np.stack([first + rows.numpy().searchsorted(edges) for first, rows in by_tap], 1)
    return _Blocks(inputs.numpy(), outputs.numpy(), starts, size)


def linear(rows: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """(V, C_in) by (C_in, C_out), without gradients: a convolution with one tap."""
    every, size = _counting(len(rows).bit_length()), 2 * _CHUNK
    starts = np.arange(0, len(rows) + size, size).clip(max=len(rows))[:, None].copy()
    return _apply(rows, weight[None], _Blocks(every, every, starts, size), len(rows), epilogue)


@cache
def _counting(bits: int) -> NDArray[np.int32]:
    return np.arange(1 << bits, dtype=np.int32)


def _convolve(
    features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue
) -> Tensor:
    return _apply(features, weight, kernel_map.layout(_blocks), kernel_map.num_outputs, epilogue)


def _apply(
    features: Tensor, weight: Tensor, blocks: _Blocks, count: int, epilogue: Epilogue
) -> Tensor:
    channels = weight.shape[-1]
    if weight.dim() == 2:
        panels = _floats(weight[:, None, None])
    else:  # (taps, panels, C_in, width), so that a tile reads its weights in order
        width = _WIDE if -channels % _WIDE < -channels % _NARROW else _NARROW
        panels = _floats(_whole(weight, width).unflatten(2, (-1, width)).transpose(1, 2))
    scale, shift = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    if epilogue.bias is not None:
        shift = _floats(epilogue.bias)
    if epilogue.gain is not None:
        scale = _floats(epilogue.gain) / np.sqrt(_floats(epilogue.variance) + epilogue.eps)
        shift = shift - _floats(epilogue.mean) * scale
    result = torch.empty(count, channels, dtype=torch.float32)
    residual = result[:0] if epilogue.residual is None else epilogue.residual
    steps = scale, shift, _floats(residual), 0.0 if epilogue.relu else -np.inf
    arrays = _floats(features), panels, weight.dim() == 2, result.numpy()
    in_threads(_convolve_blocks, *arrays, *steps, *blocks, most=len(blocks.starts) - 1)
    return result.to(features.dtype)


def _gradients(
    features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap
) -> tuple[Tensor, Tensor]:
    to_features = _convolve(grad, *kernel_map.backward(weight), Epilogue())
    return to_features, _correlate(features, grad, kernel_map, weight.dim() == 2)


def _correlate(features: Tensor, grad: Tensor, kernel_map: KernelMap, depthwise: bool) -> Tensor:
    *blocks, _ = kernel_map.layout(_blocks)
    kernel = _correlate_channels if depthwise else _correlate_blocks
    total, *others = in_threads(
        kernel, _floats(features), _floats(grad), *blocks, most=len(blocks[2]) - 1
    )
    return torch.from_numpy(sum(others, total))[..., : grad.shape[1]]


KERNELS = Kernels(_convolve, _gradients)


def _floats(values: Tensor | None) -> NDArray[np.float32]:
    assert values is not None
    return values.detach().float().contiguous().numpy()


def _whole(values: Tensor, width: int) -> Tensor:
    return pad(values, (0, -values.shape[-1] % width)) if values.shape[-1] % width else values


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _convolve_blocks(
    features: NDArray, panels: NDArray, depthwise: bool, result: NDArray,
    scale: NDArray, shift: NDArray, residual: NDArray, floor: float,
    inputs: NDArray, outputs: NDArray, starts: NDArray, size: int, thread: int, threads: int,
) -> None:  # fmt: skip
    (taps, count, depth, width), channels = panels.shape, result.shape[1]
    stride = count * width
    sums, (lefts, targets) = (
        np.zeros(size * stride, np.float32),
        np.zeros((2, _CHUNK + 6), np.int64),
    )
    for block in range(thread, len(starts) - 1, threads):
        top = block * size
        for tap in range(taps):
            if depthwise:
                for pair in range(starts[block, tap], starts[block + 1, tap]):
                    target, source = (outputs[pair] - top) * stride, inputs[pair] * stride
                    add_products(sums, target, features, source, panels, tap * stride, stride)
                continue
            for start in range(starts[block, tap], starts[block + 1, tap], _CHUNK):
                rows = min(_CHUNK, starts[block + 1, tap] - start)
                for row in range(rows):
                    lefts[row] = inputs[np.uint64(start + row)] * depth
                    targets[row] = (outputs[np.uint64(start + row)] - top) * stride
                for panel in range(count):
                    right, at = (tap * count + panel) * depth * width, panel * width
                    if width == _WIDE:
                        for row in range(0, rows, 4):
                            add_tile(
                                4,
                                _WIDE,
                                features,
                                lefts,
                                1,
                                panels,
                                right,
                                depth,
                                sums,
                                targets,
                                at,
                                row,
                                rows,
                            )
                    else:
                        for row in range(0, rows, 6):
                            add_tile(
                                6,
                                _NARROW,
                                features,
                                lefts,
                                1,
                                panels,
                                right,
                                depth,
                                sums,
                                targets,
                                at,
                                row,
                                rows,
                            )
        for row in range(top, min(top + size, len(result))):
            source, target = (row - top) * stride, row * channels
            move_out(
                result,
                target,
                sums,
                source,
                scale,
                shift,
                -np.inf if len(residual) else floor,
                channels,
            )
            if len(residual):
                add_multiple(result, target, 1, residual, target, channels)
        if len(residual):
            block_rows = result[top : top + size].reshape(-1)
            for i in range(len(block_rows)):
                block_rows[i] = floor if block_rows[i] < floor else block_rows[i]


@numba.njit(cache=True, nogil=True)
def _correlate_blocks(
    features: NDArray, grad: NDArray, inputs: NDArray, outputs: NDArray, starts: NDArray,
    thread: int, threads: int,
) -> NDArray:  # fmt: skip
    taps, rows, columns = starts.shape[1], features.shape[1], grad.shape[1]
    count = -(-columns // _NARROW)
    total = np.zeros((taps, rows, count * _NARROW), np.float32)
    # A stride that is a power of two would put a column in a few sets of the cache.
    stride = (-(-rows // _NARROW) | 1) * _NARROW + _NARROW * 2
    gathered = np.zeros((_DEPTH, stride), np.float32)
    panels = np.zeros((count, _DEPTH + 1, _NARROW), np.float32)
    lefts, targets = np.arange(rows + 6), np.arange(rows) * count * _NARROW
    for block in range(thread, len(starts) - 1, threads):
        for tap in range(taps):
            for start in range(starts[block, tap], starts[block + 1, tap], _DEPTH):
                depth = min(_DEPTH, starts[block + 1, tap] - start)
                for pair in range(depth):
                    copy(gathered, pair * stride, features, inputs[start + pair] * rows, rows)
                    source, last = outputs[start + pair] * columns, count - 1
                    for panel in range(last):
                        target = (panel * (_DEPTH + 1) + pair) * _NARROW
                        copy(panels, target, grad, source + panel * _NARROW, _NARROW)
                    target, done = (last * (_DEPTH + 1) + pair) * _NARROW, last * _NARROW
                    copy(panels, target, grad, source + done, columns - done)
                for panel in range(count):
                    right, at = (
                        panel * (_DEPTH + 1) * _NARROW,
                        (tap * rows * count + panel) * _NARROW,
                    )
                    for row in range(0, rows, 6):
                        add_tile(
                            6,
                            _NARROW,
                            gathered,
                            lefts,
                            stride,
                            panels,
                            right,
                            depth,
                            total,
                            targets,
                            at,
                            row,
                            rows,
                        )
    return total


@numba.njit(cache=True, nogil=True)
def _correlate_channels(
    features: NDArray, grad: NDArray, inputs: NDArray, outputs: NDArray, starts: NDArray,
    thread: int, threads: int,
) -> NDArray:  # fmt: skip
    taps, width = starts.shape[1], grad.shape[1]
    total = np.zeros((taps, width), np.float32)
    for block in range(thread, len(starts) - 1, threads):
        part = np.zeros_like(total)  # one long sum would lose precision
        for tap in range(taps):
            for pair in range(starts[block, tap], starts[block + 1, tap]):
                source, partner = inputs[pair] * width, outputs[pair] * width
                add_products(part, tap * width, features, source, grad, partner, width)
        total += part
    return total
