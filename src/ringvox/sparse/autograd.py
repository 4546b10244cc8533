"""The autograd of a convolution, for back ends that give its two products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringvox.sparse.kernel_map import KernelMap


class Kernels(NamedTuple):
    convolve: Callable[[Tensor, Tensor, KernelMap], Tensor]  # of features and a weight
    correlate: Callable[
        [Tensor, Tensor, KernelMap], Tensor
    ]  # of features and the output's gradient


class Convolution(torch.autograd.Function):
    """Keeps only the input and the weight: backward gathers again rather than store P rows."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.kernel_map, ctx.kernels = kernel_map, kernels
        return kernels.convolve(features.detach(), weight.detach(), kernel_map)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        features, weight = (saved.detach() for saved in ctx.saved_tensors)
        grad, to_features, to_weight = grad.detach().contiguous(), None, None
        if ctx.needs_input_grad[0]:
            to_features = ctx.kernels.convolve(grad, *ctx.kernel_map.backward(weight))
        if ctx.needs_input_grad[1]:
            to_weight = ctx.kernels.correlate(features, grad, ctx.kernel_map)
        return to_features, to_weight, None, None
