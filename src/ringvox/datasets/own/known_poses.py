"""The poses that come with a recording, and reading them from a KITTI or TUM file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.own.recording import Recording
from ringvox.datasets.own.scan_names import are_times, in_seconds
from ringvox.datasets.own.trajectory import Trajectory, direction_of_travel
from ringvox.errors import DataError
from ringvox.geometry import Pose
from ringvox.io.pose_files import as_matrices, read_rows

_PATH_STEP, _PATH_POSES = 0.5, 400  # seconds, and how many tell the direction of travel


@dataclass(frozen=True)
class KnownPoses:
    source: str
    at: Callable[[int, float], Pose | None]  # world_from_sensor, by a scan's number and time
    path: Sequence[Pose | None]  # some of them, in order
    in_map: bool | None = None  # whether scans are stored in the world's frame, if that is known
    world: str = ""  # a bag's name for that frame
    sensor: str = ""  # and for the one that they move
    in_tf: bool = False
    doubtful: bool = False  # they may be of something else than the sensor
    clock_offset: float = 0.0  # seconds by which their clock is ahead of the scans'
    times: NDArray[np.float64] | None = None  # of the scans, if only the poses tell them


def read_pose_file(path: Path, recording: Recording, start: float) -> KnownPoses:
    """`start` is the time of its first scan."""
    rows = read_rows(path)
    if rows.shape[1] == 8:
        return _tum(path, rows, recording, start)
    if rows.shape[1] not in (12, 16):
        raise DataError(
            f"{path} has {rows.shape[1]} numbers a line. Give KITTI's 12, or TUM's 8: the time, "
            "x, y, z and a quaternion with w last."
        )
    matrices = as_matrices(recording.rows_for_scans(rows, path))
    finite = np.isfinite(matrices).all((1, 2))
    rotations = matrices[finite, :3, :3]
    if not np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3), atol=0.02):
        raise DataError(f"{path} does not hold rotations. Write each 3 x 4 pose row by row.")
    source = str(path)
    travel = direction_of_travel(list(matrices[finite]))
    places = path.with_name("calib.txt"), recording.beside("calib.txt")
    calibration = next((each for each in places if each and each.is_file()), None)
    if calibration and travel is not None and travel[2] > 0.7:  # KITTI's own are its camera's
        camera_from_lidar = read_rows(calibration, "Tr:")
        if camera_from_lidar.shape[1] != 12:
            raise DataError(f"{calibration} needs 12 numbers after `Tr:`. Unpack it again.")
        extrinsic = as_matrices(camera_from_lidar)[0]
        matrices = np.linalg.inv(extrinsic) @ matrices @ extrinsic
        source += f", moved from the camera to the LiDAR by {calibration.name}"
        recording.consulted.append(calibration)
    poses = [pose if whole else None for pose, whole in zip(matrices, finite, strict=True)]
    return KnownPoses(source, lambda number, _: poses[number], poses)


def _tum(path: Path, rows: np.ndarray, recording: Recording, start: float) -> KnownPoses:
    if not np.allclose(np.linalg.norm(rows[:, 4:], axis=1), 1, atol=0.02):
        raise DataError(
            f"{path} does not end its lines with unit quaternions, as TUM's format does."
        )
    rows[:, 0] = in_seconds(rows[:, 0])
    trajectory, times = Trajectory(rows), recording.times
    timed = recording.bag is not None or times is not None
    end = start + len(recording) if times is None else times[-1]
    numbered = len(rows) == len(recording) and (np.diff(rows[:, 0]) == 1).all()
    has_times = are_times(rows[:, 0]) and not numbered
    if timed and has_times and start <= rows[:, 0].max() and end >= rows[:, 0].min():
        sampled = sampled_path(trajectory.at, trajectory)
        return KnownPoses(f"{path}, by time", lambda _, time: trajectory.at(time), sampled)
    if len(rows) != len(recording):
        cause = f"starts at {start:.1f}" if timed else "has no times.txt or stamps in its names"
        raise DataError(
            f"{path} has {len(rows):,} poses, from {rows[0, 0]:.1f} to {rows[-1, 0]:.1f} s, but "
            f"{recording} has {len(recording):,} scans, and {cause}. Give both the same clock, or "
            "give one pose for each scan."
        )
    poses = [Trajectory(row[None]).at(0) for row in rows]
    own_times = rows[:, 0] if has_times and not timed else None
    return KnownPoses(f"{path}, line by line", lambda n, _: poses[n], poses, times=own_times)


def sampled_path(at: Callable[[float], Pose | None], trajectory: Trajectory) -> list[Pose | None]:
    start, end = trajectory.times[[0, -1]]
    count = 2 + min(int((end - start) / _PATH_STEP), _PATH_POSES)
    return [at(time) for time in np.linspace(start, end, count)]
