"""Plane Decomposed Convolution: three 2D kernels in place of one 3D kernel, sparse and dense."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from torch import nn

from ringvox.nn.sparse_layers import conv_norm, with_norm
from ringvox.sparse import Shape, SparseTensor

Stacking = Literal["serial", "parallel", "3d"]
Layer = Callable[[int, int, Shape], nn.Module]

# Kernels are in (r, theta, z) order, and named by the plane that they span.
PLANES: dict[str, Shape] = {"theta_z": (1, 3, 3), "r_z": (3, 1, 3), "r_theta": (3, 3, 1)}


class PDConv(nn.Module):
    """Each plane's convolution, norm and ReLU: one after another, or side by side and summed.

    `3d` is the plain 3x3x3 convolution that it replaces. `layer(in, out, kernel)` builds one
    convolution with its norm and ReLU.
    """

    def __init__(
        self,
        layer: Layer,
        in_channels: int,
        out_channels: int,
        stacking: Stacking,
    ) -> None:
        super().__init__()
        self.parallel = stacking == "parallel"
        kernels: dict[str, Shape] = {"r_theta_z": (3, 3, 3)} if stacking == "3d" else PLANES
        self.planes = nn.ModuleDict()
        for name, kernel in kernels.items():
            reads_input = self.parallel or not self.planes
            self.planes[name] = layer(
                in_channels if reads_input else out_channels, out_channels, kernel
            )

    def forward(self, x: SparseTensor) -> SparseTensor:
        if not self.parallel:
            for plane in self.planes.values():
                x = plane(x)
            return x
        first, second, third = (plane(x) for plane in self.planes.values())
        return first + second + third


class PDResidual(nn.Module):
    """A residual block of `depth` PD-Convs; ResNet's basic block has two convolutions."""

    def __init__(self, layer: Layer, channels: int, stacking: Stacking, depth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(PDConv(layer, channels, channels, stacking) for _ in range(depth))
        )

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x + self.body(x)


def sparse_layer(in_channels: int, out_channels: int, kernel: Shape) -> nn.Module:
    """Convolution, norm and ReLU. The voxel set says whether theta wraps."""
    return conv_norm(in_channels, out_channels, kernel)


class DenseLayer(nn.Module):
    """The same on every cell of a volume, with the weight laid out as `nn.Conv3d`'s."""

    def __init__(self, in_channels: int, out_channels: int, kernel: Shape, stride: int = 1) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, (stride, stride, stride)
        self.conv = nn.Conv3d(in_channels, out_channels, kernel, stride, bias=False)
        self.norm = nn.BatchNorm3d(out_channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        weight = self.conv.weight.flatten(2).permute(2, 1, 0)
        return with_norm(
            partial(x.convolved, weight, self.kernel, self.stride), self.norm, relu=True
        )
