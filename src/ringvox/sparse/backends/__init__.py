"""The interface that each back end implements for sparse convolution, and their shared autograd."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import batch_norm

from ringvox.sparse.kernel_map import KernelMap


class Epilogue(NamedTuple):
    """The bias or batch norm, residual and ReLU that follow a layer. Each step is optional.

        relu((rows - mean) / sqrt(variance + eps) * scale + bias + residual)

    A kernel applies these steps as it stores its (V, C) output, which saves a pass over memory.
    """

    bias: Tensor | None = None
    scale: Tensor | None = None  # given together with mean, variance and eps
    mean: Tensor | None = None
    variance: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None  # (V, C), contiguous
    relu: bool = False

    def __call__(self, rows: Tensor) -> Tensor:
        """Apply all the steps in plain PyTorch, with gradients. `rows` may be changed in place."""
        if self.scale is not None:
            rows = batch_norm(rows, self.mean, self.variance, self.scale, self.bias, eps=self.eps)
        elif self.bias is not None:
            rows = rows.add_(self.bias)
        return self.after_norm(rows)

    def after_norm(self, rows: Tensor) -> Tensor:
        """Apply only the residual and the ReLU, in place."""
        if self.residual is not None:
            rows = rows.add_(self.residual)
        return rows.relu_() if self.relu else rows

    def require_fit(self, rows: int, channels: int) -> None:
        """Raise unless the bias and residual fit the output's shape. Kernels check no bounds."""
        if self.bias is not None and self.bias.shape != (channels,):
            raise ValueError(f"A norm of {len(self.bias)} channels does not fit {channels}.")
        if self.residual is None:
            return
        if self.residual.shape != (rows, channels) or not self.residual.is_contiguous():
            raise ValueError(f"A residual must be contiguous, and {rows} by {channels}.")


CAST_WEIGHTS: ContextVar[dict[Any, tuple[Tensor, Tensor]] | None] = ContextVar(
    "casts", default=None
)
"""The weights that have been cast so far, while the caller knows that none of them changes."""

NO_EPILOGUE = Epilogue()
Convolve = Callable[[Tensor, Tensor, KernelMap, Epilogue], Tensor]  # (features, weight, ...)


@dataclass(frozen=True)
class Kernels:
    """A back end's forward and backward functions. Calling the pair convolves with autograd.

    `backward(features, weight, output_grad, kernel_map, weight_strides)` returns the gradients of
    the features and of the weight. A weight gradient with those strides saves autograd a copy.
    """

    forward: Convolve
    backward: Callable[[Tensor, Tensor, Tensor, KernelMap, tuple[int, ...]], tuple[Tensor, Tensor]]

    def __call__(
        self, features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue
    ) -> Tensor:
        """Convolve in the features' dtype. The epilogue is fused only when gradients are off."""
        if torch.is_grad_enabled():
            return epilogue(_Convolution.apply(features, weight, kernel_map, self))
        return self.forward(features, cast_weight(weight, features.dtype), kernel_map, epilogue)


class _Convolution(torch.autograd.Function):
    """Autograd for `Kernels`. It saves only the input and the weight; backward gathers again."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap, kernels: Kernels
    ) -> Tensor:
        ctx.strides = gradient_strides(weight)
        ctx.kernel_map = kernel_map
        ctx.kernels = kernels
        weight = cast_weight(weight, features.dtype)
        ctx.save_for_backward(features, weight)
        return kernels.forward(features, weight, kernel_map, NO_EPILOGUE)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.kernels.backward(
            *ctx.saved_tensors, grad.contiguous(), ctx.kernel_map, ctx.strides
        )
        return *gradients, None, None


def gradient_strides(weight: Tensor) -> tuple[int, ...]:
    """Return the strides in which autograd takes a weight's gradient without copying it."""
    return (weight if weight.is_contiguous() else torch.empty_like(weight, device="meta")).stride()


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a weight in the features' dtype. Within `CAST_WEIGHTS`, it is cast only once."""
    if weight.dtype == dtype:
        return weight
    casts = CAST_WEIGHTS.get()
    if casts is None:
        return weight.to(dtype, memory_format=torch.contiguous_format)
    key = weight.data_ptr(), weight.shape, weight.stride(), dtype
    if key not in casts:  # the weight is held too, so that no other can take its address
        casts[key] = weight, weight.to(dtype, memory_format=torch.contiguous_format)
    return casts[key][1]
