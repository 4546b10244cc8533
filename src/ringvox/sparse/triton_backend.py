"""Sparse convolution on CUDA, with gathering fused into the matrix product.

Tile sizes follow from the channels alone, so nothing is tuned or compiled again when the number
of voxels changes. Nothing here waits for the device.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from ringvox.errors import ConfigError
from ringvox.sparse.autograd import Convolution, Kernels
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.triton_kernels import convolve_tiles, correlate_tiles

TILE = 64  # rows
_PROGRAMS = 2048  # about how many share a weight's gradient; enough to fill a large GPU


def convolve(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    if not features.is_cuda and isinstance(convolve_tiles, triton.JITFunction):  # not interpreted
        raise ConfigError("The triton back end needs a CUDA GPU. Use `auto`.")
    kernels = Kernels.of_products(_convolve, _correlate)
    return Convolution.apply(features, weight, kernel_map, kernels)


class Tiles(NamedTuple):
    sources: Tensor  # (taps, V_out) int32, in `order`
    order: Tensor  # (V_out,) int64
    active: Tensor  # (tiles, taps) int8


def tiles(kernel_map: KernelMap) -> Tiles:
    """Rows with the same taps go together, so that a tile can skip the taps that none has."""
    found = kernel_map.sources[:62] >= 0
    # The rarest taps are the highest bits: they gain most from being kept together.
    rarity = found.sum(1).argsort(descending=True, stable=True).argsort()
    order = (found.long() << rarity[:, None]).sum(0).argsort(stable=True)
    sources = kernel_map.sources.index_select(1, order)
    active = pad(sources >= 0, (0, -len(order) % TILE)).unflatten(1, (-1, TILE)).any(2)
    return Tiles(sources, order, active.T.contiguous().to(torch.int8))


def sizes(taps: int, in_channels: int, out_channels: int, itemsize: int) -> dict[str, Any]:
    """The kernels' compile-time arguments."""

    def span(channels: int, most: int) -> int:
        """The largest power of two, from 16 to `most`, that wastes no more than 16 would."""
        whole = -(-channels // 16) * 16
        return min(whole & -whole, most)

    return {
        "TAPS": taps,
        "C_IN": in_channels,
        "C_OUT": out_channels,
        "TILE": TILE,
        "INS": span(in_channels, 128 // itemsize),
        "OUTS": span(out_channels, 256 // itemsize),
        "PRECISION": "ieee" if torch.get_float32_matmul_precision() == "highest" else "tf32",
    }


def _convolve(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    taps, ins, outs = weight.shape
    layout, fixed, rows = (
        kernel_map.layout(tiles),
        sizes(taps, ins, outs, weight.itemsize),
        kernel_map.num_outputs,
    )
    result = features.new_empty(rows, weight.shape[2])
    grid = len(layout.active), triton.cdiv(weight.shape[2], fixed["OUTS"])
    with torch.cuda.device_of(features):
        convolve_tiles[grid](features, weight.contiguous(), result, *layout, rows, **fixed)
    return result


def _correlate(features: Tensor, grad: Tensor, kernel_map: KernelMap) -> Tensor:
    shape = len(kernel_map.sources), features.shape[1], grad.shape[1]
    layout, fixed = kernel_map.layout(tiles), sizes(*shape, grad.itemsize)
    patches = triton.cdiv(shape[1], fixed["INS"]) * triton.cdiv(shape[2], fixed["OUTS"])
    shares = min(triton.cdiv(_PROGRAMS, patches * shape[0]), len(layout.active))
    result = grad.new_empty(shares, *shape, dtype=torch.float32)
    with torch.cuda.device_of(features):
        correlate_tiles[patches, shape[0], shares](
            features, grad, result, *layout, len(grad), **fixed
        )
    return result.sum(0).to(grad.dtype)
