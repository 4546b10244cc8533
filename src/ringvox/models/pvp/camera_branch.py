"""The camera branch, which predicts depth and lifts image features into the LiDAR's own cells.

K is the number of images. Each has h x w patches of 16 x 16 pixels.
"""

from dataclasses import dataclass
from math import prod
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ringvox.errors import ConfigError
from ringvox.geometry import project, unproject
from ringvox.losses import cross_entropy
from ringvox.models.pvp.grids import CellGrid
from ringvox.models.pvp.image_encoder import STAGES, STRIDE, ImageEncoder
from ringvox.structures import Batch, Cameras

# Depth bin i spans MIN_DEPTH + [i, i + 1) * BIN_SIZE metres along the optical axis.
MIN_DEPTH = 2.0
BIN_SIZE = 0.5
BINS = 112
_CAMERA_CHANNELS = 9  # two rows of the intrinsics, and the height of each of the camera's axes


@dataclass(frozen=True)
class CameraOptions:
    """The options of PVP's camera branch. The data module chooses the cameras and the image size.

    Args:
        backbone: A timm model's name, or `none` for LiDAR alone.
        weights: The backbone's initial weights: `pretrained` to download them from
            huggingface.co, the path of a file, or `random`.
        backbone_rate: The backbone's learning rate, as a fraction of the optimiser's; 0 freezes it.
        neck_width: The channels that each of the backbone's four stages gives.
        depth_width: The width of the depth net.
        checkpointing: Recompute the backbone in the backward pass, which saves most of its memory.
            `cpu` does so only on a CPU, since it makes a step on a GPU much slower.
    """

    backbone: str = "none"
    weights: str = "pretrained"
    backbone_rate: float = 0.1
    neck_width: int = 128
    depth_width: int = 256
    checkpointing: bool | Literal["cpu"] = False


