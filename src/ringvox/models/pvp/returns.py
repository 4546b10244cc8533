"""The finest LiDAR features: the returns in a Cartesian voxel, and in those around it.

Polar cells straddle the label grid's voxels, so their features alone blur what was measured.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.structures import Grid

LAYERS = 13  # of a column of densities, centred on the voxel


class Returns:
    """One frame's (N, 3) points on the label grid. `spreads` are in voxels; see `columns`."""

    CHANNELS = 27

    def __init__(self, xyz: Tensor, grid: Grid, spreads: Sequence[int] = ()) -> None:
        (x, y, z), (x0, y0, z0), size = grid.shape, grid.origin, grid.voxel_size
        # With a margin of one voxel, every voxel of `grid` has all its neighbours.
        self.grid = grid
        self.padded = Grid((x + 2, y + 2, z + 2), (x0 - size, y0 - size, z0 - size), size)
        voxels = grid.locate(xyz) + 1
        offsets = self.padded.flatten(voxels)[self.padded.contains(voxels)]
        offsets, counts = offsets.unique(return_counts=True)
        self.counts = counts.new_zeros(self.padded.size, dtype=torch.uint8)
        self.counts[offsets] = counts.clamp(max=255).byte()
        self.steps = self.padded.flatten(torch.cartesian_prod(*[constant(range(3), voxels)] * 3))
        voxels = self.padded.unflatten(offsets) - 1
        self.hit = voxels[grid.contains(voxels)]
        self.densities = {spread: self._density(spread) for spread in spreads}

    def any_in_blocks(self, blocks: Tensor, edge: int) -> Tensor:
        """(Q,) whether each of (Q, 3) blocks, of `edge` voxels a side, holds a return."""
        coarse = self.grid.coarsened(edge)
        hit = blocks.new_zeros(coarse.size, dtype=torch.bool)
        return hit.index_fill_(0, coarse.flatten(self.hit // edge), True)[coarse.flatten(blocks)]

    def around(self, voxels: Tensor) -> Tensor:
        """(Q, 27) for (Q, 3) voxels: 0 for no return, 1 for one, then up with the fourth root."""
        return self.counts[self.padded.flatten(voxels)[:, None] + self.steps].float().sqrt().sqrt()

    def columns(self, xyz: Tensor) -> list[Tensor]:
        """For each spread, (Q, LAYERS): the root of the share of voxels with a return, within
        about that many voxels of (Q, 3) positions, in each layer from below them to above."""
        position = (xyz - constant(self.grid.origin, xyz)) / self.grid.voxel_size
        reach = LAYERS // 2 + 1
        lowest = position[:, 2].floor().long().clamp(-reach, self.grid.shape[2] - 1 + reach) + reach
        columns = []
        for spread, density in self.densities.items():
            between = position[:, :2] / spread + 0.5  # the first square is the margin
            (x, y), (right, up) = between.long().unbind(1), between.frac()[:, :, None].unbind(1)
            _, width, height = density.shape
            runs, start = density.view(-1).unfold(0, LAYERS, 1), (x * width + y) * height + lowest
            near, far = (
                runs[first].lerp_(runs[first + height], up)
                for first in (start, start + width * height)
            )
            columns.append(near.lerp_(far, right).sqrt_())
        return columns

    def _density(self, spread: int) -> Tensor:
        """The share of voxels hit in each square of each layer, inside a margin of zeros."""
        x, y, z = self.grid.shape
        squares = Grid((-(-x // spread) + 2, -(-y // spread) + 2, z + 2 * LAYERS), (0, 0, 0), 1)
        scale, margin = constant((spread, spread, 1), self.hit), constant((1, 1, LAYERS), self.hit)
        offsets = squares.flatten(self.hit // scale + margin)
        shares = torch.full_like(offsets, spread**-2, dtype=torch.float32)
        return shares.new_zeros(squares.size).index_add_(0, offsets, shares).view(squares.shape)
