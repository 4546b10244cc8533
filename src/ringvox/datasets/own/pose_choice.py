"""Which poses a recording is given: those that were asked for, or else its own if they fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ringvox.datasets.own.bag_frames import BagFrames
from ringvox.datasets.own.known_poses import KnownPoses, read_pose_file
from ringvox.datasets.own.mount import AXES
from ringvox.datasets.own.pose_check import Placed, Verdict, goes_nowhere, try_poses
from ringvox.datasets.own.recording import Recording
from ringvox.datasets.own.trajectory import direction_of_travel
from ringvox.errors import ConfigError, DataError
from ringvox.io.clouds.cloud import Envelope
from ringvox.io.pose_files import MAP_POSES, POSES
from ringvox.sensors import Conventions

ESTIMATE, NONE = "estimate", "none"

_COMPARED = 10  # messages


class PoseChoice:
    """`known` is None if there are none to use, and `frames` is set for a bag. If the scans are to
    stay `alone`, none may be estimated either."""

    def __init__(self, recording: Recording, asked: str | None, conventions: Conventions) -> None:
        self.recording, self.conventions, self._asked = recording, conventions, asked
        self.frames: BagFrames | None = None
        self.notes: list[str] = []
        self.alone = asked == NONE
        self.known = None if self.alone else self._known_poses()

    def _known_poses(self) -> KnownPoses | None:
        recording, asked, start = self.recording, self._asked, 0.0
        if recording.bag:
            if not (early := self._early_messages()):
                return None
            if len(names := sorted({each.tf_frame for each, _ in early})) > 1:
                return self._mixed(" and ".join(names))
            start = early[0][1]
            early.sort(key=lambda pair: pair[0].logged / 1e9 - pair[1])  # one stamp may be unset
            self.frames = BagFrames(recording, *early[len(early) // 2])
        elif recording.times is not None:
            start = recording.times[0]
        if asked == ESTIMATE and self.frames and self.frames.says_in_map():
            raise ConfigError(
                f"{recording} is in a map's frame, so it needs its own poses. Leave out --poses."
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

    def _early_messages(self) -> list[tuple[Envelope, float]]:
        """Each with its time."""
        first = islice(self.recording.readable(self.conventions.columns), _COMPARED)
        return [(each, time) for _, time, read in first if (each := read().envelope)]

    def _mixed(self, frames: str) -> KnownPoses | None:
        """Sensors share the topic."""
        fault = f"has the frames {frames}, so it is not a drive."
        if self._asked:
            raise ConfigError(f"{self.recording} {fault} Leave out --poses.")
        self.notes.append(f"It {fault}")
        self.alone = True
        return None

    def _checked(self, known: KnownPoses, file: Path | None = None) -> KnownPoses | None:
        """With whether scans are in the map's frame; or None, if they are better estimated."""
        self.recording.consulted += [file] if file else []
        placed, verdict = self._placed(known), Verdict.UNKNOWN
        if (first := next(placed, None)) is None:
            return self._rejected(f"{known.source} has no poses for the time of the scans.")
        unsure = known.in_map is None or known.doubtful
        if unsure or (not known.in_map and goes_nowhere(known.path)):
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
        if known.clock_offset:
            self.notes.append(
                f"Their clock is {known.clock_offset:+,.1f} s from the scans', by the recorder's."
            )
        if verdict == Verdict.MISFITS:
            self.notes.append("They DO NOT FIT the scans: check them, or give --poses estimate.")
        if in_map := known.in_map or (unsure and verdict == Verdict.IN_MAP):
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
        for number, time, read in self.recording.readable(self.conventions.columns):
            if (pose := known.at(number, time)) is not None:
                yield pose, read
