"""Our additions to PVP's head, which are in neither the paper nor its baselines.

They are the fine features, the LiDAR returns near a voxel, the line of travel, and the joint
network's class prior. When all are off, `ExtendedHead` computes exactly what `CartesianHead` does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringvox.devices import constant
from ringvox.models.pvp.additions.line_of_travel import LineOfTravel
from ringvox.models.pvp.additions.returns import DENSITY_LAYERS, NEIGHBOURS, Returns
from ringvox.models.pvp.grids import sample_dense, sample_sparse
from ringvox.models.pvp.head import (
    BackboneFeatures,
    CartesianHead,
    ClassPrior,
    HeadInputs,
    HeadLayout,
    Places,
    Query,
)
from ringvox.nn.sparse_layers import Linear
from ringvox.sparse import SparseTensor

_UNFOLDED_CHANNELS = 8  # of each layer that a cell of the volume is unfolded into
_DENSITY_SCALE = 3  # brings the densities of returns, which are small, nearer to unit size


class Painting(NamedTuple):
    """A segmentation network's results, in the form that the joint network passes them to PVP."""

    features: Tensor  # (N, lidar_widths[0]) for each point; a cell adds the mean over its points
    class_prior: ClassPrior


@dataclass(frozen=True)
class Additions:
    """The additions that are switched on. `PVP` describes each under the same name."""

    fine_features: bool = False
    returns_around: bool = False
    return_spreads: tuple[int, ...] = ()
    line_of_travel: bool = False


@dataclass(frozen=True)
class ExtendedInputs(HeadInputs):
    """A batch's head inputs, with those of our additions. An unused one is None."""

    lidar_levels: Sequence[SparseTensor]  # the features at strides 1, 2 and 4
    unfolded: Tensor | None  # (B, R, A, Z', 8), the volume with layers about one voxel high
    returns: Returns | None
    line: LineOfTravel | None
    class_prior: ClassPrior | None


class ExtendedHead(CartesianHead[ExtendedInputs]):
    """PVP's head, with the `additions` that are switched on, and an optional prior on classes."""

    def __init__(self, layout: HeadLayout, additions: Additions, **head_options: Any) -> None:
        self.additions = additions  # first, because the base constructor calls `_set_up_features`
        super().__init__(layout, **head_options)

    def _set_up_features(self) -> tuple[int, int]:
        block_channels, voxel_channels = super()._set_up_features()
        additions = self.additions
        shared_channels = DENSITY_LAYERS * len(additions.return_spreads)  # both classifiers' inputs
        if additions.fine_features:
            # A road is one voxel thick, and interpolating between tall cells cannot place it. So a
            # linear layer unfolds each cell of the volume into layers about one voxel high.
            voxels_per_cell = (
                self.grid.shape[2] * self.layout.volume_stride[2] / self.cells.shape[2]
            )
            self.layers_per_cell = math.ceil(voxels_per_cell)
            self.unfold = Linear(
                self.layout.volume_channels, self.layers_per_cell * _UNFOLDED_CHANNELS
            )
            shared_channels += _UNFOLDED_CHANNELS
            voxel_channels += sum(self.layout.lidar_widths)
        if additions.returns_around:
            voxel_channels += NEIGHBOURS
        if additions.line_of_travel:
            shared_channels += LineOfTravel.CHANNELS
            if additions.return_spreads:
                shared_channels += 1  # the road's rise
        return block_channels + shared_channels, voxel_channels + shared_channels

    def inputs(self, features: BackboneFeatures) -> ExtendedInputs:
        additions = self.additions
        volume = features.volume
        unfolded = None
        if additions.fine_features:
            unfolded = self.unfold(volume).reshape(*volume.shape[:3], -1, _UNFOLDED_CHANNELS)
        returns = None
        if additions.returns_around or additions.return_spreads:
            returns = Returns(features.batch, self.grid, additions.return_spreads)
        line = LineOfTravel(features.batch) if additions.line_of_travel else None
        return ExtendedInputs(
            volume, features.lidar_levels, unfolded, returns, line, features.class_prior
        )

    # Extra features

    def _sample_volume(self, inputs: ExtendedInputs, query: Query) -> list[Tensor]:
        features = super()._sample_volume(inputs, query)
        if inputs.unfolded is not None:
            in_layers = query.in_volume * constant([1, 1, self.layers_per_cell], query.in_volume)
            features.append(sample_dense(inputs.unfolded, query.frame, in_layers, self.cells.wraps))
        return features

    def _block_features(self, inputs: ExtendedInputs, query: Query) -> list[Tensor]:
        return super()._block_features(inputs, query) + self._scan_features(inputs, query)

    def _voxel_features(self, inputs: ExtendedInputs, query: Query) -> list[Tensor]:
        # Stored weights expect the LiDAR levels' columns before the offset's.
        *features, offset_in_cell = super()._voxel_features(inputs, query)
        if self.additions.fine_features:
            for level, stride in zip(inputs.lidar_levels, self.layout.lidar_strides, strict=True):
                in_level = query.position / constant(stride, query.position)
                features.append(sample_sparse(level, query.frame, in_level))
        features.append(offset_in_cell)
        features += self._scan_features(inputs, query)
        if inputs.returns is not None and self.additions.returns_around:
            features.append(inputs.returns.around(query.frame, query.indices))
        return features

    def _scan_features(self, inputs: ExtendedInputs, query: Query) -> list[Tensor]:
        """Describe Q places by the line of travel and the density of returns."""
        frame, centres = query.frame, query.centres
        features = []
        if inputs.line is not None:
            features.append(inputs.line.features(frame, centres))
        if inputs.returns is not None and self.additions.return_spreads:
            if inputs.line is not None:  # look for the returns as much higher as the road has risen
                rise = inputs.line.road_rise(frame, centres)[:, None]
                features.append(rise)
                centres = centres + pad(rise, (2, 0))
            features.append(inputs.returns.densities(frame, centres).mul_(_DENSITY_SCALE))
        return features

    def should_split(self, inputs: ExtendedInputs, blocks: Places, logits: Tensor) -> Tensor:
        """Return a (Q,) mask of the blocks that may be occupied, or that hold a LiDAR return."""
        split = super().should_split(inputs, blocks, logits)
        if inputs.returns is not None and self.additions.returns_around:
            return split | inputs.returns.any_in_blocks(*blocks, self.block_size)
        return split

    # The joint network's class prior

    def adjust_logits(self, inputs: ExtendedInputs, places: Places, logits: Tensor) -> Tensor:
        """Reweight the classes in (Q, 1 + classes) logits by the prior; P(occupied) is unchanged.

        The `places` are voxels, or blocks if the head does not refine.
        """
        if inputs.class_prior is None:
            return logits
        centres = (self.grid if self.refine else self.block_grid).centres(places.indices)
        free, classes = logits.float().tensor_split([1], 1)
        given_occupied = (classes + inputs.class_prior(places.frame, centres)).log_softmax(1)
        return torch.cat([free, given_occupied + classes.logsumexp(1, keepdim=True)], 1)
