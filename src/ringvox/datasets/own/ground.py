"""The ground under a sensor, found in one scan."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_NEAREST, _FARTHEST = 2.5, 20.0  # metres; nearer is the vehicle, and farther the road bends
_FEWEST_POINTS, _SAMPLED, _TRIED = 1000, 1500, 600  # points, points and planes
_THICKNESS, _CLEARANCE = 0.08, 0.4  # metres: on the ground, and clearly off it
_MOST_BELOW = 0.08  # of the points
_HIGHEST_MOUNT = 5.0  # metres
_USUAL_TILT = math.radians(35)


class Ground(NamedTuple):
    up: NDArray[np.float64]  # (3,) its normal, in the sensor's frame
    height: float  # of the origin above it


def find_ground(xyz: NDArray[np.float64], expected_up: NDArray[np.float64]) -> Ground | None:
    """By RANSAC on (N, 3) points around the sensor: a wide plane with next to nothing below it.

    A wall is much like that too, so one that does not face the (3,) `expected_up` must be wider.
    """
    reach = np.linalg.norm(xyz, axis=1)
    near = xyz[(reach > _NEAREST) & (reach < _FARTHEST)]
    if len(near) < _FEWEST_POINTS:
        return None
    rng = np.random.default_rng(0)
    near = rng.permutation(near)[:_SAMPLED]
    a, b, c = near[rng.integers(len(near), size=(3, _TRIED))]
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    normals *= np.sign(((near.mean(0) - a) * normals).sum(1, keepdims=True))
    heights = -(normals * a).sum(1)
    above = normals @ near.T + heights[:, None]
    support = (np.abs(above) < _THICKNESS).mean(1) * normals.any(1)
    support *= ((above < -_CLEARANCE).mean(1) < _MOST_BELOW) & (heights < _HIGHEST_MOUNT)
    as_expected = normals @ expected_up > math.cos(_USUAL_TILT)
    for shares, least_share, least_width in ((support * as_expected, 0.1, 1.2), (support, 0.2, 2)):
        if shares.max() >= least_share:
            on_it = near[np.abs(above[best := shares.argmax()]) < _THICKNESS]
            variances, axes = np.linalg.eigh(np.cov(on_it.T))
            up = axes[:, 0] * np.sign(axes[:, 0] @ normals[best])
            if variances[1] > least_width**2:
                return Ground(up, float(-up @ on_it.mean(0)))
    return None


def is_off_ground(xyz: NDArray[np.float64], ground: Ground | None) -> NDArray[np.bool_]:
    return xyz @ ground.up + ground.height > _CLEARANCE if ground else np.ones(len(xyz), bool)
