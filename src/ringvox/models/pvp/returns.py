"""The finest LiDAR feature: how many returns fall in a Cartesian voxel and in those around it.

Polar cells straddle the label grid's voxels, so their features alone blur what was measured.
"""

from itertools import product

import torch
from torch import Tensor

from ringvox.models.pvp.track import Track
from ringvox.structures import Batch, Grid


class Returns:
    """What the head takes from the raw points of a batch: their counts, and each frame's track."""

    CHANNELS = 27

    def __init__(self, batch: Batch, grid: Grid) -> None:
        (x, y, z), (x0, y0, z0), size = grid.shape, grid.origin, grid.voxel_size
        # With a margin of one voxel, every voxel of `grid` has all its neighbours.
        self.padded = Grid((x + 2, y + 2, z + 2), (x0 - size, y0 - size, z0 - size), size)
        voxels = grid.locate(batch.points.xyz) + 1
        offsets = batch.frame_index * self.padded.size + self.padded.flatten(voxels)
        offsets, counts = offsets[self.padded.contains(voxels)].unique(return_counts=True)
        self.counts = counts.new_zeros(len(batch), self.padded.size, dtype=torch.uint8)
        self.counts.view(-1)[offsets] = counts.clamp(max=255).byte()
        self.grid = grid
        self.tracks = [Track(frame.scan) for frame in batch.frames()]
        self.frame, self.offsets = offsets // self.padded.size, offsets % self.padded.size
        self.steps = self.padded.flatten(voxels.new_tensor(list(product(range(3), repeat=3))))

    def any_in_blocks(self, index: int, blocks: Tensor, edge: int) -> Tensor:
        """(Q,) whether each of (Q, 3) blocks, of `edge` voxels a side, holds a return."""
        voxels = self.padded.unflatten(self.offsets[self.frame == index]) - 1
        coarse = self.grid.coarsened(edge)
        hit = voxels.new_zeros(coarse.size, dtype=torch.bool)
        hit[coarse.flatten(voxels[self.grid.contains(voxels)] // edge)] = True
        return hit[coarse.flatten(blocks)]

    def around(self, index: int, voxels: Tensor) -> Tensor:
        """(Q, 27) for (Q, 3) voxels of the batch's frame `index`: 0 for none, 1 for one, then up
        with the fourth root."""
        offsets = self.padded.flatten(voxels)[:, None] + self.steps
        return self.counts[index][offsets].float().sqrt().sqrt()
