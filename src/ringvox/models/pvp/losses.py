"""The head's training targets and its four losses, which follow OpenOccupancy's baselines."""

import math

import torch
from torch import Tensor

from ringvox.losses import affinities, cross_entropy, lovasz_softmax
from ringvox.structures import Grid, LabelSpace, Occupancy


def occupancy_losses(logits: Tensor, labels: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Compute the cross-entropy, the Lovász-softmax and the two affinity losses, in float32.

    `logits` are (M, 1 + classes), and none of the (M,) `labels` is noise. The (1 + classes,) class
    `weights` apply to the cross-entropy.
    """
    logits = logits.float()
    labels = labels.long()
    probabilities = logits.softmax(1)
    geometric, semantic = affinities(probabilities, labels)
    return {
        "cross_entropy": cross_entropy(logits, labels, weights),
        "lovasz": lovasz_softmax(probabilities, labels),
        "geometric_affinity": geometric,
        "semantic_affinity": semantic,
    }


def class_weights(label_space: LabelSpace) -> list[float]:
    """Weight free and each class by 1 / ln(its voxel count), or by 1 if the counts are unknown."""
    counts = label_space.voxel_counts or [math.e] * len(label_space.names)
    return [1 / math.log(max(count, math.e)) for count in counts]


def coarse_labels(grid: Grid, labels: Tensor, block_size: int) -> Tensor:
    """Reduce (X, Y, Z) uint8 voxel labels to one label for each block.

    A block takes its commonest real class. Without one it is free, unless all of it is noise.
    """
    block_grid = grid.coarsened(block_size)
    block_labels = labels
    for axis in range(3):  # free is the lowest label and noise the highest
        block_labels = block_labels.unflatten(axis, (-1, block_size)).amin(axis + 1)
    voxels = (labels + 1 > 1).nonzero()  # neither free (0) nor noise (255, which wraps round to 0)
    real = Occupancy.by_majority(block_grid, voxels // block_size, labels[voxels.unbind(1)].long())
    block_labels.view(-1).scatter_(0, block_grid.flatten(real.voxels), real.labels.byte())
    return block_labels


def draw_voxels(blocks: Tensor, block_size: int, count: int) -> Tensor:
    """Draw (count, 3) voxels at random, with replacement, from (Q, 3) blocks; none if Q is 0."""
    if not len(blocks):
        return blocks
    rows = torch.randint(len(blocks), (count,), device=blocks.device)
    corners = blocks[rows.sort().values] * block_size  # sorting keeps the head's lookups local
    return corners + torch.randint_like(corners, block_size)
