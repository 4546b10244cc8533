"""The ground under a sensor, found in one scan."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.drives.view import Points

Vector = NDArray[np.float64]
"""(3,) a direction, in the sensor's frame."""

_BAND = 2.5, 20.0  # metres; nearer is the vehicle, and farther the road bends
_SAMPLED = 1000  # points, and planes through them
_THICKNESS, _CLEARANCE = 0.06, 0.4  # metres: on the ground, and clearly off it


class Ground(NamedTuple):
    up: Vector  # its normal
    height: float  # of the origin above it

    def is_under(self, xyz: Points) -> NDArray[np.bool_]:
        """(N,): which of the points stand clearly above it."""
        return xyz @ self.up + self.height > _CLEARANCE


def find_ground(xyz: Points, expected_up: Vector) -> Ground | None:
    """By RANSAC on points around the sensor: a wide, thin plane with next to nothing below it.

    Walls and ceilings are like that too. So one that does not face `expected_up` must be larger,
    and the scene must rise from it well past the sensor.
    """
    reach, rng = np.linalg.norm(xyz, axis=1), np.random.default_rng(0)
    near = xyz[(reach > _BAND[0]) & (reach < _BAND[1])]
    if len(near) < _SAMPLED:
        return None
    near = near[rng.choice(len(near), _SAMPLED, replace=False)]
    lowest = near[np.argsort(near @ expected_up)[: _SAMPLED // 10]]  # a floor may have few returns
    a, b, c = np.hstack([rng.choice(each, (3, _SAMPLED // 3)) for each in (near, near, lowest)])
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    # They point to the sensor; or if the origin is on the road, to most of the points.
    inside = np.where(abs((normals * a).sum(1, keepdims=True)) > _CLEARANCE, 0, near.mean(0))
    normals *= np.sign(((inside - a) * normals).sum(1, keepdims=True))
    heights = -(normals * a).sum(1)
    above = normals.astype("f4") @ near.T.astype("f4") + heights.astype("f4")[:, None]
    support = (np.abs(above) < _THICKNESS).mean(1) * normals.any(1)
    thin = support > (np.abs(above) < 3 * _THICKNESS).mean(1) / 2  # unlike a slice through walls
    # With the origin in it, a plane may just be the path of a beam.
    support *= thin & (heights < 5) & ((heights > _CLEARANCE / 2) | (support > 0.2))
    support *= (above < -_CLEARANCE).mean(1) < support / 3
    floors = support * (normals @ expected_up > 0.8)
    expected = floors.max() >= 0.02  # too little to measure, but then no ceiling is the ground
    best = (floors if expected else support).argmax()
    if support[best] < (0.1 if expected else 0.2):
        return None
    on_it = near[np.abs(above[best]) < _THICKNESS]
    variances, axes = np.linalg.eigh(np.cov(on_it.T))
    up = axes[:, 0] * np.sign(axes[:, 0] @ normals[best])
    if variances[1] > 1.5 if expected else variances[1] > 4 and (xyz @ up > 2).mean() > 0.002:
        return Ground(up, float(-up @ on_it.mean(0)))
    return None
