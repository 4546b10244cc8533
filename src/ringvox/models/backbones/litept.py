"""LitePT (Yue et al., 2025): convolutions at the fine strides, and attention at the coarse ones.

The default sizes are those of LitePT-S.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ringvox.devices import uncompiled
from ringvox.errors import ConfigError
from ringvox.models.backbones import Backbone
from ringvox.nn.pooling import group_max, group_min
from ringvox.nn.sparse_layers import RowNorm, SparseConv
from ringvox.sparse import SparseTensor, VoxelSet
from ringvox.sparse.voxels import HALVING
from ringvox.structures import MAX_FRAMES

_HEAD_WIDTH = 18  # channels of an attention head: three rotary pairs for each axis
_ROTARY_BASE = 100.0
_CURVES = 4  # Z-order and Hilbert, each also with x and y exchanged
_COORDINATE_BITS = 18
_norm = partial(RowNorm, eps=1e-3, momentum=0.01)


def order_along(voxels: VoxelSet, curve: int) -> Tensor:
    """Sort voxels along a space-filling curve, scan by scan, and return their (V,) rows.

    Curves 0 and 1 are Z-order, and 2 and 3 are Hilbert curves. The odd ones exchange x and y. A
    scan's order does not depend on the other scans of its batch.
    """
    frame = voxels.frame
    coords = voxels.coords - group_min(voxels.coords, frame, MAX_FRAMES)[frame]
    x, y, z = coords.unbind(1)
    axes = [y, x, z] if curve % 2 else [x, y, z]
    if curve >= 2:
        axes = _hilbert(axes, group_max(coords, frame, MAX_FRAMES).amax(1)[frame] + 1)
    first, second, third = map(_spread_bits, axes)
    return (frame << 3 * _COORDINATE_BITS | first << 2 | second << 1 | third).argsort()


def _hilbert(axes: list[Tensor], size: Tensor) -> list[Tensor]:
    """Transform three (V,) coordinates so that their interleaved bits follow a Hilbert curve.

    This is Skilling's algorithm (2004). `size` (V,) is the extent of each voxel's scan, and the
    curve fills the smallest cube of 2^n voxels that is larger.
    """
    bits = int(size.max()).bit_length() if len(size) else 0
    for bit in range(bits - 1, 0, -1):
        level = 1 << bit
        lower_bits = (size >= level) * (level - 1)
        for axis in range(3):
            inverted = (axes[axis] & level) != 0
            exchanged = (axes[0] ^ axes[axis]) & (lower_bits * ~inverted)
            axes[axis] = axes[axis] ^ exchanged
            axes[0] = axes[0] ^ exchanged ^ (lower_bits * inverted)
    x, y, z = axes[0], axes[0] ^ axes[1], axes[0] ^ axes[1] ^ axes[2]
    carry = z >> 1  # each bit becomes the parity of all the higher bits of z
    for shift in (1, 2, 4, 8, 16):
        carry = carry ^ (carry >> shift)
    return [x ^ carry, y ^ carry, z ^ carry]


def _spread_bits(values: Tensor) -> Tensor:
    """Insert two zero bits after each bit of the integers, moving ever shorter runs of bits."""
    for run in (16, 8, 4, 2, 1):
        mask = sum(1 << (bit // run * 3 * run + bit % run) for bit in range(_COORDINATE_BITS))
        values = (values | values << 2 * run) & mask
    return values


class Patches:
    """Cuts each scan's voxels, ordered along a curve, into patches that attend within themselves.

    A patch has `size` voxels. A scan's last patch overlaps the one before it in order to be full,
    and a scan with fewer than `size` voxels is one shorter patch.
    """

    def __init__(self, voxels: VoxelSet, size: int, curve: int) -> None:
        self.groups: list[tuple[int, int]] = []  # consecutive equal patches: count and length
        curve_places = []  # the place along the curve of each patch member
        member_places = []  # the place among the patch members of each voxel
        voxels_before = members_before = 0
        for count in voxels.frame.unique_consecutive(return_counts=True)[1].tolist():
            length = min(size, count)
            patches = ceil(count / size)
            before_last = (patches - 1) * length
            overlap = patches * length - count
            index = torch.arange(count)
            curve_places += [voxels_before + index[:before_last], voxels_before + index[-length:]]
            member_places.append(members_before + index + overlap * (index >= before_last))
            voxels_before += count
            members_before += patches * length
            if self.groups and self.groups[-1][1] == length:
                patches += self.groups.pop()[0]
            self.groups.append((patches, length))
        order = order_along(voxels, curve)
        device = order.device
        self.voxel_of_member = order[torch.cat(curve_places).to(device)]
        self.member_of_voxel = torch.empty_like(order)
        self.member_of_voxel.scatter_(0, order, torch.cat(member_places).to(device))
        pairs = _HEAD_WIDTH // 6
        frequencies = _ROTARY_BASE ** -(torch.arange(pairs, device=device) / pairs)
        angles = voxels.coords[self.voxel_of_member][:, None, None, :, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def attend(self, qkv: Tensor) -> Tensor:
        """Attend within each patch, from the voxels' (V, 3C) queries, keys and values to (V, C).

        Queries and keys are first given a rotary position embedding of each axis.
        """
        qkv = qkv.index_select(0, self.voxel_of_member).unflatten(1, (3, -1, _HEAD_WIDTH))
        u, v = qkv[:, :2].unflatten(3, (3, 2, -1)).unbind(4)
        rotated = torch.stack([u * self.cos - v * self.sin, v * self.cos + u * self.sin], 4)
        qkv = torch.cat([rotated.flatten(3).to(qkv.dtype), qkv[:, 2:]], 1)
        parts = qkv.split([patches * length for patches, length in self.groups])
        outputs = []
        for part, group in zip(parts, self.groups, strict=True):
            # Each is (patches, heads, length, head width).
            queries, keys, values = part.unflatten(0, group).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(queries, keys, values)
            outputs.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.member_of_voxel)


class ConvBlock(nn.Module):
    """A residual block of a 3x3x3 sparse convolution, a linear layer and a layer norm."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = SparseConv(channels, channels)
        self.bias = nn.Parameter(torch.zeros(channels))
        self.linear = nn.Linear(channels, channels)
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: SparseTensor) -> Tensor:
        return x.features + self.norm(self.linear(self.conv(x).features + self.bias))


