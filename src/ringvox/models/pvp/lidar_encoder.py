"""The sparse LiDAR backbone: points are pooled into cells, and three stages reach stride 8."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ringvox.devices import tally, uncompiled
from ringvox.geometry import planar_range
from ringvox.models.pvp.grids import CellGrid
from ringvox.models.pvp.pd_conv import PDConv, PDResidual, Shortcut, Stacking
from ringvox.nn.pooling import group_max, group_mean
from ringvox.nn.sparse_layers import MLP, ConvNorm, RowNorm, SparseConv, SparseNorm, conv_norm
from ringvox.sparse import Epilogue, Shape, SparseTensor, VoxelSet, convolve
from ringvox.structures import Batch

Pooling = Literal["mean", "max"]
Downsampling = Literal["spreading", "tiled", "padded"]

_POINT_CHANNELS = 9  # the offset in the cell (3), r, x, y, z, reflectivity and time lag


class CellEncoder(nn.Module):
    """Applies an MLP to each point inside the grid, and pools all the points of each cell."""

    def __init__(
        self, grid: CellGrid, widths: Sequence[int], pooling: Pooling, channels: int
    ) -> None:
        super().__init__()
        self.grid = grid
        self.channels = channels
        self.pool = {"mean": group_mean, "max": group_max}[pooling]
        self.point = MLP.of(_POINT_CHANNELS, *widths, rectified=True)
        self.cell = nn.Sequential(
            nn.Linear(widths[-1] + 1, channels, bias=False), RowNorm(channels)
        )

    def forward(self, batch: Batch, painted: Tensor | None = None) -> SparseTensor:
        """Encode the cells that hold a point.

        The joint network passes (N, channels) `painted` features, whose mean each cell adds.
        """
        points = batch.points
        position = self.grid.position(points.xyz)
        inside = self.grid.contains(position).nonzero()[:, 0]
        position = position[inside]
        corner = position.floor()
        cells, cell_index = VoxelSet.of(batch.frame_index[inside], corner.long(), self.grid.periods)

        xyz = points.xyz.index_select(0, inside)
        point_features = [  # each scaled to about unit size
            2 * (position - corner) - 1,
            planar_range(xyz) / 20 - 1,
            xyz[:, :2] / 50,
            xyz[:, 2] + 1,
            4 * points.reflectivity.index_select(0, inside).sqrt() - 1,  # most returns are dim
            points.lag.index_select(0, inside) / 2,
        ]
        pooled = self.pool(self.point(torch.column_stack(point_features)), cell_index, len(cells))
        log_count = tally(cell_index, len(cells)).log()
        features = self.cell(torch.column_stack([pooled, log_count]))
        if painted is not None:
            mean_painted = group_mean(painted.index_select(0, inside), cell_index, len(cells))
            features = features + mean_painted.to(features.dtype)
        return SparseTensor(features, cells)


class LidarEncoder(nn.Module):
    """A sparse ResNet: a PD-Conv stem, then stages of a strided convolution and PD-Conv blocks."""

    def __init__(
        self,
        grid: CellGrid,
        widths: Sequence[int],
        z_strides: Sequence[int],
        downsampling: Downsampling,
        blocks: int,
        depth: int,
        stacking: Stacking,
        shortcut: Shortcut,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList([PDConv(conv_norm, widths[0], stacking)])
        self.strides: list[Shape] = [(1, 1, 1)]  # of each level, in the finest cells
        for (in_channels, channels), z_stride in zip(pairwise(widths), z_strides, strict=True):
            r, a, z = self.strides[-1]
            self.strides.append((2 * r, 2 * a, z_stride * z))
            stride = (2, 2, z_stride)
            kernel = (3, 3, z_stride) if downsampling == "spreading" else stride
            if downsampling == "padded":
                conv = SparseConv(in_channels, channels, kernel, stride)
            else:
                shape = grid.coarsened(self.strides[-1]).shape
                conv = WindowConv(in_channels, channels, kernel, stride, shape)
            residuals = (
                PDResidual(conv_norm, channels, stacking, depth, shortcut) for _ in range(blocks)
            )
            self.stages.append(nn.Sequential(ConvNorm(conv, SparseNorm(channels)), *residuals))

    @uncompiled
    def forward(self, cells: SparseTensor) -> list[SparseTensor]:
        """Return the sparse features of each level, from the finest to the coarsest."""
        levels = []
        for stage in self.stages:
            cells = stage(cells)
            levels.append(cells)
        return levels


class WindowConv(SparseConv):
    """A strided sparse convolution with an output wherever the kernel's window holds an input.

    `shape` is the size of the output grid.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel: Shape, stride: Shape, shape: Shape
    ) -> None:
        super().__init__(in_channels, out_channels, kernel, stride)
        self.shape = shape

    def forward(self, x: SparseTensor, epilogue: Epilogue = Epilogue()) -> SparseTensor:
        cells, kernel_map = x.voxels.reached(self.kernel, self.stride, self.shape)
        return SparseTensor(convolve(x.features, self.weight, kernel_map, epilogue), cells)
