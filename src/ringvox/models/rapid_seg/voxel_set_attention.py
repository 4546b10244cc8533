"""Voxel set attention: from the points in a voxel to a fixed number of slots, and back."""

import torch
from torch import Tensor, nn

from ringvox.nn.pooling import group_softmax, group_sum


class VoxelSetAttention(nn.Module):
    """Each of `slots` learned codes attends over the points of each voxel.

    A slot is a weighted mean of the points' values, so a linear layer may be applied before or
    after the pooling. Both methods use that to avoid a (V, slots, width) tensor.
    """

    def __init__(self, in_channels: int, width: int, slots: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(inplace=True))
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.codes = nn.Parameter(torch.randn(slots, width))

    def attend(self, points: Tensor, voxel: Tensor, num_voxels: int) -> tuple[Tensor, Tensor]:
        """The points' embeddings (N, width), and their weights in each slot (N, slots)."""
        embedded = self.embed(points)
        probes = self.codes @ self.key.weight * embedded.shape[1] ** -0.5
        return embedded, group_softmax(embedded @ probes.T, voxel, num_voxels)

    def forward(self, points: Tensor, voxel: Tensor, num_voxels: int) -> Tensor:
        """(N, in_channels) to the mean of each voxel's slots, (V, width)."""
        embedded, weights = self.attend(points, voxel, num_voxels)
        return self.value(group_sum(embedded * weights.mean(1, keepdim=True), voxel, num_voxels))

    def projected_slots(
        self, points: Tensor, voxel: Tensor, num_voxels: int, projection: nn.Linear
    ) -> Tensor:
        """projection(slots): (V, slots, the projection's width)."""
        embedded, weights = self.attend(points, voxel, num_voxels)
        values = projection(self.value(embedded))
        slots = [group_sum(values * weight[:, None], voxel, num_voxels) for weight in weights.T]
        return torch.stack(slots, 1)


class VoxelSetDecoder(nn.Module):
    """Each point's query attends over its voxel's slots, and gives back the point's row."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(channels, width)
        self.output = nn.Linear(width, channels)

    def forward(self, points: Tensor, slots: Tensor) -> Tensor:
        """`points` is (M, channels); `slots` (M, slots, width) are those of each one's voxel."""
        scores = (slots * self.query(points)[:, None]).sum(2) * slots.shape[2] ** -0.5
        return self.output((slots * scores.softmax(1)[..., None]).sum(1))
