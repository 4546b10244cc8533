"""Classification losses on M elements. They are float32, and zero, not NaN, when M is 0."""

import torch
from torch import Tensor
from torch.nn import functional as F


def cross_entropy(logits: Tensor, target: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """The weighted mean for (M, C) logits and (M,) classes in [0, C)."""
    if not len(target):
        return logits.float().sum()
    return F.cross_entropy(logits.float(), target, class_weights)


def lovasz_softmax(probabilities: Tensor, target: Tensor) -> Tensor:
    """The Lovász extension of 1 - IoU (Berman et al., 2018), over the classes present.

    The loss is linear in the errors once they are sorted, so the sort stays out of the graph.
    """
    present = target.unique()
    is_class = target == present[:, None]  # (classes present, M)
    scores = probabilities.T.index_select(0, present)
    slopes = torch.zeros_like(scores)
    for truth, score, slope in zip(is_class, scores.detach(), slopes, strict=True):
        errors = torch.where(truth, 1 - score, score)
        # Past the class's last element the Jaccard loss is flat, so smaller errors weigh nothing.
        rows = (errors >= errors[truth].min()).nonzero()[:, 0]
        # Non-negative floats order as their bits do, and integers sort several times faster.
        rows = rows[(-errors[rows].view(torch.int32)).argsort(stable=True)]
        hits = truth[rows]
        missed, total = hits.cumsum(0), hits.sum()
        jaccard = 1 - (total - missed).double() / (total + (~hits).cumsum(0))
        steps = jaccard.diff(prepend=jaccard.new_zeros(1)).float()
        slope[rows] = torch.where(hits, -steps, steps)
    return (slopes * (scores - is_class.float())).sum() / max(len(present), 1)


def semantic_affinity(probabilities: Tensor, target: Tensor) -> Tensor:
    """-ln precision - ln recall - ln specificity of soft predictions, over the classes present."""
    counts = torch.bincount(target, minlength=probabilities.shape[1])
    right = probabilities.gather(1, target[:, None])[:, 0]
    hits = right.new_zeros(len(counts)).index_add(0, target, right)
    terms = _affinity(hits, probabilities.sum(0), counts, len(target))
    return terms.sum() / (counts > 0).sum().clamp(min=1)


def geometric_affinity(probabilities: Tensor, target: Tensor) -> Tensor:
    """The same three terms for occupied against free, which is class 0."""
    occupied, truth = 1 - probabilities[:, 0], target > 0
    return _affinity((occupied * truth).sum(), occupied.sum(), truth.sum(), len(target))


def _affinity(hits: Tensor, predicted: Tensor, actual: Tensor, total: int) -> Tensor:
    def log_loss(part: Tensor, whole: Tensor) -> Tensor:
        # The constant makes 0 / 0 cost nothing.
        return (whole + 1e-6).log() - (part.clamp(min=0) + 1e-6).log()

    others = total - actual
    rejected = others - (predicted - hits)
    specificity = log_loss(rejected, others) * (others > 0)
    return (log_loss(hits, predicted) + log_loss(hits, actual) + specificity) * (actual > 0)
