"""From what segmentation found, to what PVP takes: point features, and a prior on the classes."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ringvox.devices import constant
from ringvox.models.backbones import LinearHead
from ringvox.models.pvp.painting import Painting
from ringvox.models.rapid_seg.segmenter import Segmented
from ringvox.nn.linear import Linear
from ringvox.nn.pooling import group_mean
from ringvox.sparse import SparseTensor, VoxelSet, sample
from ringvox.structures import Batch, LabelSpace

_SIZES = (1, 3, 9)  # of the cubes in which points vote, in the grid's voxels
_FADING = 0.2  # at first, a vote in each size counts this share of one in the size before
_FLOOR = 0.005  # at first, what a class counts without any vote


class Painter(nn.Module):
    """Its features start at zero, so a trained PVP goes on from where it was.

    Args:
        widths: The segmentation backbone's, by stride.
        channels: The width of PVP's cells.
        points: Segmentation's classes.
        voxels: Occupancy's classes and grid.
    """

    def __init__(
        self, widths: Mapping[int, int], channels: int, points: LabelSpace, voxels: LabelSpace
    ) -> None:
        super().__init__()
        self.from_backbone = LinearHead(widths, channels, interpolate=False)
        self.from_classes = Linear(points.num_classes, channels, bias=False)
        for weight in self.parameters():
            nn.init.zeros_(weight)
        self.votes = ClassVotes(points, voxels)

    def forward(self, found: Segmented, voxel: Tensor, batch: Batch) -> Painting:
        """For the points of `batch`, which lie in the (N,) rows `voxel` of what was `found`."""
        # Occupancy's losses train the features, and leave the classes to segmentation's.
        probabilities = found.logits.detach().float().softmax(1)
        features = self.from_backbone(found.features, found.points.voxels).float()
        features = (features + self.from_classes(probabilities)).index_select(0, voxel)
        ballots = self.votes.count(probabilities.index_select(0, voxel), batch)
        return Painting(features, partial(self.votes, ballots))


class ClassVotes(nn.Module):
    """A voxel is likely of the class of the points near it. Classes are matched by name.

    The points' probabilities are averaged in cubes of several sizes. A voxel reads each size
    trilinearly, so that the nearest points count the most, and far from any there is no prior.
    """

    def __init__(self, points: LabelSpace, voxels: LabelSpace) -> None:
        super().__init__()
        assert voxels.grid is not None
        self.grid, names = voxels.grid, points.names[1:]
        self.columns = [names.index(n) if n in names else len(names) for n in voxels.names[1:]]
        # Logarithms of factors on the first values, to which weight decay then leads back.
        self.weights = nn.Parameter(torch.zeros(len(_SIZES)))
        self.floors = nn.Parameter(torch.zeros(voxels.num_classes))
        self.sharpness = nn.Parameter(torch.zeros(()))

    def count(self, probabilities: Tensor, batch: Batch) -> list[SparseTensor]:
        """For each size, the mean of the points' (N, classes) probabilities in each cube."""
        unsure = 1 - probabilities.amax(1, keepdim=True)  # the vote for a class that points lack
        votes = torch.cat([probabilities, unsure], 1)[:, constant(self.columns, batch.frame_index)]
        frame, coords, ballots = batch.frame_index, self.grid.locate(batch.points.xyz), []
        for smaller, size in zip((1, *_SIZES), _SIZES, strict=False):
            cubes, cube = VoxelSet.of(frame, coords // (size // smaller))
            votes, frame, coords = group_mean(votes, cube, len(cubes)), cubes.frame, cubes.coords
            ballots.append(SparseTensor(votes, cubes))
        return ballots

    def forward(self, ballots: Sequence[SparseTensor], frame: int, xyz: Tensor) -> Tensor:
        """(Q, classes) log-odds at (Q, 3) positions in the `frame` of the batch."""
        position = (xyz - constant(self.grid.origin, xyz)) / self.grid.voxel_size
        index = torch.full_like(xyz[:, 0], frame, dtype=torch.long)
        total, weights = _FLOOR * self.floors.exp(), self.weights.exp()
        for level, (ballot, size) in enumerate(zip(ballots, _SIZES, strict=True)):
            votes = sample(ballot, index, position / size - 0.5)
            total = torch.addcmul(total, votes, weights[level] * _FADING**level)
        return total.log() * self.sharpness.exp()
