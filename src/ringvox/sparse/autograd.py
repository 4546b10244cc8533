"""The autograd of a convolution, for any back end's kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringvox.sparse.kernel_map import KernelMap

Product = Callable[[Tensor, Tensor, KernelMap], Tensor]
Gradients = Callable[[Tensor, Tensor, Tensor, KernelMap], tuple[Tensor, Tensor]]


class Kernels(NamedTuple):
    convolve: Product  # of features and a weight
    gradients: Gradients  # of those two, from them and the output's gradient

    @classmethod
    def of_products(cls, convolve: Product, correlate: Product) -> "Kernels":
        """`correlate` gives the weight's gradient, from the features and the output's gradient."""

        def gradients(x: Tensor, weight: Tensor, grad: Tensor, pairs: KernelMap) -> Any:
            return convolve(grad, *pairs.backward(weight)), correlate(x, grad, pairs)

        return cls(convolve, gradients)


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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        features, weight = (saved.detach() for saved in ctx.saved_tensors)
        grad = grad.detach().contiguous()
        to_features, to_weight = ctx.kernels.gradients(features, weight, grad, ctx.kernel_map)
        return to_features, to_weight, None, None
