"""Splits a drive into segments of consecutive scans, and keeps a scan's predecessors as sweeps."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.drive import choose_sweeps, merge_sweeps, sweep_step, usual_interval
from ringvox.geometry import Pose
from ringvox.scans.conventions import AdaptedScan
from ringvox.structures import Scan

MAX_SCAN_INTERVAL = 2.0  # seconds between two scans of one segment


@dataclass(frozen=True)
class StampedPose:
    """The time and the sensor's (4, 4) pose of one scan, and its place in the drive."""

    time: float  # seconds
    pose: Pose | None = None  # in the frame of the drive's first scan that has a pose
    world_pose: Pose | None = None  # in the frame that the poses came in, such as `odom`
    part: int = 0  # poses of different parts share no frame, as after odometry restarts
    segment: int = 0  # equal for consecutive scans, which may be each other's sweeps
    break_cause: str = ""  # why the scan has no pose, or starts a new segment


class PoseStamper:
    """Makes each scan's `StampedPose` in turn, and starts a new segment wherever the drive breaks.

    If the times are only assumed, pass `timed=False`, and a gap in them breaks nothing.
    """

    def __init__(self, timed: bool = True) -> None:
        self._timed = timed
        self._last = StampedPose(np.nan)
        self._first_from_world: Pose | None = None

    def add(
        self, time: float, world_pose: Pose | None, part: int = 0, cause: str = ""
    ) -> StampedPose:
        """Stamp the next scan. `cause` says why it has no pose, or starts a new part."""
        last = self._last
        pose = None
        if world_pose is not None:
            if self._first_from_world is None:
                self._first_from_world = np.linalg.inv(world_pose)
            pose = self._first_from_world @ world_pose
            if self._timed and not cause:
                cause = _time_break(time - last.time)
        follows = not cause and pose is not None and last.pose is not None and part == last.part
        segment = last.segment if follows else last.segment + 1
        self._last = StampedPose(time, pose, world_pose, part, segment, cause)
        return self._last


def _time_break(seconds: float) -> str:
    """Say why an interval between two scans breaks a drive, or return "" if it does not."""
    if seconds < 0:
        return f"time goes back by {-seconds:,.2f} s"
    if seconds > MAX_SCAN_INTERVAL:
        return f"there is a gap of {seconds:,.1f} s"
    return ""


class _Sweep(NamedTuple):
    scan: Scan
    pose: Pose  # from the scan's frame, which is the model's, to the drive's
    time: float


class SweepBuffer:
    """The latest scans of a segment: enough for `count` sweeps that are `period` seconds apart.
    With no period, the sweeps are the `count` latest scans."""

    def __init__(self, count: int, period: float | None) -> None:
        self.count = count
        self.period = period
        self._sweeps: deque[_Sweep] = deque()  # the newest first
        self._segment = 0

    def add(self, adapted: AdaptedScan, stamped: StampedPose) -> None:
        """Add the newest scan, and drop the scans that can no longer be sweeps."""
        if stamped.segment != self._segment or not self.count:
            self._sweeps.clear()
        self._segment = stamped.segment
        pose = np.eye(4) if stamped.pose is None else stamped.pose @ adapted.sensor_from_model
        self._sweeps.appendleft(_Sweep(adapted.scan, pose, stamped.time))
        if self.count:
            step = sweep_step(usual_interval(np.diff(self._lags())), self.period)
            while len(self._sweeps) > self.count * step + 2:
                self._sweeps.pop()

    def merged(self, min_distance: float, whole: bool) -> Scan:
        """Return the newest scan with its sweeps, merged by `merge_sweeps` as in training."""
        lags = self._lags()
        chosen = choose_sweeps(lags, self.count, self.period)
        scans, poses, _ = zip(*(self._sweeps[index] for index in chosen), strict=True)
        relative = np.linalg.inv(poses[0]) @ np.array(poses)
        return merge_sweeps(scans, relative, lags[chosen].tolist(), min_distance, whole)

    def _lags(self) -> NDArray[np.float64]:
        return np.array([self._sweeps[0].time - sweep.time for sweep in self._sweeps])
