"""The head: from the backbone's cells to Cartesian voxels, coarse first and then refined."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ringvox.devices import constant, on_host
from ringvox.geometry import planar_range
from ringvox.models.pvp.additions import Additions, ScanFeatures
from ringvox.models.pvp.cell_grid import CellGrid, sample_dense, sample_sparse
from ringvox.models.pvp.painting import ClassPrior
from ringvox.nn.linear import MLP, Linear
from ringvox.sparse import Shape, SparseTensor
from ringvox.structures import FREE, Batch, Grid, Occupancy

_LAYER_CHANNELS = 8
# Voxels classified at once in prediction: what suits a CPU's cache, and enough to fill a GPU.
_HOST_CHUNK, _DEVICE_CHUNK = 2**16, 2**20


@dataclass(frozen=True)
class Evidence:
    """What the head knows of one frame."""

    index: int  # in the batch
    volume: Tensor  # (R, A, Z, C), the dense backbone's output
    layers: Tensor | None  # (R, A, Z', C'), the same unfolded in z to the label grid's layers
    lidar: Sequence[SparseTensor]  # the sparse backbone's first three levels, of the whole batch
    scan: ScanFeatures
    class_prior: ClassPrior | None


class CartesianHead(nn.Module):
    """Classifies cubes of `block` voxels a side, then each voxel of those that may be occupied.

    `strides` are the sparse backbone's: those of `Evidence.lidar`, then the volume's.
    """

    def __init__(
        self,
        cells: CellGrid,
        grid: Grid,
        strides: Sequence[Shape],
        volume_channels: int,
        lidar_channels: Sequence[int],
        hidden: int,
        num_classes: int,
        refine: bool,
        split_threshold: float,
        occupied_threshold: float | Literal["argmax"],
        block: int,
        additions: Additions,
    ) -> None:
        super().__init__()
        self.refine, self.split_threshold, self.additions = refine, split_threshold, additions
        self.occupied_threshold, self.block = occupied_threshold, block
        self.cells, self.grid, self.blocks = cells, grid, grid.coarsened(block)
        context, levels = volume_channels + 2, 0
        if additions.fine_features:
            # A road is one voxel thick, which interpolating between tall cells cannot place.
            self.layers_per_cell = -(-grid.shape[2] * strides[-1][2] // cells.shape[2])
            self.unfold = Linear(volume_channels, self.layers_per_cell * _LAYER_CHANNELS)
            context, levels = context + _LAYER_CHANNELS, sum(lidar_channels)
        channels = context + additions.block_channels
        self.coarse = _classifier(channels, [hidden // 2], num_classes, free_logit=5.0)
        if refine:
            channels = context + levels + 3 + additions.voxel_channels
            self.fine = _classifier(channels, [hidden, hidden], num_classes, free_logit=3.0)
        self.strides = strides

    def evidence(
        self, volume: Tensor, lidar: Sequence[SparseTensor], batch: Batch, prior: ClassPrior | None
    ) -> list[Evidence]:
        """From the dense backbone's (B, R, A, Z, C)."""
        layers: Sequence[Tensor | None] = [None] * len(batch)
        if self.additions.fine_features:
            layers = self.unfold(volume).reshape(*volume.shape[:3], -1, _LAYER_CHANNELS).unbind()
        scans = (ScanFeatures(self.additions, frame.scan, self.grid) for frame in batch.frames())
        each = enumerate(zip(volume.unbind(), layers, scans, strict=True))
        return [Evidence(n, cells, thin, lidar, scan, prior) for n, (cells, thin, scan) in each]

    def block_logits(self, frame: Evidence, blocks: Tensor) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) block indices."""
        centres = self.blocks.centres(blocks)
        parts = self._context(frame, centres, self.cells.position(centres))
        return self.coarse([*parts, *frame.scan.of_blocks(centres)])

    def voxel_logits(self, frame: Evidence, voxels: Tensor) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) voxel indices."""
        centres = self.grid.centres(voxels)
        position, index = self.cells.position(centres), torch.full_like(voxels[:, 0], frame.index)
        parts = self._context(frame, centres, position)
        if self.additions.fine_features:
            for level, stride in zip(frame.lidar, self.strides[:-1], strict=True):
                parts.append(sample_sparse(level, index, position / constant(stride, position)))
        in_volume = position / constant(self.strides[-1], position)
        in_cell = (in_volume - in_volume.floor()) * 2 - 1
        return self.fine([*parts, in_cell, *frame.scan.of_voxels(centres, voxels)])

    def with_prior(self, frame: Evidence, places: Tensor, logits: Tensor) -> Tensor:
        """The last level's logits at its (Q, 3) voxels or blocks, with any prior on the classes.

        That shares out the probability of being occupied anew, and leaves its sum as it is.
        """
        if frame.class_prior is None:
            return logits
        centres = (self.grid if self.refine else self.blocks).centres(places)
        free, classes = logits.float().tensor_split([1], 1)
        shares = (classes + frame.class_prior(frame.index, centres)).log_softmax(1)
        return torch.cat([free, shares + classes.logsumexp(1, keepdim=True)], 1)

    def _context(self, frame: Evidence, centres: Tensor, position: Tensor) -> list[Tensor]:
        """The dense features at (Q, 3) centres, given also in cells, and their range and height."""
        in_volume = position / constant(self.strides[-1], position)
        parts = [sample_dense(frame.volume, in_volume, self.cells.wraps)]
        if frame.layers is not None:
            in_layers = in_volume * constant([1, 1, self.layers_per_cell], in_volume)
            parts.append(sample_dense(frame.layers, in_layers, self.cells.wraps))
        shares = [planar_range(centres) / self.grid.radius, position[:, 2] / self.cells.shape[2]]
        return [*parts, torch.stack(shares).T * 4 - 2]

    def all_blocks(self, device: torch.device) -> Tensor:
        return self.blocks.unflatten(torch.arange(self.blocks.size, device=device))

    def splits(self, frame: Evidence, blocks: Tensor, logits: Tensor) -> Tensor:
        """(Q,) which blocks may be occupied: by their logits, or because they hold a return."""
        likely = _occupied(logits) > self.split_threshold
        if not self.additions.returns_around:
            return likely
        return likely | frame.scan.returns.any_in_blocks(blocks, self.block)

    def predict(self, frame: Evidence) -> Occupancy:
        """One frame at full resolution, however many blocks split."""
        blocks = self.all_blocks(frame.volume.device)
        logits = self.block_logits(frame, blocks)
        if not self.refine:
            rows, classes = self._decide(frame, blocks, logits)
            labels = classes.repeat_interleave(self.block**3)
            return Occupancy(self.grid, self._children(blocks[rows]), labels)
        voxels, chosen, size = [], [], _HOST_CHUNK if on_host(blocks) else _DEVICE_CHUNK
        for chunk in blocks[self.splits(frame, blocks, logits)].split(-(-size // self.block**3)):
            children = self._children(chunk)
            rows, classes = self._decide(frame, children, self.voxel_logits(frame, children))
            voxels.append(children[rows])
            chosen.append(classes)
        return Occupancy(self.grid, torch.cat(voxels), torch.cat(chosen))

    def _decide(self, frame: Evidence, places: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The rows that are occupied, and their classes."""
        threshold = self.occupied_threshold
        if threshold == "argmax" and frame.class_prior is None:
            occupied = logits.argmax(1) != FREE
        else:  # no class can beat free unless they do together
            occupied = _occupied(logits) > (0.5 if threshold == "argmax" else threshold)
        rows = occupied.nonzero()[:, 0]
        logits = self.with_prior(frame, places[rows], logits.index_select(0, rows))
        if threshold != "argmax" or frame.class_prior is None:
            return rows, logits[:, 1:].argmax(1) + 1
        classes = logits.argmax(1)
        kept = classes.nonzero()[:, 0]
        return rows[kept], classes[kept]

    def _children(self, blocks: Tensor) -> Tensor:
        """(block³ Q, 3) with each column contiguous, on which a CPU's arithmetic is vectorised."""
        offsets = torch.cartesian_prod(*[constant(range(self.block), blocks)] * 3)
        corners = blocks.T.contiguous()[:, :, None] * self.block
        return (corners + offsets.T.contiguous()[:, None]).flatten(1).T


def _occupied(logits: Tensor) -> Tensor:
    """1 - softmax[:, FREE], which a CPU is slow at on short rows."""
    logits = logits.detach().float()
    return 1 - 1 / (logits - logits[:, FREE, None]).exp_().sum(1)


def _classifier(
    in_channels: int, hidden: Sequence[int], num_classes: int, free_logit: float
) -> nn.Sequential:
    layers = MLP.of(in_channels, *hidden, 1 + num_classes)
    with torch.no_grad():  # start from the prior: most of space is free
        layers[-1].get_parameter("bias")[FREE] = free_logit
    return layers
