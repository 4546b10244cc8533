"""When and where each scan of a drive was taken, where the drive breaks, and a scan's sweeps."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.drive import choose_sweeps, merge_sweeps, sweep_step, usual_interval
from ringvox.geometry import Pose
from ringvox.scans.conventions import Adapted
from ringvox.structures import Scan

LONGEST_INTERVAL = 2.0  # seconds between scans that follow one another


@dataclass(frozen=True)
class StampedPose:
    """When and where a scan was taken."""

    time: float  # seconds
    pose: Pose | None = None  # the sensor in the frame of the drive's first scan
    given: Pose | None = None  # the same in its source's own frame
    part: int = 0  # poses of different parts do not fit together
    stretch: int = 0  # the same for scans that follow one another, and so may be sweeps
    break_cause: str = ""  # if it does not follow the scan before


class Timeline:
    """Gives each scan in turn its `StampedPose`. Unless they are `timed`, times show no gaps."""

    def __init__(self, timed: bool = True) -> None:
        self._timed, self._last = timed, StampedPose(np.nan)
        self._first_from_world: Pose | None = None

    def add(self, time: float, given: Pose | None, part: int = 0, cause: str = "") -> StampedPose:
        """`cause` says why the scan has no pose, or starts a new part."""
        last, pose = self._last, None
        if given is not None:
            if self._first_from_world is None:
                self._first_from_world = np.linalg.inv(given)
            pose, seconds = self._first_from_world @ given, (time - last.time) * self._timed
            cause = cause or f"time goes back by {-seconds:,.2f} s" * bool(seconds < 0)
            cause = cause or f"there is a gap of {seconds:,.1f} s" * bool(
                seconds > LONGEST_INTERVAL
            )
        follows = not cause and pose is not None and last.pose is not None and part == last.part
        self._last = StampedPose(time, pose, given, part, last.stretch + (not follows), cause)
        return self._last


class Sweeps:
    """The latest scans of a drive: enough for `count` sweeps, `period` seconds apart."""

    def __init__(self, count: int, period: float | None) -> None:
        self.count, self.period = count, period
        self._scans: deque[tuple[Scan, Pose, float]] = deque()  # the newest first
        self._stretch = 0

    def add(self, adapted: Adapted, fix: StampedPose) -> None:
        if fix.stretch != self._stretch:
            self._scans.clear()
        self._stretch = fix.stretch
        pose = np.eye(4) if fix.pose is None else fix.pose @ adapted.sensor_from_model
        self._scans.appendleft((adapted.scan, pose, fix.time))
        step = sweep_step(usual_interval(np.diff(self._lags())), self.period)
        while len(self._scans) > (self.count * step + 2 if self.count else 1):
            self._scans.pop()

    def merged(self, min_distance: float, whole: bool) -> Scan:
        """The newest scan with its sweeps, as training would have them."""
        chosen = choose_sweeps(lags := self._lags(), self.count, self.period)
        scans, poses, _ = zip(*(self._scans[place] for place in chosen), strict=True)
        relative = np.linalg.inv(poses[0]) @ np.array(poses)
        return merge_sweeps(scans, relative, lags[chosen].tolist(), min_distance, whole)

    def _lags(self) -> NDArray[np.float64]:
        return np.array([self._scans[0][2] - time for _, _, time in self._scans])
