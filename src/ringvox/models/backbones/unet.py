"""The Minkowski U-Net backbone. Its default sizes are those of OpenPCSeg's U-Net 34."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.errors import ConfigError
from ringvox.models.backbones import Backbone
from ringvox.nn.sparse_layers import (
    SparseNorm,
    SparseResidual,
    TransposedConv,
    conv_norm,
    with_norm,
)
from ringvox.sparse import SparseTensor
from ringvox.sparse.trimmed import TrimmedVoxels


@dataclass(frozen=True)
class UNetOptions:
    """The U-Net's sizes.

    Args:
        stem: The width of the two convolutions at full resolution.
        down: The width of each stage on the way down; each halves the resolution.
        down_blocks: Residual blocks in each of those stages.
        up: The width of each stage on the way up.
        up_blocks: Residual blocks in each of those stages.
        width: Multiplies every width. The paper's baseline score matches 1.6.
        head_strides: Those whose features the head takes. By default the coarsest, the one two
            stages after it, and 1.
        trim_edges: As spconv does, drop a scan's last layer of voxels on each axis whose length is
            odd, at each halving. Only weights that were trained so need it.
    """

    stem: int = 32
    down: tuple[int, ...] = (32, 64, 128, 256)
    down_blocks: tuple[int, ...] = (2, 3, 4, 6)
    up: tuple[int, ...] = (256, 128, 96, 96)
    up_blocks: tuple[int, ...] = (2, 2, 2, 2)
    width: float = 1.0
    head_strides: tuple[int, ...] | None = None
    trim_edges: bool = False

    def __post_init__(self) -> None:
        lengths = {len(self.down), len(self.down_blocks), len(self.up), len(self.up_blocks)}
        fewest, blocks = 1 if self.head_strides else 3, [*self.down_blocks, *self.up_blocks]
        if len(lengths) > 1 or len(self.down) < fewest or min(blocks) < 1:
            raise ConfigError(
                "The U-Net's down, down_blocks, up and up_blocks need one length, 3 or more, "
                "and a block in every stage."
            )
        strides = [2**level for level in range(1 if self.trim_edges else len(self.down) + 1)]
        if not {*(self.head_strides or [2 ** len(self.down)])} <= {*strides}:
            raise ConfigError(f"Give the U-Net's head_strides from among {strides}.")


def _residual_blocks(in_channels: int, channels: int, count: int) -> nn.Sequential:
    def block(first: int) -> SparseResidual:
        body = nn.Sequential(conv_norm(first, channels), conv_norm(channels, channels, relu=False))
        return SparseResidual(body, first, channels)

    return nn.Sequential(block(in_channels), *(block(channels) for _ in range(count - 1)))


class UpStage(nn.Module):
    def __init__(self, in_channels: int, skip_channels: int, channels: int, blocks: int) -> None:
        super().__init__()
        self.upsample = TransposedConv(in_channels, channels)
        self.norm = SparseNorm(channels)
        self.blocks = _residual_blocks(channels + skip_channels, channels, blocks)

    def forward(self, x: SparseTensor, skip: SparseTensor) -> SparseTensor:
        x = with_norm(partial(self.upsample, x, skip.voxels), self.norm.norm, relu=True)
        return self.blocks(x.with_features(torch.cat([x.features, skip.features], 1)))


class UNet(Backbone):
    def __init__(self, in_channels: int, options: UNetOptions = UNetOptions()) -> None:
        super().__init__()
        down = [int(options.width * width) for width in (options.stem, *options.down)]
        up = [down[-1], *(int(options.width * width) for width in options.up)]
        self.stem = nn.Sequential(conv_norm(in_channels, down[0]), conv_norm(down[0], down[0]))
        self.down = nn.ModuleList(
            nn.Sequential(
                conv_norm(down[i], down[i], kernel=2, stride=2),
                _residual_blocks(down[i], down[i + 1], blocks),
            )
            for i, blocks in enumerate(options.down_blocks)
        )
        self.up = nn.ModuleList(
            UpStage(up[i], down[-2 - i], up[i + 1], blocks)
            for i, blocks in enumerate(options.up_blocks)
        )
        coarsest = 2 ** len(self.down)
        strides = options.head_strides or (coarsest, coarsest // 4, 1)
        self.widths = {stride: up[-stride.bit_length()] for stride in strides}
        self.trim_edges = options.trim_edges

    @uncompiled
    def forward(self, x: SparseTensor) -> dict[int, Tensor]:
        if self.trim_edges:
            x = SparseTensor(x.features, TrimmedVoxels.like(x.voxels))
        x, skips = self.stem(x), []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        features = {2 ** len(skips): x.features}
        for stage in self.up:
            x = stage(x, skips.pop())
            features[2 ** len(skips)] = x.features
        return {stride: features[stride] for stride in self.widths}
