"""The poses that come with a recording: in a KITTI or TUM file, in /tf, or as odometry."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.own.recording import Recording, are_times, in_seconds
from ringvox.datasets.own.trajectory import FrameTree, Trajectory, direction_of_travel, tum_row
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose
from ringvox.io.clouds.cloud import Envelope
from ringvox.io.pose_files import as_matrices, read_rows

_VEHICLE = ("base_footprint", "base_link", "ego_vehicle", "ego", "vehicle", "base")
_LIDAR = re.compile(
    "(?!.*(odom|map|init))(lidar|velo|os_sensor|os1|livox|hesai|pandar|laser)", re.IGNORECASE
)
_ODOMETRY = "nav_msgs/msg/Odometry"
_POSES = [f"geometry_msgs/msg/{name}Stamped" for name in ("Pose", "PoseWithCovariance")]
_PATH_STEP, _PATH_POSES = 0.5, 400  # seconds, and how many tell the direction of travel
_OTHER_CLOCK = 60.0  # seconds between a sensor's clock and the poses'


@dataclass(frozen=True)
class KnownPoses:
    source: str
    at: Callable[[int, float], Pose | None]  # world_from_sensor, by a scan's number and time
    path: Sequence[Pose | None]  # some of them, in order
    in_map: bool | None = None  # whether scans are stored in the world's frame, if that is known
    world: str = ""  # a bag's name for that frame
    sensor: str = ""  # and for the one that they move
    in_tf: bool = False
    doubtful: bool = False  # they may be of something else than the sensor
    times: NDArray[np.float64] | None = None  # of the scans, if only the poses tell them


def read_pose_file(path: Path, recording: Recording, start: float) -> KnownPoses:
    """`start` is the time of its first scan."""
    rows = read_rows(path)
    if rows.shape[1] == 8:
        return _tum(path, rows, recording, start)
    if rows.shape[1] not in (12, 16):
        raise DataError(
            f"{path} has {rows.shape[1]} numbers a line. Give KITTI's 12, or TUM's 8: the time, "
            "x, y, z and a quaternion with w last."
        )
    matrices = as_matrices(recording.rows_for_scans(rows, path))
    finite = np.isfinite(matrices).all((1, 2))
    rotations = matrices[finite, :3, :3]
    if not np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3), atol=0.02):
        raise DataError(f"{path} does not hold rotations. Write each 3 x 4 pose row by row.")
    source = str(path)
    travel = direction_of_travel(list(matrices[finite]))
    places = path.with_name("calib.txt"), recording.beside("calib.txt")
    calibration = next((each for each in places if each and each.is_file()), None)
    if calibration and travel is not None and travel[2] > 0.7:  # KITTI's own are its camera's
        camera_from_lidar = read_rows(calibration, "Tr:")
        if camera_from_lidar.shape[1] != 12:
            raise DataError(f"{calibration} needs 12 numbers after `Tr:`. Unpack it again.")
        extrinsic = as_matrices(camera_from_lidar)[0]
        matrices = np.linalg.inv(extrinsic) @ matrices @ extrinsic
        source += f", moved from the camera to the LiDAR by {calibration.name}"
        recording.consulted.append(calibration)
    poses = [pose if whole else None for pose, whole in zip(matrices, finite, strict=True)]
    return KnownPoses(source, lambda number, _: poses[number], poses)


def _tum(path: Path, rows: np.ndarray, recording: Recording, start: float) -> KnownPoses:
    if not np.allclose(np.linalg.norm(rows[:, 4:], axis=1), 1, atol=0.02):
        raise DataError(
            f"{path} does not end its lines with unit quaternions, as TUM's format does."
        )
    rows[:, 0] = in_seconds(rows[:, 0])
    trajectory, times = Trajectory(rows), recording.times
    timed = recording.bag is not None or times is not None
    end = start + len(recording) if times is None else times[-1]
    numbered = len(rows) == len(recording) and (np.diff(rows[:, 0]) == 1).all()
    has_times = are_times(rows[:, 0]) and not numbered
    if timed and has_times and start <= rows[:, 0].max() and end >= rows[:, 0].min():
        sampled = _sampled(trajectory.at, trajectory)
        return KnownPoses(f"{path}, by time", lambda _, time: trajectory.at(time), sampled)
    if len(rows) != len(recording):
        cause = f"starts at {start:.1f}" if timed else "has no times.txt or stamps in its names"
        raise DataError(
            f"{path} has {len(rows):,} poses, from {rows[0, 0]:.1f} to {rows[-1, 0]:.1f} s, but "
            f"{recording} has {len(recording):,} scans, and {cause}. Give both the same clock, or "
            "give one pose for each scan."
        )
    poses = [Trajectory(row[None]).at(0) for row in rows]
    own_times = rows[:, 0] if has_times and not timed else None
    return KnownPoses(f"{path}, line by line", lambda n, _: poses[n], poses, times=own_times)


class BagFrames:
    """What a bag tells of the frames around a topic, whose `first` message is at `start`."""

    def __init__(self, recording: Recording, first: Envelope, start: float) -> None:
        from ringvox.io.clouds.bags import TRANSFORMS

        assert recording.bag is not None
        self.bag, self.first, self.start = recording.bag, first, start
        self.tf_topics = self.bag.topics(TRANSFORMS)
        self.tree = tree = FrameTree(
            (each, topic.endswith("tf_static"))
            for topic, message in self.bag.decoded(self.tf_topics)
            for each in message.transforms
        )
        self.frame = self.sensor = first.frame.lstrip("/")  # the scans', and their sensor's
        joined = [name for name in tree.frames if tree.joins(name, self.frame)]
        self.vehicle = _vehicle_among(joined)
        self.sensor = self._sensor_in_map(joined) or self.frame

    def vehicle_from_sensor(self, in_map: bool) -> Pose | None:
        """A sensor's frame that is just the vehicle's is a placeholder, and tells nothing."""
        sensor = self.sensor if in_map else self.frame
        pose = self.tree.pose(self.vehicle, sensor, self.start) if self.vehicle else None
        placeholder = pose is not None and sensor != self.vehicle and np.allclose(pose, np.eye(4))
        return None if placeholder else pose

    @property
    def surely_in_map(self) -> bool:
        return self.sensor != self.frame and self._carried([self.sensor]) is not None

    def _sensor_in_map(self, frames: list[str]) -> str | None:
        """What moves in the scans' frame, unless that is a LiDAR's or the vehicle's own."""
        tree = self.tree
        if self._carried([self.frame]):
            return None
        below = [name for name in frames if self.frame in tree.ancestry(name)]
        moving = [name for name in below if tree.moving_edges(self.frame, name)]
        moves_itself = tree.moving_edges(tree.ancestry(self.frame)[-1], self.frame)
        fullest = sorted(moving, key=lambda name: -len(tree.edges[name][1].times))
        return self._carried(moving) or (None if moves_itself else next(iter(fullest), None))

    def poses(self, topic: str | None) -> KnownPoses | None:
        """Those of this topic. By default of /tf, or else of the fullest topic of odometry."""
        if topic is None:
            odometry = [name for name, _ in self.bag.topics([_ODOMETRY]).most_common(1)]
            return self._from_tf() or next(map(self._from_topic, odometry), None)
        topics = [*self.tf_topics, *self.bag.topics([_ODOMETRY, *_POSES])]
        name = next((each for each in topics if each.strip("/") == topic.strip("/")), None)
        if name is None:
            raise ConfigError(
                f"--poses {topic} is neither a file nor a topic of poses in {self.bag.path}. "
                f"Give one of: {', '.join([*topics, 'estimate'])}."
            )
        if known := self._from_tf() if name in self.tf_topics else self._from_topic(name):
            return known
        raise ConfigError(
            f"{name} in {self.bag.path} has no poses that move the frame '{self.frame}'. "
            "Give --poses estimate."
        )

    def _from_tf(self) -> KnownPoses | None:
        tree, sensor, in_map = self.tree, self.sensor, self.sensor != self.frame
        world = self.frame if in_map else self._highest_world()
        if not (edges := tree.moving_edges(world, self.vehicle or sensor)):
            return None
        known = self._clocked(lambda time: tree.pose(world, sensor, time), edges[-1])
        source, doubtful = f"/tf, as {sensor} in {world}", in_map and not self.surely_in_map
        return replace(
            known, source=source, in_map=in_map, world=world, in_tf=True, doubtful=doubtful
        )

    def _highest_world(self) -> str:
        """A map's corrections of the odometry may start late or end early. Then it is left out."""
        tree, world, body = self.tree, self.frame, self.vehicle or self.frame
        for above in tree.ancestry(self.frame)[1:]:
            ends = [end for edge in tree.moving_edges(world, body) for end in edge.times[[0, -1]]]
            if not all(edge.covers(end) for edge in tree.moving_edges(above, body) for end in ends):
                break
            world = above
        return world

    def _from_topic(self, topic: str) -> KnownPoses | None:
        rows, world, child = [], "", ""
        for _, message in self.bag.decoded([topic]):
            pose: Any = getattr(message.pose, "pose", message.pose)
            rows.append(tum_row(message.header.stamp, pose.position, pose.orientation))
            world = message.header.frame_id.lstrip("/")
            child = getattr(message, "child_frame_id", "").lstrip("/")
        if not len((trajectory := Trajectory(np.array(rows).reshape(-1, 8))).times):
            return None
        tree, in_map, child = self.tree, world == self.frame, child or self.vehicle or ""
        carried = self._carried([name for name in tree.frames if tree.joins(name, child)])
        sensor = (carried or child) if in_map else self.frame
        linked = tree.joins(child, sensor)

        def at(time: float) -> Pose | None:
            pose, mount = (
                trajectory.at(time),
                tree.pose(child, sensor, time) if linked else np.eye(4),
            )
            return None if pose is None or mount is None else pose @ mount

        known = self._clocked(at, trajectory)
        return replace(
            known,
            source=topic,
            in_map=in_map,
            world=world,
            sensor=sensor,
            doubtful=not (linked or in_map),
        )

    def _clocked(self, at: Callable[[float], Pose | None], trajectory: Trajectory) -> KnownPoses:
        """A sensor may count from when it was switched on. Then the recorder's clock is used."""
        times, logged = trajectory.times, self.first.logged / 1e9
        away, logged_away = (max(times[0] - t, t - times[-1]) for t in (self.start, logged))
        offset = logged - self.start if away > _OTHER_CLOCK > logged_away else 0.0
        return KnownPoses("", lambda _, time: at(time + offset), _sampled(at, trajectory))

    def _carried(self, frames: list[str]) -> str | None:
        """The frame that scans were most likely taken from."""
        return next(filter(_LIDAR.search, frames), None) or _vehicle_among(frames)


def _vehicle_among(frames: list[str]) -> str | None:
    return next((f for name in _VEHICLE for f in frames if f.rpartition("/")[2] == name), None)


def _sampled(at: Callable[[float], Pose | None], trajectory: Trajectory) -> list[Pose | None]:
    start, end = trajectory.times[[0, -1]]
    return [
        at(time)
        for time in np.linspace(start, end, 2 + min(int((end - start) / _PATH_STEP), _PATH_POSES))
    ]
