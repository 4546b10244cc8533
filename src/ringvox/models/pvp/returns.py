"""The finest LiDAR features: the returns in a Cartesian voxel, and in those around it.

Polar cells straddle the label grid's voxels, so their features alone blur what was measured.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import constant, in_threads, on_host, uncompiled
from ringvox.jit import cached_jit
from ringvox.sparse.simd import copy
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

    @uncompiled
    def around(self, voxels: Tensor) -> Tensor:
        """(Q, 27) for (Q, 3) voxels: 0 for no return, 1 for one, then up with the fourth root."""
        corners = self.padded.flatten(voxels)
        if on_host(voxels):
            result = torch.empty(len(voxels), self.CHANNELS)
            arrays = [part.numpy() for part in (self.counts, corners, self.steps, result)]
            in_threads(_look_around, *arrays, most=len(voxels) // 1024)
            return result
        return self.counts[corners[:, None] + self.steps].float().sqrt_().sqrt_()

    @uncompiled
    def columns(self, xyz: Tensor) -> Tensor:
        """(Q, LAYERS for each spread): the root of the share of voxels with a return, within
        about that many voxels of (Q, 3) positions, in each layer from below them to above."""
        position = (xyz - constant(self.grid.origin, xyz)) / self.grid.voxel_size
        reach = LAYERS // 2 + 1
        lowest = position[:, 2].floor().long().clamp(-reach, self.grid.shape[2] - 1 + reach) + reach
        if on_host(xyz):
            result, places = (
                xyz.new_empty(len(xyz), len(self.densities), LAYERS),
                position.T.contiguous(),
            )
            for index, (spread, density) in enumerate(self.densities.items()):
                arrays = [part.numpy() for part in (density, places, lowest, result)]
                in_threads(_interpolate, *arrays, spread, index, most=len(xyz) // 1024)
            return result.flatten(1)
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
        return torch.cat(columns, 1)

    def _density(self, spread: int) -> Tensor:
        """The share of voxels hit in each square of each layer, inside a margin of zeros."""
        x, y, z = self.grid.shape
        squares = Grid((-(-x // spread) + 2, -(-y // spread) + 2, z + 2 * LAYERS), (0, 0, 0), 1)
        scale, margin = constant((spread, spread, 1), self.hit), constant((1, 1, LAYERS), self.hit)
        offsets = squares.flatten(self.hit // scale + margin)
        shares = torch.full_like(offsets, spread**-2, dtype=torch.float32)
        return shares.new_zeros(squares.size).index_add_(0, offsets, shares).view(squares.shape)


@cached_jit(nogil=True)
def _look_around(
    counts: NDArray, corners: NDArray, steps: NDArray, result: NDArray, thread: int, threads: int
) -> None:
    roots = np.sqrt(np.sqrt(np.arange(256).astype(np.float32)))
    for row in range(thread * len(result) // threads, (thread + 1) * len(result) // threads):
        for column in range(0, 27, 3):
            lowest = corners[row] + steps[column]
            for z in range(3):
                result[np.uint64(row), column + z] = roots[counts[np.uint64(lowest + z)]]


@cached_jit(nogil=True, error_model="numpy")
def _interpolate(
    density: NDArray, position: NDArray, lowest: NDArray, result: NDArray,
    spread: int, index: int, thread: int, threads: int,
) -> None:  # fmt: skip
    """A voxel above the last one needs only one more layer."""
    (_, width, height), squares, flat = density.shape, density.reshape(-1), result.reshape(-1)
    step, last = result.shape[1] * LAYERS, (np.float32(-1), np.float32(-1), -1)
    for row in range(thread * len(result) // threads, (thread + 1) * len(result) // threads):
        x, y = (
            position[0, row] / np.float32(spread) + np.float32(0.5),
            position[1, row] / np.float32(spread) + np.float32(0.5),
        )
        target, known = row * step + index * LAYERS, 0
        if (x, y, lowest[row] - 1) == last:
            known = LAYERS - 1
            copy(flat, target, flat, target - step + 1, LAYERS - 1)
        last, right, up = (x, y, lowest[row]), x - np.floor(x), y - np.floor(y)
        start = (int(x) * width + int(y)) * height + lowest[row]
        for layer in range(known, LAYERS):
            a, b = squares[np.uint64(start + layer)], squares[np.uint64(start + layer + height)]
            c = squares[np.uint64(start + layer + width * height)]
            d = squares[np.uint64(start + layer + (width + 1) * height)]
            near, far = a + up * (b - a), c + up * (d - c)
            flat[np.uint64(target + layer)] = np.sqrt(near + right * (far - near))
