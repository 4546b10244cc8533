# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Sparse convolution with the gathering inside the matrix product.

Each kernel's inner loop has no branch, so Triton loads several steps ahead of the product.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ringvox.sparse.autograd import Epilogue, Kernels
from ringvox.sparse.fused import ceil_div, launch, maps, power_of_two
from ringvox.sparse.kernel_map import KernelMap

_PROGRAMS = 264  # about how many share a weight's gradient; two for each multiprocessor of an H100


def convolve(
    features: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    epilogue: Epilogue = Epilogue(),
    mirrored: bool = False,
) -> Tensor:
    """With `mirrored`, the weight's taps are taken in reverse."""
    tiles, outs, depthwise = kernel_map.layout(maps.tiles), weight.shape[-1], weight.dim() == 2
    result = features.new_empty(kernel_map.num_outputs, outs)
    if not depthwise and (features.shape[1] % 4 or outs % 4):
        features, weight = _aligned(features), _aligned(_aligned(weight.mT).mT)
    if 1 not in weight.stride()[1:]:
        weight = weight.contiguous()
    sizes = convolve_sizes(features.shape[1], outs, features.itemsize, depthwise)
    launch(
        _convolve, (len(tiles) * ceil_div(outs, sizes["OUTS"]),),
        features, weight, result, tiles, *epilogue,
        tiles.shape[1], len(weight), mirrored, *_steps(weight),
        features.shape[1], weight.shape[-1], outs, maps.TILE, _precision(), **sizes,
    )  # fmt: skip
    return result


