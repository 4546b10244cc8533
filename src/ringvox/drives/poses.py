"""Finds the poses of a recording's scans: in a file, in its bag, or else by odometry."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import scipy  # which imports a part on its first use
from numpy.typing import NDArray
from tqdm import tqdm

from ringvox.drives.odometry import Odometry, ScanPose
from ringvox.drives.pose_check import (
    JUMP_CAUSE,
    PoseCandidate,
    Poses,
    choose_candidate,
    range_image_of,
    with_storage_frames,
)
from ringvox.drives.range_image import RangeImage
from ringvox.drives.recording import Recording, Seconds, are_frame_numbers, are_times, to_seconds
from ringvox.drives.tf import BagFrames, Trajectory, are_known, poses_from_rows
from ringvox.errors import ConfigError, DataError
from ringvox.io.clouds import Cloud
from ringvox.io.pose_files import (
    MAP_POSES,
    POSES,
    are_rotations,
    as_matrices,
    read_rows,
    says_w_first,
)
from ringvox.pipeline import Worker, ahead, has_spare_cores
from ringvox.scans.conventions import AXES
from ringvox.sensors import Conventions

# The values of --poses that are neither a file nor a topic.
ESTIMATE = "estimate"
NONE = "none"

_SCANS_AHEAD = 2
_TRIAL_SCANS = 5  # the first files, of which two must register for a folder to be a drive
_MIN_IN_ONE_FRAME = 0.9  # the fraction of a topic's messages that must share a frame id
_MAX_LEADING_COLUMNS = 2  # of stamps or frame numbers, before the pose on a file's line
_QUATERNION_TOLERANCE = 0.02  # of its length


@dataclass
class PoseFinder:
    """Finds a recording's poses as `--poses` and `--extrinsic` ask, and keeps what it learns."""

    recording: Recording
    numbers: Sequence[int]  # of the scans that need a pose
    conventions: Conventions
    requested: str | None  # the value of --poses
    file: Path | None  # the file that --poses names, if it names one
    extrinsic: Sequence[float] | None

    # Set by `find`.
    source: PoseCandidate | None = None  # None if the poses are estimated, or there are none
    frames: BagFrames | None = None
    samples: dict[int, Cloud] = field(default_factory=dict)  # from all along the drive
    bag_poses_rejected: bool = False
    notes: list[str] = field(default_factory=list)  # for the user

    def find(self) -> dict[int, ScanPose]:
        """Return the poses by scan number, or nothing if each scan is to be labelled alone."""
        recording = self.recording
        estimating = self.requested == ESTIMATE
        candidates = [] if self.requested == NONE else self._candidates()
        if self.extrinsic and (estimating or not candidates):
            raise ConfigError(
                "--extrinsic is for poses that you give. Give --poses, or leave it out."
            )
        if self.requested == NONE or (recording.bags and not self.frames):
            return {}

        if candidates or self.frames or len(recording) > 1:
            self.samples = recording.samples(self.conventions.columns, self.numbers)
        candidates = list(with_storage_frames(candidates, self.samples, self.conventions))
        if estimating:  # only scans that are stored in a map's frame would stand in the way
            candidates = [each for each in candidates if each.in_map]
        verdict = choose_candidate(candidates, self._scans("Checking"), self.conventions)
        if verdict.best and estimating:
            raise ConfigError(
                f"{recording} is in a map's frame, so it needs its own poses. Leave out --poses."
            )
        if verdict.best:
            return self._accept(verdict.best, verdict.jumps)
        if not estimating:
            self._report_misfit(verdict.misfits)
        return self._estimate() if len(recording) > 1 else {}

    def _candidates(self) -> list[PoseCandidate]:
        """List the ways to read the requested poses, or the poses that come with the recording."""
        recording, requested = self.recording, self.requested
        if recording.bags:
            if not self._has_one_frame_id():
                return []
            self.frames = BagFrames(recording, body_only=bool(self.extrinsic))
        candidates = []
        if self.file:
            candidates = _file_candidates(self.file, recording)
        elif self.frames:
            candidates = self.frames.pose_candidates(None if requested == ESTIMATE else requested)
        elif requested not in (None, ESTIMATE):
            raise ConfigError(f"--poses {requested} is not a file. Give one, `estimate` or `none`.")
        elif requested is None and len(recording) > 1:
            path = recording.file_beside(MAP_POSES) or recording.file_beside(POSES)
            try:
                candidates = _file_candidates(path, recording) if path else []
            except DataError as error:
                self.notes.append(f"{error} It is not used.")
        if not self.extrinsic:
            return candidates
        rotation = scipy.spatial.transform.Rotation.from_euler(
            "xyz", self.extrinsic[3:], degrees=True
        )
        body_from_lidar = np.eye(4)
        body_from_lidar[:3, :3] = rotation.as_matrix()
        body_from_lidar[:3, 3] = self.extrinsic[:3]
        return [replace(c, poses=c.poses @ body_from_lidar, in_tf=False) for c in candidates]

    def _has_one_frame_id(self) -> bool:
        """Return whether a bag's topic comes from one sensor, and tell the user if it does not."""
        counts = self.recording.frame_ids
        if max(counts.values(), default=0) >= _MIN_IN_ONE_FRAME * counts.total():
            return True
        fault = f"has the frames {' and '.join(sorted(counts))}, so it is not a drive."
        if self.requested:
            raise ConfigError(f"{self.recording} {fault} Leave out --poses.")
        self.notes.append(f"It {fault}")
        return False

    def _accept(self, source: PoseCandidate, jumps: list[int]) -> dict[int, ScanPose]:
        """Take a candidate's poses, and start a new part of the drive at each jump."""
        self.source = source
        self.notes.append(f"Poses come from {source.source}.")
        if source.in_map:
            self.notes.append("The scans are in a map's frame, and are brought back.")
        if source.times is not None:
            self.recording.times = self.recording.seconds = source.times
        found = {}
        for number in self.numbers:
            if np.isfinite(pose := source.poses[number]).all():
                part = int(np.searchsorted(jumps, number, "right"))
                found[number] = ScanPose(pose, part, JUMP_CAUSE if number in jumps else "")
            else:
                found[number] = ScanPose(None, 0, "there is no pose for it")
        return found

    def _report_misfit(self, misfits: dict[PoseCandidate, tuple[int, int]]) -> None:
        """Explain that no candidate fits. Raise if the user asked for these poses, or if odometry
        cannot replace them; otherwise leave a note."""
        asked_for = self.requested is not None or bool(self.extrinsic)
        rejected = [each for each in misfits if each.declared]
        if asked_for and not rejected:
            rejected = list(misfits)
        if asked_for and not rejected:
            raise ConfigError(
                f"{self.requested} has no poses for the scans of {self.recording}. Give `estimate`."
            )
        if not rejected:
            return
        candidate = next((each for each in rejected if each.in_map), rejected[0])
        first, last = misfits[candidate]
        fault = (
            f"The poses of {candidate.source} do not fit the scans, first from scan "
            f"{first} to scan {last} ({self.recording.source(last)})."
        )
        if candidate.in_map:
            raise ConfigError(
                f"{fault} The scans seem to be stored in that frame, so give the poses that "
                "placed them; or if they are not, --poses estimate."
            )
        if asked_for:
            raise ConfigError(
                f"{fault} Give --poses estimate; or if they are an IMU's, a camera's or the "
                "vehicle's, give the LiDAR's place in that with --extrinsic."
            )
        self.notes.append(f"{fault} They are not used.")
        self.bag_poses_rejected = bool(self.recording.bags)

    def _estimate(self) -> dict[int, ScanPose]:
        """Run odometry. Give up early on a folder whose first files show different places."""
        odometry = Odometry(AXES[self.conventions.up])
        is_drive = bool(self.recording.bags) or self.requested == ESTIMATE
        found: dict[int, ScanPose] = {}
        part_sizes = Counter[int]()
        for number, _, image in self._scans("Estimating"):
            found[number] = estimate = odometry.place(image, self.recording.seconds[number])
            if estimate.pose is not None:
                part_sizes[estimate.part] += 1
            is_drive = is_drive or part_sizes[estimate.part] > 1
            if not is_drive and len(found) >= _TRIAL_SCANS:
                break
        if not is_drive:
            self.notes.append("They are not a drive, since the first few cannot be registered.")
            return {}
        self.notes.append("Poses are estimated, with kiss-icp.")
        for number, estimate in found.items():
            if part_sizes[estimate.part] <= 1:
                found[number] = ScanPose(None, 0, estimate.break_cause or "no scan fits it")
        return found

    def _scans(self, activity: str) -> Iterator[tuple[int, Cloud, RangeImage]]:
        """Yield the numbered clouds that can be read and are the sensor's, with their range images.

        Another thread prepares the next few meanwhile, and a progress bar counts them.
        """

        def prepare(number: int, read: Callable[[], Cloud]) -> tuple[int, Cloud, RangeImage]:
            cloud = read()
            return number, cloud, range_image_of(cloud, self.conventions).prepared()

        readers = self.recording.clouds(self.conventions.columns, self.numbers)
        with Worker(has_spare_cores(), torch_threads=1) as worker:
            jobs = ahead((worker.submit(prepare, *each) for each in readers), _SCANS_AHEAD)
            for job in tqdm(
                jobs, f"{activity} poses", len(self.numbers), False, disable=None, delay=1
            ):
                try:
                    number, cloud, image = job.result()
                except DataError:  # which is reported when the scan is labelled
                    continue
                if not self.frames or self.frames.other_frame(cloud) is None:
                    yield number, cloud, image


