"""RayIoU's rays (Liu et al., SparseOcc, 2024): where they start, and what they meet in a grid."""

from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import in_threads
from ringvox.jit import cached_jit
from ringvox.structures import FREE, Grid, Occupancy

_MOST_ORIGINS = 8
_MARGIN = 1.0  # metres that an origin must lie inside the grid, seen from above
_HIGHEST_PITCH = 0.21  # radians; that of nuScenes' top beam


def choose_origins(positions: Tensor, grid: Grid) -> Tensor:
    """Of the LiDAR's (N, 3) positions along a scene, up to 8 at even steps from inside the grid."""
    low, high = torch.tensor([grid.origin[:2], grid.far_corner[:2]])
    planar = positions[:, :2]
    inside = positions[((planar > low + _MARGIN) & (planar < high - _MARGIN)).all(1)]
    return inside[np.linspace(0, len(inside) - 1, min(len(inside), _MOST_ORIGINS)).round().tolist()]


@cache
def directions() -> NDArray[np.float64]:
    """(39 pitches x 360 azimuths, 3) unit vectors. The lowest ten meet the road at even steps."""
    pitches = list(np.arctan(np.arange(1, 11)) - np.pi / 2)
    while pitches[-1] < _HIGHEST_PITCH:
        pitches.append(2 * pitches[-1] - pitches[-2])
    pitch, azimuth = np.meshgrid(pitches, np.radians(np.arange(360)), indexing="ij")
    parts = np.cos(pitch) * np.cos(azimuth), np.cos(pitch) * np.sin(azimuth), np.sin(pitch)
    return np.stack(parts, -1).reshape(-1, 3)


def cast(occupancy: Occupancy, origins: Tensor) -> tuple[Tensor, Tensor]:
    """For each direction from each of (K, 3) origins, (K x 14,040,) on the CPU: the class of the
    first voxel that is not free, or free; and the metres at which the ray leaves that voxel."""
    grid, rays = occupancy.grid, directions()
    starts = (origins.cpu().double().numpy() - grid.origin) / grid.voxel_size
    classes = np.full((len(starts), len(rays)), FREE, np.uint8)
    depths = np.zeros(classes.shape)
    in_threads(_walk, occupancy.dense().cpu().numpy(), starts, rays, classes, depths, most=16)
    return torch.from_numpy(classes.ravel()).long(), torch.from_numpy(
        depths.ravel() * grid.voxel_size
    )


@cached_jit(nogil=True, error_model="numpy")
def _walk(
    labels: NDArray, starts: NDArray, rays: NDArray, classes: NDArray, depths: NDArray,
    thread: int, threads: int,
) -> None:  # fmt: skip
    """Amanatides and Woo's traversal, in voxels. A ray may start outside the grid, and enter it."""
    nx, ny, nz = labels.shape
    for origin in range(len(starts)):
        for ray in range(thread, len(rays), threads):
            x, step_x, next_x, gap_x = _along(starts[origin, 0], rays[ray, 0])
            y, step_y, next_y, gap_y = _along(starts[origin, 1], rays[ray, 1])
            z, step_z, next_z, gap_z = _along(starts[origin, 2], rays[ray, 2])
            while not (_past(x, step_x, nx) or _past(y, step_y, ny) or _past(z, step_z, nz)):
                if 0 <= x < nx and 0 <= y < ny and 0 <= z < nz and labels[x, y, z] != FREE:
                    classes[origin, ray] = labels[x, y, z]
                    depths[origin, ray] = min(next_x, next_y, next_z)
                    break
                if next_z <= next_x and next_z <= next_y:  # ties step z, then y
                    z, next_z = z + step_z, next_z + gap_z
                elif next_y <= next_x:
                    y, next_y = y + step_y, next_y + gap_y
                else:
                    x, next_x = x + step_x, next_x + gap_x


@numba.njit(inline="always", error_model="numpy")
def _along(start: float, direction: float) -> tuple[int, int, float, float]:
    """On one axis: the index, its step, the distance to the next face, and that between faces."""
    index, gap = np.floor(start), 1 / abs(direction)
    if direction >= 0:
        return int(index), 1, (index + 1 - start) * gap, gap
    return int(index), -1, (start - index) * gap, gap


@numba.njit(inline="always")
def _past(index: int, step: int, size: int) -> bool:
    return index >= size if step > 0 else index < 0
