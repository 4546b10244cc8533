"""Voxel set attention: from the points in a voxel to a fixed number of slots, and back."""

import torch
from torch import Tensor, nn

from ringvox.nn.pooling import attention_pool
from ringvox.nn.sparse_layers import MLP, Linear, linear
from ringvox.sparse import Epilogue


class VoxelSetAttention(nn.Module):
    """Pools the points of each voxel into slots, each by attention from one learned code.

    A slot is a weighted mean of the points' values, so a linear layer may be applied before or
    after the pooling. That saves ever building the (V, slots, width) tensor of the slots.
    """

    def __init__(self, in_channels: int, width: int, slots: int) -> None:
        super().__init__()
        self.embed = MLP.of(in_channels, width, rectified=True)
        self.key = nn.Linear(width, width, bias=False)
        self.value = Linear(width, width)
        self.codes = nn.Parameter(torch.randn(slots, width))

    def score(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points' (N, slots) attention scores and their (N, width) embeddings."""
        embedded = self.embed(points)
        queries = self.codes @ self.key.weight * embedded.shape[1] ** -0.5
        return linear(embedded, queries), embedded

    def forward(self, points: Tensor, voxel: Tensor, num_voxels: int) -> Tensor:
        """Pool (N, in_channels) points, and return the (V, width) mean of each voxel's slots."""
        scores, embedded = self.score(points)
        pooled = attention_pool(scores, embedded, voxel, num_voxels, mean=True)
        return self.value(pooled.flatten(1))

    def projected_slots(
        self, points: Tensor, voxel: Tensor, num_voxels: int, projection: nn.Linear
    ) -> Tensor:
        """Pool (N, in_channels) points, and return `projection` of the slots, (V, slots, C)."""
        scores, embedded = self.score(points)
        bias = nn.functional.linear(self.value.bias, projection.weight, projection.bias)
        values = linear(embedded, projection.weight @ self.value.weight, Epilogue(bias))
        return attention_pool(scores, values, voxel, num_voxels)


class VoxelSetDecoder(nn.Module):
    """Reconstructs each point's row by attention from the point over the slots of its voxel."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(channels, width)
        self.output = nn.Linear(width, channels)

    def forward(self, points: Tensor, slots: Tensor) -> Tensor:
        """Reconstruct (M, channels) `points` from their voxels' (M, slots, width) `slots`."""
        scores = (slots * self.query(points)[:, None]).sum(2) * slots.shape[2] ** -0.5
        return self.output((slots * scores.softmax(1)[..., None]).sum(1))
