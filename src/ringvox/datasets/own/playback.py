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
from ringvox.datasets.own.mount import AXES, Mount, Vector, find_mount
from ringvox.datasets.own.odometry import FITS, Odometry, Reference
from ringvox.datasets.own.pose_check import Placed, Verdict, try_poses
from ringvox.datasets.own.recording import Recording
from ringvox.datasets.own.tracking import Fix, Tracker
from ringvox.datasets.own.trajectory import direction_of_travel
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.io.pose_files import MAP_POSES, POSES
from ringvox.sensors import Conventions, Sensor

ESTIMATE, NONE = "estimate", "none"

_LOOKED_AHEAD = 5  # scans, to tell a drive and its mount by
_SURVEYED, _SURVEY_STEP = 3000, 3  # scans, for the direction of a drive that starts slowly
_SURVEY_TRAVEL = 10.0  # metres, which is more than it takes to back out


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
        self.notes = list(recording.notes)
        self._before: Step | None = None
        self.known = self._known_poses() if poses != NONE else None
        self.in_map = bool(self.known and self.known.in_map)
        if self.known and self.known.times is not None:
            recording.times = self.known.times
        self._estimating = not self.known and poses != NONE and len(recording) > 1
        self._steps = self._located()
        self._ahead = list(islice(self._steps, _LOOKED_AHEAD))
        self.first = next((each.cloud for each in self._ahead if isinstance(each, Step)), None)
        linked = any(isinstance(each, Step) and each.fix.follows for each in self._ahead)
        sure = self.known or (self._estimating and (recording.bag or poses == ESTIMATE))
        self.is_drive = len(recording) > 1 and bool(linked or sure)
        if self._estimating and not self.is_drive:
            self._estimating = False
            self.notes.append("They are not a drive, since the first few do not follow each other.")
        elif self._estimating:
            self.notes.append("Poses are estimated by kiss-icp.")
        if self.is_drive and not recording.bag and recording.times is None:
            self.notes.append("Their times are not known, so they count as 10 Hz.")

    def __iter__(self) -> Iterator[Step | Fault]:
        while self._ahead:
            each = self._ahead.pop(0)
            if isinstance(each, Step) and not self.is_drive and not self.known:
                each = replace(each, fix=self._alone(each.number, each.fix.time))
            yield each
        yield from self._steps

    def mount(self, given: Collection[str], sensor: Sensor) -> Mount:
        """`given` names the conventions that the user has stated. A lone scan's all stand."""
        vehicle = self.frames.vehicle_from_sensor(self.in_map) if self.frames else None
        if not self.is_drive and vehicle is None:
            return Mount(self.conventions)
        steps, scans = [each for each in self._ahead if isinstance(each, Step)], []
        for step in steps[::2]:
            with suppress(DataError):  # it is reported in its turn
                scans.append(sampled_xyz(step.cloud, self.conventions, step.in_map))
        same_world = [step.fix.pose for step in steps if step.fix.world == steps[-1].fix.world]
        travel = direction_of_travel(self.known.path if self.known else same_world)
        if travel is None and self._estimating and vehicle is None and "forward" not in given:
            travel = self._later_travel()
        return find_mount(self.conventions, given, sensor, scans, vehicle, travel)

    def _later_travel(self) -> Vector | None:
        """Most recordings start at rest."""
        odometry, path = Odometry(AXES[self.conventions.up]), [np.eye(4)]
        for _, _, read in islice(self._readable(), 0, _SURVEYED, _SURVEY_STEP):
            with suppress(DataError):
                if (
                    step := odometry.register(sampled_xyz(read(), self.conventions), 1)
                ) is not None:
                    path.append(path[-1] @ step)
            if np.linalg.norm(path[-1][:3, 3]) > _SURVEY_TRAVEL:
                break
        return direction_of_travel(path)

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
            pose = self.known.at(number, time)
            fix = tracker.given(time, pose, pose is not None and self._restarts(cloud, pose))
            if self.in_map and fix.given is None:
                raise DataError(
                    f"{cloud.source} is in a map's frame, but has no pose in {self.known.source}. "
                    "Give --poses that cover its time."
                )
            self._before = Step(number, cloud, fix, fix.given if self.in_map else None)
            return self._before
        if self._estimating:
            return Step(
                number, cloud, tracker.estimated(time, sampled_xyz(cloud, self.conventions))
            )
        return Step(number, cloud, self._alone(number, time))

    def _restarts(self, cloud: Cloud, pose: Pose) -> bool:
        """Odometry that was lost begins at the identity again, which may not be far from where it
        was. Only the scans tell that from standing still."""
        before, conventions = self._before, self.conventions
        if not before or before.fix.given is None or self.in_map:
            return False
        if not np.allclose(pose, np.eye(4), atol=1e-3):
            return False
        reference = Reference(sampled_xyz(before.cloud, conventions), AXES[conventions.up])
        step = np.linalg.inv(before.fix.given)
        return reference.overlap(sampled_xyz(cloud, conventions), step) < 0.7 * FITS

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
        if asked == ESTIMATE and self.frames and self.frames.surely_in_map:
            raise ConfigError(
                f"{recording} is in a map's frame, so it needs /tf. Leave out --poses."
            )
        if asked == ESTIMATE:
            return None
        if asked and (path := Path(asked).expanduser()).is_file():
            return self._checked(read_pose_file(path, recording, start), path)
        if self.frames:
            known = self.frames.poses(asked)
            return known and self._checked(known)
        if asked:
            raise ConfigError(f"--poses {asked} is not a file. Give one, `estimate` or `none`.")
        beside = len(recording) > 1 and (recording.beside(MAP_POSES) or recording.beside(POSES))
        if beside:
            try:
                known = read_pose_file(beside, recording, start)
                return self._checked(
                    replace(known, in_map=beside.name == MAP_POSES or None), beside
                )
            except DataError as error:
                self.notes.append(f"{error} It is not used.")
        return None

    def _checked(self, known: KnownPoses, file: Path | None = None) -> KnownPoses | None:
        """With whether scans are in the map's frame; or None, if they are better estimated."""
        self.recording.consulted += [file] if file else []
        placed, verdict = self._placed(known), Verdict.UNKNOWN
        if (first := next(placed, None)) is None:
            return self._rejected(f"{known.source} has no poses for the time of the scans.")
        if known.in_map is None or known.doubtful:
            verdict = try_poses(first, placed, self.conventions)
        misfit = f"The poses of {known.source} do not fit the scans."
        if known.doubtful and known.in_map and verdict != Verdict.IN_MAP and not self._asked:
            return None  # something else moves in the sensor's frame
        if verdict == Verdict.MISFITS:
            travel = direction_of_travel(known.path)
            if travel is not None and abs(travel @ AXES[self.conventions.up]) > 0.7:
                return self._rejected(f"{misfit} They seem to be a camera's.")
            if not self._asked:
                return self._rejected(misfit)
        self.notes.append(f"Poses come from {known.source}.")
        if verdict == Verdict.MISFITS:
            self.notes.append("They DO NOT FIT the scans: check them, or give --poses estimate.")
        if in_map := known.in_map or verdict == Verdict.IN_MAP:
            self.notes.append("The scans are in a map's frame, and are brought back.")
        return replace(known, in_map=in_map)

    def _rejected(self, fault: str) -> KnownPoses | None:
        if self._asked:
            raise ConfigError(
                f"{fault} Give the LiDAR's own, or KITTI's with its calib.txt beside them, or "
                "--poses estimate."
            )
        self.notes.append(f"{fault} They are not used.")
        return None

    def _placed(self, known: KnownPoses) -> Iterator[Placed]:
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
