"""The first hit of rays on axis-aligned solids."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.jit import cached_jit

BOX, CYLINDER, ELLIPSOID = 0, 2, 3  # each value is how many of the axes x, y, z are round


class Hits(NamedTuple):
    distance: NDArray[np.float64]  # (N,) metres
    solid: NDArray[np.int64]  # (N,) -1 for a miss


def cast(origin: NDArray, rays: NDArray, solids: NDArray, reach: float) -> Hits:
    """`rays` are (N, 3) unit vectors; `solids` are (S, 7): shape, centre and half size."""
    # In each solid's own units, it is the unit cube, cylinder or sphere.
    scales = 1 / solids[:, 4:]
    starts = (origin - solids[:, 1:4]) * scales
    return Hits(*_first_hits(starts, scales, solids[:, 0].astype(np.int64), rays, float(reach)))


@cached_jit(error_model="numpy")
def _first_hits(
    starts: NDArray, scales: NDArray, round_axes: NDArray, rays: NDArray, reach: float
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    distances, solids = np.full(len(rays), reach), np.full(len(rays), -1)
    for ray in range(len(rays)):
        for solid in range(len(starts)):
            enter, leave = 0.0, distances[ray]
            a, b, c = 0.0, 0.0, -1.0
            for axis in range(3):
                start, step = starts[solid, axis], rays[ray, axis] * scales[solid, axis]
                near, far = (-1 - start) / step, (1 - start) / step
                enter, leave = max(enter, min(near, far)), min(leave, max(near, far))
                if enter >= leave:
                    break
                if axis < round_axes[solid]:
                    a, b, c = a + step * step, b + start * step, c + start * start
            if enter < leave and a > 0:
                root = math.sqrt(max(b * b - a * c, 0.0))
                enter, leave = max(enter, (-b - root) / a), min(leave, (-b + root) / a)
            if enter < leave:
                distances[ray], solids[ray] = enter, solid
    return distances, solids
