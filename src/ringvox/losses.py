"""Classification losses on M points or voxels.

Each is float32. It leaves out the rows whose target is `IGNORED`, and is 0 if there is no other.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ringvox.devices import on_host, uncompiled

IGNORED = -1

_EPSILON = 1e-6  # added to both terms of a ratio, so that 0 / 0 costs nothing


def cross_entropy(logits: Tensor, target: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return the class-weighted mean cross-entropy of (M, C) logits for (M,) classes in [0, C)."""
    terms = F.cross_entropy(
        logits.float(), target, class_weights, ignore_index=IGNORED, reduction="none"
    )
    counted = target != IGNORED
    total = (counted if class_weights is None else class_weights[target] * counted).sum()
    return terms.sum() / total.where(total > 0, 1)


@uncompiled
def lovasz_softmax(probabilities: Tensor, target: Tensor) -> Tensor:
    """Return the Lovász-softmax loss (Berman et al., 2018), a surrogate for 1 - mIoU.

    `probabilities` is (M, C), and `target` is (M,) in [0, C). The mean is over the classes present.
    The loss is linear in the errors once they are sorted, so the sort stays out of the graph.
    """
    if not len(target):
        return probabilities.sum()
    ignored = target == IGNORED
    is_class = target == torch.arange(probabilities.shape[1], device=target.device)[:, None]
    residuals = probabilities.T - is_class.float()  # (C, M)
    present = is_class.any(1)
    errors = residuals.detach().abs().masked_fill_(ignored, -1)  # which sorts last
    if on_host(target):
        slopes = torch.zeros(is_class.shape, device=target.device)
        for label in present.nonzero()[:, 0]:
            error, truth = errors[label], is_class[label]
            # An error below the least of the class's own members has no slope, so needs no sorting.
            rows = (error >= error[truth].min()).nonzero()[:, 0]
            slopes[label, rows] = _jaccard_slopes(error[rows], truth[rows])
    else:
        slopes = _jaccard_slopes(errors, is_class) * (present[:, None] & ~ignored)
    return (slopes * residuals).sum() / present.sum().clamp(min=1)


def _jaccard_slopes(errors: Tensor, truth: Tensor) -> Tensor:
    """Return the Lovász loss's derivative by each probability, with classes along leading axes.

    `errors` (..., M) are the absolute errors, and `truth` (..., M) marks the class's members.
    """
    # Non-negative floats order as their bits do, and integers sort several times faster.
    order = (-errors.view(torch.int32)).argsort(stable=True)
    member = truth.gather(-1, order)
    # One flat sum is faster on a GPU, which would give each row to a single block of threads.
    seen = member.flatten().cumsum(0, dtype=torch.int32).view_as(member)
    # With the i largest errors counted as wrong, the Jaccard loss is 1 - intersection / union.
    intersection = seen[..., -1:] - seen
    wrong = torch.arange(1, member.shape[-1] + 1, device=member.device, dtype=torch.float32)
    union = intersection + wrong
    # A wrong member takes one from the intersection, and any other error adds one to the union.
    steps = torch.where(member, -1, intersection / (union - 1).clamp_(min=1)).div_(union)
    return torch.empty_like(steps).scatter_(-1, order, steps)


def affinities(probabilities: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the geometric and the semantic affinity loss of an occupancy prediction.

    An affinity loss is -ln precision - ln recall - ln specificity, with soft counts. The geometric
    one scores occupied against free. The semantic one is the mean over the classes present.

    Args:
        probabilities: (M, C) class probabilities, where class 0 is free space.
        target: (M,) the true classes.
    """
    is_class = target[:, None] == torch.arange(probabilities.shape[1], device=target.device)
    counted = target != IGNORED
    # There is a column for each class, and a last one for occupied.
    soft = torch.cat([probabilities, 1 - probabilities[:, :1]], 1)
    truth = torch.cat([is_class, target[:, None] > 0], 1)
    true_positives = (soft * truth).sum(0)
    predicted = (soft * counted[:, None]).sum(0)
    positives = truth.sum(0)
    negatives = counted.sum() - positives
    true_negatives = negatives - (predicted - true_positives)
    # The three rows are precision, recall and specificity.
    numerators = torch.stack([true_positives, true_positives, true_negatives])
    denominators = torch.stack([predicted, positives, negatives])
    losses = (denominators + _EPSILON).log() - (numerators.clamp(min=0) + _EPSILON).log()
    present = positives > 0
    by_column = (losses * (present & (denominators > 0))).sum(0)
    classes, occupied = by_column.split([probabilities.shape[1], 1])
    return occupied.sum(), classes.sum() / present[:-1].sum().clamp(min=1)
