"""A labelled drive as a ROS 2 bag, with one tree of frames on the scans' clock."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from ringvox.drives.bag_frames import BagFrames
from ringvox.drives.recorded import RecordedDrive, Step
from ringvox.drives.timeline import LONGEST_INTERVAL
from ringvox.drives.trajectory import FrameTree, tum_row
from ringvox.errors import ConfigError
from ringvox.geometry import moved
from ringvox.inference.labelling import label_fields
from ringvox.inference.predictor import PointLabels, VoxelLabels
from ringvox.inference.sidecars import colours_of, remarks_on
from ringvox.io.clouds.bags import CLASSES, OCCUPANCY, nanoseconds
from ringvox.io.clouds.cloud import MessageHeader, with_free_names
from ringvox.io.clouds.mcap_writer import McapWriter, Transform
from ringvox.io.files import remove_drafts, writing_to
from ringvox.io.manifest import Facts, Manifest, require_no_loss
from ringvox.options import plain
from ringvox.scans.conventions import position_fields, sensor_xyz
from ringvox.sensors import UNITS
from ringvox.structures import LabelSpace, TaskName

_TOPIC, _FRAME = "/points", "lidar"  # for scans that come from files


class BagOutput:
    """The MCAP of one drive's `sources`. It takes its place at `finish`, before `stack` closes."""

    def __init__(
        self,
        spaces: Mapping[TaskName, LabelSpace],
        sources: Sequence[Path],
        out: Path,
        job: Facts,
        overwrite: bool,
        stack: ExitStack,
    ) -> None:
        if out.exists() and sources[0].exists() and out.samefile(sources[0]):
            raise ConfigError(f"{out} is the input. Give another --out.")
        self.spaces, self.out, self._job, self._stack = spaces, out, job, stack
        self._manifest = stack.enter_context(Manifest(out.parent, out.name))
        self._earlier = self._manifest.claim(out, job, overwrite)
        self._writer: McapWriter | None = None
        self._described: set[str] = set()
        self._linked: set[str] = set()  # the frames of the transforms that were added
        self._scans, self._mounts = 0, list[Facts]()

    def __str__(self) -> str:
        return str(self.out)

    def start(self, drive: RecordedDrive) -> None:
        self._drive, self._topic = drive, drive.recording.topic or _TOPIC
        self._mounts.append(plain(drive.mount.conventions))
        self._link = self._free_link(drive)

    def needs(self, number: int) -> bool:
        return True

    def write(self, step: Step, result: PointLabels | VoxelLabels) -> None:
        writer, cloud, topic = self._writer or self._open(), step.cloud, self._topic
        stamp = max(round(step.fix.time * 1e6), 0) * 1000  # float64 has no nanoseconds
        envelope = cloud.envelope or MessageHeader(stamp, stamp, _FRAME)
        envelope = replace(envelope, frame=envelope.frame or _FRAME)  # viewers need one
        columns = dict(cloud.columns) if cloud.envelope else self._as_ros_has_them(step)
        self._place(writer, step, envelope)
        self._scans += 1
        if isinstance(result, PointLabels):
            self._describe(writer, topic, envelope, self.spaces["seg"])
            if "rgb" in columns:  # viewers colour by that name
                columns.update(with_free_names({"input_rgb": columns.pop("rgb")}, cloud))
            columns |= {
                **colours_of(self.spaces["seg"], result.labels, True),
                **label_fields(cloud, result),
            }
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

    def end(self) -> None:
        """Nothing is due after a topic."""

    def finish(self, failed: int) -> list[str]:
        require_no_loss(self.out, self._earlier, self._scans, failed)
        if self._writer:
            self._writer.finish()
            self._file.close()
            self._manifest.commit(scans=self._scans, failed=failed, mounts=self._mounts)
        return []

    def _open(self) -> McapWriter:
        remove_drafts(self.out.parent, [self.out.name])
        self._stack.enter_context(writing_to(self.out))
        draft = self._manifest.stage(self.out, None, self._job)
        self._file = self._stack.enter_context(draft.open("wb"))
        self._writer = McapWriter(self._file)
        if self._drive.recording.bags:
            self._copy_transforms(self._writer, self._drive)
        return self._writer

    def _copy_transforms(self, writer: McapWriter, drive: RecordedDrive) -> None:
        """A late viewer is only sent the last static message, so there is one."""
        frames, logged = drive.frames or BagFrames(drive.recording), drive.recording.logged
        offset = round(drive.clock_offset * 1e9)
        first = logged[drive.numbers[0]] - LONGEST_INTERVAL if drive.options.start else -np.inf
        last = logged[drive.numbers[-1]] + LONGEST_INTERVAL if drive.options.end else np.inf
        static, sent = dict[str, Transform](), set[str]()
        for topic, time, message in frames.messages(*frames.tf_topics):
            own = [
                Transform(
                    max(nanoseconds(each.header.stamp) - offset, 0),
                    each.header.frame_id,
                    each.child_frame_id,
                    tum_row(each.header.stamp, each.transform.translation, each.transform.rotation)[
                        1:
                    ],
                )
                for each in message.transforms
            ]
            if topic.endswith("tf_static"):
                static |= {each.child.lstrip("/"): each for each in own}
            elif first <= time <= last or any(t.child.lstrip("/") not in sent for t in own):
                sent.update(t.child.lstrip("/") for t in own)  # some are only sent once
                writer.transforms(topic, round(time * 1e6) * 1000, own)
        if static:
            writer.transforms(
                "/tf_static", int(logged[drive.numbers[0]] * 1e3) * 10**6, static.values()
            )

    def _describe(
        self, writer: McapWriter, topic: str, at: MessageHeader, space: LabelSpace
    ) -> None:
        if topic not in self._described:
            scale = UNITS[self._drive.mount.conventions.units] if self._drive.recording.bags else 1
            remarks = remarks_on(space, space.grid.voxel_size / scale if space.grid else None)
            writer.text(topic + CLASSES, at.logged, "\n".join(remarks))
            self._described.add(topic)

    def _free_link(self, drive: RecordedDrive) -> tuple[str, str, str] | None:
        """For poses that /tf lacks: their world, the sensor's frame, and the child of the new link.

        A frame has only one parent. So the world goes above the sensor's tree if that is rigid and
        free, and otherwise below the sensor."""
        reading, frames = drive.reading, drive.frames
        if (reading and reading.in_tf) or not (reading or drive.is_drive):
            return None
        tree = frames.tree if frames else FrameTree()
        sensor = (reading.sensor if reading and drive.in_map else frames and frames.frame) or _FRAME
        root, world = tree.ancestry(sensor)[-1], reading.world if reading else ""
        if world and tree.joins(world, sensor) and drive.in_map:
            return None
        above = root not in self._linked and not tree.moving_edges(root, sensor)
        # Poses join a frame that exists only if they are known to be in it.
        if not world or tree.joins(world, sensor) or (not above and world in tree.edges):
            world = "odom"
            while world in {*tree.frames, *self._linked, sensor}:
                world = f"ringvox_{world}"
        self._linked |= {root, world}
        return world, sensor, root if above else world

    def _place(self, writer: McapWriter, step: Step, envelope: MessageHeader) -> None:
        drive, pose = self._drive, step.fix.given
        if self._link is None or pose is None:
            return
        parent, sensor, child = self._link
        if child == parent:
            parent, pose = sensor, np.linalg.inv(pose)
        elif drive.frames:
            pose = pose @ drive.frames.tree.poses(sensor, child, np.zeros(1))[0]
        seven = [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]
        writer.transforms("/tf", envelope.logged, [Transform(envelope.stamp, parent, child, seven)])

    def _as_ros_has_them(self, step: Step) -> dict[str, np.ndarray]:
        """In metres around the sensor as float32, and without types that viewers do not know."""
        conventions = self._drive.mount.conventions
        axes = position_fields(step.cloud, conventions)
        xyz = sensor_xyz(step.cloud, conventions, step.in_map)
        others = {name: column for name, column in step.cloud.columns.items() if name not in axes}
        wide = {
            name: c.astype("f8") for name, c in others.items() if c.dtype.str[1:] in ("i8", "u8")
        }
        return dict(zip("xyz", xyz.T.astype("f4"), strict=True)) | others | wide