def _file_candidates(path: Path, recording: Recording) -> list[PoseCandidate]:
    """List the ways to read a file of poses, the likeliest first."""
    recording.consulted.append(path)
    leading, layouts = _parse_layouts(path, read_rows(path))
    candidates: list[PoseCandidate] = []
    for layout, poses in layouts:
        for matched in _match_lines_to_scans(path, leading, poses, recording):
            source = f"{path}{layout}{matched.source}"
            candidates.append(replace(matched, source=source, declared=not candidates))

    places = path.with_name("calib.txt"), recording.file_beside("calib.txt")
    if calibration := next((each for each in places if each and each.is_file()), None):
        recording.consulted.append(calibration)
        likeliest = candidates[0]
        try:
            camera_from_lidar = as_matrices(read_rows(calibration, "Tr:"))[0]
            poses = np.linalg.inv(camera_from_lidar) @ likeliest.poses @ camera_from_lidar
        except (DataError, ValueError):  # tools other than KITTI's have files of that name too
            return candidates
        source = f"{likeliest.source}, moved from the camera to the LiDAR by calib.txt"
        candidates.append(replace(likeliest, source=source, poses=poses, declared=False))
    return candidates


def _parse_layouts(path: Path, rows: NDArray) -> tuple[NDArray, list[tuple[str, Poses]]]:
    """Split a pose file's (N, M) numbers into the columns before the pose, and the poses under
    each possible layout. A layout comes with the words that describe it to the user."""
    width = rows.shape[1]
    for start in range(_MAX_LEADING_COLUMNS + 1):
        if width - start in (12, 16):
            poses = as_matrices(rows[:, start:])
            if are_rotations(poses[are_known(poses)]):
                return rows[:, :start], [("", poses)]
    if width in (12, 16):
        raise DataError(f"{path} does not hold rotations. Write each 3 x 4 pose row by row.")
    for start in (width - 7, 1, 2):  # a position and a quaternion, which other columns may follow
        if not 0 <= start <= min(width - 7, _MAX_LEADING_COLUMNS):
            continue
        values = rows[:, start : start + 7]
        lengths = np.linalg.norm(values[:, 3:], axis=1)
        if np.allclose(lengths[lengths > 0], 1, atol=_QUATERNION_TOLERANCE):
            w_last = "", poses_from_rows(values)
            w_first = ", with w first", poses_from_rows(values[:, [0, 1, 2, 4, 5, 6, 3]])
            return rows[:, :start], [w_first, w_last] if says_w_first(path) else [w_last, w_first]
    raise DataError(
        f"{path} has {width} numbers a line, which are no pose. Give a 3 x 4 matrix row by row, or "
        "x, y, z and a unit quaternion; a time or a frame number may come first."
    )


