"""The frames around a bag's topic, and the poses that /tf or odometry gives them."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ringvox.datasets.own.known_poses import KnownPoses, sampled_path
from ringvox.datasets.own.recording import Recording
from ringvox.datasets.own.trajectory import FrameTree, Trajectory, tum_row
from ringvox.errors import ConfigError
from ringvox.geometry import Pose
from ringvox.io.clouds.cloud import Envelope

_VEHICLE = ("base_footprint", "base_link", "ego_vehicle", "ego", "vehicle", "base")
_LIDAR = re.compile(
    "^(?!.*(odom|map|init|world)).*(lidar|velo|os_sensor|os1|livox|hesai|pandar|laser)",
    re.IGNORECASE,
)
_ODOMETRY = "nav_msgs/msg/Odometry"
_POSES = [f"geometry_msgs/msg/{name}Stamped" for name in ("Pose", "PoseWithCovariance")]
_OTHER_CLOCK = 10.0  # seconds; more than any delay, and less than GPS time is ahead of UTC
_NEAR_POSES = 60.0  # seconds by which they may start after the scans


class BagFrames:
    """What a bag tells of the frames around a topic, of which an `early` message is at `start`."""

    def __init__(self, recording: Recording, early: Envelope, start: float) -> None:
        from ringvox.io.clouds.bags import TRANSFORMS

        assert recording.bag is not None
        self.bag, self.early, self.start = recording.bag, early, start
        self.tf_topics = self.bag.topics(TRANSFORMS)
        self.tree = tree = FrameTree(
            (each, logged, topic.endswith("tf_static"))
            for topic, logged, message in self.bag.decoded(self.tf_topics)
            for each in message.transforms
        )
        self.frame = early.tf_frame  # the scans'
        joined = [name for name in tree.frames if tree.joins(name, self.frame)]
        self.vehicle = _vehicle_among([f for f in joined if not tree.move_apart(f, self.frame)])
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

    def says_in_map(self) -> bool:
        """Whether /tf or odometry shows that the scans are in a map's frame."""
        return self.surely_in_map or bool(
            (own := self.poses(None)) and own.in_map and not own.doubtful
        )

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
        source, doubtful = f"/tf ({sensor} in {world})", in_map and not self.surely_in_map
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
        rows, logged, world, child = [], [], "", ""
        for _, time, message in self.bag.decoded([topic]):
            logged.append(time)
            pose: Any = getattr(message.pose, "pose", message.pose)
            rows.append(tum_row(message.header.stamp, pose.position, pose.orientation))
            world = message.header.frame_id.lstrip("/")
            child = getattr(message, "child_frame_id", "").lstrip("/")
        if not len((trajectory := Trajectory(np.array(rows).reshape(-1, 8), logged)).times):
            return None
        tree, in_map, child = self.tree, world == self.frame, child or self.vehicle or ""
        carried = self._carried([name for name in tree.frames if tree.joins(name, child)])
        sensor = (carried or child) if in_map else self.frame
        linked = tree.joins(child, sensor)

        def at(time: float) -> Pose | None:
            pose = trajectory.at(time)
            mount = tree.pose(child, sensor, time) if linked else np.eye(4)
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
        """A sensor may have a clock of its own. The recorder's shows how far off that is."""
        start, (first, last) = self.start, trajectory.times[[0, -1]]
        theirs = trajectory.time_when(self.early.logged / 1e9)
        # Poses that were written into the bag before or after all its scans tell nothing.
        late = 1.0 if first - _NEAR_POSES < start < last else _NEAR_POSES
        differs = first - late < theirs < last and abs(theirs - start) > _OTHER_CLOCK
        offset = theirs - start if differs else 0.0
        path = sampled_path(at, trajectory)
        return KnownPoses("", lambda _, time: at(time + offset), path, clock_offset=offset)

    def _carried(self, frames: list[str]) -> str | None:
        """The frame that scans were most likely taken from."""
        return next(filter(_LIDAR.search, frames), None) or _vehicle_among(frames)


def _vehicle_among(frames: list[str]) -> str | None:
    return next((f for name in _VEHICLE for f in frames if f.rpartition("/")[2] == name), None)
