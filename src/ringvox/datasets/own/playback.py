"""A recording as a drive: each scan with its time and pose, and how its sensor is mounted."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from ringvox.datasets.own.conventions import Adapted, adapt, sampled_xyz
from ringvox.datasets.own.known_poses import BagFrames, KnownPoses, read_pose_file
from ringvox.datasets.own.mount import AXES, Mount, find_mount
from ringvox.datasets.own.odometry import FITS, Reference
from ringvox.datasets.own.recording import Recording
from ringvox.datasets.own.tracking import Fix, Tracker
from ringvox.datasets.own.trajectory import direction_of_travel
from ringvox.datasets.plausibility import middle_and_spread
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.io.pose_files import POSES
from ringvox.sensors import Conventions, Sensor

ESTIMATE, NONE = "estimate", "none"

_LOOKED_AHEAD = 5  # scans, to tell a drive and its mount by
_SURVEYED = 600  # scans, among which two are sought that are apart
_APART, _OUT_OF_SIGHT = (1.0, 5.0, 12.0), 40.0  # metres: the least, enough, and the most


@dataclass(frozen=True)
class Step:
    number: int  # in its recording
    cloud: Cloud
    fix: Fix
    in_map: Pose | None = None  # as `adapt` takes it

    def adapted(self, mount: Mount, sensor: Sensor) -> Adapted:
        return adapt(self.cloud, mount.conventions, sensor, self.in_map, mount.tilt)


@dataclass(frozen=True)
class Fault:
    number: int
    error: DataError


class Playback:
    """It can be gone through once. `poses` is a file, a topic, `estimate` or `none`; by default
    the recording's own are used, or else estimated."""

    def __init__(self, recording: Recording, poses: str | None, conventions: Conventions) -> None:
        self.recording, self.conventions, self._asked = recording, conventions, poses
        self.frames: BagFrames | None = None
        self.notes: list[str] = []
        self.known = self._known_poses() if poses != NONE else None
        self._estimating = not self.known and poses != NONE and len(recording) > 1
        self._steps = self._located()
        self._ahead = list(islice(self._steps, _LOOKED_AHEAD))
        self.has_scans = any(isinstance(each, Step) for each in self._ahead) or len(recording) > 1
        linked = any(isinstance(each, Step) and each.fix.follows for each in self._ahead)
        sure = self.known or (self._estimating and (recording.bag or poses == ESTIMATE))
        self.is_drive = len(recording) > 1 and bool(linked or sure)
        if self._estimating and not self.is_drive:
            self._estimating = False
            self.notes.append("They are not a drive, since the first few do not follow each other.")
        elif self._estimating:
            self.notes.append("Poses are estimated by kiss-icp.")
        if self.is_drive and not recording.bag and recording.times is None:
            self.notes.append("Without a times.txt or stamps in their names, they count as 10 Hz.")

    def __iter__(self) -> Iterator[Step | Fault]:
        while self._ahead:
            each = self._ahead.pop(0)
            if isinstance(each, Step) and not self.is_drive and not self.known:
                each = replace(each, fix=self._alone(each.number, each.fix.time))
            yield each
        yield from self._steps

    def mount(self, given: Collection[str], sensor: Sensor) -> Mount:
        """`given` names the conventions that the user has stated. A lone scan's all stand."""
        vehicle = self.frames.vehicle_from_sensor() if self.frames else None
        if not self.is_drive and vehicle is None:
            return Mount(self.conventions)
        steps, scans = [each for each in self._ahead if isinstance(each, Step)], []
        for step in steps[::2]:
            with suppress(DataError):  # it is reported in its turn
                scans.append(sampled_xyz(step.cloud, self.conventions, step.in_map))
        same_world = [step.fix.pose for step in steps if step.fix.world == steps[-1].fix.world]
        travel = direction_of_travel(self.known.path if self.known else same_world)
        return find_mount(self.conventions, given, sensor, scans, vehicle, travel)

    def _located(self) -> Iterator[Step | Fault]:
        tracker, number = Tracker(AXES[self.conventions.up]), 0
        try:
            for number, read in enumerate(self.recording.clouds(self.conventions.columns)):
                try:
                    yield self._step(tracker, number, cache(read))
                except DataError as error:
                    yield Fault(number, error)
        except DataError as error:  # of the bag as a whole
            yield Fault(number, error)

    def _step(self, tracker: Tracker, number: int, read: Callable[[], Cloud]) -> Step:
        cloud, time = read(), self.recording.time(number, read)
        if self.known:
            fix = tracker.given(time, self.known.at(number, time))
            if self.known.in_map and fix.given is None:
                raise DataError(
                    f"{cloud.source} is in a map's frame, but has no pose in {self.known.source}. "
                    "Give --poses that cover its time."
                )
            return Step(number, cloud, fix, fix.given if self.known.in_map else None)
        if self._estimating:
            return Step(
                number, cloud, tracker.estimated(time, sampled_xyz(cloud, self.conventions))
            )
        return Step(number, cloud, self._alone(number, time))

    def _alone(self, number: int, time: float) -> Fix:
        return Fix(time, np.eye(4) if len(self.recording) == 1 else None, stretch=number)

    def _known_poses(self) -> KnownPoses | None:
        recording, asked, start = self.recording, self._asked, 0.0
        if recording.bag:
            if (first := next(self._readable(), None)) is None:
                return None
            envelope, start = first[2]().envelope, first[1]
            self.frames = BagFrames(recording, envelope, start) if envelope else None
        elif recording.times is not None:
            start = recording.times[0]
        if asked == ESTIMATE:
            return None
        if asked and (path := Path(asked).expanduser()).is_file():
            return self._checked(read_pose_file(path, recording, start), path)
        if self.frames:
            known = self.frames.poses(asked)
            return known and self._checked(known)
        if asked:
            raise ConfigError(f"--poses {asked} is not a file. Give one, `estimate` or `none`.")
        if len(recording) > 1 and (beside := recording.beside(POSES)):
            try:
                return self._checked(read_pose_file(beside, recording, start), beside)
            except DataError as error:
                self.notes.append(f"{error} It is not used.")
        return None

    def _checked(self, known: KnownPoses, file: Path | None = None) -> KnownPoses | None:
        """With whether scans are in the map's frame; or None, if they are better estimated."""
        placed = self._placed(known)
        if (first := next(placed, None)) is None:
            fault, certain = f"{known.source} has no poses for the time of the scans.", True
        elif known.in_map is None or known.doubtful:
            in_map, fits = self._compare(first, placed)
            known = replace(known, in_map=known.in_map or in_map)
            fault = (
                "" if fits or known.in_map else f"The poses of {known.source} do not fit the scans."
            )
            travel = direction_of_travel(known.path)
            certain = travel is not None and abs(float(travel @ AXES[self.conventions.up])) > 0.7
            fault += " They seem to be a camera's." * bool(fault and certain)
        else:
            fault, certain = "", False
        if fault and not self._asked:
            self.notes.append(f"{fault} They are not used.")
            return None
        if fault and certain:
            raise ConfigError(
                f"{fault} Give the LiDAR's own, or KITTI's with its calib.txt beside them, or "
                "--poses estimate."
            )
        self.recording.consulted += [file] if file else []
        self.notes.append(f"Poses come from {known.source}.")
        self.notes += [f"{fault} Check that they are the LiDAR's."] * bool(fault)
        self.notes += ["The scans are in a map's frame, and are brought back."] * bool(known.in_map)
        return known

    def _compare(
        self,
        first: tuple[Pose, Callable[[], Cloud]],
        later: Iterator[tuple[Pose, Callable[[], Cloud]]],
    ) -> tuple[bool, bool]:
        """By two scans: whether they are in the poses' frame, and whether the poses may fit."""
        least, enough, most = _APART
        second, distance = first, 0.0
        for each in islice(later, _SURVEYED):
            if (apart := float(np.linalg.norm(each[0][:3, 3] - first[0][:3, 3]))) > distance:
                second, distance = each, apart
            if distance >= enough:
                break
        try:
            clouds = [replace(read(), viewpoint=None) for _, read in (first, second)]
            before, after = (sampled_xyz(cloud, self.conventions) for cloud in clouds)
        except DataError:
            return False, True
        if self.conventions.origin is not None or not (len(before) and len(after)):
            return False, True
        (start, _), (end, _) = middle_and_spread(before), middle_and_spread(after)
        for pose, middle in ((first[0], start), (second[0], end)):
            far = np.linalg.norm(pose[:3, 3]) > _OUT_OF_SIGHT or distance < least
            if far and np.linalg.norm(middle - pose[:3, 3]) + enough < np.linalg.norm(middle):
                return True, True
        if not least <= distance <= most:
            return False, True
        reference, travel = Reference(before, AXES[self.conventions.up]), second[0] - first[0]
        as_stored = reference.overlap(after, np.eye(4))
        as_posed = reference.overlap(after, np.linalg.inv(first[0]) @ second[0])
        went_along = (end - start) @ travel[:3, 3] > distance**2 / 4
        in_map = bool(as_stored > max(as_posed, FITS) and went_along)
        # Sparse scans overlap little even at their true poses, but far more than at none.
        return in_map, as_posed >= min(0.7 * FITS, 1.5 * as_stored) or as_stored > 0.99

    def _placed(self, known: KnownPoses) -> Iterator[tuple[Pose, Callable[[], Cloud]]]:
        for number, time, read in self._readable():
            if (pose := known.at(number, time)) is not None:
                yield pose, read

    def _readable(self) -> Iterator[tuple[int, float, Callable[[], Cloud]]]:
        """Each scan's number and time. Faults are left for the pass that reports them."""
        with suppress(DataError):
            for number, read in enumerate(self.recording.clouds(self.conventions.columns)):
                try:
                    time = self.recording.time(number, read)
                except DataError:
                    continue
                yield number, time, read
