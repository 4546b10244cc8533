"""The one test of a pose: placed by it, do two scans see through each other's surfaces?

A right pose leaves almost no point of one scan in space that the other's rays crossed. Unlike an
overlap, that asks nothing of what only one of them saw, so it holds for narrow sensors and partial
scans; and it favours no pose along a tunnel or across an open field.
"""

import math
from functools import cached_property

import numpy as np
import scipy  # which imports a part on its first use
from numpy.typing import NDArray

from ringvox.geometry import Pose, moved

Points = NDArray[np.float64]
"""(N, 3) in metres."""

FEWEST_POINTS = 100  # that tell anything
# Conflicts. Right poses have under 0.02 where little moves, and up to 0.1 in a town. A metre or
# three degrees of error add 0.1 to 0.3, and two places have over 0.4.
CLEAR, FITS, GROSS = 0.04, 0.12, 0.3

_MARGIN = 0.3  # of `scale`, by which a point must be nearer than all the returns around it


class View:
    """What a sensor saw in one scan, from its (N, 3) points around the sensor."""

    def __init__(self, xyz: Points) -> None:
        self.xyz = xyz = xyz[np.einsum("ij,ij->i", xyz, xyz) < 1e16]  # a damaged value may be vast
        self._cells, self._ranges = _cells_and_ranges(xyz)
        reach = np.quantile(self._ranges, 0.95) if len(xyz) else 0
        self.scale = float(np.clip(reach / 25, 0.25, 1))  # metres: 1 outdoors, less in a room

    def conflict(self, other: "View", pose: Pose) -> float:
        """The fraction of both scans' surfaces that the other saw through, if `other` was taken at
        `pose` in this one's frame. It is NaN if they have too little in common view."""
        ours = self.looks_at(moved(pose, other._probes))
        theirs = other.looks_at(moved(np.linalg.inv(pose), self._probes))
        tested, crossed = np.hstack([ours, theirs])
        if tested.sum() < max(FEWEST_POINTS, 0.7 * min(len(self._probes), len(other._probes))):
            return math.nan
        weights = np.hstack([other._weights, self._weights])
        return crossed.sum() / np.where(crossed, 1, weights)[tested].sum()

    def looks_at(self, xyz: Points) -> NDArray[np.bool_]:
        """(2, N): which of the points are in this scan's view, and which in its free space."""
        cells, ranges = _cells_and_ranges(xyz)
        seen, free = self._seen_and_free
        margin = _MARGIN * self.scale
        return np.stack([ranges < seen[cells] + margin, ranges < free[cells] - margin])

    def size_of(self, step: Pose) -> float:
        """About how far this motion shifts the surroundings, in units of `scale`."""
        angle = math.acos(np.clip((step[:3, :3].trace() - 1) / 2, -1, 1))
        return math.hypot(*step[:3, 3]) / self.scale + 15 * angle

    @cached_property
    def shows_motion(self) -> bool:
        """In a tunnel or a field it does not: shifted along its length, it still fits itself."""
        if len(self._probes) < FEWEST_POINTS:
            return False
        shift = np.eye(4)
        shift[:3, 3] = 3 * self.scale * np.linalg.eigh(np.cov(self._probes.T))[1][:, -1]
        return self.conflict(self, shift) > CLEAR / 2

    @cached_property
    def off_centre(self) -> float:
        """A score that is least if the origin is where the sensor was: points crowd around a
        sensor, and none hides behind another."""
        cells, ranges = _cells_and_ranges(self.xyz, per_degree=2)
        np.minimum.at(nearest := np.full(cells.max() + 1, np.inf), cells, ranges)
        return float(np.log(ranges + 0.1).mean() + 4 * (ranges > 1.2 * nearest[cells] + 1).mean())

    @cached_property
    def _probes(self) -> Points:
        """One point for each voxel, since points crowd near a sensor."""
        keys = np.floor(self.xyz * (2 / self.scale)) @ [1, 2**12, 2**24]
        return self.xyz[np.unique(keys, return_index=True)[1]]

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        """Of the probes. What rays only graze, like the ground, fits most wrong poses too."""
        cells, ranges = _cells_and_ranges(self._probes)
        return np.where(
            ranges < self._seen_and_free[1][cells] + 0.05 * ranges + _MARGIN * self.scale / 2,
            1,
            0.1,
        )

    @cached_property
    def _seen_and_free(self) -> tuple[NDArray, NDArray]:
        """For each square degree: how far any ray around it went, and how far all did. Both are 0
        unless there are returns above and below it."""
        nearest, window = np.full((181, 360), np.inf), (5, 3)  # two beams of the sparsest sensors
        np.minimum.at(nearest.ravel(), self._cells, self._ranges)
        hit = np.isfinite(nearest)
        free = scipy.ndimage.minimum_filter(nearest, window, mode="wrap")
        seen = scipy.ndimage.maximum_filter(np.where(hit, nearest, 0), window, mode="wrap")
        beside = hit | np.roll(hit, 1, 1) | np.roll(hit, -1, 1)
        above, below = (np.roll(beside, n, 0) | np.roll(beside, 2 * n, 0) for n in (-1, 1))
        return (seen * (above & below)).ravel(), np.where(above & below, free, 0).ravel()


def _cells_and_ranges(xyz: Points, per_degree: int = 1) -> tuple[NDArray[np.int64], NDArray]:
    x, y, z = np.ascontiguousarray(xyz.T, np.float32)
    planar, columns = np.sqrt(x * x + y * y), 360 * per_degree
    row = ((np.degrees(np.arctan2(z, planar)) + 90) * per_degree).astype(np.int64)
    column = ((np.degrees(np.arctan2(y, x)) + 180) * per_degree).astype(np.int64) % columns
    return row * columns + column, np.sqrt(planar * planar + z * z).astype(np.float64)
