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
from ringvox.drives.names import Seconds
from ringvox.geometry import pose_matrices

Poses = NDArray[np.float64]
"""(N, 4, 4), with NaN for one that is not known."""

_OVERHANG = 0.2  # seconds; a recording's first scan often precedes its first pose
_LONGEST_SILENCE = 1.0  # seconds between two poses, for interpolating
_LONGEST_STEP = 20.0  # metres between two poses, for telling the direction of travel


class Trajectory:
    """From (N, 8) rows as TUM has them: seconds, x, y, z and a quaternion with w last.

    `logged` (N,) has the times at which a bag's recorder got them."""

    def __init__(self, rows: NDArray[np.float64], logged: Sequence[float] = ()) -> None:
        self.ahead_of_recorder = float(np.median(rows[:, 0] - logged)) if len(logged) else 0.0
        rows = rows[np.isfinite(rows).all(1) & rows[:, 4:].any(1)]
        self.times, first = np.unique(rows[:, 0], return_index=True)
        self._rows, self._interval = rows[first], usual_interval(np.diff(self.times)) or 0.0
        self.moves = bool((self._rows[1:, 1:] != self._rows[:1, 1:]).any())

    def at(self, times: Seconds) -> Poses:
        """At constant velocity between the two nearest poses, where it has some near."""
        if not self.moves:
            rows = self._rows[:1, 1:] if len(self._rows) else np.full((1, 7), np.nan)
            return poses_of(rows).repeat(len(times), 0)
        later = np.searchsorted(self.times, times).clip(1, len(self.times) - 1)
        before, after = self._rows[later - 1], self._rows[later]
        span = after[:, 0] - before[:, 0]
        share = (times - before[:, 0]) / span
        nearest = np.minimum(abs(share), abs(1 - share)) * span
        known = (abs(share - 0.5) <= 0.5) | (nearest <= max(_OVERHANG, self._interval))
        silent = span > max(_LONGEST_SILENCE, 3 * self._interval)
        known &= ~silent | (nearest < _OVERHANG / 10)
        share = np.where(known, np.where(silent, share > 0.5, share), 0)[:, None]
        rotations = scipy.spatial.transform.Rotation
        start, end = rotations.from_quat(before[:, 4:]), rotations.from_quat(after[:, 4:])
        turned = start * rotations.from_rotvec((start.inv() * end).as_rotvec() * share)
        places = before[:, 1:4] + share * (after[:, 1:4] - before[:, 1:4])
        return poses_of(np.where(known[:, None], np.hstack([places, turned.as_quat()]), np.nan))


def poses_of(rows: NDArray[np.float64]) -> Poses:
    """From (N, 7): x, y, z and a quaternion with w last."""
    poses, known = np.full((len(rows), 4, 4), np.nan), np.isfinite(rows).all(1) & rows[:, 3:].any(1)
    if known.any():
        poses[known] = pose_matrices(rows[known, :3], np.roll(rows[known, 3:], 1, axis=1))
    return poses


def are_known(poses: Poses) -> NDArray[np.bool_]:
    return np.isfinite(poses).all((1, 2))


def inverses(poses: Poses) -> Poses:
    inverse = poses.copy()
    inverse[are_known(poses)] = np.linalg.inv(poses[are_known(poses)])
    return inverse


def tum_row(stamp: Any, position: Any, rotation: Any) -> list[float]:
    """From the parts of a ROS message."""
    time, q = stamp.sec + stamp.nanosec / 1e9, rotation
    return [time, position.x, position.y, position.z, q.x, q.y, q.z, q.w]


def travel_of(poses: Poses) -> NDArray[np.float64]:
    """(3,) the sum of the steps between these poses, in metres, in the frame that they move."""
    midway = (poses[:-1, :3, :3] + poses[1:, :3, :3]) / 2
    steps = np.einsum("nji,nj->ni", midway, np.diff(poses[:, :3, 3], axis=0))
    return steps[np.linalg.norm(steps, axis=1) < _LONGEST_STEP].sum(0)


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

    def poses(self, target: str, source: str, times: Seconds) -> Poses:
        """Of the frame `source` in `target`, which it joins."""
        still = np.tile(np.eye(4), (len(times), 1, 1))
        above_target, above_source = (
            reduce(lambda lower, edge: edge.at(times) @ lower, side, still)
            for side in self._sides(target, source)
        )
        return inverses(above_target) @ above_source

    def _sides(self, first: str, second: str) -> list[list[Trajectory]]:
        """From each frame up to the ancestor that they share."""
        chains = self.ancestry(first), self.ancestry(second)
        shared = set(chains[0]) & set(chains[1])
        return [[self.edges[f][1] for f in chain if f not in shared] for chain in chains]
