"""Poses in a ROS bag: trajectories, the tree of frames in /tf, and the poses that they offer."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy  # which imports a part on its first use
from numpy.typing import NDArray

from ringvox.datasets.drive import usual_interval
from ringvox.drives.pose_check import PoseCandidate, Poses
from ringvox.drives.recording import Recording, Seconds
from ringvox.errors import ConfigError
from ringvox.geometry import Pose, pose_matrices
from ringvox.io.clouds import Cloud

_MAX_EXTRAPOLATION = 0.2  # seconds; a recording's first scan often precedes its first pose
_MAX_POSE_GAP = 1.0  # seconds between two poses, for interpolating
_SAME_TIME = _MAX_EXTRAPOLATION / 10  # seconds from a pose at the edge of a longer gap
_MAX_STEP = 20.0  # metres between two poses, for finding the direction of travel

_VEHICLE_FRAMES = ("base_footprint", "base_link", "ego_vehicle", "ego", "vehicle", "base")
_LIDAR_FRAME = re.compile(
    "^(?!.*(odom|map|init|world)).*(lidar|velo|os_sensor|os1|livox|hesai|pandar|laser)",
    re.IGNORECASE,
)
_ODOMETRY_TYPE = "nav_msgs/msg/Odometry"
_POSE_TYPES = ("geometry_msgs/msg/PoseStamped", "geometry_msgs/msg/PoseWithCovarianceStamped")


def are_known(poses: Poses) -> NDArray[np.bool_]:
    """Return an (N,) mask of the (N, 4, 4) poses that are finite."""
    return np.isfinite(poses).all((1, 2))


def poses_from_rows(rows: NDArray[np.float64]) -> Poses:
    """Convert (N, 7) rows of x, y, z, qx, qy, qz, qw to poses. An invalid row gives NaN."""
    poses = np.full((len(rows), 4, 4), np.nan)
    valid = np.isfinite(rows).all(1) & rows[:, 3:].any(1)
    if valid.any():
        poses[valid] = pose_matrices(rows[valid, :3], np.roll(rows[valid, 3:], 1, axis=1))
    return poses


def tum_row(stamp: Any, position: Any, q: Any) -> list[float]:
    """Convert a ROS stamp, position and quaternion to seconds, x, y, z, qx, qy, qz, qw."""
    return [stamp.sec + stamp.nanosec / 1e9, position.x, position.y, position.z, q.x, q.y, q.z, q.w]


def travel_in_body_frame(poses: Poses) -> NDArray[np.float64]:
    """Sum the steps between consecutive poses, each in the moving frame, into (3,) metres.
    The sum points ahead on a vehicle that drives forwards. Jumps are left out."""
    midway = (poses[:-1, :3, :3] + poses[1:, :3, :3]) / 2
    steps = np.einsum("nji,nj->ni", midway, np.diff(poses[:, :3, 3], axis=0))
    return steps[np.linalg.norm(steps, axis=1) < _MAX_STEP].sum(0)


class Trajectory:
    """Timed poses that can be interpolated.

    Args:
        rows: (N, 8) in the TUM format: seconds, x, y, z, qx, qy, qz, qw.
        logged: The (N,) times in seconds at which a bag's recorder received the rows.
    """

    def __init__(self, rows: NDArray[np.float64], logged: Sequence[float] = ()) -> None:
        self.ahead_of_recorder = float(np.median(rows[:, 0] - logged)) if len(logged) else 0.0
        rows = rows[np.isfinite(rows).all(1) & rows[:, 4:].any(1)]
        self.times, first = np.unique(rows[:, 0], return_index=True)
        self._rows = rows[first]
        self._interval = usual_interval(np.diff(self.times)) or 0.0
        self.moves = bool((self._rows[1:, 1:] != self._rows[:1, 1:]).any())

    def at(self, times: Seconds) -> Poses:
        """Interpolate at constant velocity. A time far outside, or within a gap, gives NaN."""
        if not self.moves:
            rows = self._rows[:1, 1:] if len(self._rows) else np.full((1, 7), np.nan)
            return poses_from_rows(rows).repeat(len(times), 0)
        later = np.searchsorted(self.times, times).clip(1, len(self.times) - 1)
        before, after = self._rows[later - 1], self._rows[later]
        span = after[:, 0] - before[:, 0]
        fraction = (times - before[:, 0]) / span
        to_nearest = np.minimum(abs(fraction), abs(1 - fraction)) * span
        between = abs(fraction - 0.5) <= 0.5
        in_gap = span > max(_MAX_POSE_GAP, 3 * self._interval)
        known = between | (to_nearest <= max(_MAX_EXTRAPOLATION, self._interval))
        known &= ~in_gap | (to_nearest < _SAME_TIME)
        fraction = np.where(in_gap, fraction > 0.5, fraction)  # the nearer pose, as it is
        fraction = np.where(known, fraction, 0)[:, None]

        rotation = scipy.spatial.transform.Rotation
        start, end = rotation.from_quat(before[:, 4:]), rotation.from_quat(after[:, 4:])
        rotations = start * rotation.from_rotvec((start.inv() * end).as_rotvec() * fraction)
        positions = before[:, 1:4] + fraction * (after[:, 1:4] - before[:, 1:4])
        rows = np.hstack([positions, rotations.as_quat()])
        return poses_from_rows(np.where(known[:, None], rows, np.nan))


class _Edge(NamedTuple):
    parent: str
    trajectory: Trajectory  # of the child frame in the parent


class FrameTree:
    """A tf tree, from (TransformStamped, seconds at which it was logged, is static) triples.

    `edges` maps each child frame to its parent. Of several parents, the most published one counts.
    """

    def __init__(self, transforms: Iterable[tuple[Any, float, bool]] = ()) -> None:
        rows: dict[tuple[str, str], array] = defaultdict(lambda: array("d"))
        logged: dict[tuple[str, str], array] = defaultdict(lambda: array("d"))
        for message, time, static in transforms:
            pair = message.child_frame_id.lstrip("/"), message.header.frame_id.lstrip("/")
            if static:  # only the latest counts
                del rows[pair][:], logged[pair][:]
            pose = message.transform
            rows[pair].extend(tum_row(message.header.stamp, pose.translation, pose.rotation))
            logged[pair].append(time)
        self.edges: dict[str, _Edge] = {}
        for child, parent in sorted(rows, key=lambda pair: len(rows[pair])):
            table = np.array(rows[child, parent]).reshape(-1, 8)
            self.edges[child] = _Edge(parent, Trajectory(table, logged[child, parent]))
        self.frames = sorted({*self.edges, *(edge.parent for edge in self.edges.values())})

    def ancestry(self, frame: str) -> list[str]:
        """List a frame, its parent, and so on up to the root."""
        chain = [frame]
        while chain[-1] in self.edges and (parent := self.edges[chain[-1]].parent) not in chain:
            chain.append(parent)
        return chain

    def joins(self, first: str, second: str) -> bool:
        """Return whether two frames have the same root."""
        return self.ancestry(first)[-1] == self.ancestry(second)[-1]

    def moving_edges(self, first: str, second: str) -> list[Trajectory]:
        """List the transforms between two joined frames that change over time."""
        return [edge for branch in self._branches(first, second) for edge in branch if edge.moves]

    def move_apart(self, first: str, second: str) -> bool:
        """Return whether both frames move in their common ancestor, as under two odometries."""
        return all(any(edge.moves for edge in branch) for branch in self._branches(first, second))

    def poses(self, target: str, source: str, times: Seconds) -> Poses:
        """Look up the poses of the frame `source` in the frame `target`, which must be joined."""
        target_poses, source_poses = (
            _composed(branch, times) for branch in self._branches(target, source)
        )
        known = are_known(target_poses)
        target_poses[known] = np.linalg.inv(target_poses[known])
        return target_poses @ source_poses

    def _branches(self, first: str, second: str) -> list[list[Trajectory]]:
        """List the transforms from each of two frames up to their common ancestor."""
        chains = self.ancestry(first), self.ancestry(second)
        common = set(chains[0]) & set(chains[1])
        return [[self.edges[f].trajectory for f in chain if f not in common] for chain in chains]


def _composed(branch: list[Trajectory], times: Seconds) -> Poses:
    poses = np.tile(np.eye(4), (len(times), 1, 1))
    for edge in branch:
        poses = edge.at(times) @ poses
    return poses


class BagFrames:
    """A bag's tf tree, and the pose candidates that /tf or a topic of poses gives its scans.

    `frame` is the scans' frame id, and `vehicle` the vehicle's, if the tree has one. With
    `body_only`, poses are the vehicle's or the odometry's own, and the caller adds an extrinsic.
    """

    def __init__(self, recording: Recording, body_only: bool = False) -> None:
        from ringvox.io.clouds.bags import TRANSFORMS

        self.recording = recording
        self._body_only = body_only
        self.tf_topics = self._topics(*TRANSFORMS)
        self.tree = tree = FrameTree(
            (transform, logged, topic.endswith("tf_static"))
            for topic, logged, message in self.messages(*self.tf_topics)
            for transform in message.transforms
        )
        self.frame = max(recording.frame_ids, key=recording.frame_ids.__getitem__, default="")
        joined = [name for name in tree.frames if tree.joins(name, self.frame)]
        self.vehicle = _vehicle_frame([f for f in joined if not tree.move_apart(f, self.frame)])

    def messages(self, *topics: str) -> Iterator[tuple[str, float, Any]]:
        """Yield (topic, seconds at which it was logged, message) from all the recording's bags."""
        return (each for bag in self.recording.bags for each in bag.decoded(topics))

    def other_frame(self, cloud: Cloud) -> str | None:
        """Return a cloud's frame id if it differs from that of most scans."""
        frame = cloud.envelope.tf_frame if cloud.envelope else self.frame
        return None if frame == self.frame else frame

    def tf_clock_offset(self) -> float:
        """Return the seconds by which /tf's clock is ahead of the scans', or 0 if they overlap."""
        moving = [edge.trajectory for edge in self.tree.edges.values() if edge.trajectory.moves]
        if not moving or any(are_known(each.at(self.recording.seconds)).any() for each in moving):
            return 0.0
        return self._clock_offset(moving[-1])

    def vehicle_from(self, sensor: str, clock_offset: float) -> Pose | None:
        """Return the pose of the frame `sensor` in the vehicle's frame, if /tf has it. The
        identity between two different frames is taken for a placeholder, and gives None."""
        if not self.vehicle or not self.tree.joins(self.vehicle, sensor):
            return None
        poses = self.tree.poses(self.vehicle, sensor, self.recording.seconds + clock_offset)
        pose = next(iter(poses[are_known(poses)]), None)
        placeholder = pose is not None and sensor != self.vehicle and np.allclose(pose, np.eye(4))
        return None if placeholder else pose

    def pose_candidates(self, topic: str | None) -> list[PoseCandidate]:
        """List one topic's pose candidates; by default /tf's, then the longest odometry topic's."""
        if topic is None:
            candidates = list(self._from_tf())
            for odometry, _ in self._topics(_ODOMETRY_TYPE).most_common(1):
                candidates += self._from_topic(odometry)
            return candidates
        topics = [*self.tf_topics, *self._topics(_ODOMETRY_TYPE, *_POSE_TYPES)]
        name = next((each for each in topics if each.strip("/") == topic.strip("/")), None)
        if name is None:
            raise ConfigError(
                f"--poses {topic} is neither a file nor a topic of poses in "
                f"{self.recording.paths[0]}. Give one of: {', '.join([*topics, 'estimate'])}."
            )
        return list(self._from_tf() if name in self.tf_topics else self._from_topic(name))

    def _from_tf(self) -> Iterator[PoseCandidate]:
        """Yield the candidates in /tf: the scans' frame moves in an ancestor; or a transform was
        published the wrong way round; or the scans' frame is a map's, in which the sensor moves."""
        tree = self.tree
        frame = self.frame
        if self._body_only and not self.vehicle:  # /tf need not know the sensor
            frame = _vehicle_frame(tree.frames) or frame
        body = self.vehicle or frame
        ancestors = [
            name
            for name in reversed(tree.ancestry(frame))
            if tree.moving_edges(name, body) and body not in tree.ancestry(name)
        ]
        moving = [
            name
            for name in tree.frames
            if name not in ancestors and tree.joins(frame, name) and tree.moving_edges(frame, name)
        ]
        children = [f for f in moving if f in tree.edges and tree.edges[f].trajectory.moves]
        children.sort(key=lambda name: -len(tree.edges[name].trajectory.times))

        pairs = [(world, body if self._body_only else frame) for world in ancestors + children]
        if not _sensor_frame([frame]):  # then the scans' frame may be a map's
            pairs += [(frame, name) for name in [_sensor_frame(moving), *children[:1]] if name]
        for world, sensor in pairs:
            if edges := tree.moving_edges(world, sensor):
                candidate = PoseCandidate(
                    f"/tf ({sensor} in {world})",
                    poses=np.zeros(0),
                    declared=world not in children,
                    in_map=world == frame,
                    world=world,
                    sensor=sensor,
                    in_tf=True,
                )
                yield from self._at_scan_times(
                    candidate, partial(tree.poses, world, sensor), edges[-1]
                )

    def _from_topic(self, topic: str) -> Iterator[PoseCandidate]:
        """Yield the candidates in a topic of odometry or poses, moved to the sensor by /tf."""
        rows, logged = [], []
        world = child = ""
        for _, time, message in self.messages(topic):
            pose: Any = getattr(message.pose, "pose", message.pose)
            rows.append(tum_row(message.header.stamp, pose.position, pose.orientation))
            logged.append(time)
            world = message.header.frame_id.lstrip("/")
            child = getattr(message, "child_frame_id", "").lstrip("/")
        trajectory = Trajectory(np.array(rows).reshape(-1, 8), logged)

        tree = self.tree
        child = child or self.vehicle or ""
        in_map = world == self.frame
        sensor = self.frame
        if in_map:
            sensor = _sensor_frame([f for f in tree.frames if tree.joins(f, child)]) or child
        linked = tree.joins(child, sensor) and not self._body_only
        if not (linked or in_map or self._body_only):
            world = ""  # the sensor's place in that frame is not known

        def poses_at(times: Seconds) -> Poses:
            child_from_sensor = tree.poses(child, sensor, times) if linked else np.eye(4)
            return trajectory.at(times) @ child_from_sensor

        candidate = PoseCandidate(topic, np.zeros(0), in_map=in_map, world=world, sensor=sensor)
        return self._at_scan_times(candidate, poses_at, trajectory)

    def _at_scan_times(
        self, candidate: PoseCandidate, poses_at: Callable[[Seconds], Poses], trajectory: Trajectory
    ) -> Iterator[PoseCandidate]:
        """Yield the candidate with its poses at the scans' stamps; and again with the stamps
        shifted, if the recorder's times show that the sensor has a clock of its own."""
        poses = poses_at(self.recording.seconds)
        overlaps = are_known(poses).any()
        if overlaps:
            yield replace(candidate, poses=poses)
        offset = self._clock_offset(trajectory)
        if round(offset) and are_known(poses := poses_at(self.recording.seconds + offset)).any():
            yield replace(
                candidate,
                source=f"{candidate.source}, whose clock is {offset:+,.1f} s from the scans'",
                poses=poses,
                declared=candidate.declared and not overlaps,
                clock_offset=offset,
            )

    def _clock_offset(self, trajectory: Trajectory) -> float:
        scans_ahead_of_recorder = np.median(self.recording.seconds - self.recording.logged)
        return trajectory.ahead_of_recorder - float(scans_ahead_of_recorder)

    def _topics(self, *message_types: str) -> Counter[str]:
        """Count the messages on each topic that has one of these types."""
        return sum((bag.topics(message_types) for bag in self.recording.bags), Counter[str]())


def _sensor_frame(frames: list[str]) -> str | None:
    """Return the first frame id that is named like a LiDAR's, or else like a vehicle's."""
    return next(filter(_LIDAR_FRAME.search, frames), None) or _vehicle_frame(frames)


def _vehicle_frame(frames: list[str]) -> str | None:
    named = (f for name in _VEHICLE_FRAMES for f in frames if f.rpartition("/")[2] == name)
    return next(named, None)