def _match_lines_to_scans(
    path: Path, leading: NDArray, poses: Poses, recording: Recording
) -> list[PoseCandidate]:
    """List the ways to give each scan a pose from a file: by time, by line or by frame number.
    `leading` has the file's 0 to 2 columns before the pose."""
    stamps = to_seconds(leading) if leading.size else None
    if stamps is not None and not are_times(stamps):
        stamps = None
    numbered = leading.shape[1] == 1 and are_frame_numbers(leading[:, 0])
    by_time = [] if stamps is None else list(_match_by_time(stamps, poses, recording))
    by_line = []
    if len(poses) == len(recording) or not leading.size:
        times = stamps if recording.times is None and not numbered else None
        by_line = [PoseCandidate("", poses[recording.line_numbers(len(poses), path)], times=times)]
    if numbered:
        pose_of_frame = dict(zip(leading[:, 0].tolist(), poses, strict=True))
        frames = (
            range(len(recording)) if recording.frame_numbers is None else recording.frame_numbers
        )
        found = np.array([pose_of_frame.get(frame, np.full((4, 4), np.nan)) for frame in frames])
        candidates = [*by_line, PoseCandidate(", by frame number", found), *by_time]
    else:
        candidates = by_time + by_line
    if candidates := [each for each in candidates if are_known(each.poses).any()]:
        return candidates

    poses_start = "" if stamps is None else f", from {stamps[0]:.1f} s"
    if recording.times is None:
        scans_start = "no times.txt or stamps in its names"
    else:
        scans_start = f"starts at {recording.times[0]:.1f} s"
    raise DataError(
        f"{path} has {len(poses):,} poses{poses_start}, but {recording} has {len(recording):,} "
        f"scans, and {scans_start}. Give both the same clock, or give one pose for each scan."
    )


def _match_by_time(stamps: Seconds, poses: Poses, recording: Recording) -> Iterator[PoseCandidate]:
    """Interpolate stamped poses to the scans' times, and for a bag also to its recorder's."""
    known = are_known(poses)
    if recording.times is None or not known.any():
        return
    quaternions = scipy.spatial.transform.Rotation.from_matrix(poses[known, :3, :3]).as_quat()
    trajectory = Trajectory(np.column_stack([stamps[known], poses[known, :3, 3], quaternions]))
    clocks = [(", by time", recording.times)]
    if recording.bags:
        clocks.append((", by the recorder's times", recording.logged))
        # Stamps that equal the recorder's times to the millisecond were made from those.
        equal_logged = np.isin(recording.logged.round(3), stamps.round(3)).mean() > 0.5
        if equal_logged and not np.isin(recording.times.round(3), stamps.round(3)).all():
            clocks.reverse()
    for description, times in clocks:
        if times.min() <= stamps.max() and stamps.min() <= times.max():
            yield PoseCandidate(description, trajectory.at(times))
