"""A batch's points, sorted into voxels."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from ringvox.devices import constant
from ringvox.geometry import planar_range
from ringvox.nn.pooling import group_mean, group_min
from ringvox.sparse import VoxelSet
from ringvox.structures import Batch

RawInput = Literal["round", "floor"]
"""How another toolbox finds a point's voxel: MinkUNets round in float32, and LitePT floors."""

_FARTHEST = 150.0  # metres; a stray return beyond this must not swamp its scan's statistics
_FARTHEST_CELL = 60_000  # so that, counted from the lowest, all fit a voxel's key


@dataclass(frozen=True)
class Voxelised:
    """A batch's N points, as inputs of about unit size, and the V voxels that hold them."""

    voxels: VoxelSet
    voxel: Tensor  # (N,) each point's row in `voxels`
    coordinates: Tensor  # (N, 7): x, y, z, planar range, and the offset within the voxel
    reflectivity: Tensor  # (N, 1)
    lag: Tensor  # (N, 1), in seconds
    num_frames: int
    raw: Tensor | None = None  # (V, 4): x, y, z in metres and reflectivity, of each first point

    @classmethod
    def of(
        cls, batch: Batch, voxel_size: float, offset: float, raw: RawInput | None = None
    ) -> Self:
        """With `raw` there is no `offset`, and each scan's voxels count from its lowest."""
        points, frame = batch.points, batch.frame_index
        if raw is None:
            scaled = (points.xyz + offset) / voxel_size
        else:  # by a tensor, since a GPU takes a number's reciprocal, which rounds otherwise
            exact = points.xyz if raw == "round" else points.xyz.double()
            scaled = exact / constant([voxel_size], exact)
        cells = scaled.round() if raw == "round" else scaled.floor()
        within = (scaled - cells - (0 if raw == "round" else 0.5)).float()
        if raw is not None:
            cells = cells.clamp(-_FARTHEST_CELL, _FARTHEST_CELL)
            cells = cells - group_min(cells, frame, len(batch))[frame]
        voxels, voxel = VoxelSet.of(frame, cells.long())

        xyz = points.xyz.clamp(-_FARTHEST, _FARTHEST)
        position = [xyz[:, :2] / 50, xyz[:, 2].clamp(-20, 20) + 1, planar_range(xyz) / 20 - 1]
        reflectivity, first_points = points.reflectivity[:, None], None
        if raw is not None:
            rows = torch.arange(len(voxel), device=voxel.device)[:, None]
            first = group_min(rows, voxel, len(voxels))[:, 0]
            first_points = torch.cat([points.xyz.clamp(-1e3, 1e3), reflectivity], 1)[first]
        coordinates = torch.column_stack([*position, within])
        inputs = coordinates, 4 * reflectivity - 1, points.lag[:, None]
        return cls(voxels, voxel, *inputs, len(batch), first_points)

    def mean(self, rows: Tensor) -> Tensor:
        """(N, C) to (V, C)."""
        return group_mean(rows, self.voxel, len(self.voxels))
