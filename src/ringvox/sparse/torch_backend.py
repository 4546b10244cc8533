"""Sparse convolution in stock PyTorch, for any device: gather, multiply, sum by row."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from ringvox.sparse.kernel_map import KernelMap


def convolve(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    """(V_in, C_in) to (V_out, C_out). `weight` is (taps, C_in, C_out), or (taps, C) depth-wise."""
    device = features.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        features, weight = features.to(dtype), weight.to(dtype)
    return _Convolution.apply(features.contiguous(), weight, kernel_map)


class _Convolution(torch.autograd.Function):
    """Keeps only the input and the weight: backward gathers again rather than store P rows."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.kernel_map = kernel_map
        return _apply_taps(features, weight, kernel_map)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight = ctx.saved_tensors
        grad_weight = torch.zeros_like(weight)
        flipped = weight if weight.dim() == 2 else weight.mT
        # The input's gradient is the transposed convolution of the output's. Both gradients need
        # the same gathered rows, so one pass makes them.
        grad_features = _apply_taps(
            grad.contiguous(), flipped, ctx.kernel_map.transposed(), (features, grad_weight)
        )
        return grad_features, grad_weight, None


def _apply_taps(
    values: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    correlate: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Convolve `values`. With `correlate` = (rows on the output side, buffer), also fill each
    tap of the buffer with the sum over its pairs of output row x input row."""
    depthwise = weight.dim() == 2
    inputs, outputs = kernel_map.inputs, kernel_map.outputs

    def summed_product(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(0) if depthwise else left.T @ right

    products = values.new_empty(len(inputs.rows), weight.shape[-1])
    shares = products.split([len(rows) for rows in inputs.by_tap])
    for tap, (rows, share) in enumerate(zip(inputs.by_tap, shares, strict=True)):
        if not len(rows):
            continue
        gathered = values.index_select(0, rows)
        (torch.mul if depthwise else torch.mm)(gathered, weight[tap], out=share)
        if correlate:
            partners = correlate[0].index_select(0, outputs.by_tap[tap])
            correlate[1][tap] = summed_product(partners, gathered)

    if len(products):
        # Faster than index_add_, and it needs no atomics, so the sum's order is fixed.
        order, starts = outputs.bags
        result = embedding_bag(order, products, starts, mode="sum")
    else:
        result = values.new_zeros(outputs.num_rows, weight.shape[-1])

    if (centre := kernel_map.identity_tap) is not None:
        (result.addcmul_ if depthwise else result.addmm_)(values, weight[centre])
        if correlate:
            correlate[1][centre] = summed_product(correlate[0], values)
    return result
