"""A recording as a drive: each scan with its time and pose, and how its sensor is mounted."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import scipy  # which imports a part on its first use
from torch import Tensor
from tqdm import tqdm

from ringvox.datasets.drive import Drive
from ringvox.drives.bag_frames import BagFrames
from ringvox.drives.mount import Mount, find_mount
from ringvox.drives.odometry import Odometry
from ringvox.drives.pose_check import JUMP
from ringvox.drives.pose_choice import choose, view_of, with_storage
from ringvox.drives.readings import Reading, file_readings
from ringvox.drives.recording import Recording
from ringvox.drives.timeline import StampedPose, Timeline
from ringvox.drives.trajectory import Poses, travel_of
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.io.pose_files import MAP_POSES, POSES
from ringvox.scans.conventions import AXES, Adapted, adapt
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import Scan

ESTIMATE, NONE = "estimate", "none"

_FIRST_SCANS = 5  # of which two must fit each other, for files to be a drive

Placed = dict[int, tuple[Pose | None, int, str]]
"""By a scan's number, as `Timeline.add` takes them: its pose, its part, and why it breaks."""


@dataclass(frozen=True)
class DriveOptions:
    """The user's choice of a drive's poses, and of the scans that are taken."""

    poses: str | None = None  # a file, a topic, `estimate` or `none`
    extrinsic: Sequence[float] | None = None  # x, y, z, roll, pitch and yaw in what the poses move
    start: float | None = None  # seconds from the first scan
    end: float | None = None
    every: int | None = None

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 1:
            raise ConfigError(f"--every is {self.every}. Give 1 or more.")
        if self.extrinsic and not np.isfinite(self.extrinsic).all():
            raise ConfigError("Give --extrinsic six numbers: metres, and then degrees.")

    @property
    def pose_file(self) -> Path | None:
        return path if (path := Path(self.poses or "").expanduser()).is_file() else None


@dataclass(frozen=True)
class Step:
    """One scan of a drive, with when and where it was taken."""

    number: int  # in its recording
    cloud: Cloud
    fix: StampedPose
    in_map: Pose | None = None  # as `adapt` takes it

    def adapted(self, mount: Mount, sensor: Sensor) -> Adapted:
        return adapt(self.cloud, mount.conventions, sensor, self.in_map)


