"""A predicted grid, taken from the model's frame to that of the scan's file."""

from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.jit import cached_jit
from ringvox.structures import Grid, Occupancy


def placed(occupancy: Occupancy, file_from_model: NDArray[np.float64]) -> Occupancy:
    """On a grid that follows the file's axes, in its units. The (4, 4) pose may scale."""
    grid, linear, shift = occupancy.grid, file_from_model[:3, :3], file_from_model[:3, 3]
    scale = float(np.linalg.norm(linear[0]))
    size = grid.voxel_size * scale
    corners = np.array(list(product(*zip(grid.origin, grid.far_corner, strict=True)))) @ linear.T
    low, high = corners.min(0), corners.max(0)
    nx, ny, nz = np.ceil((high - low) / size - 1e-3).astype(int).tolist()
    x, y, z = (low + shift).round(6).tolist()
    new = Grid((nx, ny, nz), (x, y, z), round(size, 9))

    # From the old indices to the new.
    rotation = linear / scale
    offset = (linear @ (np.array(grid.origin) + grid.voxel_size / 2) - low) / size - 0.5
    if np.allclose(rotation, rotation.round(), rtol=0, atol=1e-6):  # each voxel meets one
        voxels = occupancy.voxels.numpy() @ rotation.T + offset
        return Occupancy(new, torch.from_numpy(voxels.round()).long(), occupancy.labels)
    voxels, sources = _resampled(occupancy.voxels.contiguous().numpy(), rotation, offset)
    return Occupancy(new, torch.from_numpy(voxels), occupancy.labels[torch.from_numpy(sources)])


@cached_jit()
def _resampled(old: NDArray, rotation: NDArray, offset: NDArray) -> tuple[NDArray, NDArray]:
    """The new voxels whose centres lie in one of the (M, 3) `old`, and the row of that one.

    A cube's diagonal is under two voxels, so there are two places to try along each axis."""
    voxels, sources = np.empty((4 * len(old), 3), np.int64), np.empty(4 * len(old), np.int64)
    count, lowest, fraction = 0, np.empty(3, np.int64), np.empty(3)
    for row in range(len(old)):
        for axis in range(3):
            centre = offset[axis]
            for other in range(3):
                centre += rotation[axis, other] * old[row, other]
            lowest[axis], fraction[axis] = np.floor(centre), centre - np.floor(centre)
        for corner in range(8):
            step, inside = (corner & 1, corner >> 1 & 1, corner >> 2), count < len(sources)
            for axis in range(3):
                along = 0.0
                for other in range(3):
                    along += rotation[other, axis] * (step[other] - fraction[other])
                inside &= -0.5 <= along < 0.5
            if inside:
                for axis in range(3):
                    voxels[count, axis] = lowest[axis] + step[axis]
                sources[count], count = row, count + 1
    return voxels[:count], sources[:count]
