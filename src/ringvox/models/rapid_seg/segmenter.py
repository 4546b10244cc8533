"""One pass of RAPiD-Seg: from points and their RAPiD features to the logits of their voxels.

Throughout, a batch has N points in V voxels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ringvox.devices import constant
from ringvox.geometry import planar_range
from ringvox.models.backbones import Backbone, LinearHead
from ringvox.models.rapid_seg.channel_attention import ChannelAttention
from ringvox.models.rapid_seg.voxel_set_attention import VoxelSetAttention
from ringvox.nn.pooling import group_mean, group_min
from ringvox.nn.sparse_layers import RowNorm, SparseConv
from ringvox.sparse import Downsampling, IndexedBatch, SparseTensor, VoxelSet
from ringvox.structures import Batch

RawInput = Literal["round", "floor"]
"""How another toolbox finds a point's voxel: MinkUNets round in float32, and LitePT floors."""

_COORDINATE_CHANNELS = 7  # x, y, z, planar range, and the offset within the voxel
_RAW_CHANNELS = 4  # x, y, z and reflectivity
_POINT_SLOTS = 4  # of the voxel set attention on coordinates, and of that on reflectivity

# Inputs are clipped, in metres, so that a stray return cannot swamp its scan's statistics.
_MAX_COORDINATE = 150.0
_MAX_HEIGHT = 20
_MAX_RAW_COORDINATE = 1e3
_MAX_CELL = 60_000  # so that a cell index, counted from the scan's lowest, fits a voxel's key
_XY_SCALE = 50  # metres
_RANGE_SCALE = 20  # metres


class VoxelisedPoints(NamedTuple):
    """A batch's N points as network inputs of about unit size, and the V voxels that hold them."""

    voxels: VoxelSet
    voxel: Tensor  # (N,) each point's row in `voxels`
    coordinates: Tensor  # (N, 7): x, y, z, planar range, and the offset within the voxel
    reflectivity: Tensor  # (N, 1)
    lag: Tensor  # (N, 1) each point's age in seconds
    num_frames: int
    first_points: Tensor | None  # (V, 4) x, y, z in metres and reflectivity; only for raw input

    def voxel_mean(self, rows: Tensor) -> Tensor:
        """Average the points' (N, C) rows in each voxel, which gives (V, C)."""
        return group_mean(rows, self.voxel, len(self.voxels))


def voxelise(
    batch: Batch,
    voxel_size: float,
    offset: float,
    raw_input: RawInput | None,
    steps: Sequence[Downsampling],
    rows: Tensor | None,
) -> IndexedBatch:
    """Sort a batch's points into voxels, and find the levels that the backbone's `steps` lead to.

    `voxel_size` and `offset` are in metres. With `raw_input` the offset is ignored, and each scan's
    voxels are counted from its lowest, as in the toolboxes whose weights can be imported. The
    points' (N, k) R-RAPiD `rows` are kept with them.
    """
    points = batch.points
    frame = batch.frame_index
    if raw_input is None:
        scaled = (points.xyz + offset) / voxel_size
    else:
        exact = points.xyz if raw_input == "round" else points.xyz.double()
        # A GPU divides by a plain number through its reciprocal, which rounds differently.
        scaled = exact / constant([voxel_size], exact)
    if raw_input == "round":
        cells = scaled.round()
        from_centre = scaled - cells
    else:
        cells = scaled.floor()
        from_centre = scaled - cells - 0.5
    if raw_input is not None:
        cells = cells.clamp(-_MAX_CELL, _MAX_CELL)
        cells = cells - group_min(cells, frame, len(batch))[frame]
    per_point = {"from_centre": from_centre.float()}
    if rows is not None:
        per_point["ring_rows"] = rows
    voxels, voxel = VoxelSet.with_levels(frame, cells.long(), steps)
    return IndexedBatch(batch, voxels, voxel, steps, per_point)


def scaled_inputs(indexed: IndexedBatch, raw_input: RawInput | None) -> VoxelisedPoints:
    """Scale the coordinates and reflectivity of the points that `voxelise` has sorted."""
    points = indexed.batch.points
    voxels, voxel = indexed.voxels, indexed.voxel
    xyz = points.xyz.clamp(-_MAX_COORDINATE, _MAX_COORDINATE)
    xy = xyz[:, :2] / _XY_SCALE
    height = xyz[:, 2].clamp(-_MAX_HEIGHT, _MAX_HEIGHT) + 1
    distance = planar_range(xyz) / _RANGE_SCALE - 1
    coordinates = torch.column_stack([xy, height, distance, indexed.per_point["from_centre"]])
    reflectivity = points.reflectivity[:, None]

    first_points = None
    if raw_input is not None:
        index = torch.arange(len(voxel), device=voxel.device)[:, None]
        first = group_min(index, voxel, len(voxels))[:, 0]
        raw_xyz = points.xyz.clamp(-_MAX_RAW_COORDINATE, _MAX_RAW_COORDINATE)
        first_points = torch.cat([raw_xyz, reflectivity], 1)[first]
    inputs = coordinates, 4 * reflectivity - 1, points.lag[:, None]
    return VoxelisedPoints(voxels, voxel, *inputs, len(indexed.batch), first_points)