class CameraBranch(nn.Module):
    """Turns each frame's images into a volume of `channels` features on the cells of `grid`."""

    def __init__(self, options: CameraOptions, grid: CellGrid, channels: int) -> None:
        super().__init__()
        self.grid = grid
        self.channels = channels
        self.backbone_rate = options.backbone_rate
        self.image_encoder = ImageEncoder(
            options.backbone, options.weights, options.neck_width, options.checkpointing
        )
        self.image_encoder.backbone.requires_grad_(options.backbone_rate > 0)
        self.depth_net = DepthNet(STAGES * options.neck_width, options.depth_width, channels)

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the (B, R, A, Z, C) camera volume and, in training, the depth loss."""
        if batch.cameras is None:
            if self.training:
                raise ConfigError(
                    "The network has a camera branch, but no images are read. "
                    "Name the cameras with --data.cameras, as occ/openoccupancy-fusion does."
                )
            return batch.points.xyz.new_zeros(len(batch), *self.grid.shape, self.channels), {}

        all_cameras = Cameras.concatenate(batch.cameras)
        depth_logits, context = self.depth_net(self.image_encoder(all_cameras.images), all_cameras)
        depth = depth_logits.float().softmax(1)
        counts = [len(cameras) for cameras in batch.cameras]
        frames = zip(depth.split(counts), context.split(counts), batch.cameras, strict=True)
        volume = torch.stack([lift(*frame, self.grid) for frame in frames])
        if not self.training:
            return volume, {}

        targets = [
            depth_target(cameras, frame.scan.xyz[frame.scan.lag == 0])  # the key frame's points
            for cameras, frame in zip(batch.cameras, batch.frames(), strict=True)
        ]
        return volume, {"depth": depth_loss(depth_logits, torch.cat(targets))}


class DepthNet(nn.Module):
    """Predicts a distribution over the depth bins, and context features, for each image patch."""

    def __init__(self, in_channels: int, width: int, context_channels: int) -> None:
        super().__init__()
        self.reduce = nn.Sequential(
            nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), *_conv_norm(in_channels, width)
        )
        self.gates = nn.Sequential(
            nn.Linear(_CAMERA_CHANNELS, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, 2 * width),
            nn.Sigmoid(),
        )
        self.depth = nn.Sequential(
            *_conv_norm(width, width), *_conv_norm(width, width, 2), nn.Conv2d(width, BINS, 1)
        )
        self.context = nn.Conv2d(width, context_channels, 1)

    def forward(self, features: Tensor, cameras: Cameras) -> tuple[Tensor, Tensor]:
        """Map (K, C, h, w) features to (K, BINS, h, w) depth logits and (K, C', h, w) context."""
        # The intrinsics and the tilt say how large and how high an object appears at each depth.
        intrinsics = cameras.intrinsics[:, :2].flatten(1) / cameras.images.shape[-1]
        tilt = cameras.lidar_from_camera[:, 2, :3]
        gates = self.gates(torch.cat([intrinsics, tilt], 1))
        depth_gate, context_gate = gates[..., None, None].chunk(2, 1)
        features = self.reduce(features)
        return self.depth(features * depth_gate), self.context(features * context_gate)


def lift(depth: Tensor, context: Tensor, cameras: Cameras, grid: CellGrid) -> Tensor:
    """Spread each patch's context along its ray, weighted by depth, and sum it in the grid's cells.

    `depth` is one frame's (K, BINS, h, w) probabilities, `context` is (K, C, h, w), and the result
    is (R, A, Z, C). Their outer product would take 1.2 GB at paper size, so it is never built: each
    cell is a weighted sum of rows of the context, which `embedding_bag` computes.
    """
    _, channels, rows, columns = context.shape
    v, u = ((torch.arange(n, device=depth.device) + 0.5) * STRIDE for n in (rows, columns))
    v, u, metres = torch.meshgrid(v, u, bin_centres(depth.device), indexing="ij")
    frustum = torch.stack([u, v, metres], 3).view(-1, 3)
    position = grid.position(unproject(cameras, frustum).flatten(0, 1))  # (K * h * w * BINS, 3)

    inside = grid.contains(position).nonzero()[:, 0]
    r, a, z = position[inside].floor().int().unbind(1)
    cells, order = ((r * grid.shape[1] + a) * grid.shape[2] + z).sort(stable=True)
    inside = inside[order]
    all_cells = torch.arange(prod(grid.shape), device=cells.device, dtype=cells.dtype)
    return embedding_bag(
        inside // BINS,  # the patch
        context.movedim(1, -1).reshape(-1, channels).float(),
        torch.searchsorted(cells, all_cells),
        mode="sum",
        per_sample_weights=depth.movedim(1, -1).flatten().float().index_select(0, inside),
    ).view(*grid.shape, channels)


def bin_centres(device: torch.device) -> Tensor:
    """Return the (BINS,) depths of the bins' centres, in metres."""
    return MIN_DEPTH + (torch.arange(BINS, device=device) + 0.5) * BIN_SIZE


def depth_target(cameras: Cameras, xyz: Tensor) -> Tensor:
    """Project (N, 3) points, and return the (K, h, w) depth bin of the nearest one in each patch.

    A patch gets -1 if it has no point, or if its nearest lies outside the bins.
    """
    count, _, height, width = cameras.images.shape
    rows, columns = height // STRIDE, width // STRIDE
    u, v, depth = project(cameras, xyz).unbind(-1)  # each (K, N)
    seen = (depth > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
    patch = ((v / STRIDE).floor() * columns + (u / STRIDE).floor()).where(seen, 0).long()
    nearest = depth.new_full((count, rows * columns), torch.inf)
    nearest.scatter_reduce_(1, patch, depth.where(seen, torch.inf), "amin")
    bins = ((nearest - MIN_DEPTH) / BIN_SIZE).floor()
    return bins.where((bins >= 0) & (bins < BINS), -1).long().view(count, rows, columns)


def depth_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Compute the cross-entropy of (K, BINS, h, w) logits on the patches that have a target bin."""
    patches = (target >= 0).nonzero(as_tuple=True)
    return cross_entropy(logits.movedim(1, -1)[patches], target[patches])


def _conv_norm(in_channels: int, out_channels: int, dilation: int = 1) -> list[nn.Module]:
    """Build a 3x3 convolution that keeps the image's size, with its batch norm and ReLU."""
    conv = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=False)
    return [conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
