"""The backbone's cells, and how features are sampled between them.

The three axes are called (R, A, Z) throughout, after the polar grid's r, azimuth and z.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.sparse import Shape, SparseTensor, blend_rows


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


def sample_dense(volume: Tensor, frame: Tensor, position: Tensor, wraps: bool) -> Tensor:
    """Trilinear samples (Q, C) of a (B, C, R, A, Z) volume at (Q, 3) positions in its cells.

    Beyond the outermost centres of an axis that does not wrap, the border's value holds.
    """
    _, channels, n_r, n_a, n_z = volume.shape
    anchors, weights = _corners(position)
    r, a, z = (anchors[:, axis, None] + torch.arange(2, device=frame.device) for axis in range(3))
    r, a, z = r.clamp(0, n_r - 1), a % n_a if wraps else a.clamp(0, n_a - 1), z.clamp(0, n_z - 1)
    r = r + frame[:, None] * n_r
    rows = (r[:, :, None, None] * n_a + a[:, None, :, None]) * n_z + z[:, None, None, :]
    return blend_rows(volume.movedim(1, -1).reshape(-1, channels).float(), rows.flatten(1), weights)


def sample_sparse(x: SparseTensor, frame: Tensor, position: Tensor) -> Tensor:
    """The same for sparse cells, where an empty cell counts as zero."""
    anchors, weights = _corners(position)
    rows = x.voxels.around(frame, anchors, (2, 2, 2)).T
    return blend_rows(x.features.float(), rows, weights)


def _corners(position: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest of the eight cells around each position (Q, 3), and all their weights (Q, 8)."""
    low = (position - 0.5).floor()
    upper = position - 0.5 - low
    r, a, z = (torch.stack([1 - upper[:, axis], upper[:, axis]], 1) for axis in range(3))
    return low.long(), (r[:, :, None, None] * a[:, None, :, None] * z[:, None, None, :]).flatten(1)
