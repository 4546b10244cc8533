"""The sparse LiDAR backbone: points are pooled into cells, and three stages reach stride 8."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from ringvox.devices import tally, thinned, uncompiled
from ringvox.geometry import planar_range
from ringvox.models.pvp.grids import CellGrid
from ringvox.models.pvp.pd_conv import PDConv, PDResidual, Shortcut, Stacking
from ringvox.nn.pooling import group_max, group_mean
from ringvox.nn.sparse_layers import MLP, ConvNorm, RowNorm, SparseConv, SparseNorm, conv_norm
from ringvox.sparse import Downsampling, Epilogue, IndexedBatch, Shape, SparseTensor, VoxelSet
from ringvox.sparse.convolution import Finish
from ringvox.structures import Batch

Pooling = Literal["mean", "max"]
StridedKernel = Literal["spreading", "tiled", "padded"]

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

    def index(self, batch: Batch, steps: Sequence[Downsampling]) -> IndexedBatch:
        """Find the cells that hold a point, and the levels that the backbone's `steps` lead to."""
        position = self.grid.position(batch.points.xyz)
        corner = position.floor()
        per_point = {"in_cell": position - corner}
        inside = self.grid.contains(position)
        cells, cell = VoxelSet.with_levels(
            batch.frame_index, corner.long(), steps, self.grid.periods, inside
        )
        return IndexedBatch(batch, cells, cell, steps, per_point)

    def forward(self, indexed: IndexedBatch, painted: Tensor | None = None) -> SparseTensor:
        """Encode the cells that hold a point.

        The joint network passes (N, channels) `painted` features, whose mean each cell adds.
        """
        cells = indexed.voxels
        points = indexed.batch.points
        point_features = [  # each scaled to about unit size
            2 * indexed.per_point["in_cell"] - 1,
            planar_range(points.xyz) / 20 - 1,
            points.xyz[:, :2] / 50,
            points.xyz[:, 2] + 1,
            4 * points.reflectivity.sqrt() - 1,  # most returns are dim
            points.lag / 2,
        ]
        # The points outside the grid go to a spare cell. A stray one must not overflow there.
        inside = indexed.voxel < (len(cells) if cells.count is None else cells.count)
        rows = torch.column_stack(point_features).masked_fill_(~inside[:, None], 0)
        rows, cell = thinned(inside, rows, indexed.voxel)
        groups = len(cells) + 1
        pooled = self.pool(self.point(rows), cell, groups)
        log_count = tally(cell, groups).clamp(min=1).log()
        projection, norm = self.cell
        features = norm(projection(torch.column_stack([pooled, log_count])[:-1]), cells.count)
        if painted is not None:
            mean_painted = group_mean(painted, indexed.voxel, groups)[:-1]
            features = features + mean_painted.to(features.dtype)
        return SparseTensor(features, cells)


class LidarEncoder(nn.Module):
    """A sparse ResNet: a PD-Conv stem, then stages of a strided convolution and PD-Conv blocks."""

    def __init__(
        self,
        grid: CellGrid,
        widths: Sequence[int],
        z_strides: Sequence[int],
        downsampling: StridedKernel,
        blocks: int,
        depth: int,
        stacking: Stacking,
        shortcut: Shortcut,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList([PDConv(conv_norm, widths[0], stacking)])
        self.strides: list[Shape] = [(1, 1, 1)]  # of each level, in the finest cells
        self.steps: list[Downsampling] = []  # from each level to the next
        for (in_channels, channels), z_stride in zip(pairwise(widths), z_strides, strict=True):
            r, a, z = self.strides[-1]
            self.strides.append((2 * r, 2 * a, z_stride * z))
            stride = (2, 2, z_stride)
            step = Downsampling(stride, stride)
            if downsampling == "spreading":
                step = Downsampling(
                    stride, (3, 3, z_stride), grid.coarsened(self.strides[-1]).shape
                )
            self.steps.append(step)
            conv: SparseConv
            if downsampling == "padded":
                conv = SparseConv(in_channels, channels, stride, stride)
            else:
                conv = WindowConv(in_channels, channels, step)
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
    """A strided sparse convolution with an output wherever the kernel's window holds an input."""

    def __init__(self, in_channels: int, out_channels: int, step: Downsampling) -> None:
        super().__init__(in_channels, out_channels, step.kernel, step.stride)
        self.step = step

    def forward(self, x: SparseTensor, epilogue: Finish = Epilogue()) -> SparseTensor:
        cells, kernel_map = x.voxels.level(self.step), x.voxels.window_map(self.step)
        return x.convolved_onto(cells, kernel_map, self.weight, epilogue)
