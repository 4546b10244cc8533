"""Plane Decomposed Convolution (PD-Conv): three 2D kernels in place of one 3D kernel."""

from typing import Literal, Protocol

from torch import Tensor, nn

from ringvox.sparse import Shape, SparseTensor
from ringvox.sparse.norm import BatchNormStep

Stacking = Literal["serial", "parallel", "3d"]
Shortcut = Literal["before_relu", "after_relu"]


class Layer(Protocol):
    """Builds a convolution with its norm, and with a ReLU if `relu` is set."""

    def __call__(
        self, in_channels: int, out_channels: int, kernel: Shape, *, relu: bool
    ) -> nn.Module: ...


# Kernels are in (r, theta, z) order, and named by the plane that they span.
PLANES: dict[str, Shape] = {"theta_z": (1, 3, 3), "r_z": (3, 1, 3), "r_theta": (3, 3, 1)}


class PDConv(nn.Module):
    """A convolution, norm and ReLU in each of three planes, which keep the number of channels.

    `serial` stacking applies the planes in turn, and `parallel` sums their outputs. `3d` is the
    plain 3x3x3 convolution that PD-Conv replaces. With `takes_residual`, the last ReLU waits until
    the residual has been added.
    """

    def __init__(
        self, layer: Layer, channels: int, stacking: Stacking, takes_residual: bool = False
    ) -> None:
        super().__init__()
        self.parallel = stacking == "parallel"
        kernels: dict[str, Shape] = {"r_theta_z": (3, 3, 3)} if stacking == "3d" else PLANES
        self.planes = nn.ModuleDict()
        for number, (name, kernel) in enumerate(kernels.items(), 1):
            is_last = self.parallel or number == len(kernels)
            self.planes[name] = layer(
                channels, channels, kernel, relu=not (takes_residual and is_last)
            )

    def forward(self, x: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        """Convolve `x`. A (V, C) `residual` is added before the last ReLU."""
        if self.parallel:
            first, second, third = (plane(x) for plane in self.planes.values())
            total = first + second + third
            if residual is None:
                return total
            return total.with_features((total.features + residual).relu())
        *earlier, last = self.planes.values()
        for plane in earlier:
            x = plane(x)
        return last(x, residual)


class PDResidual(nn.Module):
    """A residual block, `relu(x + body(x))`, whose body is `depth` PD-Convs.

    With the shortcut `after_relu` it is `x + relu(body(x))`, so that the body can only add.
    """

    def __init__(
        self, layer: Layer, channels: int, stacking: Stacking, depth: int, shortcut: Shortcut
    ) -> None:
        super().__init__()
        self.adds_before_relu = shortcut == "before_relu"
        body = nn.ModuleList(PDConv(layer, channels, stacking) for _ in range(depth - 1))
        body.append(PDConv(layer, channels, stacking, takes_residual=self.adds_before_relu))
        # The forms' weights have different names, so that neither loads the other's.
        self.add_module("branch" if self.adds_before_relu else "body", body)

    def forward(self, x: SparseTensor) -> SparseTensor:
        (body,) = self.children()
        *earlier, last = body.children()
        hidden = x
        for convolution in earlier:
            hidden = convolution(hidden)
        if self.adds_before_relu:
            return last(hidden, x.features.contiguous())
        return x + last(hidden)


class DenseLayer(nn.Module):
    """A convolution, batch norm and ReLU on every cell of a volume that `as_cells` has wrapped.

    `nn.Conv3d` only holds the weight. The sparse convolution applies it, so that theta can wrap.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel: Shape, stride: int = 1, relu: bool = True
    ) -> None:
        super().__init__()
        self.relu = relu
        self.kernel = kernel
        self.stride = (stride, stride, stride)
        self.conv = nn.Conv3d(in_channels, out_channels, kernel, stride, bias=False)
        self.norm = nn.BatchNorm3d(out_channels)

    def forward(self, x: SparseTensor, residual: Tensor | None = None) -> SparseTensor:
        """Convolve and normalise `x`. A (V, C) `residual` is then added, with a ReLU after it."""
        weight = self.conv.weight.flatten(2).permute(2, 1, 0)  # (taps, in, out)
        norm = BatchNormStep(self.norm, residual, self.relu or residual is not None)
        return x.convolved(weight, self.kernel, self.stride, norm)
