"""The Minkowski U-Net backbone. Its default sizes are those of OpenPCSeg's U-Net 34."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.errors import ConfigError
from ringvox.models.backbones import Backbone
from ringvox.nn.sparse_layers import (
    RowNorm,
    SparseNorm,
    TransposedConv,
    conv_norm,
    linear,
)
from ringvox.sparse import SparseTensor
from ringvox.sparse.norm import BatchNormStep, folded
from ringvox.sparse.voxels import HALVING, TrimmedVoxels


@dataclass(frozen=True)
class UNetOptions:
    """The U-Net's sizes.

    Args:
        stem: The width of the two convolutions at full resolution.
        down: The width of each stage on the way down; each halves the resolution.
        down_blocks: The number of residual blocks in each stage on the way down.
        up: The width of each stage on the way up.
        up_blocks: The number of residual blocks in each stage on the way up.
        width: Multiplies every width. The paper's baseline score matches 1.6.
        head_strides: The strides whose features go to the head. The default is the coarsest
            stride, the stride two up stages later, and 1.
        trim_edges: Drop a scan's last layer of voxels along each axis of odd length, at each
            halving, as spconv does. Only weights that were trained that way need this.
        block: Your own block, in place of `ResidualBlock`. Its constructor takes the numbers of
            input and output channels first, and it keeps the voxels of its `SparseTensor`.
    """

    stem: int = 32
    down: tuple[int, ...] = (32, 64, 128, 256)
    down_blocks: tuple[int, ...] = (2, 3, 4, 6)
    up: tuple[int, ...] = (256, 128, 96, 96)
    up_blocks: tuple[int, ...] = (2, 2, 2, 2)
    width: float = 1.0
    head_strides: tuple[int, ...] | None = None
    trim_edges: bool = False
    block: Callable[[int, int], nn.Module] | None = None

    def __post_init__(self) -> None:
        lengths = {len(self.down), len(self.down_blocks), len(self.up), len(self.up_blocks)}
        fewest_stages = 1 if self.head_strides else 3
        blocks = [*self.down_blocks, *self.up_blocks]
        if len(lengths) > 1 or len(self.down) < fewest_stages or min(blocks) < 1:
            raise ConfigError(
                "The U-Net's down, down_blocks, up and up_blocks need one length, 3 or more, "
                "and a block in every stage."
            )
        strides = [1] if self.trim_edges else [2**level for level in range(len(self.down) + 1)]
        needed = self.head_strides or [2 ** len(self.down)]
        if not set(needed) <= set(strides):
            raise ConfigError(f"Give the U-Net's head_strides from among {strides}.")


class ResidualBlock(nn.Module):
    """Two 3x3x3 convolutions and a shortcut, which is a linear layer where the width changes."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(in_channels, channels), conv_norm(channels, channels, relu=False)
        )
        self.shortcut = None
        if in_channels != channels:
            projection = nn.Linear(in_channels, channels, bias=False)
            self.shortcut = nn.Sequential(projection, RowNorm(channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        residual = self._residual(x).contiguous()
        first, second = self.body
        return second(first(x), residual)

    def _residual(self, x: SparseTensor) -> Tensor:
        """Apply the shortcut, which gives (V, C). Outside training its norm is fused in."""
        if self.shortcut is None:
            return x.features
        projection, row_norm = cast(tuple[nn.Linear, RowNorm], self.shortcut)
        if row_norm.norm.training:
            return row_norm(projection(x.features), x.voxels.count)
        return linear(x.features, projection.weight, folded(row_norm.norm))


def _blocks(options: UNetOptions, in_channels: int, channels: int, count: int) -> nn.Sequential:
    block = options.block or ResidualBlock
    in_widths = [in_channels] + [channels] * (count - 1)
    return nn.Sequential(*(block(width, channels) for width in in_widths))


class UpStage(nn.Module):
    """One decoder stage: upsampling, concatenation with the skip features, and residual blocks."""

    def __init__(
        self,
        in_channels: int,
        skip_channels: int,
        channels: int,
        blocks: Callable[[int, int], nn.Module],
    ) -> None:
        super().__init__()
        self.upsample = TransposedConv(in_channels, channels)
        self.norm = SparseNorm(channels)
        self.blocks = blocks(channels + skip_channels, channels)

    def forward(self, x: SparseTensor, skip: SparseTensor) -> SparseTensor:
        x = self.upsample(x, skip.voxels, BatchNormStep(self.norm.norm, None, relu=True))
        return self.blocks(x.with_features(torch.cat([x.features, skip.features], 1)))


class UNet(Backbone):
    """The sparse Minkowski U-Net, RAPiD-Seg's default backbone. `options` gives its sizes."""

    def __init__(self, in_channels: int, options: UNetOptions = UNetOptions()) -> None:
        super().__init__()
        down = [int(options.width * width) for width in (options.stem, *options.down)]
        up = [down[-1], *(int(options.width * width) for width in options.up)]
        self.stem = nn.Sequential(conv_norm(in_channels, down[0]), conv_norm(down[0], down[0]))
        self.down = nn.ModuleList(
            nn.Sequential(
                conv_norm(down[i], down[i], kernel=2, stride=2),
                _blocks(options, down[i], down[i + 1], blocks),
            )
            for i, blocks in enumerate(options.down_blocks)
        )
        self.up = nn.ModuleList(
            UpStage(up[i], down[-2 - i], up[i + 1], partial(_blocks, options, count=blocks))
            for i, blocks in enumerate(options.up_blocks)
        )
        coarsest = 2 ** len(self.down)
        strides = options.head_strides or (coarsest, coarsest // 4, 1)
        # up[-1] is the width at stride 1, up[-2] at stride 2, up[-3] at stride 4, and so on.
        self.widths = {stride: up[-stride.bit_length()] for stride in strides}
        self.trim_edges = options.trim_edges
        if not self.trim_edges:  # which makes its own levels
            self.steps = [HALVING] * len(self.down)
            self.takes_padding = True

    @property
    def block_type(self) -> type:
        """The class of the stages' blocks."""
        return type(self.get_submodule("up.0.blocks.0"))

    @uncompiled
    def forward(self, x: SparseTensor) -> dict[int, Tensor]:
        if self.trim_edges:
            x = SparseTensor(x.features, TrimmedVoxels.like(x.voxels))
        x = self.stem(x)
        skips = []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        features = {2 ** len(skips): x.features}
        for stage in self.up:
            x = stage(x, skips.pop())
            features[2 ** len(skips)] = x.features
        return {stride: features[stride] for stride in self.widths}