class AttentionBlock(nn.Module):
    """A transformer block on (V, C) voxel features, whose attention stays within each patch."""

    def __init__(self, channels: int, drop_path: float) -> None:
        super().__init__()
        self.norm0, self.norm1, self.norm2 = (nn.LayerNorm(channels) for _ in range(3))
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.fc1 = nn.Linear(channels, 4 * channels)
        self.fc2 = nn.Linear(4 * channels, channels)
        self.drop_path = nn.Dropout1d(drop_path)  # drops whole rows

    def forward(self, rows: Tensor, patches: Patches) -> Tensor:
        rows = self.norm0(rows)
        rows = rows + self.drop_path(self.proj(patches.attend(self.qkv(self.norm1(rows)))))
        return rows + self.drop_path(self.fc2(F.gelu(self.fc1(self.norm2(rows)))))


class Pooling(nn.Module):
    """Halves the resolution by a linear layer and max pooling over 2x2x2 voxels."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.proj = nn.Linear(in_channels, channels)
        self.norm = _norm(channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        voxels, parent = x.voxels.coarser((2, 2, 2))
        pooled = group_max(self.proj(x.features), parent, len(voxels))
        return SparseTensor(F.gelu(self.norm(pooled)), voxels)


def _linear_norm(in_channels: int, channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, channels), _norm(channels), nn.GELU())


class Unpooling(nn.Module):
    """Doubles the resolution: a voxel adds its parent's features to its own skip features."""

    def __init__(self, in_channels: int, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.proj = _linear_norm(in_channels, channels)
        self.proj_skip = _linear_norm(skip_channels, channels)

    def forward(self, coarse: Tensor, skip: SparseTensor) -> Tensor:
        _, parent = skip.voxels.coarser((2, 2, 2))
        return self.proj_skip(skip.features) + self.proj(coarse).index_select(0, parent)


class LitePT(Backbone):
    """The LitePT backbone: sparse convolutions in the fine stages, and attention in the coarse.

    Args:
        in_channels: The number of input channels.
        down: The width of each encoder stage. Each stage after the first halves the resolution.
        depths: The number of blocks in each encoder stage.
        up: The decoder's width at each stride but the coarsest, starting with the finest.
        conv_stages: The number of convolutional stages. The rest use attention, with heads of 18
            channels.
        patch: The number of voxels along a space-filling curve that attend to each other.
        drop_path: The drop-path probability of the last block. It rises from 0 at the first.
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
        self.widths = {1: up[0]}
        self.steps = [HALVING] * len(up)
        self.patch = patch
        self.stem = SparseConv(in_channels, down[0], kernel=5)
        self.stem_norm = _norm(down[0])
        self.pools = nn.ModuleList(Pooling(*pair) for pair in pairwise(down))
        drop_paths = torch.linspace(0, drop_path, sum(depths)).split(list(depths))
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                ConvBlock(width) if stage < conv_stages else AttentionBlock(width, probability)
                for probability in drop_paths[stage].tolist()
            )
            for stage, width in enumerate(down)
        )
        self.unpools = nn.ModuleList(map(Unpooling, [*up[1:], down[-1]], down, up))

    @uncompiled
    def forward(self, x: SparseTensor) -> dict[int, Tensor]:
        x = x.with_features(F.gelu(self.stem_norm(self.stem(x).features)))
        skips = []
        for stage, blocks in enumerate(self.blocks):
            if stage > 0:
                x = self.pools[stage - 1](x)
            x = self._run_stage(blocks, x)
            skips.append(x)
        features = skips.pop().features
        for unpool in reversed(self.unpools):
            features = unpool(features, skips.pop())
        return {1: features}

    def _run_stage(self, blocks: nn.Module, x: SparseTensor) -> SparseTensor:
        """Run one encoder stage. Its blocks use the curves in turn, shuffled in training."""
        curves = torch.randperm(_CURVES).tolist() if self.training else range(_CURVES)
        patches = cache(partial(Patches, x.voxels, self.patch))
        for number, block in enumerate(blocks.children()):
            if isinstance(block, ConvBlock):
                x = x.with_features(block(x))
            elif len(x.voxels):
                x = x.with_features(block(x.features, patches(curves[number % _CURVES])))
        return x
