# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Sparse convolution in Triton, with the gathering inside the matrix product.

Each kernel's inner loop has no branch, so Triton can load several steps ahead of the product.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ringvox.sparse.backends import NO_EPILOGUE, Epilogue, Kernels
from ringvox.sparse.backends.triton_backend import ceil_div, launch, maps, next_power_of_two
from ringvox.sparse.kernel_map import KernelMap

_PROGRAMS = 264  # about this many compute a weight's gradient: two per multiprocessor of an H100
_PAIRS_PER_SPLIT = 2048  # a small map is split among fewer programs
_SUM_INS, _SUM_OUTS = 8, 32  # the channels that one program of `_sum_parts` covers


def convolve(
    features: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    epilogue: Epilogue = NO_EPILOGUE,
    mirrored: bool = False,
) -> Tensor:
    """Convolve in one launch, without autograd. `mirrored` takes the weight's taps in reverse."""
    tiles = kernel_map.layout(maps.tiles)
    outs = weight.shape[-1]
    depthwise = weight.dim() == 2
    result = features.new_empty(kernel_map.num_outputs, outs)
    if not depthwise and (features.shape[1] % 4 or outs % 4):
        features = _aligned(features)
        weight = _aligned(_aligned(weight.mT).mT)
    if 1 not in weight.stride()[1:]:
        weight = weight.contiguous()
    config = _convolve_config(features.shape[1], outs, features.itemsize, depthwise)
    launch(
        _convolve, (tiles.shape[0] * ceil_div(outs, config["OUTS"]),),
        features, weight, result, tiles, *epilogue,
        tiles.shape[1], weight.shape[0], mirrored, *_strides(weight),
        features.shape[1], weight.shape[-1], outs, maps.TILE, _precision(), **config,
    )  # fmt: skip
    return result


