"""Following a sensor from scan to scan: where it is, where its path breaks, and its sweeps."""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.drive import choose_sweeps, merge_sweeps, sweep_step, usual_interval
from ringvox.datasets.own.conventions import Adapted
from ringvox.datasets.own.odometry import Odometry
from ringvox.geometry import Pose
from ringvox.structures import Scan

_LONGEST_INTERVAL, _MOST_INTERVALS = 2.0, 5.5  # seconds, and the sensor's usual intervals
_TOP_SPEED, _TOP_TURN = 100.0, math.pi  # a second: metres and radians
_SLACK, _TURN_SLACK = 1.5, math.radians(15)
_HARDEST_BRAKING = 10.0  # metres a second squared
_REMEMBERED = 15  # intervals


@dataclass(frozen=True)
class Fix:
    """When and where a scan was taken."""

    time: float  # seconds
    pose: Pose | None  # the sensor in the frame of the drive's first scan
    follows: bool = False  # on from the last scan that had a pose
    break_cause: str = ""  # if it does not follow, and is not the first
    world: int = 0  # poses of different worlds do not fit together
    given: Pose | None = None  # the pose in its source's own frame
    stretch: int = 0  # the same for scans that follow one another


class Tracker:
    """`up` is the (3,) direction in which the sensor is expected to have the sky."""

    def __init__(self, up: NDArray[np.float64]) -> None:
        self._odometry, self._intervals = Odometry(up), deque[float](maxlen=_REMEMBERED)
        self._last: Fix | None = None  # that has a pose
        self._step: tuple[Pose, float] | None = None  # to it from the one before, and in what time
        self._first_from_world: Pose | None = None
        self._stretch = 0

    def estimated(self, time: float, xyz: NDArray[np.float64]) -> Fix:
        """By the scan's (N, 3) points around its sensor."""
        if not self._odometry.can_place(xyz):
            return self._without_pose(time, "it has too few points to be placed")
        last, gap = self._last, self._gap(time)
        intervals = None
        if last and self._step and not gap:
            intervals = (time - last.time) / self._step[1] if self._step[1] else 1.0
        step = self._odometry.register(xyz, intervals)
        if last is None or last.pose is None:
            return self._moved_to(Fix(time, np.eye(4)))
        if step is None:
            cause = gap or "it does not overlap the scan before"
            return self._moved_to(Fix(time, np.eye(4), False, cause, last.world + 1))
        return self._moved_to(Fix(time, last.pose @ step, not gap, gap, last.world))

    def given(self, time: float, world_from_sensor: Pose | None, restarts: bool = False) -> Fix:
        """`restarts` says that the poses are known to begin anew here."""
        if world_from_sensor is None:
            return self._without_pose(time, "there is no pose for its time")
        if self._first_from_world is None:
            self._first_from_world = np.linalg.inv(world_from_sensor)
        pose, last = self._first_from_world @ world_from_sensor, self._last
        if last is None or last.pose is None:
            return self._moved_to(Fix(time, pose, given=world_from_sensor))
        gap = self._gap(time)
        jump = self._jump(np.linalg.inv(last.pose) @ pose, abs(time - last.time))
        jump = jump or "its pose is back at the start" * restarts
        cause, world = gap or jump, last.world + bool(jump)
        return self._moved_to(Fix(time, pose, not cause, cause, world, world_from_sensor))

    def _without_pose(self, time: float, cause: str) -> Fix:
        self._stretch += 2  # so that the next scan's is another again
        return Fix(time, None, False, cause, stretch=self._stretch - 1)

    def _gap(self, time: float) -> str:
        if self._last is None:
            return ""
        seconds, usual = time - self._last.time, usual_interval(self._intervals) or math.inf
        if seconds < 0:
            return f"time goes back by {-seconds:,.2f} s"
        self._intervals.append(seconds)
        gap = seconds > min(_LONGEST_INTERVAL, _MOST_INTERVALS * usual)
        return f"there is a gap of {seconds:,.1f} s" * gap

    def _jump(self, step: Pose, seconds: float) -> str:
        """If no vehicle could have made this step, after the one before."""
        distance = math.hypot(*step[:3, 3])
        angle = math.acos(np.clip((step[:3, :3].trace() - 1) / 2, -1, 1))
        surprise, possible = distance, _TOP_SPEED * seconds
        if self._step and self._step[1] > 0 and distance <= possible:
            surprise = math.dist(step[:3, 3], self._step[0][:3, 3] * seconds / self._step[1])
            possible = _HARDEST_BRAKING * seconds**2 + distance / 4  # stamps jitter
        if surprise > _SLACK + possible:
            return f"its pose jumps by {distance:,.1f} m"
        too_sharp = angle > _TURN_SLACK + _TOP_TURN * seconds
        return f"its pose jumps by {math.degrees(angle):.0f}°" * too_sharp

    def _moved_to(self, fix: Fix) -> Fix:
        last, self._last, self._step = self._last, fix, None
        if fix.follows and last and last.pose is not None and fix.pose is not None:
            self._step = np.linalg.inv(last.pose) @ fix.pose, fix.time - last.time
        self._stretch += not fix.follows
        return replace(fix, stretch=self._stretch)


class Sweeps:
    """The latest scans of a drive: enough for `count` sweeps, `period` seconds apart."""

    def __init__(self, count: int, period: float | None) -> None:
        self.count, self.period = count, period
        self._scans: deque[tuple[Scan, Pose, float]] = deque()  # the newest first
        self._stretch = 0

    def add(self, adapted: Adapted, fix: Fix) -> None:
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
