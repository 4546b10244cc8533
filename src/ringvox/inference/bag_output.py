"""A labelled drive as a ROS 2 bag."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from ringvox.datasets.own.conventions import position_fields, sensor_xyz
from ringvox.datasets.own.playback import Playback, Step
from ringvox.errors import ConfigError
from ringvox.geometry import moved
from ringvox.inference.labelling import label_fields
from ringvox.inference.predictor import PointLabels, VoxelLabels
from ringvox.inference.sidecars import colours_of, remarks_on
from ringvox.io.clouds.bags import CLASSES, OCCUPANCY, TF
from ringvox.io.clouds.cloud import Envelope, with_free_names
from ringvox.io.clouds.mcap_writer import McapWriter, is_our_bag
from ringvox.io.files import replacing
from ringvox.sensors import UNITS
from ringvox.structures import LabelSpace, TaskName

_TOPIC, _FRAME = "/points", "lidar"  # for scans that come from files


class BagOutput:
    """For one bag, or one folder's scans. It takes its place when `stack` closes without error."""

    def __init__(
        self,
        spaces: Mapping[TaskName, LabelSpace],
        source: Path,
        out: Path,
        overwrite: bool,
        stack: ExitStack,
    ) -> None:
        if out.exists() and source.exists() and out.samefile(source):
            raise ConfigError(f"{out} is the input. Give another --out.")
        if out.exists() and not is_our_bag(out):
            raise ConfigError(
                f"{out} is not a bag that ringvox wrote. Move it, or give another --out."
            )
        if out.exists() and not overwrite:
            raise ConfigError(f"{out} already exists. Give another --out, or --overwrite.")
        self.spaces, self.out, self._stack = spaces, out, stack
        self._writer: McapWriter | None = None
        self._described: set[str] = set()
        # By frame, the topic whose poses move it, and the parent that it is given.
        self._placers: dict[str, tuple[Playback, str]] = {}

    def __str__(self) -> str:
        return str(self.out)

    def start(self, playback: Playback) -> None:
        self._playback, self._topic = playback, playback.recording.topic or _TOPIC

    def expect(self, step: Step) -> None:
        """Nothing stands in a message's way."""

    def write(self, step: Step, result: PointLabels | VoxelLabels) -> None:
        writer, cloud, topic = self._writer or self._open(), step.cloud, self._topic
        stamp = max(round(step.fix.time * 1e6), 0) * 1000  # float64 has no nanoseconds
        envelope = cloud.envelope or Envelope(stamp, stamp, _FRAME)
        envelope = replace(envelope, frame=envelope.frame or _FRAME)  # viewers need one
        columns = dict(cloud.columns) if cloud.envelope else self._as_ros_has_them(step)
        self._place(writer, step, envelope)
        if isinstance(result, PointLabels):
            self._describe(writer, topic, envelope, self.spaces["seg"])
            colours = with_free_names(colours_of(self.spaces["seg"], result.labels, True), cloud)
            columns |= {**colours, **label_fields(cloud, result)}
        elif cloud.remarks and topic not in self._described:  # it keeps an earlier run's labels
            writer.text(topic + CLASSES, envelope.logged, "\n".join(cloud.remarks))
            self._described.add(topic)
        writer.cloud(topic, envelope, columns)
        if isinstance(result, VoxelLabels):
            self._describe(writer, topic + OCCUPANCY, envelope, self.spaces["occ"])
            pose = result.input_from_grid if cloud.envelope else result.sensor_from_grid
            labels = result.predicted.labels.byte().numpy()
            voxels = dict(zip("xyz", moved(pose, result.centres).T.astype("f4"), strict=True))
            voxels |= {**colours_of(self.spaces["occ"], labels, True), "label": labels}
            writer.cloud(topic + OCCUPANCY, replace(envelope, rows=1), voxels)

    def finish(self) -> list[str]:
        if self._writer:
            self._writer.finish()
        return []

    def _open(self) -> McapWriter:
        self._writer = McapWriter(self._stack.enter_context(replacing(self.out)))
        bag = self._playback.recording.bag
        for topic, logged, content in bag.transforms() if bag else ():
            self._writer.raw(topic, TF, logged, content)
        return self._writer

    def _describe(self, writer: McapWriter, topic: str, at: Envelope, space: LabelSpace) -> None:
        if topic not in self._described:
            scale = UNITS[self._playback.conventions.units] if self._playback.recording.bag else 1
            remarks = remarks_on(space, space.grid.voxel_size / scale if space.grid else None)
            writer.text(topic + CLASSES, at.logged, "\n".join(remarks))
            self._described.add(topic)

    def _place(self, writer: McapWriter, step: Step, envelope: Envelope) -> None:
        """Poses that /tf lacks go above the root of the scan's frames, since a frame has only
        one parent."""
        playback, fix = self._playback, step.fix
        known, frames = playback.known, playback.frames
        if fix.pose is None or (known and known.in_tf) or not (known or playback.is_drive):
            return
        pose, chain = fix.pose if fix.given is None else fix.given, [_FRAME]
        if frames:
            sensor = (known.sensor if known and playback.in_map else frames.frame) or _FRAME
            chain = frames.tree.ancestry(sensor)
            if (root_from_sensor := frames.tree.pose(chain[-1], sensor, fix.time)) is None:
                return
            pose = pose @ np.linalg.inv(root_from_sensor)
        if chain[-1] not in self._placers:
            self._placers[chain[-1]] = playback, self._world_name(envelope, chain)
        placer, parent = self._placers[chain[-1]]
        if placer is playback:
            writer.transform(envelope, parent, chain[-1], pose)

    def _world_name(self, envelope: Envelope, chain: list[str]) -> str:
        """Poses join a frame that exists only if they are known to be in it."""
        playback = self._playback
        known, frames, name, taken = playback.known, playback.frames, "odom", set(chain)
        if frames and playback.in_map:
            name = envelope.frame
        elif known and known.world and not known.doubtful:
            name = known.world
        else:
            taken.update(frames.tree.frames if frames else ())
            taken.update(parent for _, parent in self._placers.values())
        while name in taken:
            name = f"ringvox_{name}"
        return name

    def _as_ros_has_them(self, step: Step) -> dict[str, np.ndarray]:
        """In metres around the sensor as float32, and without types that viewers do not know."""
        conventions = self._playback.conventions
        axes = position_fields(step.cloud, conventions)
        xyz = sensor_xyz(step.cloud, conventions, step.in_map)
        others = {name: column for name, column in step.cloud.columns.items() if name not in axes}
        wide = {
            name: c.astype("f8") for name, c in others.items() if c.dtype.str[1:] in ("i8", "u8")
        }
        return dict(zip("xyz", xyz.T.astype("f4"), strict=True)) | others | wide
