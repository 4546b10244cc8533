"""What the head is trained towards, and its four losses."""

import torch
from torch import Tensor

from ringvox.losses import affinities, cross_entropy, lovasz_softmax
from ringvox.structures import Grid, Occupancy


def coarse_labels(grid: Grid, labels: Tensor, block: int) -> Tensor:
    """From (X, Y, Z) uint8, each block's commonest real class; else free, unless all is noise."""
    blocks, least = grid.coarsened(block), labels
    for axis in range(3):
        least = least.unflatten(axis, (-1, block)).amin(axis + 1)
    voxels = (labels + 1 > 1).nonzero()  # noise wraps round to 0
    real = Occupancy.by_majority(blocks, voxels // block, labels[voxels.unbind(1)].long())
    return (
        least.view(-1).scatter_(0, blocks.flatten(real.voxels), real.labels.byte()).view_as(least)
    )


def occupancy_losses(logits: Tensor, target: Tensor, class_weights: Tensor) -> dict[str, Tensor]:
    """For (M, 1 + classes) logits and (M,) labels, none of them noise; in float32."""
    logits, target = logits.float(), target.long()
    probabilities = logits.softmax(1)
    geometric, semantic = affinities(probabilities, target)
    return {
        "cross_entropy": cross_entropy(logits, target, class_weights),
        "lovasz": lovasz_softmax(probabilities, target),
        "geometric_affinity": geometric,
        "semantic_affinity": semantic,
    }


def draw(rows: Tensor, count: int) -> Tensor:
    """`count` of `rows` at random with replacement, in order, which keeps lookups local."""
    if not len(rows):
        return rows
    return rows[torch.randint(len(rows), (count,), device=rows.device).sort().values]
