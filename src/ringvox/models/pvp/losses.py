"""The head's training targets and its four losses, which follow OpenOccupancy's baselines."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringvox.devices import thinned
from ringvox.losses import IGNORED, affinities, cross_entropy, lovasz_softmax
from ringvox.structures import NOISE, LabelSpace


def occupancy_losses(logits: Tensor, labels: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """Compute the cross-entropy, the Lovász-softmax and the two affinity losses, in float32.

    `logits` are (M, 1 + classes), and noise among the (M,) `labels` is left out. The
    (1 + classes,) class `weights` apply to the cross-entropy.
    """
    logits = logits.float()
    labels = labels.long().masked_fill(labels == NOISE, IGNORED)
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


def coarse_labels(
    labels: Tensor, frame: Tensor, blocks: Tensor, block_size: int, num_classes: int
) -> Tensor:
    """Reduce (B, X, Y, Z) uint8 voxel labels to the (Q,) labels of all blocks, in C order.

    A block takes its commonest real class. Without one it is free, unless all of it is noise.
    `frame` (Q,) and `blocks` (Q, 3) list the blocks.
    """
    lowest = labels  # free is the lowest label, and noise the highest
    highest = labels + 1  # in which noise wraps round to 0, and free is 1
    cubes = labels
    for axis in (1, 2, 3):
        lowest = lowest.unflatten(axis, (-1, block_size)).amin(axis + 1)
        highest = highest.unflatten(axis, (-1, block_size)).amax(axis + 1)
        cubes = cubes.unfold(axis, block_size, block_size)
    has_class = highest.flatten() > 1

    rows = torch.arange(len(frame), device=frame.device)
    rows, frame, blocks = thinned(has_class, rows, frame, blocks)
    members = cubes[frame, *blocks.unbind(1)].flatten(1).clamp(max=num_classes + 1).long()
    votes = members.new_zeros(len(members), num_classes + 2, dtype=torch.int32)
    votes.scatter_add_(1, members, votes.new_ones(()).expand_as(members))
    commonest = (votes[:, 1:-1].argmax(1) + 1).byte()
    return lowest.flatten().index_copy(0, rows, commonest).where(has_class, lowest.flatten())


def draw_blocks(
    frame: Tensor, eligible: Tensor, num_frames: int, count: int
) -> tuple[Tensor, Tensor]:
    """Draw `count` of each frame's eligible blocks at random, with replacement.

    `frame` (Q,) is ascending, and `eligible` (Q,) is a mask. Returns the ascending rows of the
    drawn blocks, and a mask that is false for the draws of a frame that has no eligible block.
    """
    seen = eligible.cumsum(0)
    edges = torch.searchsorted(frame, torch.arange(num_frames + 1, device=frame.device))
    before = pad(seen, (1, 0))[edges]
    totals = before.diff()[:, None]
    draws = torch.randint(2**62, (num_frames, count), device=frame.device) % totals.clamp(min=1)
    # Sorting keeps the head's lookups local. A frame's draws stay in their place among the others.
    draws = (before[:-1, None] + draws).flatten().sort().values
    drawn = (totals > 0).expand(-1, count).flatten()
    draws, drawn = thinned(drawn, draws, drawn)
    return torch.searchsorted(seen, draws, right=True).clamp(max=len(frame) - 1), drawn
