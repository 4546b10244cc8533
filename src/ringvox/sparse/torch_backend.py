"""Sparse convolution in stock PyTorch, for any device and dtype: gather, multiply, sum by row."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ringvox.devices import tally
from ringvox.sparse.autograd import Epilogue, Kernels
from ringvox.sparse.kernel_map import KernelMap


def _convolve(
    features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue
) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return epilogue(_apply_taps(features, weight, kernel_map))


class _Bags(NamedTuple):
    """A map's pairs, without those of a centred map's middle tap, which needs no gathering."""

    taps: list[tuple[int, Tensor, Tensor]]  # each tap that has any, with its inputs and outputs
    order: Tensor  # (P,) the pairs by output row
    starts: Tensor  # (V_out,) of each row's run in that order


def _bags(kernel_map: KernelMap) -> _Bags:
    inputs, outputs, counts = kernel_map.pairs
    middle = len(counts) // 2 if kernel_map.centred else None
    by_tap = zip(range(len(counts)), inputs.split(counts), outputs.split(counts), strict=True)
    taps = [entry for entry in by_tap if counts[entry[0]] and entry[0] != middle]
    rows = torch.cat([outputs[:0], *(rows for _, _, rows in taps)])
    sizes = tally(rows, kernel_map.num_outputs)
    return _Bags(taps, rows.argsort(stable=True), sizes.cumsum(0) - sizes)


def _gradients(
    features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap, _: object
) -> tuple[Tensor, Tensor]:
    """Both come from one gathering of the output's gradient."""
    to_weight = torch.zeros_like(weight)
    to_features = _apply_taps(grad, *kernel_map.backward(weight), (features, to_weight))
    return to_features, to_weight.flip(0) if kernel_map.centred else to_weight


KERNELS = Kernels(_convolve, _gradients)


def _apply_taps(
    values: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    correlate: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Convolve `values`. With `correlate` = (rows on the output side, buffer), also fill each
    tap of the buffer with the sum over its pairs of output row x input row."""
    depthwise, bags = weight.dim() == 2, kernel_map.layout(_bags)

    def summed_product(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(0) if depthwise else left.T @ right

    if bags.taps:
        products = values.new_empty(len(bags.order), weight.shape[-1])
        shares = products.split([len(inputs) for _, inputs, _ in bags.taps])
        for (tap, inputs, outputs), share in zip(bags.taps, shares, strict=True):
            gathered = values.index_select(0, inputs)
            (torch.mul if depthwise else torch.mm)(gathered, weight[tap], out=share)
            if correlate:
                correlate[1][tap] = summed_product(correlate[0].index_select(0, outputs), gathered)
        # Faster than index_add_, and it needs no atomics, so the sum's order is fixed.
        result = embedding_bag(bags.order, products, bags.starts, mode="sum")
    else:
        result = values.new_zeros(kernel_map.num_outputs, weight.shape[-1])

    if kernel_map.centred:
        (result.addcmul_ if depthwise else result.addmm_)(values, weight[len(weight) // 2])
        if correlate:
            correlate[1][len(weight) // 2] = summed_product(correlate[0], values)
    return result
