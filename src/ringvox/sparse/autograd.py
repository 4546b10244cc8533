"""What a back end supplies for a convolution, and the autograd that they all share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import batch_norm

from ringvox.sparse.kernel_map import KernelMap


class Epilogue(NamedTuple):
    """What is done to (V, C) rows before they are stored. Any step may be left out.

    relu((rows - mean) / sqrt(variance + eps) * gain + bias + residual)
    """

    bias: Tensor | None = None
    gain: Tensor | None = None  # which needs the next three
    mean: Tensor | None = None
    variance: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None  # (V, C), contiguous
    relu: bool = False

    def __call__(self, rows: Tensor) -> Tensor:
        """In plain PyTorch, with gradients. It may change `rows`."""
        if self.gain is not None:
            rows = batch_norm(rows, self.mean, self.variance, self.gain, self.bias, eps=self.eps)
        elif self.bias is not None:
            rows = rows.add_(self.bias)
        return self.after_norm(rows)

    def require_fit(self, rows: int, channels: int) -> None:
        """The kernels check no bounds."""
        if self.bias is not None and self.bias.shape != (channels,):
            raise ValueError(f"A norm of {len(self.bias)} channels does not fit {channels}.")
        residual = self.residual
        if residual is not None and (
            residual.shape != (rows, channels) or not residual.is_contiguous()
        ):
            raise ValueError(f"A residual must be contiguous, and {rows} by {channels}.")

    def after_norm(self, rows: Tensor) -> Tensor:
        rows = rows if self.residual is None else rows.add_(self.residual)
        return rows.relu_() if self.relu else rows


class Kernels(NamedTuple):
    convolve: Callable[[Tensor, Tensor, KernelMap, Epilogue], Tensor]  # features and a weight
    # Of those two, from them and the output's gradient. The weight's is best given in the strides
    # that come last, which saves autograd a copy.
    gradients: Callable[[Tensor, Tensor, Tensor, KernelMap, tuple[int, ...]], tuple[Tensor, Tensor]]

    def __call__(
        self, features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue
    ) -> Tensor:
        """In the features' dtype. Without gradients, the epilogue is part of the kernel."""
        if torch.is_grad_enabled():
            return epilogue(_Convolution.apply(features, weight, kernel_map, self))
        return self.convolve(features, _cast(weight, features), kernel_map, epilogue)


class _Convolution(torch.autograd.Function):
    """Keeps only the input and the weight: backward gathers again rather than store P rows."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap, kernels: Kernels
    ) -> Tensor:
        ctx.strides = (
            weight if weight.is_contiguous() else torch.empty_like(weight, device="meta")
        ).stride()
        weight = _cast(weight, features)
        ctx.save_for_backward(features, weight)
        ctx.kernel_map, ctx.kernels = kernel_map, kernels
        return kernels.convolve(features, weight, kernel_map, Epilogue())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.kernels.gradients(
            *ctx.saved_tensors, grad.contiguous(), ctx.kernel_map, ctx.strides
        )
        return *gradients, None, None


def _cast(weight: Tensor, like: Tensor) -> Tensor:
    if weight.dtype == like.dtype:
        return weight
    return weight.to(like.dtype, memory_format=torch.contiguous_format)
