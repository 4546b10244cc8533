"""Cells in x, y and z, which the ablation compares with polar ones."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ringvox.models.pvp.cell_grid import CellGrid
from ringvox.sparse import Shape
from ringvox.structures import Grid


@dataclass(frozen=True)
class CartesianGrid(CellGrid):
    @classmethod
    def covering(cls, grid: Grid, shape: Shape, tile: Shape) -> Self:
        """As many cells as `shape` has, in whole tiles, arranged to be as square as they can."""
        tiles = shape[0] * shape[1] // (tile[0] * tile[1])
        plans = [(n * tile[0], tiles // n * tile[1]) for n in range(1, tiles + 1) if tiles % n == 0]
        aspect = grid.shape[0] / grid.shape[1]
        x, y = min(plans, key=lambda plan: abs(math.log(plan[0] / plan[1] / aspect)))
        return cls((x, y, shape[2]), grid.origin, grid.far_corner)

    def coordinates(self, xyz: Tensor) -> Tensor:
        return xyz

    def offsets(self, origins: Tensor, others: Tensor) -> list[Tensor]:
        x, y, z = (others - origins).unbind(-1)
        return [x / 10, y / 10, z / 2, torch.hypot(x, y) / 10, torch.zeros_like(x)]
