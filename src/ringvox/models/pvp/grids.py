"""The backbones' grid of cells, polar or Cartesian, and trilinear sampling between its cells.

Shapes call the three axes (R, A, Z) after the polar grid's r, azimuth (theta) and z, even where the
cells are Cartesian.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.geometry import azimuth, planar_range, wrap_angle
from ringvox.sparse import Shape, SparseTensor, VoxelSet, sample
from ringvox.structures import Grid

# `CellGrid.offsets` divides by these lengths in metres, to bring its results near unit size.
_PLANAR_UNIT = 10
_HEIGHT_UNIT = 2
_ALMOST_PI = 3.1415


@dataclass(frozen=True)
class CellGrid(ABC):
    """A grid of uniform bins from `low` to `high`, in coordinates that a subclass defines."""

    shape: Shape
    low: tuple[float, float, float]
    high: tuple[float, float, float]

    @abstractmethod
    def coordinates(self, xyz: Tensor) -> Tensor:
        """Convert (N, 3) points in metres to (N, 3) in the grid's own coordinates."""

    @abstractmethod
    def offsets(self, origins: Tensor, others: Tensor) -> list[Tensor]:
        """Measure the offset between (..., 3) grid coordinates in five numbers, for GRP's bias.

        They must not change when both ends move together along the second axis.
        """

    @property
    def wraps(self) -> bool:
        """True if the second axis is a full circle, so that its last cell touches its first."""
        return False

    @property
    def periods(self) -> Shape:
        """The number of cells after which each axis repeats, or 0 if it does not wrap."""
        return _periods(self.shape, self.wraps)

    @property
    def cell_size(self) -> list[float]:
        """A cell's extent in each of the grid's coordinates."""
        axes = zip(self.low, self.high, self.shape, strict=True)
        return [(high - low) / count for low, high, count in axes]

    def coarsened(self, stride: Shape) -> Self:
        """Return a grid over the same space whose cells are `stride` times as large."""
        r, a, z = (count // step for count, step in zip(self.shape, stride, strict=True))
        return replace(self, shape=(r, a, z))

    def position(self, xyz: Tensor) -> Tensor:
        """Convert (N, 3) points in metres to positions in cells, where cell i spans [i, i + 1)."""
        from_corner = self.coordinates(xyz) - constant(self.low, xyz)
        position = from_corner / constant(self.cell_size, xyz)
        if self.wraps:  # an azimuth of pi belongs to the first cell, with -pi
            position[:, 1] -= self.shape[1] * (position[:, 1] >= self.shape[1])
        return position

    def contains(self, position: Tensor) -> Tensor:
        """Return an (N,) mask of the (N, 3) positions, given in cells, that are inside the grid."""
        return ((position >= 0) & (position < constant(self.shape, position))).all(1)


@dataclass(frozen=True)
class PolarGrid(CellGrid):
    """The paper's grid: uniform bins in r (metres), theta (radians) and z (metres)."""

    @classmethod
    def covering(cls, grid: Grid, shape: Shape) -> Self:
        """Build the polar grid that reaches the corners of a label grid.

        Theta spans the full circle, or only its front half if the label grid lies in front.
        """
        theta = math.pi / 2 if grid.origin[0] >= 0 else math.pi
        return cls(shape, (0, -theta, grid.origin[2]), (grid.radius, theta, grid.far_corner[2]))

    @property
    def wraps(self) -> bool:
        return self.high[1] == math.pi

    def coordinates(self, xyz: Tensor) -> Tensor:
        return torch.stack([planar_range(xyz), azimuth(xyz), xyz[:, 2]]).T  # contiguous columns

    def offsets(self, origins: Tensor, others: Tensor) -> list[Tensor]:
        """Return the radial, tangential and vertical offsets, and the changes in r and theta.

        The first two are along and across the origin's own ray, so they rotate with the scene.
        """
        r, theta, z = origins.unbind(-1)
        other_r, other_theta, other_z = others.unbind(-1)
        angle = wrap_angle(other_theta - theta)
        # 180 degrees is both -pi and pi; rounding must not choose between them.
        angle = angle.masked_fill(angle.abs() > _ALMOST_PI, _ALMOST_PI)
        return [
            (other_r * angle.cos() - r) / _PLANAR_UNIT,
            other_r * angle.sin() / _PLANAR_UNIT,
            (other_z - z) / _HEIGHT_UNIT,
            (other_r - r) / _PLANAR_UNIT,
            angle,
        ]


@dataclass(frozen=True)
class CartesianGrid(CellGrid):
    """Uniform bins in x, y and z, in metres, which an ablation compares with the polar grid."""

    @classmethod
    def covering(cls, grid: Grid, shape: Shape, tile: Shape) -> Self:
        """Cover a label grid with as many cells as `shape` has, as nearly square as possible.

        The number of cells along each axis is a multiple of `tile`.
        """
        tiles = shape[0] * shape[1] // (tile[0] * tile[1])
        divisors = [n for n in range(1, tiles + 1) if tiles % n == 0]
        layouts = [(n * tile[0], tiles // n * tile[1]) for n in divisors]
        aspect = grid.shape[0] / grid.shape[1]
        x, y = min(layouts, key=lambda layout: abs(math.log(layout[0] / layout[1] / aspect)))
        return cls((x, y, shape[2]), grid.origin, grid.far_corner)

    def coordinates(self, xyz: Tensor) -> Tensor:
        return xyz

    def offsets(self, origins: Tensor, others: Tensor) -> list[Tensor]:
        """Return the offsets in x, y and z, the planar distance, and a zero for the angle."""
        x, y, z = (others - origins).unbind(-1)
        distance = torch.hypot(x, y) / _PLANAR_UNIT
        return [x / _PLANAR_UNIT, y / _PLANAR_UNIT, z / _HEIGHT_UNIT, distance, torch.zeros_like(x)]


def make_dense(cells: SparseTensor, num_frames: int, grid: CellGrid) -> Tensor:
    """Scatter sparse cells into a (B, R, A, Z, C) volume, which is zero where there is no cell."""
    r, a, z = grid.shape
    places = torch.column_stack([cells.voxels.frame, cells.voxels.coords])
    offsets = (places * constant((r * a * z, a * z, z, 1), places)).sum(1)
    # Padding lies in the first cell after the last frame, which is a spare row.
    rows = cells.features.new_zeros(num_frames * r * a * z + 1, cells.features.shape[1])
    rows[offsets] = cells.features
    return rows[:-1].view(num_frames, r, a, z, -1)


def as_cells(volume: Tensor, wraps: bool) -> SparseTensor:
    """View a (B, R, A, Z, C) volume as a sparse tensor that has every cell.

    The dense parts then use the sparse convolution, which wraps theta without a padded copy.
    """
    frames, r, a, z, channels = volume.shape
    cells = VoxelSet.full(frames, (r, a, z), _periods((r, a, z), wraps), volume.device)
    return SparseTensor(volume.reshape(-1, channels), cells)


def sample_sparse(cells: SparseTensor, frame: Tensor, position: Tensor) -> Tensor:
    """Sample (Q, C) features trilinearly at (Q, 3) positions in cells, in the (Q,) frames.

    An empty cell counts as zero.
    """
    return sample(cells, frame, position - 0.5)


def sample_dense(volume: Tensor, frame: Tensor, position: Tensor, wraps: bool) -> Tensor:
    """Sample (Q, C) features trilinearly from a (B, R, A, Z, C) volume, in the (Q,) frames.

    The (Q, 3) positions are in cells. Beyond the outermost cell centres of an axis that does not
    wrap, the border's value holds.
    """
    _, r, a, z, _ = volume.shape
    first_a, last_a = (-1, a) if wraps else (0, a - 1)
    low = constant((0, first_a, 0), position)
    high = constant((r - 1, last_a, z - 1), position)
    return sample(as_cells(volume, wraps), frame, (position - 0.5).clamp_(low, high))


def _periods(shape: Shape, wraps: bool) -> Shape:
    return (0, shape[1], 0) if wraps else (0, 0, 0)