class Segmented(NamedTuple):
    """The output of a `Segmenter`: features and class logits for the V voxels of `points`."""

    points: VoxelisedPoints
    features: Mapping[int, Tensor]  # the backbone's, by stride
    logits: Tensor  # (V, num_classes)

    def point_logits(self) -> Tensor:
        """Give each point the logits of its voxel. The result is (N, num_classes)."""
        return self.logits.index_select(0, self.points.voxel)

    def pseudo_labels(self) -> Tensor:
        """Give each point the column of its voxel's highest logit. The result is (N,)."""
        return self.logits.argmax(1)[self.points.voxel]


class Segmenter(nn.Module):
    """Fuses the coordinate, reflectivity and RAPiD features of voxels, and classifies them.

    RAPiD-Seg has one for its ring pass and one for its class pass.

    Args:
        rapid_channels: The total width of the RAPiD features.
        point_width: The width of the coordinate feature, and of the reflectivity feature. None
            gives the plain U-Net, whose input is the mean of each voxel's points, or the raw input.
        attention: Weight the concatenated features by channel attention.
        raw_input: Put each voxel's unscaled first point before the fused features.
        time_lag: Add the mean age of each voxel's points to the features.
        backbone: Builds the backbone from its number of input channels.
        num_classes: The number of logits for each voxel.
        interpolate: The head interpolates the backbone's coarse features trilinearly.
    """

    def __init__(
        self,
        rapid_channels: int,
        point_width: int | None,
        attention: bool,
        raw_input: bool,
        time_lag: bool,
        backbone: Callable[[int], Backbone],
        num_classes: int,
        interpolate: bool,
    ) -> None:
        super().__init__()
        self.raw_input = raw_input
        self.time_lag = time_lag
        self.encoders = None
        channels = 0 if raw_input else _COORDINATE_CHANNELS + 1
        if point_width is not None:
            self.encoders = nn.ModuleList(
                VoxelSetAttention(in_channels, point_width, _POINT_SLOTS)
                for in_channels in (_COORDINATE_CHANNELS, 1)
            )
            channels = 2 * point_width + rapid_channels
        if time_lag:
            channels += 1
        self.norm = RowNorm(channels) if channels else None
        self.attention = ChannelAttention(channels) if attention else None
        self.backbone = backbone(channels + _RAW_CHANNELS if raw_input else channels)
        convolutions = [each for each in self.backbone.modules() if isinstance(each, SparseConv)]
        if raw_input and convolutions:  # bfloat16 would round a coordinate by up to 0.25 m
            convolutions[0].in_float32 = True
        self.head = LinearHead(self.backbone.widths, num_classes, interpolate)

    def forward(
        self,
        points: VoxelisedPoints,
        ring_feature: Tensor | None = None,
        class_feature: Tensor | None = None,
    ) -> Segmented:
        """Classify the voxels of `points`, given their (V, C) R-RAPiD and C-RAPiD features."""
        inputs = points.first_points
        if self.norm is not None:
            # Channels that a warm start may add come last: the time lag, then the class feature.
            lag = points.voxel_mean(points.lag) if self.time_lag else None
            parts = [*self._point_features(points), ring_feature, lag, class_feature]
            fused = torch.cat([part for part in parts if part is not None], 1)
            fused = self.norm(fused, points.voxels.count)
            if self.attention is not None:
                fused = self.attention(fused, points.voxels.frame, points.num_frames)
            inputs = fused if inputs is None else torch.cat([inputs, fused], 1)
        assert inputs is not None
        features = self.backbone(SparseTensor(inputs, points.voxels))
        return Segmented(points, features, self.head(features, points.voxels))

    def _point_features(self, points: VoxelisedPoints) -> list[Tensor]:
        """Compute each voxel's coordinate feature and reflectivity feature, both (V, C)."""
        inputs = [points.coordinates, points.reflectivity]
        if self.encoders is None:
            return [] if self.raw_input else [points.voxel_mean(rows) for rows in inputs]
        pairs = zip(self.encoders, inputs, strict=True)
        return [encoder(rows, points.voxel, len(points.voxels)) for encoder, rows in pairs]
