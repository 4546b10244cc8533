"""The coarse-to-fine head, which turns the backbone's polar volume into Cartesian voxels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from ringvox.devices import constant, on_host
from ringvox.errors import ConfigError
from ringvox.geometry import planar_range
from ringvox.models.pvp.grids import CellGrid, sample_dense
from ringvox.nn.sparse_layers import MLP
from ringvox.sparse import Shape
from ringvox.structures import FREE, Grid, Occupancy

# The number of voxels that a prediction classifies at once.
_HOST_CHUNK = 2**16  # suits a CPU's cache
_DEVICE_CHUNK = 2**20  # fills a GPU
_LARGE_VOXEL = 0.3  # metres; from this size on, `auto` blocks are 2 voxels wide instead of 4


@dataclass(frozen=True)
class HeadInputs:
    """The features of one frame that the head reads."""

    volume: Tensor  # (R, A, Z, C), the dense backbone's output


Inputs = TypeVar("Inputs", bound=HeadInputs)  # a subclass of the head may read more


class CartesianHead(nn.Module, Generic[Inputs]):
    """Classifies blocks of voxels, and then each voxel of the blocks that may be occupied.

    Both classifiers are MLPs on features that are sampled trilinearly from the volume.

    Args:
        cells: The backbone's finest grid.
        volume_stride: The size of one cell of the volume, in `cells`.
        volume_channels: The volume's width.
        grid: The label grid.
        num_classes: The number of classes, without free.
        width: The width of the voxel classifier's hidden layers. The block classifier has half.
        block_size: The voxels along each edge of a block.
        refine: Classify single voxels. If false, each voxel takes the class of its block.
        split_threshold: The probability of being occupied above which a block is refined.
        occupied_threshold: The probability above which a voxel is occupied, or `argmax`.
    """

    def __init__(
        self,
        cells: CellGrid,
        volume_stride: Shape,
        volume_channels: int,
        grid: Grid,
        num_classes: int,
        width: int,
        block_size: int | Literal["auto"],
        refine: bool,
        split_threshold: float,
        occupied_threshold: float | Literal["argmax"],
    ) -> None:
        super().__init__()
        if block_size == "auto":
            block_size = 4 if grid.voxel_size < _LARGE_VOXEL else 2
        if block_size < 1 or any(size % block_size for size in grid.shape):
            raise ConfigError(
                f"The sides of the grid, {list(grid.shape)}, must be multiples of "
                f"{block_size}. Give a block_size that divides them."
            )
        self.cells = cells
        self.volume_stride = volume_stride
        self.volume_channels = volume_channels
        self.grid = grid
        self.block_size = block_size
        self.block_grid = grid.coarsened(block_size)
        self.refine = refine
        self.split_threshold = split_threshold
        self.occupied_threshold = occupied_threshold

        block_channels, voxel_channels = self._set_up_features()
        self.coarse = _classifier(block_channels, [width // 2], num_classes, free_logit=5.0)
        if refine:
            self.fine = _classifier(voxel_channels, [width, width], num_classes, free_logit=3.0)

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
        block_channels = self.volume_channels + 2  # range and height
        return block_channels, block_channels + 3  # the offset in the cell

    def _block_features(self, inputs: Inputs, centres: Tensor, position: Tensor) -> list[Tensor]:
        """Describe each block by the volume's features at its centre, its range and its height."""
        in_volume = position / constant(self.volume_stride, position)
        return [*self._sample_volume(inputs, in_volume), self._range_and_height(centres, position)]

    def _voxel_features(
        self, inputs: Inputs, voxels: Tensor, centres: Tensor, position: Tensor
    ) -> list[Tensor]:
        """Describe each voxel as a block is described, and by its offset in the volume's cell."""
        in_volume = position / constant(self.volume_stride, position)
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
