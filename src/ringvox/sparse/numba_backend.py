"""Sparse convolution on a CPU in float32, with gathering and scattering inside the matrix product.

The product is computed in tiles that fit 12 vector registers: 6 rows of two registers, or 4 rows of
three. Each block of output rows goes through all the taps and the epilogue while it is in cache.
A panel is the slice of a weight's output channels that one tile covers.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ringvox.devices import in_threads
from ringvox.jit import cached_jit
from ringvox.sparse.backends import NO_EPILOGUE, Epilogue, Kernels
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.simd import LANES, add_multiple, add_products, add_tile, copy, store_and_clear

_NARROW, _WIDE = 2 * LANES, 3 * LANES  # the columns of the two kinds of tile
_BLOCK = 1024  # the most output rows in a block
_CHUNK = 96  # pairs that are multiplied by identity panel before the next ones are read
_DEPTH = 192  # pairs that one pass adds to a tap's weight gradient


class _Blocks(NamedTuple):
    """A kernel map's pairs, cut into blocks of consecutive output rows."""

    inputs: NDArray[np.int32]  # (P,)
    outputs: NDArray[np.int32]  # (P,)
    starts: NDArray[np.int64]  # (blocks + 1, taps): each tap's first pair in each block
    size: int  # output rows in a block


def _blocks(kernel_map: KernelMap) -> _Blocks:
    inputs, outputs, counts = kernel_map.pairs
    quarter = -(-kernel_map.num_outputs // 4)  # a small map still has blocks for several threads
    size = min(max(quarter, _CHUNK), _BLOCK)
    edges = np.arange(0, kernel_map.num_outputs + size, size, dtype=np.int32)
    by_tap = zip(accumulate([0, *counts]), outputs.split(counts), strict=False)
    starts = np.stack([first + rows.numpy().searchsorted(edges) for first, rows in by_tap], 1)
    return _Blocks(inputs.numpy(), outputs.numpy(), starts, size)


def linear(parts: Sequence[Tensor], weight: Tensor, epilogue: Epilogue) -> Tensor:
    """Compute `epilogue(cat(parts, 1) @ weight)` without gradients, and without storing the cat.

    Each part is (V, C_i), and `weight` is (C_in, C_out).
    """
    count = len(parts[0])
    result, arrays = _operands(weight[None], count, epilogue)
    # Each part is read in the order in which it lies in memory: by rows, or by columns.
    by_columns = np.array([not part.is_contiguous() for part in parts])
    flat = tuple(_floats(part if part.is_contiguous() else part.T).ravel() for part in parts)
    widths = np.array([part.shape[1] for part in parts])
    in_threads(_linear_blocks, flat, widths, by_columns, *arrays, most=count // _BLOCK)
    return result


def _forward(features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue) -> Tensor:
    blocks = kernel_map.layout(_blocks)
    depthwise = weight.dim() == 2
    result, arrays = _operands(weight, kernel_map.num_outputs, epilogue)
    arguments = _floats(features), *arrays, depthwise, *blocks
    in_threads(_convolve_blocks, *arguments, most=len(blocks.starts) - 1)
    return result.to(features.dtype)


def _backward(
    features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap, _strides: object
) -> tuple[Tensor, Tensor]:
    features_grad = _forward(grad, *kernel_map.adjoint(weight), NO_EPILOGUE)
    return features_grad, _weight_gradient(features, grad, kernel_map, weight.dim() == 2)


KERNELS = Kernels(_forward, _backward)


def _operands(weight: Tensor, count: int, epilogue: Epilogue) -> tuple[Tensor, tuple]:
    """Allocate `count` output rows. Return them, and the loops' arguments `panels` to `floor`."""
    channels = weight.shape[-1]
    if weight.dim() == 2:
        panels = _floats(weight[:, None, None])
    else:  # (taps, panels, C_in, width), so that a tile reads its weights in order
        width = _WIDE if -channels % _WIDE < -channels % _NARROW else _NARROW
        if channels % width:
            weight = pad(weight, (0, -channels % width))
        panels = _floats(weight.unflatten(2, (-1, width)).transpose(1, 2))
    # The norm and the bias become one scale and shift.
    scale, shift = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    if epilogue.bias is not None:
        shift = _floats(epilogue.bias)
    if epilogue.scale is not None:
        scale = _floats(epilogue.scale) / np.sqrt(_floats(epilogue.variance) + epilogue.eps)
        shift = shift - _floats(epilogue.mean) * scale
    result = torch.empty(count, channels, dtype=torch.float32)
    residual = result[:0] if epilogue.residual is None else epilogue.residual
    floor = 0.0 if epilogue.relu else -np.inf
    return result, (panels, result.numpy(), scale, shift, _floats(residual), floor)


def _weight_gradient(
    features: Tensor, grad: Tensor, kernel_map: KernelMap, depthwise: bool
) -> Tensor:
    blocks = kernel_map.layout(_blocks)
    loop = _depthwise_gradient_blocks if depthwise else _weight_gradient_blocks
    arguments = _floats(features), _floats(grad), blocks.inputs, blocks.outputs, blocks.starts
    first, *others = in_threads(loop, *arguments, most=len(blocks.starts) - 1)
    return torch.from_numpy(sum(others, first))[..., : grad.shape[1]]


def _floats(values: Tensor | None) -> NDArray[np.float32]:
    assert values is not None
    return values.detach().float().contiguous().numpy()


@cached_jit(nogil=True, error_model="numpy")
def _convolve_blocks(
    features: NDArray, panels: NDArray, result: NDArray,
    scale: NDArray, shift: NDArray, residual: NDArray, floor: float, depthwise: bool,
    inputs: NDArray, outputs: NDArray, starts: NDArray, size: int, thread: int, threads: int,
) -> None:  # fmt: skip
    """Set this thread's blocks of `result` to max(convolution * scale + shift + residual, floor).

    `residual` has no rows if there is none. `inputs`, `outputs`, `starts` and `size` are the fields
    of a `_Blocks`. This thread takes every `threads`-th block of output rows.
    """
    (taps, count, depth, width), channels = panels.shape, result.shape[1]
    stride = count * width
    sums = np.zeros(size * stride, np.float32)
    sources, targets = np.zeros((2, _CHUNK + 6), np.int64)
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
                    sources[row] = inputs[np.uint64(start + row)] * depth
                    targets[row] = (outputs[np.uint64(start + row)] - top) * stride
                for panel in range(count):
                    right, at = (tap * count + panel) * depth * width, panel * width
                    if width == _WIDE:
                        for row in range(0, rows, 4):
                            add_tile(4, _WIDE, features, sources, 1, panels, right, depth,
                                     sums, targets, at, row, rows)  # fmt: skip
                    else:
                        for row in range(0, rows, 6):
                            add_tile(6, _NARROW, features, sources, 1, panels, right, depth,
                                     sums, targets, at, row, rows)  # fmt: skip
        early_floor = -np.inf if len(residual) else floor
        for row in range(top, min(top + size, len(result))):
            source, target = (row - top) * stride, row * channels
            store_and_clear(result, target, sums, source, scale, shift, early_floor, channels)
            if len(residual):
                add_multiple(result, target, 1, residual, target, channels)
        if len(residual):
            block_rows = result[top : top + size].reshape(-1)
            for i in range(len(block_rows)):
                block_rows[i] = floor if block_rows[i] < floor else block_rows[i]


@cached_jit(nogil=True)
def _linear_blocks(
    parts: tuple[NDArray, ...], widths: NDArray, by_columns: NDArray,
    panels: NDArray, result: NDArray, scale: NDArray, shift: NDArray, residual: NDArray,
    floor: float, thread: int, threads: int,
) -> None:  # fmt: skip
    """Fill this thread's rows of a linear layer's `result`, as a convolution with one tap.

    The `parts` are concatenated a few rows at a time, in a buffer that stays in cache.
    """
    count, depth, size = len(result), widths.sum(), 2 * _CHUNK
    joined, identity = np.empty((size, depth), np.float32), np.arange(size).astype(np.int32)
    starts = np.zeros((2, 1), np.int64)
    for top in range(thread * count // threads, (thread + 1) * count // threads, size):
        stop = min(top + size, (thread + 1) * count // threads)
        rows, column, starts[1, 0] = joined, 0, stop - top
        for index in range(len(parts)):
            part, width = parts[index], widths[index]
            if by_columns[index]:
                for j in range(width):
                    for row in range(stop - top):
                        value = part[np.uint64(j * count + top + row)]
                        joined[np.uint64(row), np.uint64(column + j)] = value
            elif len(parts) == 1:
                rows = part[top * width : stop * width].reshape(stop - top, width)
            else:
                for row in range(top, stop):
                    copy(joined, (row - top) * depth + column, part, row * width, width)
            column += width
        epilogue = scale, shift, residual[top:stop], floor
        _convolve_blocks(
            rows, panels, result[top:stop], *epilogue, False, identity, identity, starts, size, 0, 1
        )


@cached_jit(nogil=True)
def _weight_gradient_blocks(
    features: NDArray, grad: NDArray, inputs: NDArray, outputs: NDArray, starts: NDArray,
    thread: int, threads: int,
) -> NDArray:  # fmt: skip
    """Return the weight's gradient over this thread's blocks, as (taps, C_in, padded C_out)."""
    taps, rows, columns = starts.shape[1], features.shape[1], grad.shape[1]
    count = -(-columns // _NARROW)
    total = np.zeros((taps, rows, count * _NARROW), np.float32)
    # A row stride that is a power of two would map a whole column to a few sets of the cache.
    stride = (-(-rows // _NARROW) | 1) * _NARROW + _NARROW * 2
    gathered = np.zeros((_DEPTH, stride), np.float32)
    panels = np.zeros((count, _DEPTH + 1, _NARROW), np.float32)
    sources, targets = np.arange(rows + 6), np.arange(rows) * count * _NARROW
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
                    right = panel * (_DEPTH + 1) * _NARROW
                    at = (tap * rows * count + panel) * _NARROW
                    for row in range(0, rows, 6):
                        add_tile(6, _NARROW, gathered, sources, stride, panels, right, depth,
                                 total, targets, at, row, rows)  # fmt: skip
    return total


@cached_jit(nogil=True)
def _depthwise_gradient_blocks(
    features: NDArray, grad: NDArray, inputs: NDArray, outputs: NDArray, starts: NDArray,
    thread: int, threads: int,
) -> NDArray:  # fmt: skip
    """Return a depth-wise weight's gradient over this thread's blocks, as (taps, C)."""
    taps, width = starts.shape[1], grad.shape[1]
    total = np.zeros((taps, width), np.float32)
    for block in range(thread, len(starts) - 1, threads):
        part = np.zeros_like(total)  # one long sum would lose precision
        for tap in range(taps):
            for pair in range(starts[block, tap], starts[block + 1, tap]):
                source, target = inputs[pair] * width, outputs[pair] * width
                add_products(part, tap * width, features, source, grad, target, width)
        total += part
    return total
