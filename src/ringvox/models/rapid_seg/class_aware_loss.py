"""The contrastive term of the autoencoder's class-aware objective."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ringvox.structures import MAX_FRAMES

SAME_CLASS_MARGIN = 0.9
OTHER_CLASS_MARGIN = 0.5

_LABEL_LIMIT = 256  # every label is below this
_EXCLUDED = -2  # lower than any cosine similarity


def class_aware_contrast(embeddings: Tensor, labels: Tensor, frame: Tensor, anchors: int) -> Tensor:
    """Pull the embeddings of one class together, and push those of different classes apart.

    The loss is the mean, over sampled anchor voxels, of

        relu(0.9 - similarity to the most similar anchor of the same class)
        + relu(similarity to the most similar anchor of another class - 0.5)

    Similarity is the cosine, and an anchor is compared only with other anchors of its own scan.

    Args:
        embeddings: (V, C) the voxels' embeddings.
        labels: (V,) the voxels' classes. A voxel with the label 0 is never an anchor.
        frame: (V,) the index of each voxel's scan.
        anchors: The most anchors to sample in a scan.
    """
    terms = [embeddings[:0, 0].float()]  # empty, so that a batch without anchors has a gradient
    sampled = sample_anchors(labels, frame, anchors)
    _, anchors_by_scan = frame[sampled].unique_consecutive(return_counts=True)
    for rows in sampled.split(anchors_by_scan.tolist()):
        terms.append(_anchor_losses(F.normalize(embeddings[rows].float(), dim=1), labels[rows]))
    losses = torch.cat(terms)
    return losses.sum() / max(len(losses), 1)


def sample_anchors(labels: Tensor, frame: Tensor, limit: int) -> Tensor:
    """Draw at most `limit` labelled voxels of each scan, with an equal quota for each class in it.

    `labels` and `frame` are (V,). The result holds the drawn voxels' rows, scan by scan.
    """
    shuffled = torch.randperm(len(labels), device=labels.device)
    group, order = (frame * _LABEL_LIMIT + labels)[shuffled].sort(stable=True)
    rank = torch.arange(len(group), device=labels.device) - torch.searchsorted(group, group)
    labelled = group % _LABEL_LIMIT > 0
    scan = group // _LABEL_LIMIT
    classes = scan.new_zeros(MAX_FRAMES).index_add_(0, scan, (labelled & (rank == 0)).long())
    quota = limit // classes.clamp(min=1)[scan]
    return shuffled[order[labelled & (rank < quota)]]


def _anchor_losses(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return the (A,) losses of one scan's anchors, from their (A, C) unit-length embeddings."""
    same = labels[:, None] == labels
    other = ~same
    same.fill_diagonal_(False)
    similarity = embeddings.detach() @ embeddings.detach().T

    def highest_similarity(allowed: Tensor) -> Tensor:
        partner = similarity.masked_fill(~allowed, _EXCLUDED).argmax(1)
        return (embeddings * embeddings.index_select(0, partner)).sum(1)

    pull = (SAME_CLASS_MARGIN - highest_similarity(same)).relu() * same.any(1)
    push = (highest_similarity(other) - OTHER_CLASS_MARGIN).relu() * other.any(1)
    return pull + push
