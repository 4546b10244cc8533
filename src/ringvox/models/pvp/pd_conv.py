"""Plane Decomposed Convolution (PD-Conv): three 2D kernels in place of one 3D kernel."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from torch import nn

from ringvox.nn.sparse_layers import with_norm
from ringvox.sparse import Shape, SparseTensor

Stacking = Literal["serial", "parallel", "3d"]
Layer = Callable[[int, int, Shape], nn.Module]
"""Builds a convolution with its norm and ReLU, from (in_channels, out_channels, kernel)."""

# Kernels are in (r, theta, z) order, and named by the plane that they span.
PLANES: dict[str, Shape] = {"theta_z": (1, 3, 3), "r_z": (3, 1, 3), "r_theta": (3, 3, 1)}


class PDConv(nn.Module):
    """A convolution, norm and ReLU in each of three planes, which keep the number of channels.

    `serial` stacking applies the planes in turn, and `parallel` sums their outputs. `3d` is the
    plain 3x3x3 convolution that PD-Conv replaces.
    """

    def __init__(self, layer: Layer, channels: int, stacking: Stacking) -> None:
        super().__init__()
        self.parallel = stacking == "parallel"
        kernels: dict[str, Shape] = {"r_theta_z": (3, 3, 3)} if stacking == "3d" else PLANES
        self.planes = nn.ModuleDict(
            {name: layer(channels, channels, kernel) for name, kernel in kernels.items()}
        )

    def forward(self, x: SparseTensor) -> SparseTensor:
        if self.parallel:
            first, second, third = (plane(x) for plane in self.planes.values())
            return first + second + third
        for plane in self.planes.values():
            x = plane(x)
        return x


class PDResidual(nn.Module):
    """A residual block, `x + body(x)`, whose body is `depth` PD-Convs."""

    def __init__(self, layer: Layer, channels: int, stacking: Stacking, depth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*(PDConv(layer, channels, stacking) for _ in range(depth)))

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x + self.body(x)


class DenseLayer(nn.Module):
    """A convolution, batch norm and ReLU on every cell of a volume that `as_cells` has wrapped.

    `nn.Conv3d` only holds the weight. The sparse convolution applies it, so that theta can wrap.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel: Shape, stride: int = 1) -> None:
        super().__init__()
        self.kernel = kernel
        self.stride = (stride, stride, stride)
        self.conv = nn.Conv3d(in_channels, out_channels, kernel, stride, bias=False)
        self.norm = nn.BatchNorm3d(out_channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        weight = self.conv.weight.flatten(2).permute(2, 1, 0)  # (taps, in, out)
        convolution = partial(x.convolved, weight, self.kernel, self.stride)
        return with_norm(convolution, self.norm, relu=True)
