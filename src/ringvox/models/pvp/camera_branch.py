"""The camera branch: images, to features and depth, to a volume in the LiDAR's own cells."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ringvox.errors import ConfigError
from ringvox.models.pvp.cell_grid import CellGrid
from ringvox.models.pvp.depth import DepthNet, depth_loss, depth_target
from ringvox.models.pvp.image_encoder import ImageEncoder
from ringvox.models.pvp.lifting import lift
from ringvox.structures import Batch, Cameras


@dataclass(frozen=True)
class CameraOptions:
    """The camera branch. The data module says which cameras are read, and at what size.

    Args:
        backbone: A timm model's name, or `none` for LiDAR alone.
        weights: `pretrained` to download them from huggingface.co, a file of them, or `random`.
        backbone_rate: The backbone's share of the learning rate; 0 freezes it.
        neck_width: The channels that each of the backbone's four stages gives.
        depth_width: The width of the depth net.
        checkpointing: Recompute the backbone in the backward pass, which saves most of its memory.
            With `cpu`, only there: on a GPU it makes a step much slower.
    """

    backbone: str = "none"
    weights: str = "pretrained"
    backbone_rate: float = 0.1
    neck_width: int = 128
    depth_width: int = 256
    checkpointing: bool | Literal["cpu"] = False


class CameraBranch(nn.Module):
    def __init__(self, options: CameraOptions, grid: CellGrid, channels: int) -> None:
        super().__init__()
        self.grid, self.channels = grid, channels
        self.image_encoder = ImageEncoder(
            options.backbone, options.weights, options.neck_width, options.checkpointing
        )
        self.image_encoder.backbone.requires_grad_(options.backbone_rate > 0)
        self.depth_net = DepthNet(4 * options.neck_width, options.depth_width, channels)

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The (B, R, A, Z, C) volume and, in training, the depth loss."""
        if batch.cameras is None:
            if self.training:
                raise ConfigError(
                    "The network has a camera branch, but no images are read. "
                    "Name the cameras with --data.cameras, as occ/openoccupancy-fusion does."
                )
            return batch.points.xyz.new_zeros(len(batch), *self.grid.shape, self.channels), {}
        joined, counts = Cameras.concatenate(batch.cameras), [len(rig) for rig in batch.cameras]
        logits, context = self.depth_net(self.image_encoder(joined.images), joined)
        depth = logits.float().softmax(1)
        frames = zip(depth.split(counts), context.split(counts), batch.cameras, strict=True)
        volume = torch.stack([lift(*frame, self.grid) for frame in frames])
        if not self.training:
            return volume, {}
        targets = [
            depth_target(rig, frame.scan.xyz[frame.scan.lag == 0])
            for rig, frame in zip(batch.cameras, batch.frames(), strict=True)
        ]
        return volume, {"depth": depth_loss(logits, torch.cat(targets))}
