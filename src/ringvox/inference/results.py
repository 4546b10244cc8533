"""A model's result for one scan, and the resampling of a predicted grid into the scan's frame."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.geometry import Pose
from ringvox.jit import cached_jit
from ringvox.structures import Grid, Occupancy

_ROUNDING_SLACK = 1e-3  # voxels; keeps a rounding error from adding a layer to a grid


@dataclass(frozen=True)
class PointLabels:
    """A segmentation model's result for a scan of N rows."""

    labels: NDArray[np.uint8]  # (N,) class ids; 0 for a row without a return
    confidence: NDArray[np.float32]  # (N,) the probability of the predicted class
    notes: list[str]  # what was inferred about the input


@dataclass(frozen=True)
class VoxelLabels:
    """An occupancy model's result for one scan."""

    predicted: Occupancy  # on the model's own grid
    input_from_grid: Pose  # (4, 4); it also scales from metres to the input's units
    sensor_from_grid: Pose  # (4, 4) in metres
    notes: list[str]  # what was inferred about the input

    @cached_property
    def occupancy(self) -> Occupancy:
        """The prediction on a grid that has the input's own axes, origin and units."""
        return resample_occupancy(self.predicted, self.input_from_grid)

    @cached_property
    def centres(self) -> NDArray[np.float32]:
        """The (M, 3) centres of the `predicted` voxels, in metres in the model's grid frame."""
        return self.predicted.grid.centres(self.predicted.voxels).numpy()


@dataclass(frozen=True)
class JointLabels(VoxelLabels, PointLabels):
    """A joint model's result for one scan: the labels of its points and of its voxels."""


def resample_occupancy(occupancy: Occupancy, new_from_old: Pose) -> Occupancy:
    """Move voxels into another frame, onto the smallest axis-aligned grid that holds the old one.

    The (4, 4) `new_from_old` may scale uniformly, which changes the grid's units.
    """
    grid = occupancy.grid
    linear, shift = new_from_old[:3, :3], new_from_old[:3, 3]
    scale = float(np.linalg.norm(linear[0]))
    size = grid.voxel_size * scale
    corners = np.array(list(product(*zip(grid.origin, grid.far_corner, strict=True)))) @ linear.T
    low, high = corners.min(0), corners.max(0)
    nx, ny, nz = np.ceil((high - low) / size - _ROUNDING_SLACK).astype(int).tolist()
    x, y, z = (low + shift).round(6).tolist()
    new = Grid((nx, ny, nz), (x, y, z), round(size, 9))

    # new index = rotation @ old index + offset
    rotation = linear / scale
    offset = (linear @ (np.array(grid.origin) + grid.voxel_size / 2) - low) / size - 0.5
    only_swaps_axes = np.allclose(rotation, rotation.round(), rtol=0, atol=1e-6)
    if only_swaps_axes:
        voxels = occupancy.voxels.numpy() @ rotation.T + offset
        return Occupancy(new, torch.from_numpy(voxels.round()).long(), occupancy.labels)
    voxels, sources = _covered_voxels(occupancy.voxels.contiguous().numpy(), rotation, offset)
    return Occupancy(new, torch.from_numpy(voxels), occupancy.labels[torch.from_numpy(sources)])


@cached_jit()
def _covered_voxels(old: NDArray, rotation: NDArray, offset: NDArray) -> tuple[NDArray, NDArray]:
    """Find the voxels of a rotated grid whose centres lie inside one of the (M, 3) `old` voxels.

    Returns their (K, 3) indices, and for each the row of its old voxel. A cube's diagonal is
    shorter than two voxels, so each old voxel has two candidates along each axis.
    """
    voxels = np.empty((4 * len(old), 3), np.int64)
    sources = np.empty(4 * len(old), np.int64)
    lowest, fraction = np.empty(3, np.int64), np.empty(3)
    count = 0
    for row in range(len(old)):
        for axis in range(3):
            centre = offset[axis]
            for other in range(3):
                centre += rotation[axis, other] * old[row, other]
            lowest[axis], fraction[axis] = np.floor(centre), centre - np.floor(centre)
        for corner in range(8):
            step = (corner & 1, corner >> 1 & 1, corner >> 2)
            inside = count < len(sources)
            for axis in range(3):
                along = 0.0
                for other in range(3):
                    along += rotation[other, axis] * (step[other] - fraction[other])
                inside &= -0.5 <= along < 0.5
            if inside:
                for axis in range(3):
                    voxels[count, axis] = lowest[axis] + step[axis]
                sources[count] = row
                count += 1
    return voxels[:count], sources[:count]
