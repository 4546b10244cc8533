"""The free-space test of a relative pose: does either of two scans see through the other?

A correct pose leaves almost no point of one scan in space that the other's rays crossed. Unlike an
overlap, the test ignores what only one scan saw, so it holds for narrow sensors and partial scans;
and it favours no pose along a tunnel or across an open field.
"""

import math
from functools import cached_property
from typing import Self

import numpy as np
import scipy  # which imports a part on its first use
from numpy.typing import NDArray

from ringvox.geometry import Pose, moved

Points = NDArray[np.float64]
"""(N, 3) positions in metres."""

MIN_POINTS = 100  # for a scan to be registered or tested

# Levels of `RangeImage.violation`. Correct poses have under 0.02 where little moves, and up to 0.1
# in a town. A metre or three degrees of error add 0.1 to 0.3, and two places have over 0.4.
LOW_VIOLATION = 0.04
MAX_VIOLATION = 0.12
GROSS_VIOLATION = 0.3

_DAMAGED_RANGE = 1e8  # metres
_OUTDOOR_RANGE = 25  # metres, for 95% of the points of a scan whose `scale` is 1 m
_MIN_SCALE = 0.25  # metres
_MARGIN = 0.3  # times `scale`, by which a point in free space is nearer than the returns around it
_TYPICAL_RANGE = 15  # times `scale`; the lever arm that turns a rotation into a shift
_TRIAL_SHIFT = 3  # times `scale`
_WINDOW = (5, 3)  # degrees of elevation and azimuth: two beams of the sparsest sensors
_MIN_SHARED_VIEW = 0.7  # points that must be tested, per point of the smaller scan
_GRAZING_DEPTH = 0.05  # fraction of its range by which a grazed surface recedes within the window
_GRAZING_WEIGHT = 0.1


