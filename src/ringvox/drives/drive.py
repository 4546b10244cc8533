"""A user's recording as a `Drive`: each scan with its time and pose, and the sensor's mount."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from torch import Tensor

from ringvox.datasets.drive import Drive
from ringvox.drives.mount import Mount, find_mount
from ringvox.drives.odometry import ScanPose
from ringvox.drives.pose_check import Poses, range_image_of
from ringvox.drives.poses import PoseFinder
from ringvox.drives.recording import Recording
from ringvox.drives.sweeps import PoseStamper, StampedPose
from ringvox.drives.tf import travel_in_body_frame
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.scans.conventions import AdaptedScan, adapt_scan
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import Scan


@dataclass(frozen=True)
class DriveOptions:
    """The user's choice of a drive's poses, and of the scans to process.

    Args:
        poses: A file, a bag's topic, `estimate` or `none`. By default, whatever fits the scans.
        extrinsic: The LiDAR's pose in the IMU or vehicle that `poses` describe: x, y and z in
            metres, then roll, pitch and yaw in degrees.
        start: Leave out the scans before this many seconds from the first scan.
        end: Leave out the scans after this many seconds from the first scan.
        every: Process only every Nth scan. The others still serve for poses and sweeps.
    """

    poses: str | None = None
    extrinsic: Sequence[float] | None = None
    start: float | None = None
    end: float | None = None
    every: int | None = None

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 1:
            raise ConfigError(f"--every is {self.every}. Give 1 or more.")
        if self.extrinsic and not np.isfinite(self.extrinsic).all():
            raise ConfigError("Give --extrinsic six numbers: metres, and then degrees.")

    @property
    def pose_file(self) -> Path | None:
        """The file that `poses` names, if it names one."""
        path = Path(self.poses or "").expanduser()
        return path if path.is_file() else None


@dataclass(frozen=True)
class DriveScan:
    """One scan of a drive as its file stores it, with its time and pose."""

    number: int  # in its recording
    cloud: Cloud
    stamped: StampedPose
    map_from_sensor: Pose | None = None  # only if the cloud is stored in a map's frame

    def adapted(self, mount: Mount, sensor: Sensor) -> AdaptedScan:
        """Convert the cloud to the frame of the `sensor` that a model was trained on."""
        return adapt_scan(self.cloud, mount.conventions, sensor, self.map_from_sensor)


class RecordedDrive(Drive[int]):
    """A user's recording, with its poses found and tested and its mount worked out. A scan's key is
    its number in the recording.

    Args:
        sensor: The sensor that a model was trained on. `scan` and `poses` use its frame.
        conventions: How to read the scans.
        stated: The names of the fields of `conventions` that the user gave; the rest of the mount
            is found from the drive. None keeps all of `conventions`.

    Attributes:
        numbers: The scans between `options.start` and `options.end`.
        wanted: Every `options.every`th of `numbers`.
        is_drive: True if there are several scans, and they have poses.
        in_map: True if the scans are stored in the world frame of their poses.
        pose_source: The file or topic that gave the poses; None if they are estimated or absent.
        frames: A bag's tf tree.
        notes: Sentences that tell the user what was inferred.
    """

    def __init__(
        self,
        recording: Recording,
        sensor: Sensor,
        conventions: Conventions = Conventions(),
        stated: Collection[str] | None = (),
        options: DriveOptions = DriveOptions(),
    ) -> None:
        self.recording = recording
        self.sensor = sensor
        self.options = options
        self.numbers = _numbers_between(recording, options.start, options.end)
        self.wanted = self.numbers[:: options.every]

        finder = PoseFinder(
            recording,
            self.numbers,
            conventions,
            options.poses,
            options.pose_file,
            options.extrinsic,
        )
        is_lone_file = len(recording) == 1 and not recording.bags
        asks_for_poses = options.poses is not None or options.extrinsic
        found = finder.find() if asks_for_poses or not is_lone_file else {}
        self.pose_source = finder.source
        self.frames = finder.frames
        self.is_drive = len(recording) > 1 and bool(found)
        self.in_map = bool(finder.source and finder.source.in_map)

        stamper = PoseStamper(timed=recording.times is not None)
        default = ScanPose(np.eye(4) if len(recording) == 1 else None)
        self.stamped_poses = {
            number: stamper.add(recording.seconds[number], *found.get(number, default))
            for number in self.numbers
        }

        self.mount = Mount(conventions) if stated is None else self._find_mount(finder, stated)
        self.notes = [*recording.notes, *finder.notes]
        if self.mount.description:
            self.notes.append(self.mount.description)

    @property
    def clock_offset(self) -> float:
        """Seconds by which the clock of the bag's /tf is ahead of the scans' clock."""
        if self.pose_source and self.pose_source.in_tf:
            return self.pose_source.clock_offset
        return self.frames.tf_clock_offset() if self.frames else 0.0

    def scan_readers(
        self, numbers: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Callable[[], DriveScan]]]:
        """Yield each scan's number and a function that reads it, so that one bad scan does not end
        the iteration. `numbers` must rise, and are by default all of the drive's."""
        clouds = self.recording.clouds(self.mount.conventions.columns, numbers or self.numbers)
        return ((number, partial(self._read, number, read)) for number, read in clouds)

    def sensor_poses(self, keys: Sequence[int], in_world: bool = False) -> Poses:
        """Return the sensor's (N, 4, 4) poses in the first scan's frame, or with `in_world` in the
        frame that the poses came in. A scan without a pose has NaN."""
        stamped = (self.stamped_poses[key] for key in keys)
        poses = (each.world_pose if in_world else each.pose for each in stamped)
        return np.array([np.full((4, 4), np.nan) if pose is None else pose for pose in poses])

    def scan_path(self, key: int) -> Path:
        return self.recording.path(key)

    def scan(self, key: int) -> Scan:
        return self._adapted(key).scan

    def xyz(self, key: int) -> Tensor:
        return self.scan(key).xyz

    def count_points(self, key: int, remedy: str = "") -> int:
        return len(self.scan(key))

    def poses(self, keys: Sequence[int]) -> Poses:
        return self.sensor_poses(keys) @ self._adapted(keys[0]).sensor_from_model

    def _adapted(self, key: int) -> AdaptedScan:
        _, read = next(self.scan_readers([key]))
        return read().adapted(self.mount, self.sensor)

    def _read(self, number: int, read_cloud: Callable[[], Cloud]) -> DriveScan:
        cloud = read_cloud()
        stamped = self.stamped_poses[number]
        if self.frames and (stray := self.frames.other_frame(cloud)) is not None:
            raise DataError(
                f"{cloud.source} is in the frame '{stray}', and the others in "
                f"'{self.frames.frame}'. To label each scan alone, give --poses none."
            )
        if self.pose_source and self.in_map and stamped.world_pose is None:
            raise DataError(
                f"{cloud.source} is in a map's frame, but has no pose in "
                f"{self.pose_source.source}. Give --poses that cover its time."
            )
        return DriveScan(number, cloud, stamped, self._map_from_sensor(number))

    def _map_from_sensor(self, number: int) -> Pose | None:
        return self.stamped_poses[number].world_pose if self.in_map else None

    def _find_mount(self, finder: PoseFinder, stated: Collection[str]) -> Mount:
        """Find the mount from /tf, the ground and the travel. A lone scan without /tf keeps the
        conventions as they are."""
        conventions = finder.conventions
        vehicle_from_sensor = None
        if self.frames and not finder.bag_poses_rejected and not self.options.extrinsic:
            frame = finder.source.sensor if finder.source and self.in_map else self.frames.frame
            vehicle_from_sensor = self.frames.vehicle_from(frame, self.clock_offset)
        if not self.is_drive and vehicle_from_sensor is None:
            return Mount(conventions)
        scans = [
            range_image_of(cloud, conventions, self._map_from_sensor(number)).xyz
            for number, cloud in finder.samples.items()
        ]
        travel = np.zeros(3)
        for _, segment in groupby(self.numbers, lambda number: self.stamped_poses[number].segment):
            travel += travel_in_body_frame(self.sensor_poses(list(segment)))
        try:
            return find_mount(conventions, stated, self.sensor, scans, vehicle_from_sensor, travel)
        except ConfigError as error:
            raise ConfigError(f"{self.recording}: {error}") from None


def _numbers_between(recording: Recording, start: float | None, end: float | None) -> Sequence[int]:
    """Return the numbers of the scans from `start` to `end`, in seconds from the first scan."""
    if start is None and end is None:
        return range(len(recording))
    if recording.times is None:
        raise ConfigError(
            f"{recording} has no times. Give it a times.txt, or leave out --start and --end."
        )
    elapsed = (recording.times - recording.times[0]).round(4)
    kept = (elapsed >= (start or 0)) & (elapsed <= (np.inf if end is None else end))
    if not kept.any():
        raise ConfigError(
            f"{recording} lasts {elapsed.max():.1f} s. Give --start and --end in that."
        )
    return np.flatnonzero(kept).tolist()
