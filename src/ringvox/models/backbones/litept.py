"""LitePT (Yue et al., 2025): convolutions at the fine strides, and attention at the coarse ones.

Its default sizes are LitePT-S's.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ringvox.devices import uncompiled
from ringvox.errors import ConfigError
from ringvox.models.backbones import Backbone
from ringvox.nn.curves import CURVES, order_along
from ringvox.nn.pooling import group_max
from ringvox.nn.sparse_layers import RowNorm, SparseConv
from ringvox.sparse import SparseTensor, VoxelSet

_HEAD_WIDTH = 18  # three rotating pairs for each axis
_ROTARY_BASE = 100.0
_norm = partial(RowNorm, eps=1e-3, momentum=0.01)


def _linear_norm(in_channels: int, channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, channels), _norm(channels), nn.GELU())


class Patches:
    """Each scan's voxels along a curve, in runs of `size`.

    A scan's last run reaches back to be full. One with fewer voxels is a single, shorter run.
    """

    def __init__(self, voxels: VoxelSet, size: int, curve: int) -> None:
        self.groups: list[tuple[int, int]] = []  # of runs: how many, and their length
        places, kept, start, listed = [], [], 0, 0
        for count in voxels.frame.unique_consecutive(return_counts=True)[1].tolist():
            length, runs = min(size, count), -(-count // size)
            own, repeated = torch.arange(count), runs * length - count
            places += [start + own[: (runs - 1) * length], start + own[-length:]]
            kept.append(listed + own + repeated * (own >= (runs - 1) * length))
            start, listed = start + count, listed + runs * length
            joined = self.groups.pop()[0] if self.groups and self.groups[-1][1] == length else 0
            self.groups.append((joined + runs, length))
        order = order_along(voxels, curve)
        self.rows = order[torch.cat(places).to(order.device)]  # of the voxels, run after run
        self.back = torch.empty_like(order).scatter_(0, order, torch.cat(kept).to(order.device))
        pairs = _HEAD_WIDTH // 6
        frequencies = _ROTARY_BASE ** -(torch.arange(pairs, device=order.device) / pairs)
        angles = voxels.coords[self.rows][:, None, None, :, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def attend(self, qkv: Tensor) -> Tensor:
        """(V, 3C) queries, keys and values to (V, C), with a rotary embedding of each axis."""
        qkv = qkv.index_select(0, self.rows).unflatten(1, (3, -1, _HEAD_WIDTH))
        u, v = qkv[:, :2].unflatten(3, (3, 2, -1)).unbind(4)
        rotated = torch.stack([u * self.cos - v * self.sin, v * self.cos + u * self.sin], 4)
        qkv = torch.cat([rotated.flatten(3).to(qkv.dtype), qkv[:, 2:]], 1)
        parts = qkv.split([runs * length for runs, length in self.groups])
        attended = (
            F.scaled_dot_product_attention(*part.unflatten(0, group).permute(2, 0, 3, 1, 4))
            for part, group in zip(parts, self.groups, strict=True)
        )
        rows = torch.cat([each.transpose(1, 2).flatten(2).flatten(0, 1) for each in attended])
        return rows.index_select(0, self.back)


class ConvBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv, self.bias = SparseConv(channels, channels), nn.Parameter(torch.zeros(channels))
        self.linear, self.norm = nn.Linear(channels, channels), nn.LayerNorm(channels)

    def forward(self, x: SparseTensor) -> Tensor:
        return x.features + self.norm(self.linear(self.conv(x).features + self.bias))


class AttentionBlock(nn.Module):
    def __init__(self, channels: int, drop_path: float) -> None:
        super().__init__()
        self.norm0, self.norm1, self.norm2 = (nn.LayerNorm(channels) for _ in range(3))
        self.qkv, self.proj = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.fc1, self.fc2 = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)
        self.drop_path = nn.Dropout1d(drop_path)  # of whole rows

    def forward(self, rows: Tensor, patches: Patches) -> Tensor:
        rows = self.norm0(rows)
        rows = rows + self.drop_path(self.proj(patches.attend(self.qkv(self.norm1(rows)))))
        return rows + self.drop_path(self.fc2(F.gelu(self.fc1(self.norm2(rows)))))


class Pooling(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Linear(in_channels, channels), _norm(channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        voxels, parent = x.voxels.coarser((2, 2, 2))
        pooled = group_max(self.proj(x.features), parent, len(voxels))
        return SparseTensor(F.gelu(self.norm(pooled)), voxels)


class Unpooling(nn.Module):
    def __init__(self, in_channels: int, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.proj = _linear_norm(in_channels, channels)
        self.proj_skip = _linear_norm(skip_channels, channels)

    def forward(self, coarse: Tensor, skip: SparseTensor) -> Tensor:
        parent = skip.voxels.coarser((2, 2, 2))[1]
        return self.proj_skip(skip.features) + self.proj(coarse).index_select(0, parent)


class LitePT(Backbone):
    """LitePT.

    Args:
        in_channels: Of the input.
        down: The width of each stage; each after the first halves the resolution.
        depths: Blocks in each of those stages.
        up: The decoder's width at each stride but the coarsest, from the finest.
        conv_stages: How many stages are convolutions. The rest attend, in heads of 18 channels.
        patch: How many voxels along a curve attend to each other.
        drop_path: The last block's rate. It rises from 0 at the first.
    """

    def __init__(
        self,
        in_channels: int,
        down: Sequence[int] = (36, 72, 144, 252, 504),
        depths: Sequence[int] = (2, 2, 2, 6, 2),
        up: Sequence[int] = (72, 72, 144, 252),
        conv_stages: int = 3,
        patch: int = 1024,
        drop_path: float = 0.3,
    ) -> None:
        super().__init__()
        if not len(down) == len(depths) == len(up) + 1 > 1 or patch < 1:
            raise ConfigError(
                "Give LitePT as many depths as down, one fewer up, and a patch above 0."
            )
        if any(width % _HEAD_WIDTH for width in down[conv_stages:]):
            raise ConfigError(
                f"Give LitePT's attending stages multiples of {_HEAD_WIDTH} channels."
            )
        self.widths, self.patch = {1: up[0]}, patch
        self.stem, self.stem_norm = SparseConv(in_channels, down[0], kernel=5), _norm(down[0])
        self.pools = nn.ModuleList(Pooling(*pair) for pair in pairwise(down))
        rates = torch.linspace(0, drop_path, sum(depths)).split(list(depths))
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                ConvBlock(width) if stage < conv_stages else AttentionBlock(width, rate)
                for rate in rates[stage].tolist()
            )
            for stage, width in enumerate(down)
        )
        self.unpools = nn.ModuleList(map(Unpooling, [*up[1:], down[-1]], down, up))

    @uncompiled
    def forward(self, x: SparseTensor) -> dict[int, Tensor]:
        x = x.with_features(F.gelu(self.stem_norm(self.stem(x).features)))
        skips = []
        for stage, blocks in enumerate(self.blocks):
            x = self._through(blocks, self.pools[stage - 1](x) if stage else x)
            skips.append(x)
        features = skips.pop().features
        for unpool in reversed(self.unpools):
            features = unpool(features, skips.pop())
        return {1: features}

    def _through(self, blocks: nn.Module, x: SparseTensor) -> SparseTensor:
        """Blocks take the curves in turn. Only training shuffles them."""
        curves = torch.randperm(CURVES).tolist() if self.training else range(CURVES)
        patches = cache(partial(Patches, x.voxels, self.patch))
        for number, block in enumerate(blocks.children()):
            if isinstance(block, ConvBlock):
                x = x.with_features(block(x))
            elif len(x.voxels):
                x = x.with_features(block(x.features, patches(curves[number % CURVES])))
        return x
