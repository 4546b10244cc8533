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
    occupied_probability,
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
    """One frame's head inputs, with those of our additions. An unused one is None."""

    frame_index: int  # in the batch
    lidar_levels: Sequence[SparseTensor]  # the whole batch's features at strides 1, 2 and 4
    unfolded: Tensor | None  # (R, A, Z', 8), the volume with layers about one voxel high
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

    def frame_inputs(self, features: BackboneFeatures) -> list[ExtendedInputs]:
        additions = self.additions
        volume = features.volume
        batch = features.batch
        unfolded: Sequence[Tensor | None] = [None] * len(batch)
        if additions.fine_features:
            layered_shape = (*volume.shape[:3], -1, _UNFOLDED_CHANNELS)
            unfolded = self.unfold(volume).reshape(layered_shape).unbind()
        volumes = volume.unbind()

        inputs = []
        for index, frame in enumerate(batch.frames()):
            returns = None
            if additions.returns_around or additions.return_spreads:
                returns = Returns(frame.scan.xyz, self.grid, additions.return_spreads)
            line = LineOfTravel(frame.scan) if additions.line_of_travel else None
            inputs.append(
                ExtendedInputs(
                    volumes[index],
                    index,
                    features.lidar_levels,
                    unfolded[index],
                    returns,
                    line,
                    features.class_prior,
                )
            )
        return inputs

    # Extra features

    def _sample_volume(self, inputs: ExtendedInputs, in_volume: Tensor) -> list[Tensor]:
        features = super()._sample_volume(inputs, in_volume)
        if inputs.unfolded is not None:
            in_layers = in_volume * constant([1, 1, self.layers_per_cell], in_volume)
            features.append(sample_dense(inputs.unfolded, in_layers, self.cells.wraps))
        return features

    def _block_features(
        self, inputs: ExtendedInputs, centres: Tensor, position: Tensor
    ) -> list[Tensor]:
        features = super()._block_features(inputs, centres, position)
        return features + self._scan_features(inputs, centres)

    def _voxel_features(
        self, inputs: ExtendedInputs, voxels: Tensor, centres: Tensor, position: Tensor
    ) -> list[Tensor]:
        # Stored weights expect the LiDAR levels' columns before the offset's.
        *features, offset_in_cell = super()._voxel_features(inputs, voxels, centres, position)
        if self.additions.fine_features:
            frame = torch.full_like(voxels[:, 0], inputs.frame_index)
            for level, stride in zip(inputs.lidar_levels, self.layout.lidar_strides, strict=True):
                features.append(sample_sparse(level, frame, position / constant(stride, position)))
        features.append(offset_in_cell)
        features += self._scan_features(inputs, centres)
        if inputs.returns is not None and self.additions.returns_around:
            features.append(inputs.returns.around(voxels))
        return features

    def _scan_features(self, inputs: ExtendedInputs, centres: Tensor) -> list[Tensor]:
        """Describe (Q, 3) positions in metres by the line of travel and the density of returns."""
        features = []
        if inputs.line is not None:
            features.append(inputs.line.features(centres))
        if inputs.returns is not None and self.additions.return_spreads:
            if inputs.line is not None:  # look for the returns as much higher as the road has risen
                rise = inputs.line.road_rise(centres)[:, None]
                features.append(rise)
                centres = centres + pad(rise, (2, 0))
            features.append(inputs.returns.densities(centres).mul_(_DENSITY_SCALE))
        return features

    def should_split(self, inputs: ExtendedInputs, blocks: Tensor, logits: Tensor) -> Tensor:
        """Return a (Q,) mask of the blocks that may be occupied, or that hold a LiDAR return."""
        split = super().should_split(inputs, blocks, logits)
        if inputs.returns is not None and self.additions.returns_around:
            return split | inputs.returns.any_in_blocks(blocks, self.block_size)
        return split

    # The joint network's class prior

    def adjust_logits(self, inputs: ExtendedInputs, indices: Tensor, logits: Tensor) -> Tensor:
        """Reweight the classes in (Q, 1 + classes) logits by the prior; P(occupied) is unchanged.

        `indices` are (Q, 3) voxels, or blocks if the head does not refine.
        """
        if inputs.class_prior is None:
            return logits
        centres = (self.grid if self.refine else self.block_grid).centres(indices)
        free, classes = logits.float().tensor_split([1], 1)
        given_occupied = (classes + inputs.class_prior(inputs.frame_index, centres)).log_softmax(1)
        return torch.cat([free, given_occupied + classes.logsumexp(1, keepdim=True)], 1)

    def decide(
        self, inputs: ExtendedInputs, indices: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the occupied rows of the logits and their classes, after any class prior."""
        if inputs.class_prior is None:
            return super().decide(inputs, indices, logits)
        # The prior is computed only for the rows that can be occupied. Under `argmax`, no class
        # can beat free unless all the classes together do.
        threshold = 0.5 if self.occupied_threshold == "argmax" else self.occupied_threshold
        rows = (occupied_probability(logits) > threshold).nonzero()[:, 0]
        logits = self.adjust_logits(inputs, indices[rows], logits.index_select(0, rows))
        if self.occupied_threshold != "argmax":
            return rows, logits[:, 1:].argmax(1) + 1
        classes = logits.argmax(1)
        not_free = classes.nonzero()[:, 0]
        return rows[not_free], classes[not_free]
