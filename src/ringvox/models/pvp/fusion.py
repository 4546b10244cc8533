"""Gated fusion of the camera's volume with the LiDAR's."""

import torch
from torch import Tensor, nn

from ringvox.models.pvp.pd_conv import Layer, PDConv, Stacking


class GatedFusion(nn.Module):
    """w * camera + (1 - w) * LiDAR, with a learned w for each cell. All are (B, C, R, A, Z)."""

    def __init__(self, layer: Layer, channels: int, stacking: Stacking) -> None:
        super().__init__()
        self.camera = PDConv(layer, channels, channels, stacking)
        self.lidar = PDConv(layer, channels, channels, stacking)
        self.gate = nn.Sequential(
            layer(2 * channels, channels, (1, 1, 1)), nn.Conv3d(channels, 1, 1), nn.Sigmoid()
        )

    def forward(self, camera: Tensor, lidar: Tensor) -> Tensor:
        camera, lidar = self.camera(camera), self.lidar(lidar)
        weight = self.gate(torch.cat([camera, lidar], 1))
        return weight * camera + (1 - weight) * lidar
