"""Recorded scans with their poses and times, the merging of sweeps, and readers built on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ringvox.datasets.reader import Reader
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import apply_pose
from ringvox.io.binary import UNPACK_SCANS, count_points, read_points, require_file, require_width
from ringvox.scans.plausibility import (
    MIN_POINTS_TO_JUDGE,
    heuristic,
    note_oddity,
    require_intensity,
    require_one_scan,
    varies,
)
from ringvox.scans.rings import IN_ORDER, recover_rings
from ringvox.sensors import Sensor
from ringvox.structures import Scan

Key = TypeVar("Key")

_LEAST_LAG = 1e-6  # seconds; a lag of 0 marks the key frame, even if stamps repeat
_SIMILAR_RATE = 1.25  # scan rates within this ratio count as equal; a 10 Hz sensor may spin at 9.6
_MOST_CLIPPED = 0.01  # fraction of a scan's points; a stray intensity is no reason to stop a run
_WITHOUT_INTENSITY = (
    "Scans without it can be used as your own: -c seg/finetune, with "
    "--data.conventions.intensity_field none."
)


class Drive(ABC, Generic[Key]):
    """The scans under one root, with their poses and times but no labels. A `Key` names one scan.

    By default a scan is a headerless float32 file with the columns `fields`. A drive that offers
    sweeps overrides `sweep_keys`, `sweep_lags` and `sweep_period`.
    """

    sensor: Sensor
    fields: ClassVar[tuple[str, ...]]  # a file's columns; the fourth is the intensity
    _width_checked = False

    @abstractmethod
    def scan_path(self, key: Key) -> Path:
        """Return the file that holds a scan."""

    @abstractmethod
    def poses(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """Return (N, 4, 4) poses from the LiDAR to a world frame, for scans of one recording."""

    def relative_poses(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """Return (N, 4, 4) poses from each scan's LiDAR frame to that of the first scan."""
        poses = self.poses(keys)
        return np.linalg.inv(poses[0]) @ poses

    def sweep_keys(self, key: Key, sweeps: int) -> list[Key]:
        """Return `key`, then up to `sweeps` earlier scans, the latest first."""
        if sweeps:
            raise ConfigError(f"{type(self).__name__} has no sweeps. Set --data.sweeps 0.")
        return [key]

    def sweep_lags(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """Return the (N,) seconds between each scan and the first, which is the key frame."""
        return np.zeros(len(keys))

    def sweep_period(self, key: Key) -> float | None:
        """Return the usual seconds from one sweep to the next in a scan's recording, if known."""
        return None

    def count_points(self, key: Key, remedy: str = UNPACK_SCANS) -> int:
        """Count a scan's points from its file's size. Raises if it is missing or truncated."""
        if key not in self._point_counts:
            self._point_counts[key] = count_points(self.scan_path(key), len(self.fields), remedy)
        return self._point_counts[key]

    @cached_property
    def _point_counts(self) -> dict[Key, int]:
        return {}

    def xyz(self, key: Key) -> Tensor:
        """Read only a scan's (N, 3) positions, without checking that they are plausible."""
        return torch.from_numpy(read_points(self.scan_path(key), len(self.fields))[:, :3].copy())

    def scan(self, key: Key) -> Scan:
        """Read and check one scan, in its LiDAR's frame."""
        path = self.scan_path(key)
        rows = read_points(path, len(self.fields))
        self._require_plausible(path, rows)
        points = torch.from_numpy(rows)
        reflectivity = (points[:, 3] / self.sensor.max_intensity).clamp_(0, 1)
        rings, guessed_from = self.rings(points)
        if guessed_from and len(points) >= MIN_POINTS_TO_JUDGE:
            note_oddity("guessed rings", f"{path} has its rings guessed from {guessed_from}.")
        return Scan.from_sensor(points[:, :3].contiguous(), reflectivity, rings)

    def rings(self, points: Tensor) -> tuple[Tensor, str | None]:
        """Return the (N,) rings of a file's rows, and what they were guessed from, if they were."""
        rings, method = recover_rings(points[:, :3], self.sensor.beams)
        return rings, None if method == IN_ORDER else method

    def _require_plausible(self, path: Path, rows: NDArray[np.float32]) -> None:
        with heuristic():
            if not self._width_checked:  # one file is enough, since they are all written alike
                require_width(path, len(self.fields))
                self._width_checked = True
        with heuristic(lambda: require_width(path, len(self.fields))):
            require_one_scan(path, rows[:, :3], remedy="Save it in metres, around its sensor.")
            if not varies(rows[:, 3]):
                raise DataError(f"{path} has no {self.fields[3]} that varies. {_WITHOUT_INTENSITY}")
            full = self.sensor.max_intensity
            remedy = f"Rescale it to 0-{full:g}."
            require_intensity(path, self.fields[3], rows[:, 3], full, _MOST_CLIPPED, remedy)


class DriveReader(Reader):
    """A reader whose scans and sweeps come from a `Drive`, with a label file for each frame."""

    drive: Drive
    remedy = "Unpack the dataset's labels into the root."  # for a label file that is missing

    @abstractmethod
    def truth_path(self, frame_id: str) -> Path:
        """Return the frame's label file, which may not exist."""

    def scan_key(self, frame_id: str) -> Any:
        """Return the drive's key for the frame's own scan."""
        return frame_id

    def sweep_keys(self, frame_id: str) -> list[Any]:
        """Return the drive's keys for the frame's own scan and then its sweeps."""
        sweeps = self.inputs.sweeps if self.inputs else 0
        return self.drive.sweep_keys(self.scan_key(frame_id), sweeps)

    def scan(self, frame_id: str) -> Scan:
        drive = self.drive
        if self.inputs is None:
            return drive.scan(self.scan_key(frame_id))
        keys = self.sweep_keys(frame_id)
        lags = drive.sweep_lags(keys).tolist()
        poses = drive.relative_poses(keys)
        scans = map(drive.scan, keys)
        return merge_sweeps(scans, poses, lags, self.inputs.min_distance, self.whole_key_frame)

    def xyz(self, frame_id: str) -> Tensor:
        if type(self).scan is not DriveReader.scan:  # a subclass may choose other points
            return super().xyz(frame_id)
        return self.drive.xyz(self.scan_key(frame_id))

    def sweep_period(self) -> float | None:
        return self.drive.sweep_period(self.scan_key(self.frame_ids[0]))

    def has_truth(self, frame_id: str) -> bool:
        return self.truth_path(frame_id).is_file()

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        paths = self.check_input_files(frame_id)
        return paths + self.check_truth_files(frame_id) if labelled else paths

    def check_input_files(self, frame_id: str) -> list[Path]:
        """Check the sizes of the files of the frame's scan and sweeps, and return those files."""
        self.drive.count_points(self.scan_key(frame_id))  # its fault comes before any sweep's
        keys = self.sweep_keys(frame_id)
        for key in keys:
            self.drive.count_points(key)
        return [self.drive.scan_path(key) for key in keys]

    def check_truth_files(self, frame_id: str) -> list[Path]:
        """Check that the frame's label files exist, and return them."""
        path = self.truth_path(frame_id)
        require_file(path, self.remedy)
        return [path]


def merge_sweeps(
    scans: Iterable[Scan],
    poses: Iterable[NDArray[np.float64]],
    lags: Iterable[float],
    min_distance: float,
    whole: bool,
) -> Scan:
    """Merge a key frame and its sweeps into one scan, in the key frame's LiDAR frame.

    Args:
        scans: The key frame, then the sweeps.
        poses: A (4, 4) pose for each scan, from its LiDAR frame to the key frame's.
        lags: The seconds between each scan and the key frame.
        min_distance: Points within this many metres of their sensor, in both x and y, are dropped.
        whole: Keep every point of the key frame, whatever `min_distance` is.
    """
    parts: list[Scan] = []
    for scan, pose, lag in zip(scans, poses, lags, strict=True):
        if parts:
            scan = scan.beyond(min_distance)
            xyz = apply_pose(pose, scan.xyz)
            scan = replace(scan, xyz=xyz, lag=scan.lag + max(lag, _LEAST_LAG))
        elif not whole:
            scan = scan.beyond(min_distance)
        origin = apply_pose(pose, torch.zeros(1, 3)).expand_as(scan.xyz)
        parts.append(replace(scan, origin=origin))
    return Scan.merge(parts)


def usual_interval(intervals: ArrayLike) -> float | None:
    """Return the median of the positive times between scans, in seconds, or None without any."""
    seconds = np.asarray(intervals)
    positive = seconds[seconds > 0]
    if not len(positive):
        return None
    return round(float(np.median(positive)), 4) or None


def choose_sweeps(lags: NDArray[np.float64], sweeps: int, period: float | None) -> list[int]:
    """Choose the key frame and up to `sweeps` earlier scans that are about `period` seconds apart.

    `lags` (N,) are the scans' seconds before the key frame, rising from its own 0. Returns indices
    into them. If `period` is None, the latest scans are chosen.
    """
    step = sweep_step(usual_interval(np.diff(lags)), period)
    indices = sorted({int(n * step + 0.49) for n in range(sweeps + 1)})  # halves round down
    longest_lag = _SIMILAR_RATE * (sweeps + 1) * period if period else np.inf
    return [index for index in indices if index < len(lags) and lags[index] <= longest_lag]


def sweep_step(interval: float | None, period: float | None) -> float:
    """Return how many scans, `interval` seconds apart, pass in a model's sweep `period`."""
    step = period / interval if period and interval else 1.0
    return 1.0 if 1 / _SIMILAR_RATE < step < _SIMILAR_RATE else step
