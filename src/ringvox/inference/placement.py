"""A predicted grid, taken from the model's frame to that of the scan's file."""

from itertools import product

import numpy as np
import scipy  # which imports a part on its first use
import torch
from numpy.typing import NDArray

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
    dense, back = occupancy.dense().numpy(), rotation.T
    resampled = scipy.ndimage.affine_transform(
        dense, back, -back @ offset, new.shape, order=0, mode="grid-constant"
    )
    return Occupancy.from_dense(new, torch.from_numpy(resampled))
