"""The base class of occupancy heads, and PVP's own, which goes from blocks to single voxels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar, cast

import torch
from torch import Tensor, nn

from ringvox.devices import constant, on_host
from ringvox.errors import ConfigError
from ringvox.geometry import planar_range
from ringvox.models.pvp.grids import CellGrid, sample_dense
from ringvox.models.pvp.losses import coarse_labels, draw_voxels
from ringvox.nn.sparse_layers import MLP
from ringvox.sparse import Shape, SparseTensor
from ringvox.structures import FREE, NOISE, Batch, Grid, Occupancy

# The number of voxels that a prediction classifies at once.
_HOST_CHUNK = 2**16  # suits a CPU's cache
_DEVICE_CHUNK = 2**20  # fills a GPU
_LARGE_VOXEL = 0.3  # metres; from this size on, `auto` blocks are 2 voxels wide instead of 4


Samples = tuple[Tensor, Tensor]
"""(M, 1 + classes) logits, in which column 0 is free, and their (M,) labels, none of them noise."""

ClassPrior = Callable[[int, Tensor], Tensor]
"""Maps a frame's index in the batch and (Q, 3) positions in metres to (Q, classes) log-odds."""


@dataclass(frozen=True)
class HeadLayout:
    """The sizes of the features that a head reads, and of the labels that it predicts."""

    cells: CellGrid  # the backbone's finest grid
    volume_stride: Shape  # the size of one cell of the volume, in `cells`
    volume_channels: int
    lidar_strides: Sequence[Shape]  # of the LiDAR backbone's three finer levels
    lidar_widths: Sequence[int]  # their channels
    grid: Grid  # the label grid
    num_classes: int  # without free


@dataclass(frozen=True)
class BackboneFeatures:
    """The backbones' outputs for a batch of B frames."""

    volume: Tensor  # (B, R, A, Z, C), the dense backbone's
    lidar_levels: Sequence[SparseTensor]  # the LiDAR backbone's, at `lidar_strides`
    batch: Batch  # the input
    class_prior: ClassPrior | None = None  # only in the joint network


class OccupancyHead(nn.Module, ABC):
    """The base class of heads for `PVP`. A subclass's constructor takes the `HeadLayout` first."""

    def __init__(self, layout: HeadLayout) -> None:
        super().__init__()
        self.layout = layout
        self.grid = layout.grid

    @abstractmethod
    def forward(self, features: BackboneFeatures) -> list[Occupancy]:
        """Predict each frame's occupancy on the label grid."""

    @abstractmethod
    def training_samples(
        self, features: BackboneFeatures, truths: Sequence[Occupancy]
    ) -> list[Samples]:
        """Classify any sets of voxels or blocks of the batch. PVP sums its losses over the sets."""

    @abstractmethod
    def class_layers(self) -> list[nn.Module]:
        """List the layers that output class logits. Fine-tuning on new classes resets them."""

    def sample(self, volume: Tensor, xyz: Tensor) -> Tensor:
        """Sample one frame's (R, A, Z, C) volume trilinearly at (Q, 3) positions in metres."""
        cells = self.layout.cells
        position = cells.position(xyz) / constant(self.layout.volume_stride, xyz)
        return sample_dense(volume, position, cells.wraps)


@dataclass(frozen=True)
class HeadInputs:
    """The features of one frame that `CartesianHead` reads."""

    volume: Tensor  # (R, A, Z, C)


Inputs = TypeVar("Inputs", bound=HeadInputs)  # a subclass of the head may read more


