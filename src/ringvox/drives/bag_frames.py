"""The frames around a bag's topic, and the poses that /tf or odometry may give them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ringvox.drives.names import Seconds
from ringvox.drives.readings import Reading
from ringvox.drives.recording import Recording
from ringvox.drives.trajectory import FrameTree, Poses, Trajectory, are_known, tum_row
from ringvox.errors import ConfigError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud

_VEHICLE = ("base_footprint", "base_link", "ego_vehicle", "ego", "vehicle", "base")
_LIDAR = re.compile(
    "^(?!.*(odom|map|init|world)).*(lidar|velo|os_sensor|os1|livox|hesai|pandar|laser)",
    re.IGNORECASE,
)
_ODOMETRY = "nav_msgs/msg/Odometry"
_POSES = [f"geometry_msgs/msg/{name}Stamped" for name in ("Pose", "PoseWithCovariance")]


class BagFrames:
    """A bag's tree of frames, and the readings of its poses. `frame` is that of the scans.

    With `body_only`, poses are those of the vehicle or the odometry's own frame, since the caller
    knows where the sensor is in that."""

    def __init__(self, recording: Recording, body_only: bool = False) -> None:
        from ringvox.io.clouds.bags import TRANSFORMS

        self.recording, self._body_only = recording, body_only
        self.tf_topics = self._topics(*TRANSFORMS)
        self.tree = FrameTree(
            (each, logged, topic.endswith("tf_static"))
            for topic, logged, message in self.messages(*self.tf_topics)
            for each in message.transforms
        )
        self.frame = max(recording.frames, key=recording.frames.__getitem__, default="")
        joined = [name for name in self.tree.frames if self.tree.joins(name, self.frame)]
        self.vehicle = _vehicle([f for f in joined if not self.tree.move_apart(f, self.frame)])

    def messages(self, *topics: str) -> Iterator[tuple[str, float, Any]]:
        return (each for bag in self.recording.bags for each in bag.decoded(topics))

    def other_frame(self, cloud: Cloud) -> str | None:
        """The frame of a message that is not in the same one as the rest."""
        named = cloud.envelope.tf_frame if cloud.envelope else self.frame
        return None if named == self.frame else named

    def tf_offset(self) -> float:
        """Seconds by which the clock of /tf is ahead of the scans', if they share no time."""
        times, edges = self.recording.seconds, [e for _, e in self.tree.edges.values() if e.moves]
        if not edges or any(are_known(edge.at(times)).any() for edge in edges):
            return 0.0
        return self._offset(edges[-1])

    def _offset(self, trajectory: Trajectory) -> float:
        scans = np.median(self.recording.seconds - self.recording.logged)
        return trajectory.ahead_of_recorder - float(scans)

    def vehicle_from(self, sensor: str, clock_offset: float) -> Pose | None:
        """The sensor's pose in the vehicle. The identity is a placeholder, and gives None."""
        if not self.vehicle or not self.tree.joins(self.vehicle, sensor):
            return None
        poses = self.tree.poses(self.vehicle, sensor, self.recording.seconds + clock_offset)
        pose = next(iter(poses[are_known(poses)]), None)
        placeholder = pose is not None and sensor != self.vehicle and np.allclose(pose, np.eye(4))
        return None if placeholder else pose

    def readings(self, topic: str | None) -> list[Reading]:
        """Those of this topic. By default of /tf, and then of the fullest topic of odometry."""
        if topic is None:
            odometry = self._topics(_ODOMETRY).most_common(1)
            return [*self._from_tf(), *(r for name, _ in odometry for r in self._from_topic(name))]
        topics = [*self.tf_topics, *self._topics(_ODOMETRY, *_POSES)]
        name = next((each for each in topics if each.strip("/") == topic.strip("/")), None)
        if name is None:
            raise ConfigError(
                f"--poses {topic} is neither a file nor a topic of poses in "
                f"{self.recording.paths[0]}. Give one of: {', '.join([*topics, 'estimate'])}."
            )
        return list(self._from_tf() if name in self.tf_topics else self._from_topic(name))

    def _from_tf(self) -> Iterator[Reading]:
        """The frame moves in one above it; or the transform points the other way; or the frame is
        a map's, and the sensor moves in that."""
        tree, frame, body = self.tree, self.frame, self.vehicle or self.frame
        if self._body_only and not self.vehicle:  # /tf need not know the sensor
            frame = body = _vehicle(tree.frames) or frame
        above = [f for f in tree.ancestry(frame)[::-1] if tree.moving_edges(f, body)]
        above = [f for f in above if body not in tree.ancestry(f)]
        movers = [f for f in tree.frames if f not in above and tree.joins(frame, f)]
        movers = [f for f in movers if tree.moving_edges(frame, f)]
        others = [f for f in movers if f in tree.edges and tree.edges[f][1].moves]
        others.sort(key=lambda name: -len(tree.edges[name][1].times))
        sensor = body if self._body_only else frame
        pairs = [(world, sensor) for world in above + others]
        if not _carried([frame]):
            pairs += [(frame, each) for each in filter(None, [_carried(movers), *others][:2])]
        for world, moved in pairs:
            reading = Reading(f"/tf ({moved} in {world})", np.zeros(0), in_map=world == frame)
            reading = replace(reading, stated=world not in others, world=world, sensor=moved)
            for edge in tree.moving_edges(world, moved)[-1:]:
                at = partial(tree.poses, world, moved)
                yield from self._clocked(replace(reading, in_tf=True), at, edge)

    def _from_topic(self, topic: str) -> Iterator[Reading]:
        rows, logged, world, child = [], [], "", ""
        for _, time, message in self.messages(topic):
            logged.append(time)
            pose: Any = getattr(message.pose, "pose", message.pose)
            rows.append(tum_row(message.header.stamp, pose.position, pose.orientation))
            world = message.header.frame_id.lstrip("/")
            child = getattr(message, "child_frame_id", "").lstrip("/")
        trajectory = Trajectory(np.array(rows).reshape(-1, 8), logged)
        tree, in_map, child = self.tree, world == self.frame, child or self.vehicle or ""
        carried = _carried([name for name in tree.frames if tree.joins(name, child)])
        sensor = (carried or child) if in_map else self.frame
        linked = tree.joins(child, sensor) and not self._body_only

        def at(times: Seconds) -> Poses:
            return trajectory.at(times) @ (
                tree.poses(child, sensor, times) if linked else np.eye(4)
            )

        world = world if linked or in_map or self._body_only else ""
        reading = Reading(topic, np.zeros(0), in_map=in_map, world=world, sensor=sensor)
        return self._clocked(reading, at, trajectory)

    def _clocked(
        self, reading: Reading, at: Callable[[Seconds], Poses], trajectory: Trajectory
    ) -> Iterator[Reading]:
        """A sensor may have a clock of its own. The recorder's shows how far off that is."""
        times, stated = self.recording.seconds, reading.stated
        if are_known(poses := at(times)).any():
            yield replace(reading, poses=poses)
            stated = False
        offset = self._offset(trajectory)
        if round(offset) and are_known(poses := at(times + offset)).any():
            source = f"{reading.source}, whose clock is {offset:+,.1f} s from the scans'"
            yield replace(reading, source=source, poses=poses, stated=stated, clock_offset=offset)

    def _topics(self, *kinds: str) -> Counter[str]:
        return sum((bag.topics(kinds) for bag in self.recording.bags), Counter[str]())


def _carried(frames: list[str]) -> str | None:
    """The frame that scans were most likely taken from."""
    return next(filter(_LIDAR.search, frames), None) or _vehicle(frames)


def _vehicle(frames: list[str]) -> str | None:
    return next((f for name in _VEHICLE for f in frames if f.rpartition("/")[2] == name), None)
