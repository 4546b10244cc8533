"""Head features that count the LiDAR returns in and around each voxel of the label grid.

Polar cells straddle the label grid's voxels, so the backbone's features blur what was measured.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import constant, in_threads, on_host, uncompiled
from ringvox.jit import cached_jit
from ringvox.sparse.simd import copy
from ringvox.structures import Grid

NEIGHBOURS = 27  # a voxel and those that touch it
DENSITY_LAYERS = 13  # a voxel's own layer, six below it and six above
_ROWS_PER_THREAD = 1024  # fewer are not worth another thread


class Returns:
    """One frame's LiDAR returns, counted in the voxels of the label grid.

    Args:
        xyz: The (N, 3) points, in metres in the grid's frame.
        grid: The label grid.
        spreads: The widths, in voxels, of the squares over which `densities` averages.
    """

    def __init__(self, xyz: Tensor, grid: Grid, spreads: Sequence[int] = ()) -> None:
        self.grid = grid
        # With a margin of one voxel, every voxel of `grid` has all its neighbours.
        x, y, z = grid.shape
        x0, y0, z0 = (start - grid.voxel_size for start in grid.origin)
        self.padded = Grid((x + 2, y + 2, z + 2), (x0, y0, z0), grid.voxel_size)

        voxels = grid.locate(xyz) + 1
        offsets = self.padded.flatten(voxels)[self.padded.contains(voxels)]
        offsets, counts = offsets.unique(return_counts=True)
        self.counts = counts.new_zeros(self.padded.size, dtype=torch.uint8)
        self.counts[offsets] = counts.clamp(max=255).byte()
        cube = torch.cartesian_prod(*[constant(range(3), voxels)] * 3)
        self.neighbour_steps = self.padded.flatten(cube)

        voxels = self.padded.unflatten(offsets) - 1
        self.hit_voxels = voxels[grid.contains(voxels)]
        self.density_maps = {spread: self._density_map(spread) for spread in spreads}

    def any_in_blocks(self, blocks: Tensor, block_size: int) -> Tensor:
        """Return a (Q,) mask of the blocks, at (Q, 3) indices, that hold a return."""
        block_grid = self.grid.coarsened(block_size)
        hit = blocks.new_zeros(block_grid.size, dtype=torch.bool)
        hit.index_fill_(0, block_grid.flatten(self.hit_voxels // block_size), True)
        return hit[block_grid.flatten(blocks)]

    @uncompiled
    def around(self, voxels: Tensor) -> Tensor:
        """Count the returns in the 3x3x3 voxels around (Q, 3) voxels, as (Q, 27) fourth roots."""
        # In the padded grid, a voxel's own index is that of its lowest neighbour.
        corners = self.padded.flatten(voxels)
        if not on_host(voxels):
            return self.counts[corners[:, None] + self.neighbour_steps].float().sqrt_().sqrt_()
        result = torch.empty(len(voxels), NEIGHBOURS)
        arrays = [part.numpy() for part in (self.counts, corners, self.neighbour_steps, result)]
        in_threads(_count_around, *arrays, most=len(voxels) // _ROWS_PER_THREAD)
        return result

    @uncompiled
    def densities(self, xyz: Tensor) -> Tensor:
        """Measure how dense the returns are around (Q, 3) positions in metres, layer by layer.

        Returns:
            (Q, 13 x spreads). For each spread and each of the 13 layers around a position: the
            square root of the fraction of voxels with a return, bilinear between the squares.
        """
        position = (xyz - constant(self.grid.origin, xyz)) / self.grid.voxel_size
        reach = DENSITY_LAYERS // 2 + 1
        layer = position[:, 2].floor().long().clamp(-reach, self.grid.shape[2] - 1 + reach)
        lowest = layer + reach  # the first of the 13 layers, in a map with its margin
        if on_host(xyz):
            result = xyz.new_empty(len(xyz), len(self.density_maps), DENSITY_LAYERS)
            by_axis = position.T.contiguous()
            for index, (spread, density) in enumerate(self.density_maps.items()):
                arrays = [part.numpy() for part in (density, by_axis, lowest, result)]
                in_threads(_interpolate, *arrays, spread, index, most=len(xyz) // _ROWS_PER_THREAD)
            return result.flatten(1)

        by_spread = []
        for spread, density in self.density_maps.items():
            in_squares = position[:, :2] / spread + 0.5  # the first square is the margin
            x, y = in_squares.long().unbind(1)
            weight_x, weight_y = in_squares.frac()[:, :, None].unbind(1)
            _, width, height = density.shape
            runs = density.view(-1).unfold(0, DENSITY_LAYERS, 1)  # the 13 layers from each start
            low_x = (x * width + y) * height + lowest
            high_x = low_x + width * height
            at_low_x = runs[low_x].lerp_(runs[low_x + height], weight_y)
            at_high_x = runs[high_x].lerp_(runs[high_x + height], weight_y)
            by_spread.append(at_low_x.lerp_(at_high_x, weight_x).sqrt_())
        return torch.cat(by_spread, 1)

    def _density_map(self, spread: int) -> Tensor:
        """Compute the fraction of voxels with a return in each `spread`-wide square of each layer.

        The (X', Y', Z') result has a margin of zeros: one square in x and y, and 13 layers in z.
        """
        x, y, z = self.grid.shape
        shape = (math.ceil(x / spread) + 2, math.ceil(y / spread) + 2, z + 2 * DENSITY_LAYERS)
        squares = Grid(shape, (0, 0, 0), 1)
        square_size = constant((spread, spread, 1), self.hit_voxels)
        margin = constant((1, 1, DENSITY_LAYERS), self.hit_voxels)
        offsets = squares.flatten(self.hit_voxels // square_size + margin)
        fractions = torch.full_like(offsets, spread**-2, dtype=torch.float32)
        return fractions.new_zeros(squares.size).index_add_(0, offsets, fractions).view(shape)


@cached_jit(nogil=True)
def _count_around(
    counts: NDArray, corners: NDArray, steps: NDArray, result: NDArray, thread: int, threads: int
) -> None:
    """Fill one thread's rows of the (Q, 27) result of `Returns.around`, on a CPU."""
    fourth_roots = np.sqrt(np.sqrt(np.arange(256).astype(np.float32)))
    for row in range(thread * len(result) // threads, (thread + 1) * len(result) // threads):
        for column in range(0, NEIGHBOURS, 3):
            lowest = corners[row] + steps[column]
            for z in range(3):
                result[np.uint64(row), column + z] = fourth_roots[counts[np.uint64(lowest + z)]]


@cached_jit(nogil=True, error_model="numpy")
def _interpolate(
    density: NDArray, position: NDArray, lowest: NDArray, result: NDArray,
    spread: int, index: int, thread: int, threads: int,
) -> None:  # fmt: skip
    """Fill one thread's rows of `result[:, index]` for `Returns.densities`, on a CPU.

    The tensor code rounds differently in the last bit, so it would train to other weights.
    """
    _, width, height = density.shape
    squares = density.reshape(-1)
    output = result.reshape(-1)
    row_length = result.shape[1] * DENSITY_LAYERS
    previous = (np.float32(-1), np.float32(-1), -1)
    for row in range(thread * len(result) // threads, (thread + 1) * len(result) // threads):
        x = position[0, row] / np.float32(spread) + np.float32(0.5)
        y = position[1, row] / np.float32(spread) + np.float32(0.5)
        target = row * row_length + index * DENSITY_LAYERS
        copied = 0
        if (x, y, lowest[row] - 1) == previous:  # one voxel higher, so only the top layer is new
            copied = DENSITY_LAYERS - 1
            copy(output, target, output, target - row_length + 1, DENSITY_LAYERS - 1)
        previous = (x, y, lowest[row])

        weight_x = x - np.floor(x)
        weight_y = y - np.floor(y)
        start = (int(x) * width + int(y)) * height + lowest[row]
        for layer in range(copied, DENSITY_LAYERS):
            x0_y0 = squares[np.uint64(start + layer)]
            x0_y1 = squares[np.uint64(start + layer + height)]
            x1_y0 = squares[np.uint64(start + layer + width * height)]
            x1_y1 = squares[np.uint64(start + layer + (width + 1) * height)]
            at_x0 = x0_y0 + weight_y * (x0_y1 - x0_y0)
            at_x1 = x1_y0 + weight_y * (x1_y1 - x1_y0)
            output[np.uint64(target + layer)] = np.sqrt(at_x0 + weight_x * (at_x1 - at_x0))