def correlate(features: Tensor, grad: Tensor, kernel_map: KernelMap, result: Tensor) -> Tensor:
    """Fill the `result` with the weight's gradient. The sums have a fixed order."""
    pairs, depthwise = kernel_map.layout(maps.pair_list), result.dim() == 2
    if not depthwise and (features.shape[1] % 4 or grad.shape[1] % 4):
        features, grad = _aligned(features), _aligned(grad)
    taps, ins, outs = len(pairs.ends), 1 if depthwise else features.shape[1], grad.shape[1]
    sizes = correlate_sizes(ins, outs, grad.itemsize, depthwise)
    patches = ceil_div(ins, sizes["INS"]) * ceil_div(outs, sizes["OUTS"])
    shares = min(max(_PROGRAMS // patches, 1), ceil_div(len(pairs.inputs), 2048))
    parts = grad.new_empty(shares + taps, ins, outs, dtype=torch.float32)
    launch(
        _correlate, (patches, shares),
        features, grad, parts, *pairs, taps, power_of_two(taps), ins, outs, _precision(), **sizes,
    )  # fmt: skip
    shape = 1 if depthwise else result.shape[1], result.shape[-1]
    launch(
        _sum_parts, (ceil_div(shape[0], 8), ceil_div(shape[1], 32), taps),
        parts, pairs.ends, result, shares, ins, outs, *shape, *_steps(result), 8, 32,
    )  # fmt: skip
    return result


def _gradients(
    features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap, strides: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    depthwise, centred = weight.dim() == 2, kernel_map.centred
    backward = weight if depthwise else weight.mT, kernel_map if centred else kernel_map.transposed
    to_features = convolve(grad, *backward, mirrored=centred)
    to_weight = grad.new_empty_strided(weight.shape, strides, dtype=torch.float32)
    return to_features, correlate(features, grad, kernel_map, to_weight)


KERNELS = Kernels(convolve, _gradients)


# These were the fastest on an H100 of those that fit the 99 kB of shared memory that a GeForce has.
@cache
def convolve_sizes(ins: int, outs: int, itemsize: int, depthwise: bool) -> dict[str, Any]:
    if depthwise:
        return {"INS": 1, "OUTS": _span(outs, 64), "num_warps": 8, "num_stages": 1}
    if itemsize > 2:
        return {"INS": 16, "OUTS": _span(outs, 64), "num_warps": 8, "num_stages": 3}
    depth = 64 if ins % 64 == 0 else _span(ins, 32)
    return {"INS": depth, "OUTS": _span(outs, 128), "num_warps": 4, "num_stages": 5}


@cache
def correlate_sizes(ins: int, outs: int, itemsize: int, depthwise: bool) -> dict[str, Any]:
    most = 128 if itemsize == 2 and not depthwise else 64
    spans = {"INS": 1 if depthwise else _span(ins, most), "OUTS": _span(outs, most)}
    if itemsize > 2 or depthwise:
        return spans | {"PAIRS": 32, "num_warps": 4, "num_stages": 3}
    return spans | {"PAIRS": min(4096 // max(spans.values()), 128), "num_warps": 4, "num_stages": 5}


def _span(channels: int, most: int) -> int:
    """A side of a product's tile: a power of two, and at least 16."""
    return min(max(power_of_two(channels), 16), most)


def _steps(weight: Tensor) -> tuple[int, ...]:
    """Its strides by tap, input and output."""
    return weight.stride() if weight.dim() == 3 else (weight.stride(0), 0, weight.stride(1))


def _aligned(rows: Tensor) -> Tensor:
    """Rows that start on 16 bytes are loaded ahead, eight channels at a time."""
    return pad(rows, (0, -rows.shape[-1] % 8)) if rows.shape[-1] % 8 else rows


def _precision() -> str:
    return "ieee" if torch.get_float32_matmul_precision() == "highest" else "tf32"


@triton.jit
def _convolve(
    features, weight, result, tiles,
    bias, gain, mean, variance, eps, residual, RELU: tl.constexpr,  # an `Epilogue`
    LENGTH: tl.constexpr, TAPS: tl.constexpr, MIRRORED: tl.constexpr,
    TAP_STEP: tl.constexpr, IN_STEP: tl.constexpr, OUT_STEP: tl.constexpr,
    C_IN: tl.constexpr, C_WEIGHT: tl.constexpr, C_OUT: tl.constexpr,
    TILE: tl.constexpr, PRECISION: tl.constexpr, INS: tl.constexpr, OUTS: tl.constexpr,
):  # fmt: skip
    """A program makes OUTS channels of one of `maps.tiles`. INS is 1 if it is depth-wise."""
    across: tl.constexpr = (C_OUT + OUTS - 1) // OUTS
    chunks: tl.constexpr = 1 if INS == 1 else (C_IN + INS - 1) // INS
    tile = tiles + (tl.program_id(0) // across).to(tl.int64) * LENGTH
    lane, outs = tl.arange(0, TILE), tl.program_id(0) % across * OUTS + tl.arange(0, OUTS)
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

    target, real = tl.load(tile + lane), outs < C_OUT
    places = target.to(tl.int64)[:, None] * C_OUT + outs[None, :]
    wanted = (target >= 0)[:, None] & real[None, :]
    if gain is not None:
        spread = tl.load(variance + outs, real, 1.0).to(tl.float32) + eps
        scale = tl.load(gain + outs, real, 0.0) * tl.rsqrt(spread)
        total = (total - tl.load(mean + outs, real, 0.0)[None, :]) * scale[None, :]
    if bias is not None:
        total += tl.load(bias + outs, real, 0.0)[None, :]
    if residual is not None:
        total += tl.load(residual + places, wanted, 0.0)
    if RELU:
        total = tl.where(total < 0, 0.0, total)  # which keeps a NaN
    tl.store(result + places, total, wanted)


@triton.jit
def _correlate(
    features, grad, parts, inputs, outputs, ends,
    TAPS: tl.constexpr, SPAN: tl.constexpr, C_IN: tl.constexpr, C_OUT: tl.constexpr,
    PRECISION: tl.constexpr, INS: tl.constexpr, OUTS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """A program sums INS x OUTS over an equal share of all the pairs, which may span several taps.

    It writes each tap's sum to the part `share + tap`, which no other program does.
    """
    across: tl.constexpr = (C_OUT + OUTS - 1) // OUTS
    patch, share = tl.program_id(0), tl.program_id(1)
    ins = patch // across * INS + tl.arange(0, INS)
    outs = patch % across * OUTS + tl.arange(0, OUTS)
    length = tl.load(ends + TAPS - 1) // tl.num_programs(1) + 1
    begin, index = share * length, tl.arange(0, SPAN)
    every = tl.load(ends + index, index < TAPS, 2**31 - 1)
    first = tl.sum((every <= begin).to(tl.int32), 0)
    last = tl.minimum(tl.sum((every < begin + length).to(tl.int32), 0), TAPS - 1)
    for tap in range(first, last + 1):
        start = tl.maximum(tl.load(ends + tap - 1, tap > 0, 0), begin)
        stop = tl.minimum(tl.load(ends + tap), begin + length)
        total = tl.zeros((INS, OUTS), tl.float32)
        for at in range(start, stop, PAIRS):
            pair = at + tl.arange(0, PAIRS)
            source = tl.load(inputs + pair, pair < stop, 0).to(tl.int64)[:, None]
            target = tl.load(outputs + pair, pair < stop, 0).to(tl.int64)[:, None]
            inside = (pair < stop)[:, None] & (outs < C_OUT)[None, :]
            partners = tl.load(grad + target * C_OUT + outs[None, :], inside, 0.0)
            if INS == 1:
                gathered = tl.load(features + source * C_OUT + outs[None, :], inside, 0.0)
                total += tl.sum(gathered.to(tl.float32) * partners, 0)[None, :]
            else:
                inside = (pair < stop)[:, None] & (ins < C_IN)[None, :]
                gathered = tl.load(features + source * C_IN + ins[None, :], inside, 0.0)
                total = tl.dot(tl.trans(gathered), partners, total, input_precision=PRECISION)
        cells = ((share + tap) * C_IN + ins[:, None]) * C_OUT + outs[None, :]
        tl.store(parts + cells, total, (ins < C_IN)[:, None] & (outs < C_OUT)[None, :])


@triton.jit(do_not_specialize=["shares"])
def _sum_parts(
    parts, ends, result, shares, part_ins, part_outs, c_in, c_out, tap_step, in_step, out_step,
    INS: tl.constexpr, OUTS: tl.constexpr,
):  # fmt: skip
    ins = (tl.program_id(0) * INS + tl.arange(0, INS))[:, None]
    outs, tap = (tl.program_id(1) * OUTS + tl.arange(0, OUTS))[None, :], tl.program_id(2)
    length = tl.load(ends + tl.num_programs(2) - 1) // shares + 1
    start, stop = tl.load(ends + tap - 1, tap > 0, 0), tl.load(ends + tap)
    total, real = tl.zeros((INS, OUTS), tl.float32), (ins < c_in) & (outs < c_out)
    for share in range(start // length, tl.where(stop > start, (stop - 1) // length + 1, 0)):
        total += tl.load(parts + ((share + tap) * part_ins + ins) * part_outs + outs, real, 0.0)
    tl.store(result + tap * tap_step + ins * in_step + outs * out_step, total, real)
