"""Gated fusion of the camera volume with the LiDAR volume."""

from typing import cast

import torch
from torch import nn

from ringvox.models.pvp.pd_conv import DenseLayer, PDConv, Stacking
from ringvox.sparse import SparseTensor


class GatedFusion(nn.Module):
    """Blends two volumes as `w * camera + (1 - w) * lidar`, with a learned gate w in each cell."""

    def __init__(self, channels: int, stacking: Stacking) -> None:
        super().__init__()
        self.camera = PDConv(DenseLayer, channels, stacking)
        self.lidar = PDConv(DenseLayer, channels, stacking)
        self.gate = nn.ModuleList(
            [DenseLayer(2 * channels, channels, (1, 1, 1)), nn.Conv3d(channels, 1, 1)]
        )

    def forward(self, camera: SparseTensor, lidar: SparseTensor) -> SparseTensor:
        from_camera = self.camera(camera).features
        from_lidar = self.lidar(lidar).features
        hidden_layer, last_layer = cast(tuple[DenseLayer, nn.Conv3d], self.gate)
        hidden = hidden_layer(lidar.with_features(torch.cat([from_camera, from_lidar], 1))).features
        gate = nn.functional.linear(hidden, last_layer.weight.flatten(1), last_layer.bias).sigmoid()
        return lidar.with_features(from_lidar.lerp(from_camera, gate))