class RecordedDrive(Drive[int]):
    """A user's recording with its poses tested and its mount found. A key is a scan's number,
    and scans and poses are in the frame of a model's `sensor`.

    `given` names the conventions that the user has stated. If it is None they all stand, as a lone
    scan's do.
    """

    def __init__(
        self,
        recording: Recording,
        sensor: Sensor,
        conventions: Conventions = Conventions(),
        given: Collection[str] | None = (),
        options: DriveOptions = DriveOptions(),
    ) -> None:
        self.recording, self.sensor, self.options = recording, sensor, options
        self.mount, self.notes = Mount(conventions), list[str]()
        self.numbers = self._cut()  # of the scans that count, of which some are `wanted`
        self.wanted = self.numbers[:: options.every]
        self.reading: Reading | None = None  # unless poses are estimated, or there are none
        self.frames: BagFrames | None = None
        self._trusts_tf, self._samples = True, dict[int, Cloud]()
        placed = self._placed()
        self.is_drive = len(recording) > 1 and bool(placed)
        self.in_map = bool(self.reading and self.reading.in_map)
        timeline, seconds = Timeline(recording.times is not None), recording.seconds
        alone = np.eye(4) if len(recording) == 1 else None, 0, ""
        self.fixes = {n: timeline.add(seconds[n], *placed.get(n, alone)) for n in self.numbers}
        if given is not None:
            self.mount = self._found_mount(given)
        self.notes = [*recording.notes, *self.notes, *filter(None, [self.mount.description])]
        self._samples = {}

    @property
    def clock_offset(self) -> float:
        """Seconds by which the clock of its bag's /tf is ahead of the scans'."""
        if self.reading and self.reading.in_tf:
            return self.reading.clock_offset
        return self.frames.tf_offset() if self.frames else 0.0

    def steps(
        self, numbers: Sequence[int] | None = None
    ) -> Iterator[tuple[int, Callable[[], Step]]]:
        """For each scan a call that reads it, so that each fails alone."""
        clouds = self.recording.clouds(self.mount.conventions.columns, numbers or self.numbers)
        return ((number, partial(self._step, number, read)) for number, read in clouds)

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

    def sensor_poses(self, keys: Sequence[int], given: bool = False) -> Poses:
        """Of the sensor's own frame, in the first scan's, or in that which they were `given` in."""
        poses = (self.fixes[n].given if given else self.fixes[n].pose for n in keys)
        return np.array([np.full((4, 4), np.nan) if pose is None else pose for pose in poses])

    def _adapted(self, key: int) -> Adapted:
        return next(self.steps([key]))[1]().adapted(self.mount, self.sensor)

    def _step(self, number: int, read: Callable[[], Cloud]) -> Step:
        cloud, fix = read(), self.fixes[number]
        if self.frames and (stray := self.frames.other_frame(cloud)) is not None:
            raise DataError(
                f"{cloud.source} is in the frame '{stray}', and the others in "
                f"'{self.frames.frame}'. To label each scan alone, give --poses none."
            )
        if self.reading and self.in_map and fix.given is None:
            raise DataError(
                f"{cloud.source} is in a map's frame, but has no pose in {self.reading.source}. "
                "Give --poses that cover its time."
            )
        return Step(number, cloud, fix, fix.given if self.in_map else None)

    def _cut(self) -> Sequence[int]:
        recording, start, end = self.recording, self.options.start, self.options.end
        if start is None and end is None:
            return range(len(recording))
        if recording.times is None:
            raise ConfigError(
                f"{recording} has no times. Give it a times.txt, or leave out --start and --end."
            )
        since = (recording.times - recording.times[0]).round(4)
        if kept := np.flatnonzero(
            (since >= (start or 0)) & (since <= (np.inf if end is None else end))
        ).tolist():
            return kept
        raise ConfigError(f"{recording} lasts {since.max():.1f} s. Give --start and --end in that.")

    def _placed(self) -> Placed:
        """Each scan's pose, given or estimated. It is empty if the scans are to stay alone."""
        recording, asked, conventions = self.recording, self.options.poses, self.mount.conventions
        named = asked not in (None, ESTIMATE) or bool(self.options.extrinsic)
        readings = [] if asked == NONE else self._readings()
        if self.options.extrinsic and (not readings or asked == ESTIMATE):
            raise ConfigError(
                "--extrinsic is for poses that you give. Give --poses, or leave it out."
            )
        if asked == NONE or (recording.bags and not self.frames):
            return {}
        if readings or self.frames or len(recording) > 1:
            self._samples = recording.samples(conventions.columns, self.numbers)
        readings = list(with_storage(readings, self._samples, conventions))
        readings = [each for each in readings if asked != ESTIMATE or each.in_map]
        self.reading, jumps, misfits = choose(readings, self._clouds("Checking"), conventions)
        if self.reading and asked == ESTIMATE:
            raise ConfigError(
                f"{recording} is in a map's frame, so it needs its own poses. Leave out --poses."
            )
        if self.reading:
            return self._given(self.reading, jumps)
        refuted = [each for each in misfits if each.stated] or list(misfits) * named
        refuted.sort(key=lambda each: not each.in_map)
        if refuted and asked != ESTIMATE:
            self._trusts_tf = not recording.bags
            first, last = misfits[refuted[0]]
            fault = (
                f"The poses of {refuted[0].source} do not fit the scans, first from scan "
                f"{first} to scan {last} ({recording.source(last)})."
            )
            if refuted[0].in_map:
                raise ConfigError(
                    f"{fault} The scans seem to be stored in that frame, so give the poses that "
                    "placed them; or if they are not, --poses estimate."
                )
            if named:
                raise ConfigError(
                    f"{fault} Give --poses estimate; or if they are an IMU's, a camera's or the "
                    "vehicle's, give the LiDAR's place in that with --extrinsic."
                )
            self.notes.append(f"{fault} They are not used.")
        elif named:
            raise ConfigError(
                f"{asked} has no poses for the scans of {recording}. Give `estimate`."
            )
        return self._estimated() if len(recording) > 1 else {}

    def _readings(self) -> list[Reading]:
        recording, asked, file = self.recording, self.options.poses, self.options.pose_file
        extrinsic, readings = self.options.extrinsic, []
        if recording.bags:
            if max(recording.frames.values(), default=0) < 0.9 * recording.frames.total():
                frames = " and ".join(sorted(recording.frames))
                fault = f"has the frames {frames}, so it is not a drive."
                if asked:
                    raise ConfigError(f"{recording} {fault} Leave out --poses.")
                self.notes.append(f"It {fault}")
                return []
            self.frames = BagFrames(recording, body_only=bool(extrinsic))
        if file:
            readings = file_readings(file, recording)
        elif self.frames:
            readings = self.frames.readings(None if asked == ESTIMATE else asked)
        elif asked not in (None, ESTIMATE):
            raise ConfigError(f"--poses {asked} is not a file. Give one, `estimate` or `none`.")
        elif not asked and len(recording) > 1:
            try:
                beside = recording.beside(MAP_POSES) or recording.beside(POSES)
                readings = file_readings(beside, recording) if beside else []
            except DataError as error:
                self.notes.append(f"{error} It is not used.")
        if not extrinsic:
            return readings
        lidar, rotations = np.eye(4), scipy.spatial.transform.Rotation
        lidar[:3, :3] = rotations.from_euler("xyz", extrinsic[3:], degrees=True).as_matrix()
        lidar[:3, 3] = extrinsic[:3]
        return [replace(each, poses=each.poses @ lidar, in_tf=False) for each in readings]

    def _given(self, reading: Reading, jumps: list[int]) -> Placed:
        self.notes.append(f"Poses come from {reading.source}.")
        self.notes += ["The scans are in a map's frame, and are brought back."] * bool(
            reading.in_map
        )
        if reading.times is not None:
            self.recording.times = self.recording.seconds = reading.times
        return {
            n: (reading.poses[n], int(np.searchsorted(jumps, n, "right")), JUMP * (n in jumps))
            if np.isfinite(reading.poses[n]).all()
            else (None, 0, "there is no pose for it")
            for n in self.numbers
        }

    def _estimated(self) -> Placed:
        conventions, placed, sizes = self.mount.conventions, Placed(), Counter[int]()
        odometry = Odometry(AXES[conventions.up])
        sure = bool(self.recording.bags) or self.options.poses == ESTIMATE
        for number, cloud in self._clouds("Estimating"):
            view = view_of(cloud, conventions)
            placed[number] = pose, part, _ = odometry.place(view, self.recording.seconds[number])
            sizes[part] += pose is not None
            if not (sure := sure or sizes[part] > 1) and len(placed) >= _FIRST_SCANS:
                break
        if not sure:
            self.notes.append("They are not a drive, since the first few cannot be registered.")
            return {}
        self.notes.append("Poses are estimated, with kiss-icp.")
        return {
            n: (pose, part, cause) if sizes[part] > 1 else (None, 0, cause or "no scan fits it")
            for n, (pose, part, cause) in placed.items()
        }

    def _clouds(self, activity: str) -> Iterator[tuple[int, Cloud]]:
        clouds = self.recording.readable(self.mount.conventions.columns, self.numbers)
        bar = tqdm(clouds, f"{activity} poses", len(self.numbers), False, disable=None, delay=1)
        for number, cloud in bar:
            if not self.frames or self.frames.other_frame(cloud) is None:
                yield number, cloud

    def _found_mount(self, given: Collection[str]) -> Mount:
        conventions, reading, vehicle = self.mount.conventions, self.reading, None
        if self.frames and self._trusts_tf and not self.options.extrinsic:
            frame = reading.sensor if reading and self.in_map else self.frames.frame
            vehicle = self.frames.vehicle_from(frame, self.clock_offset)
        if not self.is_drive and vehicle is None:
            return self.mount
        scans = [
            view_of(cloud, conventions, self.fixes[n].given if self.in_map else None).xyz
            for n, cloud in self._samples.items()
        ]
        parts = (list(own) for _, own in groupby(self.numbers, lambda n: self.fixes[n].stretch))
        travel = sum((travel_of(self.sensor_poses(own)) for own in parts), np.zeros(3))
        try:
            return find_mount(conventions, given, self.sensor, scans, vehicle, travel)
        except ConfigError as error:
            raise ConfigError(f"{self.recording}: {error}") from None
