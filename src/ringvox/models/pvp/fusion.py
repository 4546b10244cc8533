"""Gated fusion of the camera's volume with the LiDAR's."""

from typing import cast

import torch
from torch import nn

from ringvox.models.pvp.pd_conv import DenseLayer, PDConv, Stacking
from ringvox.sparse import SparseTensor


class GatedFusion(nn.Module):
    """w * camera + (1 - w) * LiDAR, with a learned w for each cell. Both have the same cells."""

    def __init__(self, channels: int, stacking: Stacking) -> None:
        super().__init__()
        self.camera = PDConv(DenseLayer, channels, channels, stacking)
        self.lidar = PDConv(DenseLayer, channels, channels, stacking)
        self.gate = nn.ModuleList(
            [DenseLayer(2 * channels, channels, (1, 1, 1)), nn.Conv3d(channels, 1, 1)]
        )

    def forward(self, camera: SparseTensor, lidar: SparseTensor) -> SparseTensor:
        seen, scanned = self.camera(camera).features, self.lidar(lidar).features
        hidden, last = cast(tuple[DenseLayer, nn.Conv3d], self.gate)
        mixed = hidden(lidar.with_features(torch.cat([seen, scanned], 1))).features
        weight = nn.functional.linear(mixed, last.weight.flatten(1), last.bias).sigmoid()
        return lidar.with_features(scanned.lerp(seen, weight))