class RangeImage:
    """One scan's (N, 3) points in the sensor's frame, binned by square degree of direction.

    `scale` is the scene's unit of length in metres: 1 outdoors, and less in a room.
    """

    def __init__(self, xyz: Points) -> None:
        self.xyz = xyz[np.einsum("ij,ij->i", xyz, xyz) < _DAMAGED_RANGE**2]
        self._pixels, self._ranges = _pixels_and_ranges(self.xyz)
        reach = np.quantile(self._ranges, 0.95) if len(self.xyz) else 0
        self.scale = float(np.clip(reach / _OUTDOOR_RANGE, _MIN_SCALE, 1))

    def prepared(self) -> Self:
        """Compute now what every test of a pose reads, and return the image."""
        if len(self.xyz) >= MIN_POINTS:
            _ = self._weights
        return self

    def violation(self, other: "RangeImage", pose: Pose) -> float:
        """Return the fraction of both scans' surfaces that lie in the other scan's free space.

        `pose` is the other sensor's, in this scan's frame. The result is NaN if the two scans
        share too little of their view.
        """
        ours = self.visible_and_free(moved(pose, other._downsampled))
        theirs = other.visible_and_free(moved(np.linalg.inv(pose), self._downsampled))
        visible, free = np.hstack([ours, theirs])
        smaller = min(len(self._downsampled), len(other._downsampled))
        if visible.sum() < max(MIN_POINTS, _MIN_SHARED_VIEW * smaller):
            return math.nan
        weights = np.hstack([other._weights, self._weights])
        return free.sum() / np.where(free, 1, weights)[visible].sum()

    def visible_and_free(self, xyz: Points) -> NDArray[np.bool_]:
        """Return (2, N) masks of (N, 3) points in this scan's frame: the points that its rays
        reached, and the points that its rays passed through."""
        pixels, ranges = _pixels_and_ranges(xyz)
        farthest, nearest = self._range_bounds
        margin = _MARGIN * self.scale
        return np.stack([ranges < farthest[pixels] + margin, ranges < nearest[pixels] - margin])

    def motion_size(self, motion: Pose) -> float:
        """Estimate how far a (4, 4) motion shifts the surroundings, in units of `scale`."""
        angle = math.acos(np.clip((motion[:3, :3].trace() - 1) / 2, -1, 1))
        return math.hypot(*motion[:3, 3]) / self.scale + _TYPICAL_RANGE * angle

    @cached_property
    def constrains_motion(self) -> bool:
        """False for a degenerate scene, such as a tunnel or a field, whose scan still fits itself
        after a shift along its longest axis."""
        if len(self._downsampled) < MIN_POINTS:
            return False
        longest_axis = np.linalg.eigh(np.cov(self._downsampled.T))[1][:, -1]
        shift = np.eye(4)
        shift[:3, 3] = _TRIAL_SHIFT * self.scale * longest_axis
        return self.violation(self, shift) > LOW_VIOLATION / 2

    @cached_property
    def off_centre_score(self) -> float:
        """A score that is lowest if the origin is where the sensor was, since points crowd around
        a sensor and none hides behind another: mean log range + 4 x the fraction that is hidden."""
        pixels, ranges = _pixels_and_ranges(self.xyz, per_degree=2)
        nearest = np.full(pixels.max() + 1, np.inf)
        np.minimum.at(nearest, pixels, ranges)
        hidden = ranges > 1.2 * nearest[pixels] + 1  # by a fifth of the range, and a metre more
        return float(np.log(ranges + 0.1).mean() + 4 * hidden.mean())

    @cached_property
    def _downsampled(self) -> Points:
        """One point for each voxel of half of `scale`, since points crowd near a sensor."""
        keys = np.floor(self.xyz * (2 / self.scale)) @ [1, 2**12, 2**24]
        return self.xyz[np.unique(keys, return_index=True)[1]]

    @cached_property
    def _weights(self) -> NDArray[np.float64]:
        """A weight for each downsampled point. A surface that rays only graze, like the ground,
        counts for little, because it fits most wrong poses too."""
        pixels, ranges = _pixels_and_ranges(self._downsampled)
        _, nearest = self._range_bounds
        facing = ranges < nearest[pixels] + _GRAZING_DEPTH * ranges + _MARGIN * self.scale / 2
        return np.where(facing, 1, _GRAZING_WEIGHT)

    @cached_property
    def _range_bounds(self) -> tuple[NDArray, NDArray]:
        """The largest and the smallest range around each pixel of the flattened image, in metres.
        Both are 0 unless there are returns above and below the pixel."""
        image = np.full((181, 360), np.inf)
        np.minimum.at(image.ravel(), self._pixels, self._ranges)
        hit = np.isfinite(image)
        nearest = scipy.ndimage.minimum_filter(image, _WINDOW, mode="wrap")
        farthest = scipy.ndimage.maximum_filter(np.where(hit, image, 0), _WINDOW, mode="wrap")
        beside = hit | np.roll(hit, 1, 1) | np.roll(hit, -1, 1)
        above = np.roll(beside, -1, 0) | np.roll(beside, -2, 0)
        below = np.roll(beside, 1, 0) | np.roll(beside, 2, 0)
        covered = above & below
        return (farthest * covered).ravel(), np.where(covered, nearest, 0).ravel()


def _pixels_and_ranges(xyz: Points, per_degree: int = 1) -> tuple[NDArray[np.int64], NDArray]:
    """Return each point's index in a flattened elevation x azimuth image, and its range."""
    x, y, z = np.ascontiguousarray(xyz.T, np.float32)
    planar = np.sqrt(x * x + y * y)
    columns = 360 * per_degree
    row = ((np.degrees(np.arctan2(z, planar)) + 90) * per_degree).astype(np.int64)
    column = ((np.degrees(np.arctan2(y, x)) + 180) * per_degree).astype(np.int64) % columns
    return row * columns + column, np.sqrt(planar * planar + z * z).astype(np.float64)
