"""The head: from polar features to Cartesian voxels, coarse first and then refined."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from ringvox.models.pvp.lidar_encoder import STRIDE
from ringvox.models.pvp.polar_grid import PolarGrid, sample_dense, sample_sparse
from ringvox.sparse import SparseTensor
from ringvox.structures import FREE, Grid, Occupancy

BLOCK = 4  # voxels along each edge of a coarse block
_CHUNK = 1024  # blocks refined at once in prediction


@dataclass(frozen=True)
class PolarFeatures:
    volume: Tensor  # (B, C, R, A, Z) at stride 8
    lidar: Sequence[SparseTensor]  # at strides 1, 2 and 4


class CartesianHead(nn.Module):
    """Classifies 0.8 m blocks, then each 0.2 m child of the blocks that may be occupied."""

    child_offsets: Tensor

    def __init__(
        self,
        polar: PolarGrid,
        grid: Grid,
        volume_channels: int,
        lidar_channels: Sequence[int],
        hidden: int,
        num_classes: int,
        split_threshold: float,
    ) -> None:
        super().__init__()
        self.split_threshold = split_threshold
        self.polar, self.grid, self.blocks = polar, grid, grid.coarsened(BLOCK)
        self.coarse = _classifier(volume_channels + 1, [hidden // 2], num_classes, free_logit=5.0)
        fine_channels = volume_channels + sum(lidar_channels) + STRIDE + 4
        self.fine = _classifier(fine_channels, [hidden, hidden], num_classes, free_logit=3.0)
        offsets = torch.tensor(list(product(range(BLOCK), repeat=3)))
        self.register_buffer("child_offsets", offsets, persistent=False)

    def block_logits(self, features: PolarFeatures, index: int, blocks: Tensor) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) block indices of the batch's frame `index`."""
        frame = torch.full_like(blocks[:, 0], index)
        position = self.polar.position(self.blocks.centres(blocks))
        height = position[:, 2:] / self.polar.shape[2] * 4 - 2
        sampled = sample_dense(features.volume, frame, position / STRIDE)
        return self.coarse(torch.cat([sampled, height], 1))

    def voxel_logits(self, features: PolarFeatures, index: int, voxels: Tensor) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) voxel indices of the batch's frame `index`."""
        frame = torch.full_like(voxels[:, 0], index)
        position = self.polar.position(self.grid.centres(voxels))
        parts = [sample_dense(features.volume, frame, position / STRIDE)]
        for level, cells in enumerate(features.lidar):
            parts.append(sample_sparse(cells, frame, position / 2**level))
        # Where the voxel lies: in its stride-8 cell, by layer there, and in range and height.
        in_cell = position[:, :2] / STRIDE % 1 * 2 - 1
        layer = nn.functional.one_hot(position[:, 2].long() % STRIDE, STRIDE)
        in_grid = position[:, ::2] / position.new_tensor(self.polar.shape[::2]) * 4 - 2
        parts += [in_cell, layer.to(position.dtype), in_grid]
        return self.fine(torch.cat(parts, 1))

    def all_blocks(self, device: torch.device) -> Tensor:
        return self.blocks.unflatten(torch.arange(self.blocks.size, device=device))

    def splits(self, block_logits: Tensor) -> Tensor:
        """(Q,) which blocks may be occupied."""
        return 1 - block_logits.detach().float().softmax(1)[:, FREE] > self.split_threshold

    def predict(self, features: PolarFeatures, index: int) -> Occupancy:
        """One frame at full resolution, however many blocks split."""
        blocks = self.all_blocks(features.volume.device)
        voxels, labels = [], []
        for chunk in blocks[self.splits(self.block_logits(features, index, blocks))].split(_CHUNK):
            children = (chunk[:, None] * BLOCK + self.child_offsets).flatten(0, 1)
            classes = self.voxel_logits(features, index, children).argmax(1)
            voxels.append(children[classes != FREE])
            labels.append(classes[classes != FREE])
        return Occupancy(self.grid, torch.cat(voxels), torch.cat(labels))


def _classifier(
    in_channels: int, hidden: Sequence[int], num_classes: int, free_logit: float
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(in_channels, width), nn.ReLU(inplace=True)]
        in_channels = width
    last = nn.Linear(in_channels, 1 + num_classes)
    with torch.no_grad():
        last.bias[FREE] = free_logit  # start from the prior: most of space is free
    return nn.Sequential(*layers, last)
