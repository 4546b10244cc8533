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
from ringvox.structures import Batch, Grid

NEIGHBOURS = 27  # a voxel and those that touch it
DENSITY_LAYERS = 13  # a voxel's own layer, six below it and six above
_ROWS_PER_THREAD = 1024  # fewer are not worth another thread


class Returns:
    """A batch's LiDAR returns, counted in the voxels of the label grid.

    Args:
        batch: The points, in metres in the grid's frame.
        grid: The label grid.
        spreads: The widths, in voxels, of the squares over which `densities` averages.
    """

    def __init__(self, batch: Batch, grid: Grid, spreads: Sequence[int] = ()) -> None:
        self.grid = grid
        self.num_frames = len(batch)
        # With a margin of one voxel, every voxel of `grid` has all its neighbours.
        x, y, z = grid.shape
        x0, y0, z0 = (start - grid.voxel_size for start in grid.origin)
        self.padded = Grid((x + 2, y + 2, z + 2), (x0, y0, z0), grid.voxel_size)

        voxels = grid.locate(batch.points.xyz) + 1
        spare = len(batch) * self.padded.size  # for the points outside, and for a batch's padding
        offsets = _offsets(self.padded, batch.frame_index, voxels).clamp(max=spare)
        offsets, counts = count_each(offsets.where(self.padded.contains(voxels), spare))
        self.counts = counts.new_zeros(spare + 1, dtype=torch.uint8)
        self.counts.scatter_(0, offsets, counts.clamp(max=255).byte())
        cube = torch.cartesian_prod(*[constant(range(3), voxels)] * 3)
        self.neighbour_steps = self.padded.flatten(cube)

        # The voxels that hold a return. `is_hit` marks each of them once, if it is in the grid.
        self.hit_frame = offsets // self.padded.size
        self.hit_voxels = self.padded.unflatten(offsets % self.padded.size) - 1
        self.is_hit = grid.contains(self.hit_voxels) & (offsets.diff(prepend=offsets[:1] - 1) > 0)
        self.density_maps = {spread: self._density_map(spread) for spread in spreads}

    def any_in_blocks(self, frame: Tensor, blocks: Tensor, block_size: int) -> Tensor:
        """Return a (Q,) mask of the (Q, 3) blocks of the (Q,) frames that hold a return."""
        block_grid = self.grid.coarsened(block_size)
        spare = self.num_frames * block_grid.size
        offsets = _offsets(block_grid, self.hit_frame, self.hit_voxels // block_size)
        hit = blocks.new_zeros(spare + 1, dtype=torch.bool)
        hit.index_fill_(0, offsets.where(self.is_hit, spare), True)
        return hit[_offsets(block_grid, frame, blocks)]

    @uncompiled
    def around(self, frame: Tensor, voxels: Tensor) -> Tensor:
        """Count the returns in the 3x3x3 voxels around (Q, 3) voxels, as (Q, 27) fourth roots."""
        # In the padded grid, a voxel's own index is that of its lowest neighbour.
        corners = _offsets(self.padded, frame, voxels)
        if not on_host(voxels):
            return self.counts.take(corners[:, None] + self.neighbour_steps).float().sqrt_().sqrt_()
        result = torch.empty(len(voxels), NEIGHBOURS)
        arrays = [part.numpy() for part in (self.counts, corners, self.neighbour_steps, result)]
        in_threads(_count_around, *arrays, most=len(voxels) // _ROWS_PER_THREAD)
        return result

    @uncompiled
    def densities(self, frame: Tensor, xyz: Tensor) -> Tensor:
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
                in_frame = lowest.add(frame, alpha=density[0].numel())
                arrays = [part.numpy() for part in (density, by_axis, in_frame, result)]
                in_threads(_interpolate, *arrays, spread, index, most=len(xyz) // _ROWS_PER_THREAD)
            return result.flatten(1)

        by_spread = []
        for spread, density in self.density_maps.items():
            in_squares = position[:, :2] / spread + 0.5  # the first square is the margin
            x, y = in_squares.long().unbind(1)
            weight_x, weight_y = in_squares.frac()[:, :, None].unbind(1)
            _, length, width, height = density.shape
            runs = density.view(-1).unfold(0, DENSITY_LAYERS, 1)  # the 13 layers from each start
            low_x = ((frame * length + x) * width + y) * height + lowest
            high_x = low_x + width * height
            at_low_x = runs[low_x].lerp_(runs[low_x + height], weight_y)
            at_high_x = runs[high_x].lerp_(runs[high_x + height], weight_y)
            by_spread.append(at_low_x.lerp_(at_high_x, weight_x).sqrt_())
        return torch.cat(by_spread, 1)

    def _density_map(self, spread: int) -> Tensor:
        """Compute the fraction of voxels with a return in each `spread`-wide square of each layer.

        The (B, X', Y', Z') result has a margin of zeros: a square in x and y, and 13 layers in z.
        """
        x, y, z = self.grid.shape
        shape = (math.ceil(x / spread) + 2, math.ceil(y / spread) + 2, z + 2 * DENSITY_LAYERS)
        squares = Grid(shape, (0, 0, 0), 1)
        square_size = constant((spread, spread, 1), self.hit_voxels)
        margin = constant((1, 1, DENSITY_LAYERS), self.hit_voxels)
        offsets = _offsets(squares, self.hit_frame, self.hit_voxels // square_size + margin)
        offsets = offsets.clamp(0, self.num_frames * squares.size - 1)
        fractions = self.is_hit * spread**-2
        sums = fractions.new_zeros(self.num_frames * squares.size).index_add_(0, offsets, fractions)
        return sums.view(-1, *shape)


def _offsets(grid: Grid, frame: Tensor, voxels: Tensor) -> Tensor:
    """Convert (Q,) frames and (Q, 3) voxels to (Q,) offsets into a flattened (B, X, Y, Z) array."""
    return grid.flatten(voxels).add_(frame, alpha=grid.size)


def count_each(values: Tensor) -> tuple[Tensor, Tensor]:
    """Sort (N,) values, and count how often each occurs. Only a CPU drops the repeats."""
    if on_host(values):
        return values.unique(return_counts=True)
    values = values.sort().values
    return values, torch.searchsorted(values, values, right=True) - torch.searchsorted(
        values, values
    )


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
    _, _, width, height = density.shape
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
