"""The polar grid: uniform bins in r, theta and z. Theta wraps if it goes all the way round."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ringvox.geometry import azimuth, planar_range, wrap_angle
from ringvox.models.pvp.cell_grid import CellGrid
from ringvox.sparse import Shape
from ringvox.structures import Grid


@dataclass(frozen=True)
class PolarGrid(CellGrid):
    """`low` and `high` are in metres, radians and metres."""

    @classmethod
    def covering(cls, grid: Grid, shape: Shape) -> Self:
        """Reaches the corners of a label grid: all round, or the front half if it has no other."""
        reach = math.pi / 2 if grid.origin[0] >= 0 else math.pi
        return cls(shape, (0, -reach, grid.origin[2]), (grid.radius, reach, grid.far_corner[2]))

    @property
    def wraps(self) -> bool:
        return self.high[1] == math.pi

    def coordinates(self, xyz: Tensor) -> Tensor:
        return torch.stack([planar_range(xyz), azimuth(xyz), xyz[:, 2]]).T  # each column contiguous

    def offsets(self, origins: Tensor, others: Tensor) -> list[Tensor]:
        """Along and across the origin's own ray, so that they rotate with the scene."""
        (r, theta, z), (other_r, other_theta, other_z) = origins.unbind(-1), others.unbind(-1)
        gap = wrap_angle(other_theta - theta)
        # 180 degrees is both -pi and pi; rounding must not choose between them.
        gap = gap.masked_fill(gap.abs() > 3.1415, 3.1415)
        along, across = other_r * gap.cos() - r, other_r * gap.sin()
        return [along / 10, across / 10, (other_z - z) / 2, (other_r - r) / 10, gap]
