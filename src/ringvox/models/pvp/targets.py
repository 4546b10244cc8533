"""What the head is trained towards, and its four losses."""

import torch
from torch import Tensor

from ringvox.losses import affinities, cross_entropy, lovasz_softmax
from ringvox.structures import NOISE, Occupancy


def coarse_labels(fine: Occupancy, block: int) -> Tensor:
    """Dense labels of blocks: the commonest real class, or else noise if there is any, or free."""
    grid, blocks = fine.grid.coarsened(block), fine.voxels // block
    labels = blocks.new_zeros(grid.size, dtype=torch.uint8).index_fill_(
        0, grid.flatten(blocks), NOISE
    )
    rows = (fine.labels != NOISE).nonzero()[:, 0]
    real = Occupancy.by_majority(grid, blocks[rows], fine.labels[rows])
    return labels.index_copy_(0, grid.flatten(real.voxels), real.labels.byte()).view(grid.shape)


def occupancy_losses(logits: Tensor, target: Tensor, class_weights: Tensor) -> dict[str, Tensor]:
    """For (M, 1 + classes) logits and (M,) labels, in float32, skipping noise."""
    scored = (target != NOISE).nonzero()[:, 0]
    logits, target = logits.index_select(0, scored).float(), target[scored].long()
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
