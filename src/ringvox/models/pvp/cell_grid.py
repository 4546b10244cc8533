"""The backbone's cells, and how features are sampled between them.

The three axes are called (R, A, Z) throughout, after the polar grid's r, azimuth and z.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.sparse import Shape, SparseTensor, VoxelSet, sample


@dataclass(frozen=True)
class CellGrid(ABC):
    """Uniform bins from `low` to `high` in some coordinates."""

    shape: Shape
    low: tuple[float, float, float]
    high: tuple[float, float, float]

    @abstractmethod
    def coordinates(self, xyz: Tensor) -> Tensor:
        """(N, 3) metres to (N, 3) in the grid's own coordinates."""

    @abstractmethod
    def offsets(self, origins: Tensor, others: Tensor) -> list[Tensor]:
        """Five measures, each near unit size, of the way between (..., 3) coordinates.

        They must not change when both ends move together along the second axis.
        """

    @property
    def wraps(self) -> bool:
        """Whether the second axis is a ring."""
        return False

    @property
    def periods(self) -> Shape:
        return (0, self.shape[1] if self.wraps else 0, 0)

    @property
    def cell(self) -> list[float]:
        """A cell's extent in each coordinate."""
        return [(b - a) / n for a, b, n in zip(self.low, self.high, self.shape, strict=True)]

    def coarsened(self, stride: Shape) -> Self:
        r, a, z = (n // step for n, step in zip(self.shape, stride, strict=True))
        return replace(self, shape=(r, a, z))

    def position(self, xyz: Tensor) -> Tensor:
        """(N, 3) metres to (N, 3) in cells, where cell i spans [i, i + 1)."""
        position = (self.coordinates(xyz) - constant(self.low, xyz)) / constant(self.cell, xyz)
        if self.wraps:  # pi is -pi
            position[:, 1] -= self.shape[1] * (position[:, 1] >= self.shape[1])
        return position

    def contains(self, position: Tensor) -> Tensor:
        return ((position >= 0) & (position < constant(self.shape, position))).all(1)


def sample_sparse(x: SparseTensor, frame: Tensor, position: Tensor) -> Tensor:
    """Trilinear samples (Q, C) at (Q, 3) positions in cells. An empty cell counts as zero."""
    return sample(x, frame, position - 0.5)


def sample_dense(volume: Tensor, position: Tensor, wraps: bool) -> Tensor:
    """The same for one frame's (R, A, Z, C) volume.

    Beyond the outermost centres of an axis that does not wrap, the border's value holds.
    """
    r, a, z, _ = volume.shape
    low, high = (
        constant((0, -wraps, 0), position),
        constant((r - 1, a - (not wraps), z - 1), position),
    )
    frame = torch.zeros_like(position[:, 0], dtype=torch.long)
    return sample(as_cells(volume[None], wraps), frame, (position - 0.5).clamp_(low, high))


def as_cells(volume: Tensor, wraps: bool) -> SparseTensor:
    """A (B, R, A, Z, C) volume as rows, so that one convolution serves both backbones."""
    frames, r, a, z, channels = volume.shape
    cells = VoxelSet.full(frames, (r, a, z), (0, a * wraps, 0), volume.device)
    return SparseTensor(volume.reshape(-1, channels), cells)
