"""The head: from the backbone's cells to Cartesian voxels, coarse first and then refined."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ringvox.devices import constant, on_host
from ringvox.geometry import planar_range
from ringvox.models.pvp.cell_grid import CellGrid, sample_dense, sample_sparse
from ringvox.models.pvp.returns import LAYERS, Returns
from ringvox.models.pvp.track import Track
from ringvox.nn.linear import Linear, Perceptron
from ringvox.sparse import Shape, SparseTensor
from ringvox.structures import FREE, Batch, Grid, Occupancy

BLOCK = 4  # voxels along each edge of a coarse block
_LAYER_CHANNELS = 8
# Blocks refined at once in prediction: what suits a CPU's cache, and enough to fill a GPU.
_HOST_CHUNK, _DEVICE_CHUNK = 1024, 16384


@dataclass(frozen=True)
class Evidence:
    """What the head knows of one frame."""

    index: int  # in the batch
    volume: Tensor  # (R, A, Z, C), the dense backbone's output
    layers: Tensor  # (R, A, Z', C'), the same unfolded in z to the label grid's layers
    lidar: Sequence[SparseTensor]  # the sparse backbone's first three levels, of the whole batch
    returns: Returns
    track: Track


class CartesianHead(nn.Module):
    """Classifies 0.8 m blocks, then each 0.2 m child of the blocks that may be occupied.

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
        spreads: Sequence[int],
    ) -> None:
        super().__init__()
        self.refine, self.split_threshold, self.spreads = refine, split_threshold, spreads
        self.occupied_threshold = occupied_threshold
        self.cells, self.grid, self.blocks = cells, grid, grid.coarsened(BLOCK)
        # A road is one voxel thick, which interpolating between tall cells cannot place.
        self.layers_per_cell = -(-grid.shape[2] * strides[-1][2] // cells.shape[2])
        self.unfold = Linear(volume_channels, self.layers_per_cell * _LAYER_CHANNELS)
        context = volume_channels + _LAYER_CHANNELS + 2
        scanned = Track.CHANNELS + (1 + LAYERS * len(spreads) if spreads else 0)
        self.coarse = _classifier(context + scanned, [hidden // 2], num_classes, free_logit=5.0)
        if refine:
            channels = context + sum(lidar_channels) + 3 + scanned + Returns.CHANNELS
            self.fine = _classifier(channels, [hidden, hidden], num_classes, free_logit=3.0)
        self.strides = strides

    def evidence(
        self, volume: Tensor, lidar: Sequence[SparseTensor], batch: Batch
    ) -> list[Evidence]:
        """From the dense backbone's (B, R, A, Z, C)."""
        layers = self.unfold(volume).reshape(*volume.shape[:3], -1, _LAYER_CHANNELS)
        dense = list(zip(volume.unbind(), layers.unbind(), strict=True))
        scans = [frame.scan for frame in batch.frames()]
        returns = [Returns(scan.xyz, self.grid, self.spreads) for scan in scans]
        return [
            Evidence(index, *dense[index], lidar, returns[index], Track(scan))
            for index, scan in enumerate(scans)
        ]

    def block_logits(self, frame: Evidence, blocks: Tensor) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) block indices."""
        centres = self.blocks.centres(blocks)
        parts = self._context(frame, centres, self.cells.position(centres))
        return self.coarse([*parts, *self._scanned(frame, centres)])

    def voxel_logits(self, frame: Evidence, voxels: Tensor) -> Tensor:
        """(Q, 1 + classes) for (Q, 3) voxel indices."""
        centres = self.grid.centres(voxels)
        position, index = self.cells.position(centres), torch.full_like(voxels[:, 0], frame.index)
        parts = self._context(frame, centres, position)
        for level, stride in zip(frame.lidar, self.strides[:-1], strict=True):
            parts.append(sample_sparse(level, index, position / constant(stride, position)))
        in_volume = position / constant(self.strides[-1], position)
        in_cell = (in_volume - in_volume.floor()) * 2 - 1
        parts += [in_cell, *self._scanned(frame, centres), frame.returns.around(voxels)]
        return self.fine(parts)

    def _context(self, frame: Evidence, centres: Tensor, position: Tensor) -> list[Tensor]:
        """The dense features at (Q, 3) centres, given also in cells, and their range and height."""
        in_volume = position / constant(self.strides[-1], position)
        in_layers = in_volume * constant([1, 1, self.layers_per_cell], in_volume)
        shares = [planar_range(centres) / self.grid.radius, position[:, 2] / self.cells.shape[2]]
        return [
            sample_dense(frame.volume, in_volume, self.cells.wraps),
            sample_dense(frame.layers, in_layers, self.cells.wraps),
            torch.stack(shares).T * 4 - 2,
        ]

    def _scanned(self, frame: Evidence, centres: Tensor) -> list[Tensor]:
        """Where (Q, 3) centres lie by the track, and the returns that stand for them."""
        if not self.spreads:
            return [frame.track.describe(centres)]
        rise = frame.track.rise(centres)[:, None]
        columns = frame.returns.columns(centres + nn.functional.pad(rise, (2, 0)))
        return [frame.track.describe(centres), rise, columns.mul_(3)]

    def all_blocks(self, device: torch.device) -> Tensor:
        return self.blocks.unflatten(torch.arange(self.blocks.size, device=device))

    def splits(self, frame: Evidence, blocks: Tensor, logits: Tensor) -> Tensor:
        """(Q,) which blocks may be occupied: by their logits, or because they hold a return."""
        likely = _occupied(logits) > self.split_threshold
        return likely | frame.returns.any_in_blocks(blocks, BLOCK)

    def predict(self, frame: Evidence) -> Occupancy:
        """One frame at full resolution, however many blocks split."""
        blocks = self.all_blocks(frame.volume.device)
        logits = self.block_logits(frame, blocks)
        if not self.refine:
            classes = self._decide(logits)
            labels = classes[classes != FREE].repeat_interleave(BLOCK**3)
            return Occupancy(self.grid, self._children(blocks[classes != FREE]), labels)
        voxels, chosen, size = [], [], _HOST_CHUNK if on_host(blocks) else _DEVICE_CHUNK
        for chunk in blocks[self.splits(frame, blocks, logits)].split(size):
            children = self._children(chunk)
            classes = self._decide(self.voxel_logits(frame, children))
            occupied = (classes != FREE).nonzero()[:, 0]
            voxels.append(children[occupied])
            chosen.append(classes[occupied])
        return Occupancy(self.grid, torch.cat(voxels), torch.cat(chosen))

    def _decide(self, logits: Tensor) -> Tensor:
        if self.occupied_threshold == "argmax":
            return logits.argmax(1)
        rows = (_occupied(logits) > self.occupied_threshold).nonzero()[:, 0]
        classes = logits.index_select(0, rows)[:, 1:].argmax(1) + 1
        return rows.new_zeros(len(logits)).index_copy_(0, rows, classes)

    def _children(self, blocks: Tensor) -> Tensor:
        """(64 Q, 3) with each column contiguous, on which a CPU's arithmetic is vectorised."""
        offsets = torch.cartesian_prod(*[constant(range(BLOCK), blocks)] * 3)
        corners = blocks.T.contiguous()[:, :, None] * BLOCK
        return (corners + offsets.T.contiguous()[:, None]).flatten(1).T


def _occupied(logits: Tensor) -> Tensor:
    """1 - softmax[:, FREE], which a CPU is slow at on short rows."""
    logits = logits.detach().float()
    return 1 - 1 / (logits - logits[:, FREE, None]).exp_().sum(1)


def _classifier(
    in_channels: int, hidden: Sequence[int], num_classes: int, free_logit: float
) -> nn.Sequential:
    layers = Perceptron.of(in_channels, *hidden, 1 + num_classes)
    with torch.no_grad():  # start from the prior: most of space is free
        layers[-1].get_parameter("bias")[FREE] = free_logit
    return layers
