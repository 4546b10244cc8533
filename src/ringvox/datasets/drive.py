"""Scans in time. A drive knows how they are stored and where they were taken, but no classes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ringvox.errors import DataError
from ringvox.geometry import apply_pose
from ringvox.io.binary import UNPACK_SCANS, count_points, read_points, require_width
from ringvox.scans.plausibility import (
    FEW,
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
_SIMILAR_RATE = 1.25  # stamps jitter, and a 10 Hz sensor may spin at 9.6
_MOST_CLIPPED = 0.01  # of a scan's points; a stray value is no reason to stop a training
_WITHOUT_INTENSITY = (
    "Scans without it can be used as your own: -c seg/finetune, with "
    "--data.conventions.intensity_field none."
)


class Drive(ABC, Generic[Key]):
    """The recordings under one root. A `Key` names one scan."""

    sensor: Sensor
    _width_checked = False
    fields: ClassVar[tuple[str, ...]]  # a file's float32 columns; the fourth is the intensity

    @abstractmethod
    def scan_path(self, key: Key) -> Path: ...

    def rings(self, points: Tensor) -> tuple[Tensor, str | None]:
        """(N,) for a file's rows; and what they were guessed from, if the file lacks them."""
        rings, way = recover_rings(points[:, :3], self.sensor.beams)
        return rings, None if way == IN_ORDER else way

    @abstractmethod
    def poses(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """(N, 4, 4) from the LiDAR to a frame that these scans, of one recording, share."""

    def count_points(self, key: Key, remedy: str = UNPACK_SCANS) -> int:
        """From the file's size, asked for once. It raises if the file is missing or cut short."""
        if key not in self._counts:
            self._counts[key] = count_points(self.scan_path(key), len(self.fields), remedy)
        return self._counts[key]

    @cached_property
    def _counts(self) -> dict[Key, int]:
        return {}

    def xyz(self, key: Key) -> Tensor:
        """(N, 3), for what needs no intensity and feeds no model."""
        return torch.from_numpy(read_points(self.scan_path(key), len(self.fields))[:, :3].copy())

    def scan(self, key: Key) -> Scan:
        path, full = self.scan_path(key), self.sensor.max_intensity
        rows = read_points(path, len(self.fields))
        self._require_plausible(path, rows)
        points = torch.from_numpy(rows)
        reflectivity = (points[:, 3] / full).clamp_(0, 1)
        rings, guessed_from = self.rings(points)
        if guessed_from and len(points) >= FEW:
            note_oddity("guessed rings", f"{path} has its rings guessed from {guessed_from}.")
        return Scan.from_sensor(points[:, :3].contiguous(), reflectivity, rings)

    def _require_plausible(self, path: Path, rows: NDArray[np.float32]) -> None:
        full = self.sensor.max_intensity
        with heuristic():
            if not self._width_checked:  # until one passes, since the files are written alike
                require_width(path, len(self.fields))
                self._width_checked = True
        with heuristic(true_cause=lambda: require_width(path, len(self.fields))):
            remedy = "Save it in metres, around its sensor."
            require_one_scan(path, rows[:, :3], remedy=remedy)
            if not varies(rows[:, 3]):
                raise DataError(f"{path} has no {self.fields[3]} that varies. {_WITHOUT_INTENSITY}")
            remedy = f"Rescale it to 0-{full:g}."
            require_intensity(path, self.fields[3], rows[:, 3], full, _MOST_CLIPPED, remedy)

    def relative_poses(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """The same, into the first scan's frame."""
        poses = self.poses(keys)
        return np.linalg.inv(poses[0]) @ poses

    def merge(
        self, keys: Sequence[Key], lags: Sequence[float], min_distance: float, whole: bool
    ) -> Scan:
        """`merge_sweeps` on these scans."""
        scans = map(self.scan, keys)
        return merge_sweeps(scans, self.relative_poses(keys), lags, min_distance, whole)


def merge_sweeps(
    scans: Iterable[Scan],
    poses: Iterable[NDArray[np.float64]],
    lags: Iterable[float],
    min_distance: float,
    whole: bool,
) -> Scan:
    """The first scan, with the others moved into its frame by their (4, 4) `poses`. `lags` are in
    seconds. If the first is to stay `whole`, `min_distance` is only for the others."""
    parts: list[Scan] = []
    for scan, pose, lag in zip(scans, poses, lags, strict=True):
        scan = scan.beyond(min_distance if parts or not whole else 0)
        xyz = apply_pose(pose, scan.xyz) if parts else scan.xyz
        origin = apply_pose(pose, torch.zeros(1, 3)).expand_as(xyz)
        age = max(lag, _LEAST_LAG) if parts else 0
        parts.append(replace(scan, xyz=xyz, lag=scan.lag + age, origin=origin))
    return Scan.merge(parts)


def usual_interval(intervals: ArrayLike) -> float | None:
    """Of these times from one scan to the next, in seconds."""
    forward = (seconds := np.asarray(intervals))[seconds > 0]
    return round(float(np.median(forward)), 4) or None if len(forward) else None


def choose_sweeps(lags: NDArray[np.float64], sweeps: int, period: float | None) -> list[int]:
    """Places in the rising (N,) `lags`, of which the first is the key frame's 0: that, and the
    scans that stand for as many `sweeps`, `period` seconds apart. Without one, the latest."""
    step = sweep_step(usual_interval(np.diff(lags)), period)
    places = sorted({int(n * step + 0.49) for n in range(sweeps + 1)})
    longest = _SIMILAR_RATE * (sweeps + 1) * period if period else np.inf
    return [place for place in places if place < len(lags) and lags[place] <= longest]


def sweep_step(interval: float | None, period: float | None) -> float:
    """How many of a sensor's scans, `interval` seconds apart, pass in a model's sweep `period`."""
    step = period / interval if period and interval else 1.0
    return 1.0 if 1 / _SIMILAR_RATE < step < _SIMILAR_RATE else step
