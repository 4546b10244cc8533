"""The four steps of `sparse.norm`'s summed norm, in stock PyTorch."""

import torch
from torch import Tensor

from ringvox.sparse.autograd import Epilogue


def moments(rows: Tensor, centre: Tensor) -> Tensor:
    """(4, C) float32 `sums` over the rows: of row - centre, of its square, of 1, and of the centre.

    About zero, the squares of a channel with a large mean would drown its variance.
    """
    about, count = rows.float() - centre, torch.full_like(centre, len(rows))
    return torch.stack([about.sum(0), about.square().sum(0), count, count * centre])


def normalise_by(
    rows: Tensor, sums: Tensor, steps: Epilogue, momentum: float, batches: Tensor
) -> Tensor:
    """It also moves the running statistics in `steps`, and counts the batch."""
    assert steps.mean is not None and steps.variance is not None
    mean, variance, count = _statistics(sums)
    share = (count > 1) * momentum
    steps.mean.lerp_(mean, share)
    steps.variance.lerp_(variance * count / (count - 1).clamp(min=1), share)
    batches.add_(1)
    return steps._replace(mean=mean, variance=variance)(rows)


def gradient_sums(grad: Tensor, rows: Tensor, sums: Tensor, steps: Epilogue, ranks: int) -> Tensor:
    """(2, C): this rank's gradients of the bias and of the gain, over the number of `ranks`."""
    passed, standard, _ = _through_relu(grad, rows, sums, steps)
    return torch.stack([passed.sum(0), (passed * standard).sum(0)]) / ranks


def input_gradients(
    grad: Tensor, rows: Tensor, sums: Tensor, steps: Epilogue, ranks: int, totals: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Of the rows and of the residual, from all ranks' `gradient_sums`."""
    passed, standard, scale = _through_relu(grad, rows, sums, steps)
    level, slope = totals * ranks / sums[2]
    return (passed - level - standard * slope) * scale, None if steps.residual is None else passed


def _statistics(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    offset, squares, _, centre = sums / sums[2].clamp(min=1)
    return centre + offset, (squares - offset.square()).clamp(min=0), sums[2]


def _through_relu(
    grad: Tensor, rows: Tensor, sums: Tensor, steps: Epilogue
) -> tuple[Tensor, Tensor, Tensor]:
    """In float32: the gradient before the ReLU, the standardised rows, and (C,) gain / spread."""
    assert steps.gain is not None
    mean, variance, _ = _statistics(sums)
    inverse = (variance + steps.eps).rsqrt()
    if steps.relu:
        grad = grad * (steps._replace(mean=mean, variance=variance)(rows) > 0)
    return grad.float(), (rows - mean) * inverse, steps.gain * inverse
