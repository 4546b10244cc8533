"""Sparse convolution, interpolation and batch norm in plain PyTorch, for any device and dtype.

This is the reference that the other back ends are checked against.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from ringvox.devices import tally
from ringvox.sparse.backends import Epilogue, Kernels
from ringvox.sparse.kernel_map import KernelMap


class _GroupedPairs(NamedTuple):
    """A map's pairs, grouped by tap for the products and by output row for their sum.

    A centred map's middle tap is left out, since it needs no gathering.
    """

    taps: list[tuple[int, Tensor, Tensor]]  # (tap, input rows, output rows), if it has any pairs
    order: Tensor  # (P,) sorts the pairs by output row
    starts: Tensor  # (V_out,) each output row's first position in that order


def _group_pairs(kernel_map: KernelMap) -> _GroupedPairs:
    inputs, outputs, counts = kernel_map.pairs
    middle = len(counts) // 2 if kernel_map.centred else None
    by_tap = enumerate(zip(inputs.split(counts), outputs.split(counts), strict=True))
    taps = [(tap, *rows) for tap, rows in by_tap if counts[tap] and tap != middle]
    rows = torch.cat([outputs[:0], *(rows for _, _, rows in taps)])
    sizes = tally(rows, kernel_map.num_outputs)
    return _GroupedPairs(taps, rows.argsort(stable=True), sizes.cumsum(0) - sizes)


def _forward(features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return epilogue(_apply_taps(features, weight, kernel_map))


def _backward(
    features: Tensor, weight: Tensor, grad: Tensor, kernel_map: KernelMap, _strides: object
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the features and the weight, gathering `grad` once for both."""
    weight_grad = torch.zeros_like(weight)
    features_grad = _apply_taps(grad, *kernel_map.adjoint(weight), (features, weight_grad))
    return features_grad, weight_grad.flip(0) if kernel_map.centred else weight_grad


KERNELS = Kernels(_forward, _backward)


def convolve_every_tap(
    features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue
) -> Tensor:
    """Convolve with no size that depends on the map's entries, so that `torch.export` can trace it.

    An empty tap reads a row of zeros, so this does several times the work of `KERNELS`.
    """
    padded = pad(features, (0, 0, 1, 0))
    multiply = torch.mul if weight.dim() == 2 else torch.mm
    taps = zip(kernel_map.sources + 1, weight.to(features.dtype), strict=True)
    products = (multiply(padded.index_select(0, rows), matrix) for rows, matrix in taps)
    return epilogue(reduce(torch.add, products))


