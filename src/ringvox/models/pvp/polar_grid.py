"""The polar grid: uniform bins in r, theta and z. Theta covers [-pi, pi) and wraps."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ringvox.geometry import azimuth, planar_range
from ringvox.sparse import Shape, SparseTensor, blend_rows
from ringvox.structures import Grid


@dataclass(frozen=True)
class PolarGrid:
    shape: Shape  # (R, A, Z)
    radius: float
    z_range: tuple[float, float]

    @classmethod
    def covering(cls, grid: Grid, shape: Shape) -> Self:
        """The polar grid that reaches the corners of a Cartesian one."""
        x, y, z = (
            (low, low + n * grid.voxel_size) for low, n in zip(grid.origin, grid.shape, strict=True)
        )
        return cls(shape, math.hypot(max(map(abs, x)), max(map(abs, y))), z)

    @property
    def periods(self) -> Shape:
        return (0, self.shape[1], 0)

    @property
    def cell(self) -> tuple[float, float, float]:
        """A cell's extent in metres, radians and metres."""
        (r, a, z), (low, high) = self.shape, self.z_range
        return (self.radius / r, math.tau / a, (high - low) / z)

    def coarsened(self, stride: Shape) -> "PolarGrid":
        r, a, z = (n // step for n, step in zip(self.shape, stride, strict=True))
        return PolarGrid((r, a, z), self.radius, self.z_range)

    def position(self, xyz: Tensor) -> Tensor:
        """(N, 3) metres to (N, 3) in cells, where cell i spans [i, i + 1)."""
        polar = [planar_range(xyz), azimuth(xyz) + math.pi, xyz[:, 2] - self.z_range[0]]
        return torch.stack(polar, 1) / xyz.new_tensor(self.cell)

    def contains(self, position: Tensor) -> Tensor:
        r, _, z = position.unbind(1)
        return (r < self.shape[0]) & (z >= 0) & (z < self.shape[2])


def sample_dense(volume: Tensor, frame: Tensor, position: Tensor) -> Tensor:
    """Trilinear samples (Q, C) of a (B, C, R, A, Z) volume at (Q, 3) positions in its cells.

    Theta wraps; beyond the outermost centres in r and z, the border's value holds.
    """
    _, channels, n_r, n_a, n_z = volume.shape
    anchors, weights = _corners(position)
    r, a, z = (anchors[:, axis, None] + torch.arange(2, device=frame.device) for axis in range(3))
    r, a, z = r.clamp(0, n_r - 1), a % n_a, z.clamp(0, n_z - 1)
    r = r + frame[:, None] * n_r
    rows = (r[:, :, None, None] * n_a + a[:, None, :, None]) * n_z + z[:, None, None, :]
    return blend_rows(volume.movedim(1, -1).reshape(-1, channels).float(), rows.flatten(1), weights)


def sample_sparse(x: SparseTensor, frame: Tensor, position: Tensor) -> Tensor:
    """The same for sparse cells, where an empty cell counts as zero."""
    anchors, weights = _corners(position)
    rows = torch.stack(list(x.voxels.around(frame, anchors, (2, 2, 2))), 1)
    return blend_rows(x.features.float(), rows, weights)


def _corners(position: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest of the eight cells around each position (Q, 3), and all their weights (Q, 8)."""
    low = (position - 0.5).floor()
    upper = position - 0.5 - low
    r, a, z = (torch.stack([1 - upper[:, axis], upper[:, axis]], 1) for axis in range(3))
    return low.long(), (r[:, :, None, None] * a[:, None, :, None] * z[:, None, None, :]).flatten(1)
