"""From points and RAPiD features to voxel logits. R and C each have one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ringvox.models.backbones import Backbone, LinearHead
from ringvox.models.rapid_seg.channel_attention import ChannelAttention
from ringvox.models.rapid_seg.voxel_set_attention import VoxelSetAttention
from ringvox.models.rapid_seg.voxelised import Voxelised
from ringvox.nn.sparse_layers import RowNorm, SparseConv
from ringvox.sparse import SparseTensor


class Segmented(NamedTuple):
    """What one pass of the backbone finds in the V voxels of `points`."""

    points: Voxelised
    features: Mapping[int, Tensor]  # the backbone's, by stride
    logits: Tensor  # (V, num_classes)

    def point_logits(self) -> Tensor:
        """(N, num_classes)."""
        return self.logits.index_select(0, self.points.voxel)


class Segmenter(nn.Module):
    """The backbone is given a voxel's first point, if it is to be `raw`; then its fused features.

    With `point_width` None those are the mean of its points, or beside `raw`, nothing.
    """

    def __init__(
        self,
        point_width: int | None,
        rapid_channels: int,
        attention: bool,
        raw: bool,
        backbone: Callable[[int], Backbone],
        head: Callable[[Mapping[int, int]], LinearHead],
        time_lag: bool,
    ) -> None:
        super().__init__()
        self.encoders, self.time_lag = None, time_lag
        channels = 0 if raw else 8
        if point_width is not None:
            self.encoders = nn.ModuleList(
                VoxelSetAttention(n, point_width, slots=4) for n in (7, 1)
            )
            channels = 2 * point_width + rapid_channels
        channels += time_lag
        self.norm = RowNorm(channels) if channels else None
        self.attention = ChannelAttention(channels) if attention else None
        self.backbone = backbone(4 * raw + channels)
        convolutions = [each for each in self.backbone.modules() if isinstance(each, SparseConv)]
        if raw and convolutions:  # bfloat16 would round a coordinate by up to 0.25 m
            convolutions[0].in_float32 = True
        self.head = head(self.backbone.widths)

    def forward(self, x: Voxelised, rapid_features: Sequence[Tensor]) -> Segmented:
        features = x.raw
        if self.norm is not None:
            # What a trained segmenter may gain comes last: the time lag, and then C's features.
            lag = [x.mean(x.lag)] if self.time_lag else []
            parts = *self._point_features(x), *rapid_features[:1], *lag, *rapid_features[1:]
            fused = self.norm(torch.cat(parts, 1))
            if self.attention is not None:
                fused = self.attention(fused, x.voxels.frame, x.num_frames)
            features = fused if features is None else torch.cat([features, fused], 1)
        assert features is not None
        levels = self.backbone(SparseTensor(features, x.voxels))
        return Segmented(x, levels, self.head(levels, x.voxels))

    @torch.no_grad()
    def start_from(self, narrower: Mapping[str, Tensor]) -> None:
        """Take the weights of a segmenter that had only the first of these input channels.

        The others get no weight in any output that it had, so the logits are exactly its own.
        """
        own = self.state_dict()
        linear = {f"{n}.weight" for n, each in self.named_modules() if isinstance(each, nn.Linear)}
        for name, weights in narrower.items():
            if name in linear:
                own[name][: len(weights)] = 0
            elif weights.dim() > 1:
                own[name].zero_()
            own[name][tuple(slice(size) for size in weights.shape)] = weights

    def _point_features(self, x: Voxelised) -> list[Tensor]:
        inputs = [x.coordinates, x.reflectivity]
        if self.encoders is None:
            return [] if x.raw is not None else [x.mean(rows) for rows in inputs]
        pairs = zip(self.encoders, inputs, strict=True)
        return [encoder(rows, x.voxel, len(x.voxels)) for encoder, rows in pairs]
