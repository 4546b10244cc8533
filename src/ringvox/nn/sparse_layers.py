"""Layers on the features of sparse voxels: linear layers, convolutions and batch norms.

An `Epilogue` is the bias, norm, residual and ReLU that a layer applies as it stores its output.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Self, cast

import torch
from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.sparse import Epilogue, Shape, SparseTensor, VoxelSet, numba_backend
from ringvox.sparse.choice import uses_numba
from ringvox.sparse.convolution import Finish
from ringvox.sparse.norm import BatchNormStep, normalise

Rows = Tensor | Sequence[Tensor]
"""A linear layer's input: one (..., C) tensor, or several (V, C) that count as concatenated."""


@uncompiled
def linear(rows: Rows, weight: Tensor, epilogue: Epilogue = Epilogue()) -> Tensor:
    """Multiply `rows` by a (C_out, C_in) weight, and apply the `epilogue`.

    Inference on a CPU uses a numba loop, since BLAS is slow on many narrow rows and fuses no bias
    or ReLU.
    """
    parts = [rows] if isinstance(rows, Tensor) else rows
    shape = parts[0].shape[:-1]
    needs_torch = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    if (
        not needs_torch
        and shape
        # Shapes that do not fit are left to torch, which raises the error.
        and all(uses_numba(part) and part.shape[:-1] == shape for part in parts)
        and sum(part.shape[-1] for part in parts) == weight.shape[1]
    ):
        epilogue.require_fit(shape.numel(), len(weight))
        flat = [part.flatten(0, -2) for part in parts]
        return numba_backend.linear(flat, weight.T, epilogue).unflatten(0, shape)
    joined = torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]
    if epilogue.scale is None:
        return epilogue.after_norm(nn.functional.linear(joined, weight, epilogue.bias))
    return epilogue(nn.functional.linear(joined, weight))


class Linear(nn.Linear):
    """An `nn.Linear` that is faster on a CPU, takes its input in parts, and can fuse a ReLU."""

    def forward(self, input: Rows, relu: bool = False) -> Tensor:
        return linear(input, self.weight, Epilogue(self.bias, relu=relu))


class MLP(nn.Sequential):
    """A multi-layer perceptron of `Linear` layers, each with the ReLU after it fused in."""

    @classmethod
    def of(cls, *widths: int, rectified: bool = False) -> Self:
        """Build an MLP with these widths, the input's first. `rectified` ends it with a ReLU."""
        layers = [layer for pair in pairwise(widths) for layer in (Linear(*pair), nn.ReLU())]
        return cls(*layers) if rectified else cls(*layers[:-1])

    def forward(self, input: Rows) -> Tensor:
        layers = list(self)
        rows = cast(Tensor, input)
        for index in range(0, len(layers), 2):
            rows = layers[index](rows, relu=index + 1 < len(layers))
        return rows


def _triple(size: int | Shape) -> Shape:
    return (size, size, size) if isinstance(size, int) else size


def _kernel_weight(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


class SparseConv(nn.Module):
    """A 3D convolution with padding (kernel - 1) // 2, computed at occupied voxels only.

    At stride 1 it is submanifold: the output has the input's voxels. At other strides the output
    has the voxels floor(coords / stride). The weight is (taps, in_channels, out_channels).
    """

    in_float32 = False  # True computes in float32 even under autocast

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int | Shape = 3, stride: int | Shape = 1
    ) -> None:
        super().__init__()
        self.kernel, self.stride = _triple(kernel), _triple(stride)
        taps = prod(self.kernel)
        self.weight = _kernel_weight(taps, in_channels, out_channels, fan_in=taps * in_channels)

    def forward(self, x: SparseTensor, epilogue: Finish = Epilogue()) -> SparseTensor:
        if not self.in_float32:
            return x.convolved(self.weight, self.kernel, self.stride, epilogue)
        with torch.autocast(x.features.device.type, enabled=False):
            return x.convolved(self.weight, self.kernel, self.stride, epilogue)


class DepthwiseConv(nn.Module):
    """A submanifold convolution of each channel by itself. The weight is (taps, channels)."""

    def __init__(self, channels: int, kernel: int | Shape = 3) -> None:
        super().__init__()
        self.kernel = _triple(kernel)
        self.weight = _kernel_weight(prod(self.kernel), channels, fan_in=prod(self.kernel))

    def forward(self, x: SparseTensor, epilogue: Finish = Epilogue()) -> SparseTensor:
        return x.convolved(self.weight, self.kernel, (1, 1, 1), epilogue)


class TransposedConv(nn.Module):
    """A transposed 3D convolution, from the voxels `finer.coarser(stride)` back onto `finer`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int | Shape = 2, stride: int | Shape = 2
    ) -> None:
        super().__init__()
        self.kernel, self.stride = _triple(kernel), _triple(stride)
        taps = prod(self.kernel)
        self.weight = _kernel_weight(taps, in_channels, out_channels, fan_in=taps * in_channels)

    def forward(
        self, x: SparseTensor, finer: VoxelSet, epilogue: Finish = Epilogue()
    ) -> SparseTensor:
        kernel_map = finer.kernel_map(self.kernel, self.stride).transposed
        return x.convolved_onto(finer, kernel_map, self.weight, epilogue)


class RowNorm(nn.Module):
    """Batch norm of (V, C) rows that also trains on a batch of one row, or of none."""

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels, eps, momentum)

    def forward(self, rows: Tensor, count: Tensor | None = None) -> Tensor:
        """Normalise the rows of a `VoxelSet`, whose `count` leaves out any padding."""
        return normalise(self.norm, rows, count=count)


class SparseNorm(RowNorm):
    """Batch norm over the voxels of a `SparseTensor`, followed by a ReLU if `relu` is set."""

    def __init__(self, channels: int, relu: bool = True) -> None:
        super().__init__(channels)
        self.relu = relu

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        return x.with_features(normalise(self.norm, x.features, None, self.relu, x.voxels.count))


class ConvNorm(nn.Sequential):
    """A `SparseConv` followed by a `SparseNorm`, which run as one kernel outside training."""

    def forward(self, x: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        """Convolve and normalise `x`. A (V, C) `residual` is then added, with a ReLU after it."""
        conv, norm = cast(tuple[SparseConv, SparseNorm], self)
        return conv(x, BatchNormStep(norm.norm, residual, norm.relu or residual is not None))


def conv_norm(
    in_channels: int,
    out_channels: int,
    kernel: int | Shape = 3,
    stride: int | Shape = 1,
    relu: bool = True,
) -> ConvNorm:
    """Build a sparse convolution with a batch norm and, if `relu` is set, a ReLU."""
    conv = SparseConv(in_channels, out_channels, kernel, stride)
    return ConvNorm(conv, SparseNorm(out_channels, relu))
