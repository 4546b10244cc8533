"""The head: from polar features to Cartesian voxels, coarse first and then refined."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from ringvox.models.pvp.polar_grid import PolarGrid, sample_dense, sample_sparse
from ringvox.models.pvp.returns import Returns
from ringvox.models.pvp.track import Track
from ringvox.sparse import Shape, SparseTensor
from ringvox.structures import FREE, Grid, Occupancy

BLOCK = 4  # voxels along each edge of a coarse block
_LAYER_CHANNELS = 8
_CHUNK = 1024  # blocks refined at once in prediction


@dataclass(frozen=True)
class PolarFeatures:
    """What the head samples, each at its own stride of the polar grid."""

    volume: Tensor  # (B, C, R, A, Z), the dense backbone's output
    layers: Tensor  # (B, C', R, A, Z'), the same unfolded in z to the label grid's layers
    lidar: Sequence[SparseTensor]  # the sparse backbone's first three levels


class CartesianHead(nn.Module):
    """Classifies 0.8 m blocks, then each 0.2 m child of the blocks that may be occupied.

    `strides` are the sparse backbone's: those of `PolarFeatures.lidar`, then the volume's.
    """

    child_offsets: Tensor
    strides: Tensor

    def __init__(
        self,
        polar: PolarGrid,
        grid: Grid,
        strides: Sequence[Shape],
        volume_channels: int,
        lidar_channels: Sequence[int],
        hidden: int,
        num_classes: int,
        split_threshold: float,
    ) -> None:
        super().__init__()
        self.split_threshold = split_threshold
        self.polar, self.grid, self.blocks = polar, grid, grid.coarsened(BLOCK)
        # A road is one voxel thick, which interpolating between tall cells cannot place.
        self.layers_per_cell = -(-grid.shape[2] * strides[-1][2] // polar.shape[2])
        self.unfold = nn.Linear(volume_channels, self.layers_per_cell * _LAYER_CHANNELS)
        context = volume_channels + _LAYER_CHANNELS + 2 + Track.CHANNELS
        self.coarse = _classifier(context, [hidden // 2], num_classes, free_logit=5.0)
        fine_channels = context + sum(lidar_channels) + 3
        self.fine = _classifier(
            fine_channels + Returns.CHANNELS, [hidden, hidden], num_classes, free_logit=3.0
        )
        offsets = torch.tensor(list(product(range(BLOCK), repeat=3)))
        self.register_buffer("child_offsets", offsets, persistent=False)
        self.register_buffer("strides", torch.tensor(strides), persistent=False)

    def features(self, volume: Tensor, lidar: Sequence[SparseTensor]) -> PolarFeatures:
        layers = self.unfold(volume.movedim(1, -1))
        layers = layers.reshape(*layers.shape[:3], -1, _LAYER_CHANNELS)
        return PolarFeatures(volume, layers.movedim(-1, 1), lidar)

    def block_logits(
        self, features: PolarFeatures, returns: Returns, index: int, blocks: Tensor
    ) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) block indices of the batch's frame `index`."""
        frame = torch.full_like(blocks[:, 0], index)
        centres = self.blocks.centres(blocks)
        position = self.polar.position(centres)
        track = returns.tracks[index].describe(centres)
        return self.coarse(torch.cat([*self._context(features, frame, position), track], 1))

    def voxel_logits(
        self, features: PolarFeatures, returns: Returns, index: int, voxels: Tensor
    ) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) voxel indices of the batch's frame `index`."""
        frame = torch.full_like(voxels[:, 0], index)
        centres = self.grid.centres(voxels)
        position = self.polar.position(centres)
        parts = self._context(features, frame, position)
        for cells, stride in zip(features.lidar, self.strides[:-1], strict=True):
            parts.append(sample_sparse(cells, frame, position / stride))
        in_cell = position / self.strides[-1] % 1 * 2 - 1
        track = returns.tracks[index].describe(centres)
        return self.fine(torch.cat([*parts, in_cell, track, returns.around(index, voxels)], 1))

    def _context(self, features: PolarFeatures, frame: Tensor, position: Tensor) -> list[Tensor]:
        """The dense features at (Q, 3) polar positions, and their range and height."""
        in_volume = position / self.strides[-1]
        in_layers = in_volume * in_volume.new_tensor([1, 1, self.layers_per_cell])
        return [
            sample_dense(features.volume, frame, in_volume),
            sample_dense(features.layers, frame, in_layers),
            position[:, ::2] / position.new_tensor(self.polar.shape[::2]) * 4 - 2,
        ]

    def all_blocks(self, device: torch.device) -> Tensor:
        return self.blocks.unflatten(torch.arange(self.blocks.size, device=device))

    def splits(self, returns: Returns, index: int, blocks: Tensor, logits: Tensor) -> Tensor:
        """(Q,) which blocks may be occupied: by their logits, or because they hold a return."""
        likely = 1 - logits.detach().float().softmax(1)[:, FREE] > self.split_threshold
        return likely | returns.any_in_blocks(index, blocks, BLOCK)

    def predict(self, features: PolarFeatures, returns: Returns, index: int) -> Occupancy:
        """One frame at full resolution, however many blocks split."""
        blocks = self.all_blocks(features.volume.device)
        voxels, labels = [], []
        split = self.splits(
            returns, index, blocks, self.block_logits(features, returns, index, blocks)
        )
        for chunk in blocks[split].split(_CHUNK):
            children = (chunk[:, None] * BLOCK + self.child_offsets).flatten(0, 1)
            classes = self.voxel_logits(features, returns, index, children).argmax(1)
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
