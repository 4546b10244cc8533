"""The few ways in which a file's poses can be read, of which the scans then choose one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy  # which imports a part on its first use
from numpy.typing import NDArray

from ringvox.drives.names import Seconds, are_counts, are_times, in_seconds
from ringvox.drives.recording import Recording
from ringvox.drives.trajectory import Poses, Trajectory, are_known, poses_of
from ringvox.errors import DataError
from ringvox.io.pose_files import are_rotations, as_matrices, read_rows, says_w_first


@dataclass(frozen=True, eq=False)
class Reading:
    """One way to read an input as the poses of a recording's scans."""

    source: str  # for messages
    poses: Poses  # of the sensor in some world, for each scan of the recording
    stated: bool = True  # or else it is a guess, which the scans must bear out
    in_map: bool | None = None  # whether the scans are stored in that world; None if either may be
    times: Seconds | None = None  # of the scans, if only the poses tell them
    world: str = ""  # a bag's name for that frame
    sensor: str = ""  # and for the one that they move
    in_tf: bool = False
    clock_offset: float = 0.0  # seconds by which their clock is ahead of the scans'


def file_readings(path: Path, recording: Recording) -> list[Reading]:
    """The readings of a file of poses, the likeliest first."""
    recording.consulted.append(path)
    leading, layouts = _layouts(path, read_rows(path))
    readings = [
        replace(matched, source=f"{path}{how}{matched.source}")
        for how, poses in layouts
        for matched in _matched(path, leading, poses, recording)
    ]
    readings[1:] = [replace(each, stated=False) for each in readings[1:]]
    places = path.with_name("calib.txt"), recording.beside("calib.txt")
    if calibration := next((each for each in places if each and each.is_file()), None):
        recording.consulted.append(calibration)
        try:
            camera_from_lidar = as_matrices(read_rows(calibration, "Tr:"))[0]
            poses = np.linalg.inv(camera_from_lidar) @ readings[0].poses @ camera_from_lidar
        except (DataError, ValueError):  # other tools have files of that name too
            return readings
        source = f"{readings[0].source}, moved from the camera to the LiDAR by calib.txt"
        readings.append(replace(readings[0], source=source, poses=poses, stated=False))
    return readings


def _layouts(path: Path, rows: NDArray) -> tuple[NDArray, list[tuple[str, Poses]]]:
    """The columns before the pose; and the lines' poses, in each way that they can be read."""
    width = rows.shape[1]
    for start in (n for n in range(3) if width - n in (12, 16)):
        poses = as_matrices(rows[:, start:])
        if are_rotations(poses[are_known(poses)]):
            return rows[:, :start], [("", poses)]
    if width in (12, 16):
        raise DataError(f"{path} does not hold rotations. Write each 3 x 4 pose row by row.")
    for start in (n for n in (width - 7, 1, 2) if 0 <= n <= min(width - 7, 2)):
        seven = rows[:, start : start + 7]
        lengths = np.linalg.norm(seven[:, 3:], axis=1)
        if np.allclose(lengths[lengths > 0], 1, atol=0.02):
            w_first = ", with w first", poses_of(seven[:, [0, 1, 2, 4, 5, 6, 3]])
            both = [("", poses_of(seven)), w_first]
            return rows[:, :start], both[:: -1 if says_w_first(path) else 1]
    raise DataError(
        f"{path} has {width} numbers a line, which are no pose. Give a 3 x 4 matrix row by row, or "
        "x, y, z and a unit quaternion; a time or a frame number may come first."
    )


def _matched(path: Path, leading: NDArray, poses: Poses, recording: Recording) -> list[Reading]:
    """Each way of telling which line is whose."""
    stamps = in_seconds(leading) if leading.size else None
    counted = leading.shape[1] == 1 and are_counts(leading[:, 0])
    stamps = stamps if stamps is not None and are_times(stamps) else None
    by_time = [] if stamps is None else list(_by_time(stamps, poses, recording))
    others = []
    if len(poses) == len(recording) or not leading.size:
        own = stamps if recording.times is None and not counted else None
        others.append(Reading("", poses[recording.lines(len(poses), path)], times=own))
    if counted:
        by_number = dict(zip(leading[:, 0].tolist(), poses, strict=True))
        numbers = (
            range(len(recording)) if recording.frame_numbers is None else recording.frame_numbers
        )
        found = [by_number.get(n, np.full((4, 4), np.nan)) for n in numbers]
        others.append(Reading(", by frame number", np.array(found)))
    readings = others + by_time if counted else by_time + others
    if readings := [each for each in readings if are_known(each.poses).any()]:
        return readings
    times, span = recording.times, "" if stamps is None else f", from {stamps[0]:.1f} s"
    start = (
        "no times.txt or stamps in its names" if times is None else f"starts at {times[0]:.1f} s"
    )
    raise DataError(
        f"{path} has {len(poses):,} poses{span}, but {recording} has {len(recording):,} scans, and "
        f"{start}. Give both the same clock, or give one pose for each scan."
    )


def _by_time(stamps: Seconds, poses: Poses, recording: Recording) -> Iterator[Reading]:
    if recording.times is None or not (known := are_known(poses)).any():
        return
    rotations = scipy.spatial.transform.Rotation.from_matrix(poses[known, :3, :3]).as_quat()
    trajectory = Trajectory(np.column_stack([stamps[known], poses[known, :3, 3], rotations]))
    clocks = [(", by time", recording.times)]
    if recording.bags:
        # Lines that have the recorder's very times were made from those.
        exact = np.isin(recording.logged.round(3), stamps.round(3)).mean() > 0.5
        first = exact and not np.isin(recording.times.round(3), stamps.round(3)).all()
        clocks.insert(0 if first else 1, (", by the recorder's times", recording.logged))
    for how, times in clocks:
        if times.min() <= stamps.max() and stamps.min() <= times.max():
            yield Reading(how, trajectory.at(times))
