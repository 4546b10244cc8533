"""Plane Decomposed Convolution: three 2D kernels in place of one 3D kernel, sparse and dense."""

from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import conv3d, pad
from torch.utils.checkpoint import checkpoint

from ringvox.nn.sparse_layers import conv_norm
from ringvox.sparse import Shape, SparseTensor

Stacking = Literal["serial", "parallel", "3d"]
Layer = Callable[[int, int, Shape], nn.Module]
Volume = TypeVar("Volume", Tensor, SparseTensor)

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

    def forward(self, x: Volume) -> Volume:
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

    def forward(self, x: Volume) -> Volume:
        return x + self.body(x)


def sparse_layer(in_channels: int, out_channels: int, kernel: Shape) -> nn.Module:
    """On a `SparseTensor`, whose voxel set says whether theta wraps."""
    return conv_norm(in_channels, out_channels, kernel)


class DenseLayer(nn.Module):
    """Convolution, norm and ReLU on a (B, C, R, A, Z) volume, padded with 0 unless theta wraps."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: Shape, stride: int = 1, *, wraps: bool
    ) -> None:
        super().__init__()
        self.wraps = wraps and kernel[1] == 3
        self.padding = (kernel[0] // 2, 0 if wraps else kernel[1] // 2, kernel[2] // 2)
        self.conv = nn.Conv3d(in_channels, out_channels, kernel, stride, self.padding, bias=False)
        self.norm = nn.BatchNorm3d(out_channels)

    def forward(self, volume: Tensor) -> Tensor:
        if not self.wraps:
            return self.norm(self._convolve(volume)).relu_()
        # Backward pads again rather than keep the copy; it does not repeat the convolution.
        result = checkpoint(self._wrapped, volume, use_reentrant=False, preserve_rng_state=False)
        return self.norm(result).relu_()

    def _wrapped(self, volume: Tensor) -> Tensor:
        return self._convolve(torch.cat([volume[:, :, :, -1:], volume, volume[:, :, :, :1]], 3))

    def _convolve(self, volume: Tensor) -> Tensor:
        if not (volume.is_cpu and torch.is_autocast_enabled("cpu") and min(volume.shape[2:]) < 3):
            return self.conv(volume)
        # Where oneDNN pads an axis shorter than the kernel, its bf16 gradient reads stray memory.
        sides = [size for size in reversed(self.padding) for _ in range(2)]
        return conv3d(pad(volume, sides), self.conv.weight, stride=self.conv.stride)
