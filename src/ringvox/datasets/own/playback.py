"""A recording as a drive: each scan with its time and pose, and how its sensor is mounted."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np

from ringvox.datasets.own.conventions import Adapted, adapt, sampled_xyz
from ringvox.datasets.own.mount import AXES, Mount, Vector, find_mount
from ringvox.datasets.own.odometry import FITS, Odometry, Reference
from ringvox.datasets.own.pose_choice import ESTIMATE, PoseChoice
from ringvox.datasets.own.recording import Recording
from ringvox.datasets.own.tracking import Fix, Tracker
from ringvox.datasets.own.trajectory import direction_of_travel
from ringvox.errors import DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.sensors import Conventions, Sensor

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
        choice = PoseChoice(recording, poses, conventions)
        self.recording, self.conventions = recording, conventions
        self.known, self.frames = choice.known, choice.frames
        self.notes = [*recording.notes, *choice.notes]
        self._before: Step | None = None
        self.in_map = bool(self.known and self.known.in_map)
        if self.known and self.known.times is not None:
            recording.times = self.known.times
        self._estimating = not (self.known or choice.alone) and len(recording) > 1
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
        scans = self.recording.readable(self.conventions.columns)
        for _, _, read in islice(scans, 0, _SURVEYED, _SURVEY_STEP):
            with suppress(DataError):
                step = odometry.register(sampled_xyz(read(), self.conventions), intervals=1)
                path += [] if step is None else [path[-1] @ step]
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
        frame = cloud.envelope.tf_frame if cloud.envelope else ""
        if self.frames and frame != self.frames.frame:
            raise DataError(
                f"{cloud.source} is in the frame '{frame}', and the first in "
                f"'{self.frames.frame}'. To label each scan alone, give --poses none."
            )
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
            xyz = sampled_xyz(cloud, self.conventions)
            return Step(number, cloud, tracker.estimated(time, xyz))
        return Step(number, cloud, self._alone(number, time))

    def _restarts(self, cloud: Cloud, pose: Pose) -> bool:
        """Odometry that was lost starts where it first did, which may not be far from where it
        was. Only the scans tell that from standing still."""
        before, conventions = self._before, self.conventions
        if self.in_map or not before or before.fix.given is None or before.fix.pose is None:
            return False
        first = before.fix.given @ np.linalg.inv(before.fix.pose)
        if not any(np.allclose(pose, start, rtol=0, atol=1e-3) for start in (np.eye(4), first)):
            return False
        reference = Reference(sampled_xyz(before.cloud, conventions), AXES[conventions.up])
        step = np.linalg.inv(before.fix.given) @ pose
        return reference.overlap(sampled_xyz(cloud, conventions), step) < 0.7 * FITS

    def _alone(self, number: int, time: float) -> Fix:
        return Fix(time, np.eye(4) if len(self.recording) == 1 else None, stretch=number)
