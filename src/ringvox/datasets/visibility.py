"""Which voxels the rays of a scan pass through."""

import numpy as np
from numpy.typing import NDArray

from ringvox.jit import cached_jit
from ringvox.structures import Grid


def mark_rays(seen: NDArray[np.bool_], grid: Grid, sensor: NDArray, ends: NDArray) -> None:
    """Set the voxels of `seen` (X, Y, Z) that lie between `sensor` (3,) and `ends` (N, 3)."""
    origin = np.array(grid.origin)
    _march(seen, (sensor - origin) / grid.voxel_size, (ends - origin) / grid.voxel_size)


@cached_jit(error_model="numpy")
def _march(seen: NDArray[np.bool_], start: NDArray, ends: NDArray) -> None:
    """In steps of one voxel along each ray's longest axis, so a grazed corner may be missed."""
    for ray in range(len(ends)):
        enter, leave, steps = 0.0, 1.0, 1.0
        for axis in range(3):
            length = ends[ray, axis] - start[axis]
            near, far = (
                (1e-6 - start[axis]) / length,
                (seen.shape[axis] - 1e-6 - start[axis]) / length,
            )
            enter, leave = max(enter, min(near, far)), min(leave, max(near, far))
            steps = max(steps, abs(length))
        if not enter < leave:
            continue
        x, y, z = ends[ray, 0] - start[0], ends[ray, 1] - start[1], ends[ray, 2] - start[2]
        for step in range(int((leave - enter) * steps) + 1):
            along = enter + step / steps
            seen[
                int(start[0] + along * x), int(start[1] + along * y), int(start[2] + along * z)
            ] = 1
