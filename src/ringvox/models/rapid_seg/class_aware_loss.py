"""The contrastive term of the autoencoder's class-aware objective."""

import torch
from torch import Tensor
from torch.nn import functional as F

SAME_CLASS_MARGIN = 0.9
OTHER_CLASS_MARGIN = 0.5


def class_aware_contrast(embeddings: Tensor, labels: Tensor, frame: Tensor, anchors: int) -> Tensor:
    """The mean over anchors of relu(0.9 - nearest of its class) + relu(nearest of another - 0.5).

    Nearness is the cosine similarity of (V, C) `embeddings`, among the anchors of one frame.
    `labels` and `frame` are (V,); class 0 is never an anchor.
    """
    terms = [embeddings[:0, 0].float()]
    for index in frame.unique():
        rows = _balanced_sample(labels * (frame == index), anchors)
        if len(rows):
            terms.append(_contrast(F.normalize(embeddings[rows].float(), dim=1), labels[rows]))
    joined = torch.cat(terms)
    return joined.sum() / max(len(joined), 1)


def _balanced_sample(labels: Tensor, limit: int) -> Tensor:
    """At most `limit` rows, with an equal quota for each real class present."""
    shuffled = labels.nonzero()[:, 0]
    shuffled = shuffled[torch.randperm(len(shuffled), device=labels.device)]
    classes = labels[shuffled]
    present = classes.unique()
    quota = limit // max(len(present), 1)
    return torch.cat([shuffled[:0], *(shuffled[classes == label][:quota] for label in present)])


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
