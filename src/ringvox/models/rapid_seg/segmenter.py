"""From points and RAPiD features to voxel logits. R and C each have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ringvox.geometry import planar_range
from ringvox.models.backbones import Backbone, LinearHead
from ringvox.models.rapid_seg.channel_attention import ChannelAttention
from ringvox.models.rapid_seg.voxel_set_attention import VoxelSetAttention
from ringvox.nn.pooling import group_mean
from ringvox.nn.sparse_layers import RowNorm
from ringvox.sparse import SparseTensor, VoxelSet
from ringvox.structures import Batch

_FARTHEST = 150.0  # metres; a stray return beyond this must not swamp its scan's statistics


@dataclass(frozen=True)
class Voxelised:
    """A batch's N points, as inputs of about unit size, and the V voxels that hold them."""

    voxels: VoxelSet
    voxel: Tensor  # (N,) each point's row in `voxels`
    coordinates: Tensor  # (N, 7): x, y, z, planar range, and the offset within the voxel
    reflectivity: Tensor  # (N, 1)
    num_frames: int

    @classmethod
    def of(cls, batch: Batch, voxel_size: float, offset: float) -> Self:
        scaled = (batch.points.xyz + offset) / voxel_size
        corner = scaled.floor()
        voxels, voxel = VoxelSet.of(batch.frame_index, corner.long())
        xyz = batch.points.xyz.clamp(-_FARTHEST, _FARTHEST)
        position = [xyz[:, :2] / 50, xyz[:, 2].clamp(-20, 20) + 1, planar_range(xyz) / 20 - 1]
        coordinates = torch.column_stack([*position, scaled - corner - 0.5])
        return cls(
            voxels, voxel, coordinates, 4 * batch.points.reflectivity[:, None] - 1, len(batch)
        )

    def mean(self, rows: Tensor) -> Tensor:
        """(N, C) to (V, C)."""
        return group_mean(rows, self.voxel, len(self.voxels))


class Segmenter(nn.Module):
    """With `point_width` None, a voxel takes the mean of its points: the plain U-Net's input."""

    def __init__(
        self,
        point_width: int | None,
        rapid_channels: int,
        attention: bool,
        num_classes: int,
        backbone: Callable[[int], Backbone],
    ) -> None:
        super().__init__()
        self.encoders = None
        channels = 8 + rapid_channels
        if point_width is not None:
            self.encoders = nn.ModuleList(
                VoxelSetAttention(n, point_width, slots=4) for n in (7, 1)
            )
            channels = 2 * point_width + rapid_channels
        self.norm = RowNorm(channels)
        self.attention = ChannelAttention(channels) if attention else None
        self.backbone = backbone(channels)
        self.head = LinearHead(self.backbone.widths, num_classes)

    def forward(self, x: Voxelised, rapid_features: Sequence[Tensor]) -> Tensor:
        """(V, num_classes) logits."""
        inputs = [x.coordinates, x.reflectivity]
        if self.encoders is None:
            parts = [x.mean(rows) for rows in inputs]
        else:
            pairs = zip(self.encoders, inputs, strict=True)
            parts = [encoder(rows, x.voxel, len(x.voxels)) for encoder, rows in pairs]
        features = self.norm(torch.cat([*parts, *rapid_features], 1))
        if self.attention is not None:
            features = self.attention(features, x.voxels.frame, x.num_frames)
        return self.head(self.backbone(SparseTensor(features, x.voxels)), x.voxels)

    @torch.no_grad()
    def start_from(self, narrower: "Segmenter") -> None:
        """Take the weights of a segmenter with fewer input channels; the extra ones stay random."""
        own = self.state_dict()
        for name, weights in narrower.state_dict().items():
            own[name][tuple(slice(size) for size in weights.shape)] = weights
