"""Convolutions and blocks on a `SparseTensor`."""

from contextlib import nullcontext
from math import prod

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from ringvox.sparse import Shape, SparseTensor, VoxelSet, convolve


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

    def forward(self, x: SparseTensor) -> SparseTensor:
        voxels = x.voxels if self.stride == (1, 1, 1) else x.voxels.coarser(self.stride)[0]
        kernel_map = x.voxels.kernel_map(self.kernel, self.stride)
        device = x.features.device.type
        with torch.autocast(device, enabled=False) if self.in_float32 else nullcontext():
            return SparseTensor(convolve(x.features, self.weight, kernel_map), voxels)


class DepthwiseConv(nn.Module):
    """A submanifold convolution of each channel by itself. The weight is (taps, channels)."""

    def __init__(self, channels: int, kernel: int | Shape = 3) -> None:
        super().__init__()
        self.kernel = _triple(kernel)
        self.weight = _kernel_weight(prod(self.kernel), channels, fan_in=prod(self.kernel))

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.with_features(convolve(x.features, self.weight, x.voxels.kernel_map(self.kernel)))


class TransposedConv(nn.Module):
    """`conv_transpose3d` from `finer.coarser(stride)` back onto `finer`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int | Shape = 2, stride: int | Shape = 2
    ) -> None:
        super().__init__()
        self.kernel, self.stride = _triple(kernel), _triple(stride)
        taps = prod(self.kernel)
        self.weight = _kernel_weight(taps, in_channels, out_channels, fan_in=taps * in_channels)

    def forward(self, x: SparseTensor, finer: VoxelSet) -> SparseTensor:
        kernel_map = finer.kernel_map(self.kernel, self.stride).transposed
        return SparseTensor(convolve(x.features, self.weight, kernel_map), finer)


class RowNorm(nn.Module):
    """Batch norm of (V, C) rows that also trains on a batch of one row, or of none."""

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels, eps, momentum)

    def forward(self, rows: Tensor) -> Tensor:
        norm = self.norm
        # Once converted to SyncBatchNorm, every rank must take part, however few rows it has.
        if len(rows) < 2 and isinstance(norm, nn.BatchNorm1d):
            statistics = norm.running_mean, norm.running_var
            return batch_norm(rows, *statistics, norm.weight, norm.bias, eps=norm.eps)
        return norm(rows)


class SparseNorm(RowNorm):
    """Batch norm over voxels, then ReLU unless it is switched off."""

    def __init__(self, channels: int, relu: bool = True) -> None:
        super().__init__(channels)
        self.relu = relu

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        features = super().forward(x.features)
        return x.with_features(features.relu_() if self.relu else features)


def conv_norm(
    in_channels: int,
    out_channels: int,
    kernel: int | Shape = 3,
    stride: int | Shape = 1,
    relu: bool = True,
) -> nn.Sequential:
    conv = SparseConv(in_channels, out_channels, kernel, stride)
    return nn.Sequential(conv, SparseNorm(out_channels, relu))


class SparseResidual(nn.Module):
    """relu(body(x) + x), with a linear shortcut where the width changes."""

    def __init__(self, body: nn.Module, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = body
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            linear = nn.Linear(in_channels, out_channels, bias=False)
            self.shortcut = nn.Sequential(linear, RowNorm(out_channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.with_features((self.body(x).features + self.shortcut(x.features)).relu_())
