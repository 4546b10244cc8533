"""Poses in time, and a tree of frames that are joined by them, as in ROS's /tf."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import scipy  # which imports a part on its first use
from numpy.typing import NDArray

from ringvox.datasets.drive import usual_interval
from ringvox.geometry import Pose

_OVERHANG = 0.2  # seconds; a recording's first scan often precedes its first pose
_LONGEST_SILENCE = 1.0  # seconds between two poses, for interpolating
_LONGEST_STEP = 20.0  # metres between two poses, for telling the direction of travel
_LEAST_TRAVEL = 1.0  # metres
_CLOCK_SAMPLES = 5  # poses, since one stamp may be unset


class Trajectory:
    """From (N, 8) rows as TUM has them: seconds, x, y, z and a quaternion with w last.

    `logged` (N,) has the times at which a bag's recorder got them."""

    def __init__(self, rows: NDArray[np.float64], logged: Sequence[float] = ()) -> None:
        self._logged, self._stamps = np.array(logged), rows[:, 0].copy()
        rows = rows[np.isfinite(rows).all(1) & rows[:, 4:].any(1)]
        self.times, first = np.unique(rows[:, 0], return_index=True)
        self._rows, self._interval = rows[first], usual_interval(np.diff(self.times)) or 0.0
        self.moves = bool((self._rows[1:, 1:] != self._rows[:1, 1:]).any())

    def time_when(self, logged: float) -> float:
        """What its clock said at this time of the recorder's."""
        near = np.argsort(np.abs(self._logged - logged))[:_CLOCK_SAMPLES]
        return logged + float(np.median(self._stamps[near] - self._logged[near]))

    def covers(self, time: float) -> bool:
        if not self.moves:
            return len(self.times) > 0
        overhang = max(_OVERHANG, self._interval)
        return self.times[0] - overhang <= time <= self.times[-1] + overhang

    def at(self, time: float) -> Pose | None:
        """At constant velocity between the two nearest poses. None where it has none near."""
        if not self.covers(time):
            return None
        later = np.clip(np.searchsorted(self.times, time), 1, len(self.times) - 1) * self.moves
        before, after = self._rows[[max(later - 1, 0), later]]
        share = (time - before[0]) / (after[0] - before[0]) if self.moves else 0.0
        if after[0] - before[0] > max(_LONGEST_SILENCE, 3 * self._interval):
            if min(abs(time - before[0]), abs(time - after[0])) > _OVERHANG / 10:
                return None
            share = float(share > 0.5)
        start, end = scipy.spatial.transform.Rotation.from_quat([before[4:], after[4:]])
        pose = np.eye(4)
        pose[:3, :3] = (start * (start.inv() * end) ** share).as_matrix()
        pose[:3, 3] = before[1:4] + share * (after[1:4] - before[1:4])
        return pose


def tum_row(stamp: Any, position: Any, rotation: Any) -> list[float]:
    """From the parts of a ROS message."""
    time, q = stamp.sec + stamp.nanosec / 1e9, rotation
    return [time, position.x, position.y, position.z, q.x, q.y, q.z, q.w]


class FrameTree:
    """From geometry_msgs/TransformStamped messages, each with when it was logged and whether it is
    static."""

    def __init__(self, transforms: Iterable[tuple[Any, float, bool]] = ()) -> None:
        rows: dict[tuple[str, str], array] = defaultdict(lambda: array("d"))
        logged: dict[tuple[str, str], array] = defaultdict(lambda: array("d"))
        for each, time, static in transforms:
            edge = each.child_frame_id.lstrip("/"), each.header.frame_id.lstrip("/")
            if static:
                del rows[edge][:], logged[edge][:]
            pose = each.transform
            rows[edge].extend(tum_row(each.header.stamp, pose.translation, pose.rotation))
            logged[edge].append(time)
        self.edges = {
            child: (parent, Trajectory(np.array(own).reshape(-1, 8), logged[child, parent]))
            for (child, parent), own in sorted(rows.items(), key=lambda item: len(item[1]))
        }
        self.frames = sorted({*self.edges, *(parent for parent, _ in self.edges.values())})

    def ancestry(self, frame: str) -> list[str]:
        """The frame, its parent, and so on."""
        chain = [frame]
        while chain[-1] in self.edges and (parent := self.edges[chain[-1]][0]) not in chain:
            chain.append(parent)
        return chain

    def joins(self, first: str, second: str) -> bool:
        return self.ancestry(first)[-1] == self.ancestry(second)[-1]

    def moving_edges(self, first: str, second: str) -> list[Trajectory]:
        """Of those between two frames that it joins."""
        return [edge for side in self._sides(first, second) for edge in side if edge.moves]

    def move_apart(self, first: str, second: str) -> bool:
        """Whether each moves by itself in the ancestor that they share, as by two odometries."""
        return all(any(edge.moves for edge in side) for side in self._sides(first, second))

    def pose(self, target: str, source: str, time: float) -> Pose | None:
        """Of the frame `source` in `target`, which it joins."""
        ends = []
        for side in self._sides(target, source):
            poses = [pose for edge in side if (pose := edge.at(time)) is not None]
            if len(poses) < len(side):
                return None
            ends.append(reduce(lambda lower, upper: upper @ lower, poses, np.eye(4)))
        return np.linalg.inv(ends[0]) @ ends[1]

    def _sides(self, first: str, second: str) -> list[list[Trajectory]]:
        """From each frame up to the ancestor that they share."""
        chains = self.ancestry(first), self.ancestry(second)
        shared = set(chains[0]) & set(chains[1])
        return [[self.edges[f][1] for f in chain if f not in shared] for chain in chains]


def direction_of_travel(path: Sequence[Pose | None]) -> NDArray[np.float64] | None:
    """(3,) a unit vector in the frame of the thing that has these poses, if it moves."""
    poses = np.array([pose for pose in path if pose is not None]).reshape(-1, 4, 4)
    steps = np.einsum("nji,nj->ni", poses[:-1, :3, :3], np.diff(poses[:, :3, 3], axis=0))
    total = steps[np.linalg.norm(steps, axis=1) < _LONGEST_STEP].sum(0)
    return total / length if (length := np.linalg.norm(total)) >= _LEAST_TRAVEL else None