def weight_gradient(
    features: Tensor, grad: Tensor, kernel_map: KernelMap, result: Tensor
) -> Tensor:
    """Fill `result` with the weight's gradient. The sums have a fixed order, so runs repeat."""
    pairs = kernel_map.layout(maps.pair_list)
    depthwise = result.dim() == 2
    if not depthwise and (features.shape[1] % 4 or grad.shape[1] % 4):
        features, grad = _aligned(features), _aligned(grad)
    taps = pairs.ends.shape[0]
    ins = 1 if depthwise else features.shape[1]
    outs = grad.shape[1]
    config = _gradient_config(ins, outs, grad.itemsize, depthwise)
    patches = ceil_div(ins, config["INS"]) * ceil_div(outs, config["OUTS"])
    splits = min(max(_PROGRAMS // patches, 1), ceil_div(pairs.inputs.shape[0], _PAIRS_PER_SPLIT))
    parts = grad.new_empty(splits + taps, ins, outs, dtype=torch.float32)
    launch(
        _gradient_parts, (patches, splits),
        features, grad, parts, *pairs,
        taps, next_power_of_two(taps), ins, outs, _precision(), **config,
    )  # fmt: skip
    unpadded = 1 if depthwise else result.shape[1], result.shape[-1]
    launch(
        _sum_parts, (ceil_div(unpadded[0], _SUM_INS), ceil_div(unpadded[1], _SUM_OUTS), taps),
        parts, pairs.ends, result, splits, ins, outs, *unpadded, *_strides(result),
        _SUM_INS, _SUM_OUTS,
    )  # fmt: skip
    return result


def _backward(
    features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap, strides: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    # This is `kernel_map.adjoint`, but the kernel reverses the taps, which saves a copy.
    back_weight = weight if weight.dim() == 2 else weight.mT
    back_map = kernel_map if kernel_map.centred else kernel_map.transposed
    features_grad = convolve(grad, back_weight, back_map, mirrored=kernel_map.centred)
    weight_grad = grad.new_empty_strided(weight.shape, strides, dtype=torch.float32)
    return features_grad, weight_gradient(features, grad, kernel_map, weight_grad)


KERNELS = Kernels(convolve, _backward)


# These sizes were the fastest on an H100, of those that fit a GeForce's 99 kB of shared memory.
@cache
def _convolve_config(ins: int, outs: int, itemsize: int, depthwise: bool) -> dict[str, Any]:
    if depthwise:
        return {"INS": 1, "OUTS": _tile_side(outs, 64), "num_warps": 8, "num_stages": 1}
    if itemsize > 2:
        return {"INS": 16, "OUTS": _tile_side(outs, 64), "num_warps": 8, "num_stages": 3}
    depth = 64 if ins % 64 == 0 else _tile_side(ins, 32)
    return {"INS": depth, "OUTS": _tile_side(outs, 128), "num_warps": 4, "num_stages": 5}


@cache
def _gradient_config(ins: int, outs: int, itemsize: int, depthwise: bool) -> dict[str, Any]:
    limit = 128 if itemsize == 2 and not depthwise else 64
    sides = {"INS": 1 if depthwise else _tile_side(ins, limit), "OUTS": _tile_side(outs, limit)}
    if itemsize > 2 or depthwise:
        return sides | {"PAIRS": 32, "num_warps": 4, "num_stages": 3}
    return sides | {"PAIRS": min(4096 // max(sides.values()), 128), "num_warps": 4, "num_stages": 5}


def _tile_side(channels: int, limit: int) -> int:
    """Round a number of channels up to a power of two between 16 and `limit`, as `tl.dot` needs."""
    return min(max(next_power_of_two(channels), 16), limit)


def _strides(weight: Tensor) -> tuple[int, ...]:
    """Return a weight's strides along its taps, input channels and output channels."""
    return weight.stride() if weight.dim() == 3 else (weight.stride(0), 0, weight.stride(1))


def _aligned(rows: Tensor) -> Tensor:
    """Pad the last axis to a multiple of 8. Only rows that start on 16 bytes are loaded ahead."""
    return pad(rows, (0, -rows.shape[-1] % 8)) if rows.shape[-1] % 8 else rows


def _precision() -> str:
    return "ieee" if torch.get_float32_matmul_precision() == "highest" else "tf32"


@triton.jit
def _convolve(
    features, weight, result, tiles,
    bias, scale, mean, variance, eps, residual, RELU: tl.constexpr,  # an `Epilogue`
    LENGTH: tl.constexpr, TAPS: tl.constexpr, MIRRORED: tl.constexpr,
    TAP_STEP: tl.constexpr, IN_STEP: tl.constexpr, OUT_STEP: tl.constexpr,
    C_IN: tl.constexpr, C_WEIGHT: tl.constexpr, C_OUT: tl.constexpr,
    TILE: tl.constexpr, PRECISION: tl.constexpr, INS: tl.constexpr, OUTS: tl.constexpr,
):  # fmt: skip
    """Compute OUTS channels of one tile of output rows, which `maps.tiles` laid out.

    INS is the number of input channels in a step of the product, and 1 for a depth-wise weight.
    """
    out_tiles: tl.constexpr = (C_OUT + OUTS - 1) // OUTS
    chunks: tl.constexpr = 1 if INS == 1 else (C_IN + INS - 1) // INS
    tile = tiles + (tl.program_id(0) // out_tiles).to(tl.int64) * LENGTH
    lane, outs = tl.arange(0, TILE), tl.program_id(0) % out_tiles * OUTS + tl.arange(0, OUTS)
    taps, total = tile + (TAPS + 1) * TILE, tl.zeros((TILE, OUTS), tl.float32)
    for step in range(tl.load(taps) * chunks):
        slot = 1 + step // chunks
        tap, source = tl.load(taps + slot), tl.load(tile + slot * TILE + lane)
        matrix = weight + (TAPS - 1 - tap if MIRRORED else tap) * TAP_STEP + outs * OUT_STEP
        rows, found = features + source.to(tl.int64)[:, None] * C_IN, (source >= 0)[:, None]
        if INS == 1:
            gathered = tl.load(rows + outs[None, :], found & (outs < C_IN)[None, :], 0.0)
            total += gathered.to(tl.float32) * tl.load(matrix, outs < C_WEIGHT, 0.0)[None, :]
        else:
            ins = step % chunks * INS + tl.arange(0, INS)
            gathered = tl.load(rows + ins[None, :], found & (ins < C_IN)[None, :], 0.0)
            inside = (ins < C_IN)[:, None] & (outs < C_WEIGHT)[None, :]
            part = tl.load(matrix[None, :] + ins[:, None] * IN_STEP, inside, 0.0)
            total = tl.dot(gathered, part, total, input_precision=PRECISION)

    target, valid = tl.load(tile + lane), outs < C_OUT
    offsets = target.to(tl.int64)[:, None] * C_OUT + outs[None, :]
    wanted = (target >= 0)[:, None] & valid[None, :]
    if scale is not None:
        safe_variance = tl.load(variance + outs, valid, 1.0).to(tl.float32) + eps
        factor = tl.load(scale + outs, valid, 0.0) * tl.rsqrt(safe_variance)
        total = (total - tl.load(mean + outs, valid, 0.0)[None, :]) * factor[None, :]
    if bias is not None:
        total += tl.load(bias + outs, valid, 0.0)[None, :]
    if residual is not None:
        total += tl.load(residual + offsets, wanted, 0.0)
    if RELU:
        total = tl.where(total < 0, 0.0, total)  # unlike tl.maximum, this keeps a NaN
    tl.store(result + offsets, total, wanted)


@triton.jit
def _gradient_parts(
    features, grad, parts, inputs, outputs, ends,
    TAPS: tl.constexpr, SPAN: tl.constexpr, C_IN: tl.constexpr, C_OUT: tl.constexpr,
    PRECISION: tl.constexpr, INS: tl.constexpr, OUTS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Sum an INS x OUTS patch of the weight's gradient over one equal split of the map's pairs.

    A split may span several taps. Each tap's sum goes to `parts[split + tap]`, which no other
    split writes, so there are no atomics.
    """
    out_tiles: tl.constexpr = (C_OUT + OUTS - 1) // OUTS
    patch, split = tl.program_id(0), tl.program_id(1)
    ins = patch // out_tiles * INS + tl.arange(0, INS)
    outs = patch % out_tiles * OUTS + tl.arange(0, OUTS)
    length = tl.load(ends + TAPS - 1) // tl.num_programs(1) + 1
    begin, index = split * length, tl.arange(0, SPAN)
    tap_ends = tl.load(ends + index, index < TAPS, 2**31 - 1)
    first = tl.sum((tap_ends <= begin).to(tl.int32), 0)
    last = tl.minimum(tl.sum((tap_ends < begin + length).to(tl.int32), 0), TAPS - 1)
    for tap in range(first, last + 1):
        start = tl.maximum(tl.load(ends + tap - 1, tap > 0, 0), begin)
        stop = tl.minimum(tl.load(ends + tap), begin + length)
        total = tl.zeros((INS, OUTS), tl.float32)
        for at in range(start, stop, PAIRS):
            pair = at + tl.arange(0, PAIRS)
            source = tl.load(inputs + pair, pair < stop, 0).to(tl.int64)[:, None]
            target = tl.load(outputs + pair, pair < stop, 0).to(tl.int64)[:, None]
            inside = (pair < stop)[:, None] & (outs < C_OUT)[None, :]
            grads = tl.load(grad + target * C_OUT + outs[None, :], inside, 0.0)
            if INS == 1:
                gathered = tl.load(features + source * C_OUT + outs[None, :], inside, 0.0)
                total += tl.sum(gathered.to(tl.float32) * grads, 0)[None, :]
            else:
                inside = (pair < stop)[:, None] & (ins < C_IN)[None, :]
                gathered = tl.load(features + source * C_IN + ins[None, :], inside, 0.0)
                total = tl.dot(tl.trans(gathered), grads, total, input_precision=PRECISION)
        cells = ((split + tap) * C_IN + ins[:, None]) * C_OUT + outs[None, :]
        tl.store(parts + cells, total, (ins < C_IN)[:, None] & (outs < C_OUT)[None, :])


@triton.jit(do_not_specialize=["splits"])
def _sum_parts(
    parts, ends, result, splits, part_ins, part_outs, c_in, c_out, tap_step, in_step, out_step,
    INS: tl.constexpr, OUTS: tl.constexpr,
):  # fmt: skip
    """Add up the partial sums that `_gradient_parts` wrote for one tap of the weight's gradient."""
    ins = (tl.program_id(0) * INS + tl.arange(0, INS))[:, None]
    outs, tap = (tl.program_id(1) * OUTS + tl.arange(0, OUTS))[None, :], tl.program_id(2)
    length = tl.load(ends + tl.num_programs(2) - 1) // splits + 1
    start, stop = tl.load(ends + tap - 1, tap > 0, 0), tl.load(ends + tap)
    total, valid = tl.zeros((INS, OUTS), tl.float32), (ins < c_in) & (outs < c_out)
    for split in range(start // length, tl.where(stop > start, (stop - 1) // length + 1, 0)):
        total += tl.load(parts + ((split + tap) * part_ins + ins) * part_outs + outs, valid, 0.0)
    tl.store(result + tap * tap_step + ins * in_step + outs * out_step, total, valid)
