"""Convolutions and blocks on a `SparseTensor`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import cast

import torch
from torch import Tensor, nn

from ringvox.nn.linear import linear
from ringvox.sparse import Epilogue, Shape, SparseTensor, VoxelSet, convolve
from ringvox.sparse.norm import Norm, folded, normalise


def _triple(size: int | Shape) -> Shape:
    return (size, size, size) if isinstance(size, int) else size


def _kernel_weight(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class SparseConv(nn.Module):
    """`conv3d` with padding (kernel - 1) // 2, computed at occupied voxels only.

    At stride 1 it is submanifold: the output has the input's voxels. Otherwise it has the voxels
    floor(coords / stride). The weight is (taps, in_channels, out_channels).
    """

    in_float32 = False  # even under autocast

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int | Shape = 3, stride: int | Shape = 1
    ) -> None:
        super().__init__()
        self.kernel, self.stride = _triple(kernel), _triple(stride)
        taps = prod(self.kernel)
        self.weight = _kernel_weight(taps, in_channels, out_channels, fan_in=taps * in_channels)

    def forward(self, x: SparseTensor, epilogue: Epilogue = Epilogue()) -> SparseTensor:
        exact = self.in_float32
        with torch.autocast(x.features.device.type, enabled=False) if exact else nullcontext():
            return x.convolved(self.weight, self.kernel, self.stride, epilogue)


class DepthwiseConv(nn.Module):
    """A submanifold convolution of each channel by itself. The weight is (taps, channels)."""

    def __init__(self, channels: int, kernel: int | Shape = 3) -> None:
        super().__init__()
        self.kernel = _triple(kernel)
        self.weight = _kernel_weight(prod(self.kernel), channels, fan_in=prod(self.kernel))

    def forward(self, x: SparseTensor, epilogue: Epilogue = Epilogue()) -> SparseTensor:
        return x.convolved(self.weight, self.kernel, (1, 1, 1), epilogue)


class TransposedConv(nn.Module):
    """`conv_transpose3d` from `finer.coarser(stride)` back onto `finer`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int | Shape = 2, stride: int | Shape = 2
    ) -> None:
        super().__init__()
        self.kernel, self.stride = _triple(kernel), _triple(stride)
        taps = prod(self.kernel)
        self.weight = _kernel_weight(taps, in_channels, out_channels, fan_in=taps * in_channels)

    def forward(
        self, x: SparseTensor, finer: VoxelSet, epilogue: Epilogue = Epilogue()
    ) -> SparseTensor:
        kernel_map = finer.kernel_map(self.kernel, self.stride).transposed
        return SparseTensor(convolve(x.features, self.weight, kernel_map, epilogue), finer)


class RowNorm(nn.Module):
    """Batch norm of (V, C) rows that also trains on a batch of one row, or of none."""

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels, eps, momentum)

    def forward(self, rows: Tensor) -> Tensor:
        return normalise(self.norm, rows)


class SparseNorm(RowNorm):
    """Batch norm over voxels, then ReLU unless it is switched off."""

    def __init__(self, channels: int, relu: bool = True) -> None:
        super().__init__(channels)
        self.relu = relu

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return x.with_features(normalise(self.norm, x.features, relu=self.relu))


def with_norm(
    convolution: Callable[..., SparseTensor], norm: Norm, relu: bool, residual: Tensor | None = None
) -> SparseTensor:
    """relu(norm(convolution()) + residual). Outside training, one kernel does it all."""
    if not norm.training:
        return convolution(epilogue=folded(norm, residual, relu))
    x = convolution()
    return x.with_features(normalise(norm, x.features, residual, relu))


class ConvNorm(nn.Sequential):
    def forward(self, x: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        """With a (V, C) `residual`, which the ReLU always follows."""
        conv, last = cast(tuple[SparseConv, SparseNorm], self)
        return with_norm(partial(conv, x), last.norm, last.relu or residual is not None, residual)


def conv_norm(
    in_channels: int,
    out_channels: int,
    kernel: int | Shape = 3,
    stride: int | Shape = 1,
    relu: bool = True,
) -> ConvNorm:
    conv = SparseConv(in_channels, out_channels, kernel, stride)
    return ConvNorm(conv, SparseNorm(out_channels, relu))


class SparseResidual(nn.Module):
    """relu(body(x) + x), with a linear shortcut where the width changes."""

    def __init__(self, body: nn.Module, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = body
        self.shortcut = None
        if in_channels != out_channels:
            projection = nn.Linear(in_channels, out_channels, bias=False)
            self.shortcut = nn.Sequential(projection, RowNorm(out_channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        shortcut = self._shortcut(x.features)
        *first, last = self.body if type(self.body) is nn.Sequential else [self.body]
        for layer in first:
            x = layer(x)
        if isinstance(last, ConvNorm) and not last[1].relu:
            return last(x, shortcut.contiguous())
        return x.with_features((last(x).features + shortcut).relu_())

    def _shortcut(self, rows: Tensor) -> Tensor:
        if self.shortcut is None:
            return rows
        projection, last = cast(tuple[nn.Linear, RowNorm], self.shortcut)
        if last.norm.training:
            return last(projection(rows))
        return linear(rows, projection.weight, folded(last.norm))
