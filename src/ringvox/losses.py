"""Classification losses on M elements. They are float32, and zero, not NaN, when M is 0."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ringvox.devices import on_host, uncompiled


def cross_entropy(logits: Tensor, target: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """The weighted mean for (M, C) logits and (M,) classes in [0, C)."""
    if not len(target):
        return logits.float().sum()
    return F.cross_entropy(logits.float(), target, class_weights)


@uncompiled
def lovasz_softmax(probabilities: Tensor, target: Tensor) -> Tensor:
    """The Lovász extension of 1 - IoU (Berman et al., 2018), over the classes present.

    The loss is linear in the errors once they are sorted, so the sort stays out of the graph.
    """
    if not len(target):
        return probabilities.sum()
    is_class = target == torch.arange(probabilities.shape[1], device=target.device)[:, None]
    misses, present = probabilities.T - is_class.float(), is_class.any(1)  # (C, M) and (C,)
    errors, slopes = misses.detach().abs(), torch.zeros(is_class.shape, device=target.device)
    if on_host(target):
        for label in present.nonzero()[:, 0]:
            error, truth = errors[label], is_class[label]
            # Past the class's last element the Jaccard loss is flat; smaller errors weigh nothing.
            rows = (error >= error[truth].min()).nonzero()[:, 0]
            slopes[label, rows] = _jaccard_slopes(error[rows], truth[rows])
    else:
        slopes = _jaccard_slopes(errors, is_class) * present[:, None]
    return (slopes * misses).sum() / present.sum().clamp(min=1)


def _jaccard_slopes(errors: Tensor, truth: Tensor) -> Tensor:
    """The loss's derivative by each probability, along the last axis."""
    # Non-negative floats order as their bits do, and integers sort several times faster.
    order = (-errors.view(torch.int32)).argsort(stable=True)
    hits = truth.gather(-1, order)
    # One long sum, since a GPU gives each row's to one block of threads.
    seen = hits.flatten().cumsum(0, dtype=torch.int32).view_as(hits)
    left = seen[..., -1:] - seen  # of the class's elements, after this one
    union = left + torch.arange(1, hits.shape[-1] + 1, device=hits.device, dtype=torch.float32)
    # The steps of 1 - left / union: a hit takes one from the left, and a miss adds to the union.
    steps = torch.where(hits, -1, left / (union - 1).clamp_(min=1)).div_(union)
    return torch.empty_like(steps).scatter_(-1, order, steps)


def affinities(probabilities: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """-ln precision - ln recall - ln specificity of soft predictions: for occupied against free,
    which is class 0; and the mean over the classes present."""
    total, is_class = (
        len(target),
        target[:, None] == torch.arange(probabilities.shape[1], device=target.device),
    )
    # A column for each class, and a last one for occupied.
    soft = torch.cat([probabilities, 1 - probabilities[:, :1]], 1)
    truth = torch.cat([is_class, ~is_class[:, :1]], 1)
    hits, predicted, actual = (soft * truth).sum(0), soft.sum(0), truth.sum(0)
    others = total - actual
    parts = torch.stack([hits, hits, others - (predicted - hits)])
    wholes, present = torch.stack([predicted, actual, others]), actual > 0
    # The constant makes 0 / 0 cost nothing.
    losses = (wholes + 1e-6).log() - (parts.clamp(min=0) + 1e-6).log()
    classes, occupied = (losses * (present & (wholes > 0))).sum(0).split([len(actual) - 1, 1])
    return occupied.sum(), classes.sum() / present[:-1].sum().clamp(min=1)
