"""The link from RAPiD-Seg to PVP: features for each point, and a prior on each voxel's class."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from ringvox.devices import constant
from ringvox.models.backbones import LinearHead
from ringvox.models.pvp.additions import Painting
from ringvox.models.rapid_seg.segmenter import Segmented
from ringvox.nn.pooling import group_mean
from ringvox.nn.sparse_layers import Linear
from ringvox.sparse import SparseTensor, VoxelSet, sample
from ringvox.structures import Batch, LabelSpace

_CUBE_SIZES = (1, 3, 9)  # the edges of the cubes in which points vote, in the label grid's voxels
_INITIAL_DECAY = 0.2  # the weight of each cube size's votes, relative to the next smaller size's
_INITIAL_FLOOR = 0.005  # the score of a class that has no vote


class Painter(nn.Module):
    """Turns segmentation's features and class probabilities into a `Painting` for PVP.

    The linear layers are zero-initialised, so a trained PVP starts with its features unchanged.

    Args:
        widths: The segmentation backbone's channels at each stride.
        channels: The width of PVP's cells.
        seg_labels: The segmentation classes.
        occ_labels: The occupancy classes and the label grid.
    """

    def __init__(
        self,
        widths: Mapping[int, int],
        channels: int,
        seg_labels: LabelSpace,
        occ_labels: LabelSpace,
    ) -> None:
        super().__init__()
        self.from_backbone = LinearHead(widths, channels, interpolate=False)
        self.from_classes = Linear(seg_labels.num_classes, channels, bias=False)
        for weight in self.parameters():
            nn.init.zeros_(weight)
        self.votes = ClassVotes(seg_labels, occ_labels)

    def forward(self, segmented: Segmented, voxel_index: Tensor, batch: Batch) -> Painting:
        """Paint the N points of `batch`. The (N,) `voxel_index` has their rows in `segmented`."""
        # The occupancy losses train the backbone's features, but not its class probabilities.
        probabilities = segmented.logits.detach().float().softmax(1)
        features = self.from_backbone(segmented.features, segmented.points.voxels).float()
        features = (features + self.from_classes(probabilities)).index_select(0, voxel_index)
        cube_votes = self.votes.count(probabilities.index_select(0, voxel_index), batch)
        return Painting(features, partial(self.votes, cube_votes))


class ClassVotes(nn.Module):
    """A prior on a voxel's class, from the predicted classes of the points near it.

    The points' probabilities are averaged in cubes of several sizes. A voxel samples each size
    trilinearly, so the nearest points count the most, and far from any point the prior is flat.
    Segmentation and occupancy classes are matched by name.
    """

    def __init__(self, seg_labels: LabelSpace, occ_labels: LabelSpace) -> None:
        super().__init__()
        assert occ_labels.grid is not None
        self.grid = occ_labels.grid
        # Each occupancy class's column of the votes. One that points lack takes the extra column.
        seg_names = seg_labels.names[1:]
        self.columns = [
            seg_names.index(name) if name in seg_names else len(seg_names)
            for name in occ_labels.names[1:]
        ]
        # These are logarithms of factors on the initial values, so weight decay leads back to them.
        self.weights = nn.Parameter(torch.zeros(len(_CUBE_SIZES)))
        self.floors = nn.Parameter(torch.zeros(occ_labels.num_classes))
        self.sharpness = nn.Parameter(torch.zeros(()))

    def count(self, probabilities: Tensor, batch: Batch) -> list[SparseTensor]:
        """Average the points' (N, seg classes) probabilities into votes, for each size of cube."""
        unsure = 1 - probabilities.amax(1, keepdim=True)  # the vote for a class that points lack
        votes = torch.cat([probabilities, unsure], 1)[:, constant(self.columns, batch.frame_index)]
        frame = batch.frame_index
        coords = self.grid.locate(batch.points.xyz)
        cube_votes = []
        for smaller, size in pairwise((1, *_CUBE_SIZES)):  # each size averages the one before it
            cubes, cube_index = VoxelSet.of(frame, coords // (size // smaller))
            votes = group_mean(votes, cube_index, len(cubes))
            cube_votes.append(SparseTensor(votes, cubes))
            frame = cubes.frame
            coords = cubes.coords
        return cube_votes

    def forward(self, cube_votes: Sequence[SparseTensor], frame: Tensor, xyz: Tensor) -> Tensor:
        """Return (Q, occ classes) log-odds at (Q, 3) positions in metres, in the (Q,) frames."""
        position = (xyz - constant(self.grid.origin, xyz)) / self.grid.voxel_size
        total = _INITIAL_FLOOR * self.floors.exp()
        weights = self.weights.exp()
        for level, (cubes, size) in enumerate(zip(cube_votes, _CUBE_SIZES, strict=True)):
            votes = sample(cubes, frame, position / size - 0.5)
            total = torch.addcmul(total, votes, weights[level] * _INITIAL_DECAY**level)
        return total.log() * self.sharpness.exp()
