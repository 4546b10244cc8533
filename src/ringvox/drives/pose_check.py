"""Testing given poses against the scans, all along a drive."""

import math
from itertools import chain

import numpy as np

from ringvox.drives.ground import Vector
from ringvox.drives.odometry import Track
from ringvox.drives.view import CLEAR, FEWEST_POINTS, FITS, GROSS, View
from ringvox.geometry import Pose

JUMP = "its pose does not fit the scan before"

# Each scan is tested on a key scan, so that small errors add up. As `View.size_of` measures:
_NEW_KEY, _NOTICEABLE = 3.0, 0.5
_KEY_LIFE = 20  # scans, since the surroundings change even at rest


class PoseCheck:
    """The test of one series of poses, scan by scan in order. `up` is where the sky is expected.

    Poses may jump once in a while, as when odometry restarts, if they fit before and after. Any
    other misfit condemns them.
    """

    def __init__(self, up: Vector) -> None:
        self.jumps: list[int] = []  # the scans that do not follow the one before
        self._fault: tuple[int, int] | None = None
        self._up, self._usual, self._conflicts = up, CLEAR, list[float]()
        self._evidence = self._since_key = self._since_jump = 0
        self._key: tuple[int, View, Pose] | None = None
        self._last: tuple[int, View, Pose] | None = None
        self._jump: tuple[int, int] | None = None  # the latest

    def add(self, number: int, view: View, pose: Pose) -> bool:
        """Whether nothing speaks against the pose."""
        if len(view.xyz) < FEWEST_POINTS:
            return True
        key, last, self._last = self._key, self._last, (number, view, pose)
        if key is None or last is None:
            self._key = self._last
            return True
        step = np.linalg.inv(key[2]) @ pose
        conflict, size = key[1].conflict(view, step), view.size_of(step)
        since_last = np.linalg.inv(last[2]) @ pose
        # No traffic changes a view that much from one scan to the next.
        lost = conflict > GROSS and size < _NEW_KEY and last[1].conflict(view, since_last) > GROSS
        fits = conflict < self._usual or not (lost or self._refuted(key[1], view, step, conflict))
        self._conflicts.append(conflict)
        self._usual = max(CLEAR, 0.95 * self._usual)
        self._evidence += (size > _NOTICEABLE) * (1 if conflict < FITS else -1)
        self._since_key, self._since_jump = self._since_key + 1, self._since_jump + 1
        if not fits:
            sudden = lost or last is key
            sudden = sudden or self._refuted(
                last[1], view, since_last, last[1].conflict(view, since_last)
            )
            if self._jump and self._since_jump < _KEY_LIFE:
                self._fault = self._fault or (self._jump[0], number)
            elif not sudden or self._since_jump < 3:
                self._fault = self._fault or (key[0], number)
            self._jump, self._since_jump = (last[0], number), 0
            self.jumps.append(number)
        if not fits or size > _NEW_KEY or self._since_key >= _KEY_LIFE:
            self._key, self._since_key = self._last, 0
        return fits

    def misfit(self, finished: bool) -> tuple[int, int] | None:
        """The first and last scan of the first stretch that does not fit."""
        return self._fault or (self._jump if finished and self._since_jump < 2 else None)

    @property
    def confirmed(self) -> bool:
        """Whether the scans bear out a motion, and do not merely allow it."""
        return self._evidence > 0

    @property
    def mean_conflict(self) -> float:
        return float(np.nan_to_num(self._conflicts or [0], nan=FITS).mean())

    def _refuted(self, key: View, view: View, step: Pose, conflict: float) -> bool:
        """Traffic makes conflicts too, so a pose is only wrong if ICP finds another."""
        if conflict < self._usual:
            return False
        track = Track(key, self._up)
        starts = [step, step] if conflict < FITS else chain([step, step], track.shifts())
        found, least = track.search(view, starts, CLEAR / 2)
        correction = view.size_of(np.linalg.inv(step) @ found)
        if math.isnan(conflict):
            wrong = least < FITS and view.shows_motion
        else:
            wrong = conflict > min(2 * least + CLEAR, GROSS)
        if wrong and correction > _NOTICEABLE + min(view.size_of(found), view.size_of(step)) / 20:
            return True
        self._usual = min(FITS, 1.3 * conflict) if conflict < FITS else self._usual
        return False
