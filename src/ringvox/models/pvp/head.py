"""The base class of occupancy heads, and PVP's own, which goes from blocks to single voxels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Generic, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ringvox.devices import constant, in_chunks, thinned
from ringvox.errors import ConfigError
from ringvox.geometry import planar_range
from ringvox.models.pvp.grids import CellGrid, sample_dense
from ringvox.models.pvp.losses import coarse_labels, draw_blocks
from ringvox.nn.sparse_layers import MLP
from ringvox.sparse import Shape, SparseTensor
from ringvox.structures import FREE, NOISE, Batch, Grid, Occupancy

# The number of voxels that a prediction classifies at once.
_HOST_CHUNK = 2**16  # suits a CPU's cache
_DEVICE_CHUNK = 2**20  # fills a GPU
_LARGE_VOXEL = 0.3  # metres; from this size on, `auto` blocks are 2 voxels wide instead of 4


Samples = tuple[Tensor, Tensor]
"""(M, 1 + classes) logits, in which column 0 is free, and their (M,) labels. Noise is ignored."""

ClassPrior = Callable[[Tensor, Tensor], Tensor]
"""Maps (Q,) frames of the batch and (Q, 3) positions in metres to (Q, classes) log-odds."""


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
        frame = torch.zeros_like(position[:, 0], dtype=torch.long)
        return sample_dense(volume[None], frame, position, cells.wraps)


@dataclass(frozen=True)
class HeadInputs:
    """The features of a batch that `CartesianHead` reads."""

    volume: Tensor  # (B, R, A, Z, C)


class Places(NamedTuple):
    """Q blocks or voxels, from any frames of a batch."""

    frame: Tensor  # (Q,) ascending
    indices: Tensor  # (Q, 3) in the grid of blocks or of voxels

    def select(self, rows: Tensor) -> "Places":
        return Places(self.frame[rows], self.indices.index_select(0, rows))


class Query(NamedTuple):
    """Q `Places`, with their centres in each of the coordinates that the head samples in."""

    frame: Tensor  # (Q,)
    indices: Tensor  # (Q, 3)
    centres: Tensor  # (Q, 3) in metres
    position: Tensor  # (Q, 3) in the finest cells
    in_volume: Tensor  # (Q, 3) in the volume's cells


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
        return self.predict(self.inputs(features))

    def training_samples(
        self, features: BackboneFeatures, truths: Sequence[Occupancy]
    ) -> list[Samples]:
        """Classify random blocks of all the frames, and then random voxels if the head refines."""
        inputs = self.inputs(features)
        truth = torch.stack([each.dense() for each in truths])

        blocks = self.all_blocks(inputs)
        block_labels = coarse_labels(truth, *blocks, self.block_size, self.layout.num_classes)
        left_out = torch.rand(len(block_labels), device=truth.device) >= self.trained_blocks
        blocks, block_labels = _without_noise(blocks, block_labels.masked_fill(left_out, NOISE))
        block_logits = self.block_logits(inputs, blocks)
        if not self.refine:
            return [(self.adjust_logits(inputs, blocks, block_logits), block_labels)]

        # Voxels come from the blocks that a prediction would split, and from those that it should.
        split = self.should_split(inputs, blocks, block_logits) | (block_labels != FREE)
        split &= block_labels != NOISE
        rows, drawn = draw_blocks(blocks.frame, split, len(truth), self.trained_voxels)
        frame, corners = blocks.select(rows)
        indices = corners * self.block_size + torch.randint_like(corners, self.block_size)
        voxel_labels = truth[frame, *indices.unbind(1)].where(drawn, NOISE)
        voxels, voxel_labels = _without_noise(Places(frame, indices), voxel_labels)
        voxel_logits = self.adjust_logits(inputs, voxels, self.voxel_logits(inputs, voxels))
        return [(block_logits, block_labels), (voxel_logits, voxel_labels)]

    def class_layers(self) -> list[nn.Module]:
        return [self.coarse[-1], self.fine[-1]] if self.refine else [self.coarse[-1]]

    def inputs(self, features: BackboneFeatures) -> Inputs:
        """Prepare what the classifiers read."""
        return cast(Inputs, HeadInputs(features.volume))

    def predict(self, inputs: Inputs) -> list[Occupancy]:
        """Predict each frame's occupancy at full resolution, with no cap on the refined blocks."""
        blocks = self.all_blocks(inputs)
        logits = self.block_logits(inputs, blocks)
        in_block = self.block_size**3
        if not self.refine:
            labels = self.decide(inputs, blocks, logits)[:, None].expand(-1, in_block)
            return self._listed(blocks, labels, len(inputs.volume))

        def refined(rows: Tensor) -> Tensor:
            voxels = self.voxels_of(blocks.select(rows))
            return self.decide(inputs, voxels, self.voxel_logits(inputs, voxels)).view(-1, in_block)

        split = self.should_split(inputs, blocks, logits).nonzero()[:, 0]
        voxels_per_chunk = _HOST_CHUNK if split.is_cpu else _DEVICE_CHUNK
        labels = in_chunks(refined, split, math.ceil(voxels_per_chunk / in_block))
        return self._listed(blocks.select(split), labels, len(inputs.volume))

    def _listed(self, blocks: Places, labels: Tensor, num_frames: int) -> list[Occupancy]:
        """List each frame's occupied voxels, from the (Q, block_size³) labels of Q blocks."""
        block, within = labels.nonzero().unbind(1)
        frame, corners = blocks.select(block)
        voxels = self._offsets(corners).index_select(0, within).add_(corners, alpha=self.block_size)
        edges = []
        if num_frames > 1:
            later_frames = torch.arange(1, num_frames, device=frame.device)
            edges = torch.searchsorted(frame, later_frames).tolist()
        by_frame = voxels.tensor_split(edges), labels[block, within].long().tensor_split(edges)
        return [Occupancy(self.grid, *parts) for parts in zip(*by_frame, strict=True)]

    def adjust_logits(self, inputs: Inputs, places: Places, logits: Tensor) -> Tensor:
        """Let a subclass change the (Q, 1 + classes) logits that decide the voxels' labels."""
        return logits

    def all_blocks(self, inputs: Inputs) -> Places:
        """List every block of the label grid in C order, frame after frame."""
        shape = len(inputs.volume), *self.block_grid.shape
        axes = [torch.arange(size, device=inputs.volume.device) for size in shape]
        places = torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1)
        return Places(places[0], places[1:].T)

    def block_logits(self, inputs: Inputs, blocks: Places) -> Tensor:
        """Classify Q blocks into (Q, 1 + classes) logits. Column 0 is free."""
        return self.coarse(self._block_features(inputs, self._query(self.block_grid, blocks)))

    def voxel_logits(self, inputs: Inputs, voxels: Places) -> Tensor:
        """Classify Q voxels into (Q, 1 + classes) logits. Column 0 is free."""
        return self.fine(self._voxel_features(inputs, self._query(self.grid, voxels)))

    def should_split(self, inputs: Inputs, blocks: Places, logits: Tensor) -> Tensor:
        """Return a (Q,) mask of the blocks to refine: those that may be occupied."""
        return occupied_probability(logits) > self.split_threshold

    def decide(self, inputs: Inputs, places: Places, logits: Tensor) -> Tensor:
        """Give Q voxels their (Q,) uint8 labels, from their (Q, 1 + classes) logits.

        Without refinement they are blocks.
        """
        by_argmax = self.occupied_threshold == "argmax"
        # Under `argmax`, no class can beat free unless all the classes together do.
        threshold = 0.5 if self.occupied_threshold == "argmax" else self.occupied_threshold
        likely = occupied_probability(logits) > threshold
        rows = torch.arange(len(logits), device=logits.device)
        rows, frame, indices, logits = thinned(likely, rows, *places, logits)
        logits = self.adjust_logits(inputs, Places(frame, indices), logits)
        classes = logits.argmax(1) if by_argmax else logits[:, 1:].argmax(1) + 1
        return likely.byte().index_copy(0, rows, classes.byte()) * likely

    def voxels_of(self, blocks: Places) -> Places:
        """List the voxels of some blocks, block after block."""
        offsets = self._offsets(blocks.indices)
        # Each column of the result is contiguous, so that a CPU vectorises the arithmetic on it.
        corners = blocks.indices.T.contiguous()[:, :, None] * self.block_size
        indices = (corners + offsets.T.contiguous()[:, None]).flatten(1).T
        return Places(blocks.frame[:, None].expand(-1, len(offsets)).flatten(), indices)

    def _offsets(self, like: Tensor) -> Tensor:
        """Return the (block_size³, 3) indices of the voxels within a block, in C order."""
        return constant([*chain(*product(range(self.block_size), repeat=3))], like).view(-1, 3)

    def _query(self, grid: Grid, places: Places) -> Query:
        centres = grid.centres(places.indices)
        position = self.cells.position(centres)
        in_volume = position / constant(self.layout.volume_stride, position)
        return Query(*places, centres, position, in_volume)

    # The classifiers' inputs. Each method returns (Q, C) tensors that stand side by side.

    def _set_up_features(self) -> tuple[int, int]:
        """Return the input widths of the block classifier and of the voxel classifier.

        A subclass creates the layers for its own features here, ahead of the classifiers.
        """
        block_channels = self.layout.volume_channels + 2  # range and height
        return block_channels, block_channels + 3  # the offset in the cell

    def _block_features(self, inputs: Inputs, query: Query) -> list[Tensor]:
        """Describe each block by the volume's features at its centre, its range and its height."""
        return [*self._sample_volume(inputs, query), self._range_and_height(query)]

    def _voxel_features(self, inputs: Inputs, query: Query) -> list[Tensor]:
        """Describe each voxel as a block is described, and by its offset in the volume's cell."""
        offset_in_cell = (query.in_volume - query.in_volume.floor()) * 2 - 1
        return [*self._sample_volume(inputs, query), self._range_and_height(query), offset_in_cell]

    def _sample_volume(self, inputs: Inputs, query: Query) -> list[Tensor]:
        """Sample the volume trilinearly."""
        return [sample_dense(inputs.volume, query.frame, query.in_volume, self.cells.wraps)]

    def _range_and_height(self, query: Query) -> Tensor:
        """Return (Q, 2) planar ranges and heights, each scaled to run from -2 to 2 on the grid."""
        ranges = planar_range(query.centres) / self.grid.radius
        return torch.stack([ranges, query.position[:, 2] / self.cells.shape[2]]).T * 4 - 2


def _without_noise(places: Places, labels: Tensor) -> tuple[Places, Tensor]:
    """Drop the places whose (Q,) label is noise, where that saves work. The losses ignore them."""
    frame, indices, labels = thinned(labels != NOISE, *places, labels)
    return Places(frame, indices), labels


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