class CartesianHead(OccupancyHead, Generic[Inputs]):
    """Classifies blocks of voxels, and then each voxel of the blocks that may be occupied.

    Both classifiers are MLPs on features that are sampled trilinearly from the volume. The voxels'
    has hidden layers of `width`, and the blocks' of half that. `PVP` describes the other arguments.
    """

    def __init__(
        self,
        layout: HeadLayout,
        width: int,
        block_size: int | Literal["auto"],
        refine: bool,
        split_threshold: float,
        occupied_threshold: float | Literal["argmax"],
        trained_blocks: float,
        trained_voxels: int,
    ) -> None:
        super().__init__(layout)
        grid = layout.grid
        if block_size == "auto":
            block_size = 4 if grid.voxel_size < _LARGE_VOXEL else 2
        if block_size < 1 or any(size % block_size for size in grid.shape):
            raise ConfigError(
                f"The sides of the grid, {list(grid.shape)}, must be multiples of "
                f"{block_size}. Give a block_size that divides them."
            )
        self.cells = layout.cells
        self.block_size = block_size
        self.block_grid = grid.coarsened(block_size)
        self.refine = refine
        self.split_threshold = split_threshold
        self.occupied_threshold = occupied_threshold
        self.trained_blocks = trained_blocks
        self.trained_voxels = trained_voxels

        block_channels, voxel_channels = self._set_up_features()
        classes = layout.num_classes
        self.coarse = _classifier(block_channels, [width // 2], classes, free_logit=5.0)
        if refine:
            self.fine = _classifier(voxel_channels, [width, width], classes, free_logit=3.0)

    def forward(self, features: BackboneFeatures) -> list[Occupancy]:
        return [self.predict(inputs) for inputs in self.frame_inputs(features)]

    def training_samples(
        self, features: BackboneFeatures, truths: Sequence[Occupancy]
    ) -> list[Samples]:
        """Classify random blocks of all the frames, and then random voxels if the head refines."""
        by_frame = map(self._frame_samples, self.frame_inputs(features), truths)
        sets = []
        for samples in zip(*by_frame, strict=True):
            logits, labels = zip(*samples, strict=True)
            sets.append((torch.cat(logits), torch.cat(labels)))
        return sets

    def class_layers(self) -> list[nn.Module]:
        return [self.coarse[-1], self.fine[-1]] if self.refine else [self.coarse[-1]]

    def frame_inputs(self, features: BackboneFeatures) -> list[Inputs]:
        """Split a batch's features by frame."""
        return [cast(Inputs, HeadInputs(volume)) for volume in features.volume.unbind()]

    def predict(self, inputs: Inputs) -> Occupancy:
        """Predict one frame's occupancy at full resolution, with no cap on the refined blocks."""
        blocks = self.all_blocks(inputs.volume.device)
        logits = self.block_logits(inputs, blocks)
        if not self.refine:
            rows, classes = self.decide(inputs, blocks, logits)
            labels = classes.repeat_interleave(self.block_size**3)
            return Occupancy(self.grid, self._voxels_of(blocks[rows]), labels)

        voxels_per_chunk = _HOST_CHUNK if on_host(blocks) else _DEVICE_CHUNK
        blocks_per_chunk = math.ceil(voxels_per_chunk / self.block_size**3)
        occupied_voxels = []
        occupied_classes = []
        for chunk in blocks[self.should_split(inputs, blocks, logits)].split(blocks_per_chunk):
            voxels = self._voxels_of(chunk)
            rows, classes = self.decide(inputs, voxels, self.voxel_logits(inputs, voxels))
            occupied_voxels.append(voxels[rows])
            occupied_classes.append(classes)
        return Occupancy(self.grid, torch.cat(occupied_voxels), torch.cat(occupied_classes))

    def _frame_samples(self, inputs: Inputs, truth: Occupancy) -> list[Samples]:
        """Classify a frame's sampled blocks, and then its sampled voxels if the head refines."""
        dense_truth = truth.dense()

        blocks = self.all_blocks(dense_truth.device)
        block_labels = coarse_labels(truth.grid, dense_truth, self.block_size).flatten()
        drawn = torch.rand(len(blocks), device=blocks.device) < self.trained_blocks
        rows = (drawn & (block_labels != NOISE)).nonzero()[:, 0]
        blocks = blocks[rows]
        block_labels = block_labels[rows]
        block_logits = self.block_logits(inputs, blocks)
        if not self.refine:
            return [(self.adjust_logits(inputs, blocks, block_logits), block_labels)]

        # Voxels come from the blocks that a prediction would split, and from those that it should.
        split = self.should_split(inputs, blocks, block_logits) | (block_labels != FREE)
        voxels = draw_voxels(blocks[split], self.block_size, self.trained_voxels)
        voxel_labels = dense_truth[voxels.unbind(1)]
        rows = (voxel_labels != NOISE).nonzero()[:, 0]
        voxels = voxels[rows]
        voxel_logits = self.adjust_logits(inputs, voxels, self.voxel_logits(inputs, voxels))
        return [(block_logits, block_labels), (voxel_logits, voxel_labels[rows])]

    def adjust_logits(self, inputs: Inputs, indices: Tensor, logits: Tensor) -> Tensor:
        """Let a subclass change the (Q, 1 + classes) logits of (Q, 3) voxels before the losses."""
        return logits

    def all_blocks(self, device: torch.device) -> Tensor:
        """Return the (Q, 3) indices of every block of the label grid, in C order."""
        return self.block_grid.unflatten(torch.arange(self.block_grid.size, device=device))

    def block_logits(self, inputs: Inputs, blocks: Tensor) -> Tensor:
        """Classify the blocks at (Q, 3) indices into (Q, 1 + classes) logits. Column 0 is free."""
        centres = self.block_grid.centres(blocks)
        return self.coarse(self._block_features(inputs, centres, self.cells.position(centres)))

    def voxel_logits(self, inputs: Inputs, voxels: Tensor) -> Tensor:
        """Classify the voxels at (Q, 3) indices into (Q, 1 + classes) logits. Column 0 is free."""
        centres = self.grid.centres(voxels)
        position = self.cells.position(centres)
        return self.fine(self._voxel_features(inputs, voxels, centres, position))

    def should_split(self, inputs: Inputs, blocks: Tensor, logits: Tensor) -> Tensor:
        """Return a (Q,) mask of the (Q, 3) blocks to refine: those that may be occupied."""
        return occupied_probability(logits) > self.split_threshold

    def decide(self, inputs: Inputs, indices: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Decide which voxels are occupied, from their (Q, 3) indices and (Q, 1 + classes) logits.

        Without refinement they are blocks. Returns the (M,) occupied rows and their (M,) classes.
        """
        if self.occupied_threshold == "argmax":
            occupied = logits.argmax(1) != FREE
        else:
            occupied = occupied_probability(logits) > self.occupied_threshold
        rows = occupied.nonzero()[:, 0]
        return rows, logits.index_select(0, rows)[:, 1:].argmax(1) + 1

    def _voxels_of(self, blocks: Tensor) -> Tensor:
        """Return the (Q block_size³, 3) voxel indices of (Q, 3) blocks, block after block."""
        offsets = torch.cartesian_prod(*[constant(range(self.block_size), blocks)] * 3)
        # Each column of the result is contiguous, so that a CPU vectorises the arithmetic on it.
        corners = blocks.T.contiguous()[:, :, None] * self.block_size
        return (corners + offsets.T.contiguous()[:, None]).flatten(1).T

    # The classifiers' inputs. Each method returns (Q, C) tensors that stand side by side. `centres`
    # are (Q, 3) in metres, and `position` is the same in the finest cells.

    def _set_up_features(self) -> tuple[int, int]:
        """Return the input widths of the block classifier and of the voxel classifier.

        A subclass creates the layers for its own features here, ahead of the classifiers.
        """
        block_channels = self.layout.volume_channels + 2  # range and height
        return block_channels, block_channels + 3  # the offset in the cell

    def _block_features(self, inputs: Inputs, centres: Tensor, position: Tensor) -> list[Tensor]:
        """Describe each block by the volume's features at its centre, its range and its height."""
        in_volume = position / constant(self.layout.volume_stride, position)
        return [*self._sample_volume(inputs, in_volume), self._range_and_height(centres, position)]

    def _voxel_features(
        self, inputs: Inputs, voxels: Tensor, centres: Tensor, position: Tensor
    ) -> list[Tensor]:
        """Describe each voxel as a block is described, and by its offset in the volume's cell."""
        in_volume = position / constant(self.layout.volume_stride, position)
        sampled = self._sample_volume(inputs, in_volume)
        offset_in_cell = (in_volume - in_volume.floor()) * 2 - 1
        return [*sampled, self._range_and_height(centres, position), offset_in_cell]

    def _sample_volume(self, inputs: Inputs, in_volume: Tensor) -> list[Tensor]:
        """Sample the volume trilinearly at (Q, 3) positions, given in the volume's own cells."""
        return [sample_dense(inputs.volume, in_volume, self.cells.wraps)]

    def _range_and_height(self, centres: Tensor, position: Tensor) -> Tensor:
        """Return (Q, 2) planar ranges and heights, each scaled to run from -2 to 2 on the grid."""
        fractions = [planar_range(centres) / self.grid.radius, position[:, 2] / self.cells.shape[2]]
        return torch.stack(fractions).T * 4 - 2


def occupied_probability(logits: Tensor) -> Tensor:
    """Return the (Q,) probability of not being free, from (Q, 1 + classes) logits.

    This equals `1 - softmax[:, FREE]`, but a CPU's softmax is slow on short rows.
    """
    logits = logits.detach().float()
    return 1 - 1 / (logits - logits[:, FREE, None]).exp_().sum(1)


def _classifier(
    in_channels: int, hidden: Sequence[int], num_classes: int, free_logit: float
) -> nn.Sequential:
    """Build an MLP that starts with a bias of `free_logit` for free, since most space is free."""
    layers = MLP.of(in_channels, *hidden, 1 + num_classes)
    with torch.no_grad():
        layers[-1].get_parameter("bias")[FREE] = free_logit
    return layers
