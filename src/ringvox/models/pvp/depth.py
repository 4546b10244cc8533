"""The depth net, and its target: the key frame's scan, projected into the images."""

import torch
from torch import Tensor, nn

from ringvox.geometry import project
from ringvox.losses import cross_entropy
from ringvox.models.pvp.image_encoder import STRIDE
from ringvox.structures import Cameras

# Bin i spans NEAREST + [i, i + 1) * BIN metres along the optical axis.
NEAREST, BIN, BINS = 2.0, 0.5, 112


def bin_centres(device: torch.device) -> Tensor:
    """(BINS,) metres."""
    return NEAREST + (torch.arange(BINS, device=device) + 0.5) * BIN


class DepthNet(nn.Module):
    """(K, C, h, w) image features to depth logits (K, BINS, h, w) and context (K, C', h, w)."""

    def __init__(self, in_channels: int, width: int, context_channels: int) -> None:
        super().__init__()
        self.reduce = nn.Sequential(
            nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), *_conv_norm(in_channels, width)
        )
        self.gates = nn.Sequential(
            nn.Linear(9, width), nn.ReLU(inplace=True), nn.Linear(width, 2 * width), nn.Sigmoid()
        )
        self.depth = nn.Sequential(
            *_conv_norm(width, width), *_conv_norm(width, width, 2), nn.Conv2d(width, BINS, 1)
        )
        self.context = nn.Conv2d(width, context_channels, 1)

    def forward(self, features: Tensor, cameras: Cameras) -> tuple[Tensor, Tensor]:
        # The lens and the tilt say how large and how high a thing appears at each depth.
        lens = cameras.intrinsics[:, :2].flatten(1) / cameras.images.shape[-1]
        tilt = cameras.lidar_from_camera[:, 2, :3]
        for_depth, for_context = self.gates(torch.cat([lens, tilt], 1))[..., None, None].chunk(2, 1)
        features = self.reduce(features)
        return self.depth(features * for_depth), self.context(features * for_context)


def depth_target(cameras: Cameras, xyz: Tensor) -> Tensor:
    """(K, h, w): the bin of the nearest of (N, 3) points in each patch, or -1 if it has none."""
    count, _, height, width = cameras.images.shape
    u, v, depth = project(cameras, xyz).unbind(-1)  # each (K, N)
    seen = (depth > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
    rows, columns = height // STRIDE, width // STRIDE
    patch = ((v / STRIDE).floor() * columns + (u / STRIDE).floor()).where(seen, 0).long()
    nearest = depth.new_full((count, rows * columns), torch.inf)
    nearest.scatter_reduce_(1, patch, depth.where(seen, torch.inf), "amin")
    bins = ((nearest - NEAREST) / BIN).floor()
    return bins.where((bins >= 0) & (bins < BINS), -1).long().view(count, rows, columns)


def depth_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy over the patches that have a target."""
    patches = (target >= 0).nonzero(as_tuple=True)
    return cross_entropy(logits.movedim(1, -1)[patches], target[patches])


def _conv_norm(in_channels: int, out_channels: int, dilation: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False)
    return [conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