def _apply_taps(
    values: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    correlate: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Convolve `values`: gather each tap's inputs, multiply by its weight, and sum by output row.

    The backward pass gives `correlate` = (the layer's input, a buffer). Each tap of the buffer is
    then filled with that tap's weight gradient, from the same gathered rows.
    """
    depthwise = weight.dim() == 2
    pairs = kernel_map.layout(_group_pairs)
    multiply = torch.mul if depthwise else torch.mm

    def summed_product(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(0) if depthwise else left.T @ right

    if pairs.taps:
        products = values.new_empty(len(pairs.order), weight.shape[-1])
        parts = products.split([len(inputs) for _, inputs, _ in pairs.taps])
        for (tap, inputs, outputs), part in zip(pairs.taps, parts, strict=True):
            gathered = values.index_select(0, inputs)
            multiply(gathered, weight[tap], out=part)
            if correlate:
                features, weight_grad = correlate
                weight_grad[tap] = summed_product(features.index_select(0, outputs), gathered)
        # This is faster than index_add_, and needs no atomics, so the sum's order is fixed.
        result = embedding_bag(pairs.order, products, pairs.starts, mode="sum")
    else:
        result = values.new_zeros(kernel_map.num_outputs, weight.shape[-1])

    if kernel_map.centred:
        middle = len(weight) // 2
        add_product = result.addcmul_ if depthwise else result.addmm_
        add_product(values, weight[middle])
        if correlate:
            features, weight_grad = correlate
            weight_grad[middle] = summed_product(features, values)
    return result


def interpolate(table: Tensor, corners: Tensor, position: Tensor, normalised: bool) -> Tensor:
    """Return (Q, C) float32 trilinear samples of a (V, C) `table` at (Q, 3) positions, in voxels.

    `corners` (8, Q) holds the rows of the voxels around each position, or -1 for an empty one.
    """
    weights = trilinear_weights(corners, position, normalised)
    rows = corners.T.clamp(min=0)
    return embedding_bag(rows, table.float(), per_sample_weights=weights.T, mode="sum")


def trilinear_weights(corners: Tensor, position: Tensor, normalised: bool) -> Tensor:
    """Return the (8, Q) weights of `interpolate`. With `normalised`, each column sums to 1."""
    fraction = (position - position.floor()).T
    along_x, along_y, along_z = torch.stack([1 - fraction, fraction], 1)
    weights = (along_x[:, None, None] * along_y[:, None] * along_z).flatten(0, 2) * (corners >= 0)
    return weights / weights.sum(0) if normalised else weights


# In the four steps of a batch norm, `count` is the number of real rows, or None if all are real.
# The other rows come out as zeros, and get no gradient.


def moments(rows: Tensor, centre: Tensor, count: Tensor | None) -> Tensor:
    """Return the (4, C) float32 sums from which a batch norm gets its mean and variance.

    They are the sums over the (V, C) rows of `row - centre`, its square, 1, and `centre`. Summing
    about the running mean, and not zero, keeps a large mean from swamping the variance.
    """
    centred = _real(rows.float() - centre, count)
    total = (
        torch.full_like(centre, len(rows)) if count is None else count.to(centre).expand_as(centre)
    )
    return torch.stack([centred.sum(0), centred.square().sum(0), total, total * centre])


def normalise_by(
    rows: Tensor,
    sums: Tensor,
    epilogue: Epilogue,
    momentum: float,
    batches: Tensor,
    count: Tensor | None,
) -> Tensor:
    """Apply the epilogue with the batch statistics in `sums`, which are all ranks' `moments`.

    It also updates the epilogue's running mean and variance in place, and adds 1 to `batches`.
    """
    assert epilogue.mean is not None and epilogue.variance is not None
    mean, variance, total = _statistics(sums)
    step = (total > 1) * momentum  # an `if` on a tensor would wait for the GPU
    epilogue.mean.lerp_(mean, step)
    epilogue.variance.lerp_(variance * total / (total - 1).clamp(min=1), step)
    batches.add_(1)
    return _real(epilogue._replace(mean=mean, variance=variance)(rows), count)


def gradient_sums(
    grad: Tensor, rows: Tensor, sums: Tensor, epilogue: Epilogue, ranks: int, count: Tensor | None
) -> Tensor:
    """Return (2, C): this rank's gradients of a batch norm's bias and scale, divided by `ranks`."""
    grad, standardised, _ = _undo_relu(_real(grad, count), rows, sums, epilogue)
    return torch.stack([grad.sum(0), (grad * standardised).sum(0)]) / ranks


def input_gradients(
    grad: Tensor,
    rows: Tensor,
    sums: Tensor,
    epilogue: Epilogue,
    ranks: int,
    count: Tensor | None,
    totals: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of a batch norm's rows and residual, from all ranks' `gradient_sums`."""
    grad, standardised, factor = _undo_relu(_real(grad, count), rows, sums, epilogue)
    mean_grad, slope = totals * ranks / sums[2]
    rows_grad = _real((grad - mean_grad - standardised * slope) * factor, count)
    return rows_grad, None if epilogue.residual is None else grad


def _real(rows: Tensor, count: Tensor | None) -> Tensor:
    """Set the (V, C) rows after the first `count` to zero."""
    if count is None:
        return rows
    return rows.where(torch.arange(len(rows), device=rows.device)[:, None] < count, 0)


def _statistics(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn `moments` into each channel's mean, biased variance and number of rows."""
    offset, squares, _, centre = sums / sums[2].clamp(min=1)
    return centre + offset, (squares - offset.square()).clamp(min=0), sums[2]


def _undo_relu(
    grad: Tensor, rows: Tensor, sums: Tensor, epilogue: Epilogue
) -> tuple[Tensor, Tensor, Tensor]:
    """Return in float32 the gradient before the ReLU, the standardised rows, and scale / std."""
    assert epilogue.scale is not None
    mean, variance, _ = _statistics(sums)
    inverse_std = (variance + epilogue.eps).rsqrt()
    if epilogue.relu:
        grad = grad * (epilogue._replace(mean=mean, variance=variance)(rows) > 0)
    return grad.float(), (rows - mean) * inverse_std, epilogue.scale * inverse_std
