"""Voxel set attention: from the points in a voxel to a fixed number of slots, and back."""

import torch
from torch import Tensor, nn

from ringvox.nn.attention_pooling import attention_pool
from ringvox.nn.linear import MLP, Linear, linear
from ringvox.sparse import Epilogue


class VoxelSetAttention(nn.Module):
    """Each of `slots` learned codes attends over the points of each voxel.

    A slot is a weighted mean of the points' values, so a linear layer may be applied before or
    after the pooling. Both methods use that to avoid a (V, slots, width) tensor.
    """

    def __init__(self, in_channels: int, width: int, slots: int) -> None:
        super().__init__()
        self.embed = MLP.of(in_channels, width, rectified=True)
        self.key = nn.Linear(width, width, bias=False)
        self.value = Linear(width, width)
        self.codes = nn.Parameter(torch.randn(slots, width))

    def score(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The points' scores in each slot (N, slots), and their embeddings (N, width)."""
        embedded = self.embed(points)
        probes = self.codes @ self.key.weight * embedded.shape[1] ** -0.5
        return linear(embedded, probes), embedded

    def forward(self, points: Tensor, voxel: Tensor, num_voxels: int) -> Tensor:
        """(N, in_channels) to the mean of each voxel's slots, (V, width)."""
        return self.value(
            attention_pool(*self.score(points), voxel, num_voxels, mean=True).flatten(1)
        )

    def projected_slots(
        self, points: Tensor, voxel: Tensor, num_voxels: int, projection: nn.Linear
    ) -> Tensor:
        """projection(slots): (V, slots, the projection's width)."""
        scores, embedded = self.score(points)
        bias = nn.functional.linear(self.value.bias, projection.weight, projection.bias)
        both = projection.weight @ self.value.weight, Epilogue(bias)
        return attention_pool(scores, linear(embedded, *both), voxel, num_voxels)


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
