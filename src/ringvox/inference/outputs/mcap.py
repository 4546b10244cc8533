"""A labelled drive as a ROS 2 bag, with one /tf tree on the scans' clock."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ringvox.drives.drive import DriveScan, RecordedDrive
from ringvox.drives.sweeps import MAX_SCAN_INTERVAL
from ringvox.drives.tf import BagFrames, FrameTree, tum_row
from ringvox.errors import ConfigError
from ringvox.geometry import moved
from ringvox.inference.outputs import colour_fields, header_comments, label_fields
from ringvox.inference.results import PointLabels, VoxelLabels
from ringvox.io.clouds.bags import CLASSES, OCCUPANCY, nanoseconds
from ringvox.io.clouds.cloud import MessageHeader, with_free_names
from ringvox.io.clouds.mcap_writer import McapWriter, Transform
from ringvox.io.files import remove_temporaries, writing_to
from ringvox.io.manifest import Facts, Manifest, require_no_loss
from ringvox.options import plain
from ringvox.scans.conventions import position_fields, sensor_xyz
from ringvox.sensors import UNITS
from ringvox.structures import LabelSpace
from ringvox.task_names import TaskName

# The topic and the frame of scans that come from files.
_TOPIC = "/points"
_FRAME = "lidar"


class _PoseLink(NamedTuple):
    """The frames of a transform that is added to /tf, for poses that it lacks."""

    world: str  # the poses' frame
    sensor: str
    child: str  # the root of the sensor's tree; or `world`, which then hangs below the sensor


class McapOutput:
    """Writes one drive's labelled scans to an MCAP file. Its methods are those of `FolderOutput`.

    Args:
        spaces: The model's label space for each task.
        sources: The drive's files or bags.
        out: The MCAP. It is a temporary file until `finish`.
        job: The checkpoint's digest, the inputs and the options, as the manifest records them.
        overwrite: Replace an MCAP that another job wrote, if it is unedited.
        stack: Closing it closes the temporary file, and removes it if it is unfinished.
    """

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
        self.paths = [out]
        self._spaces = spaces
        self._out = out
        self._job = job
        self._stack = stack
        self._manifest = stack.enter_context(Manifest(out.parent, out.name))
        self._earlier_facts = self._manifest.claim(out, job, overwrite)
        self._writer: McapWriter | None = None
        self._described: set[str] = set()  # the topics whose classes have been written
        self._linked: set[str] = set()  # the frames of the transforms that were added
        self._scans = 0
        self._mounts: list[Facts] = []

    def start(self, drive: RecordedDrive) -> None:
        """Begin the scans of one topic, or of the files."""
        self._drive = drive
        self._topic = drive.recording.topic or _TOPIC
        self._mounts.append(plain(drive.mount.conventions))
        self._link = self._choose_link(drive)

    def needs(self, number: int) -> bool:
        """Return True for every scan, since an MCAP is always written whole."""
        return True

    def write(self, scan: DriveScan, result: PointLabels | VoxelLabels) -> None:
        """Write a scan's messages: its pose, its cloud with any labels, and any voxels."""
        writer = self._writer or self._open()
        cloud, topic = scan.cloud, self._topic
        stamp = _to_nanoseconds(max(scan.stamped.time, 0))
        header = cloud.envelope or MessageHeader(stamp, stamp, _FRAME)
        header = replace(header, frame=header.frame or _FRAME)  # viewers need one
        columns = dict(cloud.columns) if cloud.envelope else self._ros_columns(scan)
        self._write_pose(writer, scan, header)
        self._scans += 1
        if isinstance(result, PointLabels):
            self._write_classes(writer, topic, header, self._spaces["seg"])
            if "rgb" in columns:  # viewers colour by that name, so the classes' colours get it
                columns.update(with_free_names({"input_rgb": columns.pop("rgb")}, cloud))
            columns.update(colour_fields(self._spaces["seg"], result.labels, packed=True))
            columns.update(label_fields(cloud, result))
        elif cloud.remarks and topic not in self._described:  # it keeps an earlier run's labels
            writer.text(topic + CLASSES, header.logged, "\n".join(cloud.remarks))
            self._described.add(topic)
        writer.cloud(topic, header, columns)
        if isinstance(result, VoxelLabels):
            self._write_classes(writer, topic + OCCUPANCY, header, self._spaces["occ"])
            pose = result.input_from_grid if cloud.envelope else result.sensor_from_grid
            labels = result.predicted.labels.byte().numpy()
            voxels = dict(zip("xyz", moved(pose, result.centres).T.astype("f4"), strict=True))
            voxels |= {**colour_fields(self._spaces["occ"], labels, packed=True), "label": labels}
            writer.cloud(topic + OCCUPANCY, replace(header, rows=1), voxels)

    def end(self) -> None:
        """End a topic, which needs no work in an MCAP."""

    def finish(self, failed: int) -> list[str]:
        """Move the MCAP into place, unless `failed` scans leave it shorter than an earlier one."""
        require_no_loss(self._out, self._earlier_facts, self._scans, failed)
        if self._writer:
            self._writer.finish()
            self._file.close()
            self._manifest.commit(scans=self._scans, failed=failed, mounts=self._mounts)
        return []

    def _open(self) -> McapWriter:
        """Start the temporary file, with the input's transforms if the input is a bag."""
        remove_temporaries(self._out.parent, [self._out.name])
        self._stack.enter_context(writing_to(self._out))
        temporary = self._manifest.stage(self._out, None, self._job)
        self._file = self._stack.enter_context(temporary.open("wb"))
        self._writer = McapWriter(self._file)
        if self._drive.recording.bags:
            _copy_transforms(self._writer, self._drive)
        return self._writer

    def _write_classes(
        self, writer: McapWriter, topic: str, header: MessageHeader, space: LabelSpace
    ) -> None:
        """Write a topic's class table and any voxel size, before its first message only."""
        if topic in self._described:
            return
        scale = UNITS[self._drive.mount.conventions.units] if self._drive.recording.bags else 1
        lines = header_comments(space, space.grid.voxel_size / scale if space.grid else None)
        writer.text(topic + CLASSES, header.logged, "\n".join(lines))
        self._described.add(topic)

    def _choose_link(self, drive: RecordedDrive) -> _PoseLink | None:
        """Choose where a drive's poses join the /tf tree; None if it has them, or there are none.

        A frame has only one parent. So the poses' frame goes above the sensor's tree if that tree
        is rigid and not yet linked, and otherwise below the sensor.
        """
        source, frames = drive.pose_source, drive.frames
        if (source and source.in_tf) or not (source or drive.is_drive):
            return None
        tree = frames.tree if frames else FrameTree()
        if source and drive.in_map:
            sensor = source.sensor or _FRAME
        else:
            sensor = frames.frame if frames and frames.frame else _FRAME
        root = tree.ancestry(sensor)[-1]
        world = source.world if source else ""
        if world and tree.joins(world, sensor) and drive.in_map:
            return None
        above = root not in self._linked and not tree.moving_edges(root, sensor)
        # Poses join a frame that exists only if they are known to be in it.
        if not world or tree.joins(world, sensor) or (not above and world in tree.edges):
            world = "odom"
            while world in {*tree.frames, *self._linked, sensor}:
                world = f"ringvox_{world}"
        self._linked |= {root, world}
        return _PoseLink(world, sensor, root if above else world)

    def _write_pose(self, writer: McapWriter, scan: DriveScan, header: MessageHeader) -> None:
        """Add a scan's pose to /tf, if it has one that /tf lacks."""
        link, pose = self._link, scan.stamped.world_pose
        if link is None or pose is None:
            return
        parent = link.world
        if link.child == link.world:
            parent = link.sensor
            pose = np.linalg.inv(pose)
        elif self._drive.frames:
            pose = pose @ self._drive.frames.tree.poses(link.sensor, link.child, np.zeros(1))[0]
        values = [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_quat()]
        transform = Transform(header.stamp, parent, link.child, values)
        writer.transforms("/tf", header.logged, [transform])

    def _ros_columns(self, scan: DriveScan) -> dict[str, np.ndarray]:
        """Convert a file's columns for a PointCloud2, which has no 64-bit integers.

        x, y and z become float32 metres in the sensor's frame.
        """
        conventions = self._drive.mount.conventions
        axes = position_fields(scan.cloud, conventions)
        xyz = sensor_xyz(scan.cloud, conventions, scan.map_from_sensor)
        columns = dict(zip("xyz", xyz.T.astype("f4"), strict=True))
        for name, column in scan.cloud.columns.items():
            if name not in axes:
                too_wide = column.dtype.str[1:] in ("i8", "u8")
                columns[name] = column.astype("f8") if too_wide else column
        return columns


