"""The sparse LiDAR backbone: points to cells, then three stages down to stride 8."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ringvox.devices import tally, uncompiled
from ringvox.geometry import planar_range
from ringvox.models.pvp.cell_grid import CellGrid
from ringvox.models.pvp.pd_conv import PDConv, PDResidual, Stacking, sparse_layer
from ringvox.nn.linear import MLP
from ringvox.nn.pooling import group_max, group_mean
from ringvox.nn.sparse_layers import ConvNorm, RowNorm, SparseConv, SparseNorm
from ringvox.sparse import Epilogue, Shape, SparseTensor, VoxelSet, convolve
from ringvox.structures import Batch

Pooling = Literal["mean", "max"]
Downsampling = Literal["spreading", "tiled", "padded"]


class CellEncoder(nn.Module):
    """An MLP on each point inside the grid, pooled over its cell. Nothing is capped."""

    def __init__(
        self, grid: CellGrid, widths: Sequence[int], pooling: Pooling, channels: int
    ) -> None:
        super().__init__()
        self.grid, self.pool = grid, {"mean": group_mean, "max": group_max}[pooling]
        self.channels = channels
        self.point = MLP.of(9, *widths, rectified=True)
        self.cell = nn.Sequential(
            nn.Linear(widths[-1] + 1, channels, bias=False), RowNorm(channels)
        )

    def forward(self, batch: Batch, painted: Tensor | None = None) -> SparseTensor:
        """Each cell adds the mean of its points' (N, channels) `painted` features."""
        position = self.grid.position(batch.points.xyz)
        inside = self.grid.contains(position).nonzero()[:, 0]
        given = batch.points.xyz, batch.points.reflectivity, batch.points.lag
        xyz, reflectivity, lag = (column.index_select(0, inside) for column in given)
        position = position[inside]
        corner = position.floor()
        cells, cell = VoxelSet.of(batch.frame_index[inside], corner.long(), self.grid.periods)
        features = [
            2 * (position - corner) - 1,
            planar_range(xyz) / 20 - 1,
            xyz[:, :2] / 50,
            xyz[:, 2] + 1,
            4 * reflectivity.sqrt() - 1,  # most returns are dim
            lag / 2,
        ]
        pooled = self.pool(self.point(torch.column_stack(features)), cell, len(cells))
        crowd = tally(cell, len(cells)).log()
        own = self.cell(torch.column_stack([pooled, crowd]))
        if painted is not None:
            own = own + group_mean(painted.index_select(0, inside), cell, len(cells)).to(own.dtype)
        return SparseTensor(own, cells)


class WindowConv(SparseConv):
    """A strided convolution onto each cell of a grid of `shape` whose window holds an input."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: Shape, stride: Shape, shape: Shape
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, stride)
        self.shape = shape

    def forward(self, x: SparseTensor, epilogue: Epilogue = Epilogue()) -> SparseTensor:
        cells, kernel_map = x.voxels.reached(self.kernel, self.stride, self.shape)
        return SparseTensor(convolve(x.features, self.weight, kernel_map, epilogue), cells)


class LidarEncoder(nn.Module):
    def __init__(
        self,
        grid: CellGrid,
        widths: Sequence[int],
        z_strides: Sequence[int],
        blocks: int,
        depth: int,
        stacking: Stacking,
        downsampling: Downsampling,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList([PDConv(sparse_layer, widths[0], widths[0], stacking)])
        self.strides: list[Shape] = [(1, 1, 1)]  # of each level, in the finest cells
        for (narrow, wide), z_stride in zip(pairwise(widths), z_strides, strict=True):
            r, a, z = self.strides[-1]
            self.strides.append((2 * r, 2 * a, z_stride * z))
            stride, shape = (2, 2, z_stride), grid.coarsened(self.strides[-1]).shape
            kernel = (3, 3, z_stride) if downsampling == "spreading" else stride
            sizes = narrow, wide, kernel, stride
            conv = SparseConv(*sizes) if downsampling == "padded" else WindowConv(*sizes, shape)
            down = ConvNorm(conv, SparseNorm(wide))
            residuals = (PDResidual(sparse_layer, wide, stacking, depth) for _ in range(blocks))
            self.stages.append(nn.Sequential(down, *residuals))

    @uncompiled
    def forward(self, cells: SparseTensor) -> list[SparseTensor]:
        """The features at each of `strides`."""
        levels = []
        for stage in self.stages:
            cells = stage(cells)
            levels.append(cells)
        return levels


def make_dense(cells: SparseTensor, num_frames: int, grid: CellGrid) -> Tensor:
    """(B, R, A, Z, C), zero where there is no cell."""
    volume = cells.features.new_zeros(num_frames, *grid.shape, cells.features.shape[1])
    volume[cells.voxels.frame, *cells.voxels.coords.unbind(1)] = cells.features
    return volume
