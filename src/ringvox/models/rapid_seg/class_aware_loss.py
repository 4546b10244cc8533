"""The contrastive term of the autoencoder's class-aware objective."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ringvox.structures import MAX_FRAMES

SAME_CLASS_MARGIN = 0.9
OTHER_CLASS_MARGIN = 0.5


def class_aware_contrast(embeddings: Tensor, labels: Tensor, frame: Tensor, anchors: int) -> Tensor:
    """The mean over anchors of relu(0.9 - nearest of its class) + relu(nearest of another - 0.5).

    Nearness is the cosine similarity of (V, C) `embeddings`, among the anchors of one frame.
    `labels` and `frame` are (V,); class 0 is never an anchor.
    """
    terms = [embeddings[:0, 0].float()]
    sampled = _balanced_sample(labels, frame, anchors)
    for rows in sampled.split(frame[sampled].unique_consecutive(return_counts=True)[1].tolist()):
        terms.append(_contrast(F.normalize(embeddings[rows].float(), dim=1), labels[rows]))
    joined = torch.cat(terms)
    return joined.sum() / max(len(joined), 1)


def _balanced_sample(labels: Tensor, frame: Tensor, limit: int) -> Tensor:
    """At most `limit` rows of each frame in turn, with an equal quota for each real class in it."""
    shuffled = torch.randperm(len(labels), device=labels.device)
    groups, order = (frame * 256 + labels)[shuffled].sort(stable=True)
    rank = torch.arange(len(groups), device=labels.device) - torch.searchsorted(groups, groups)
    real, frames = groups % 256 > 0, groups // 256
    classes = frames.new_zeros(MAX_FRAMES).index_add_(0, frames, (real & (rank == 0)).long())
    return shuffled[order[real & (rank < limit // classes.clamp(min=1)[frames])]]


def _contrast(unit: Tensor, labels: Tensor) -> Tensor:
    same = labels[:, None] == labels
    other = ~same
    same.fill_diagonal_(False)
    similarity = unit.detach() @ unit.detach().T

    def nearest(allowed: Tensor) -> Tensor:
        partner = similarity.masked_fill(~allowed, -2).argmax(1)
        return (unit * unit.index_select(0, partner)).sum(1)

    pull = (SAME_CLASS_MARGIN - nearest(same)).relu() * same.any(1)
    push = (nearest(other) - OTHER_CLASS_MARGIN).relu() * other.any(1)
    return pull + push