def _copy_transforms(writer: McapWriter, drive: RecordedDrive) -> None:
    """Copy a bag's /tf and /tf_static over the drive's time span, on the scans' clock.

    The static transforms become one message, since a viewer that joins late gets only the last.
    """
    frames = drive.frames or BagFrames(drive.recording)
    logged = drive.recording.logged
    offset = round(drive.clock_offset * 1e9)
    first = logged[drive.numbers[0]] - MAX_SCAN_INTERVAL if drive.options.start else -np.inf
    last = logged[drive.numbers[-1]] + MAX_SCAN_INTERVAL if drive.options.end else np.inf
    static: dict[str, Transform] = {}
    sent: set[str] = set()
    for topic, time, message in frames.messages(*frames.tf_topics):
        transforms = [_shifted_transform(each, offset) for each in message.transforms]
        by_child = {each.child.lstrip("/"): each for each in transforms}
        if topic.endswith("tf_static"):
            static |= by_child
        elif first <= time <= last or not sent.issuperset(by_child):  # some are sent only once
            sent.update(by_child)
            writer.transforms(topic, _to_nanoseconds(time), transforms)
    if static:
        start = int(logged[drive.numbers[0]] * 1e3) * 10**6  # rounded down, to precede the scans
        writer.transforms("/tf_static", start, static.values())


def _shifted_transform(message: Any, offset: int) -> Transform:
    """Convert a TransformStamped message, and take `offset` nanoseconds from its stamp."""
    stamp, motion = message.header.stamp, message.transform
    values = tum_row(stamp, motion.translation, motion.rotation)[1:]
    shifted = max(nanoseconds(stamp) - offset, 0)
    return Transform(shifted, message.header.frame_id, message.child_frame_id, values)


def _to_nanoseconds(seconds: float) -> int:
    """Convert a time by way of microseconds, which is all that a float64 Unix time resolves."""
    return round(seconds * 1e6) * 1000
