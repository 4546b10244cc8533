"""Scans in time. A drive knows how they are stored and where they were taken, but no classes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.geometry import apply_pose
from ringvox.sensors import Sensor
from ringvox.structures import Scan

Key = TypeVar("Key")


class Drive(ABC, Generic[Key]):
    """The recordings under one root. A `Key` names one scan."""

    sensor: ClassVar[Sensor]

    @abstractmethod
    def scan_path(self, key: Key) -> Path: ...

    @abstractmethod
    def count_points(self, key: Key) -> int:
        """From the file's size. It raises if the file is missing or cut short."""

    @abstractmethod
    def scan(self, key: Key) -> Scan: ...

    @abstractmethod
    def poses(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """(N, 4, 4) from the LiDAR to a frame that these scans, of one recording, share."""

    def relative_poses(self, keys: Sequence[Key]) -> NDArray[np.float64]:
        """The same, into the first scan's frame."""
        poses = self.poses(keys)
        return np.linalg.inv(poses[0]) @ poses

    def merge(self, keys: Sequence[Key], lags: Sequence[float], min_distance: float) -> Scan:
        """The first scan, with the others moved into its frame. `lags` are in seconds."""
        scans: list[Scan] = []
        for key, pose, lag in zip(keys, self.relative_poses(keys), lags, strict=True):
            scan = self.scan(key).beyond(min_distance)
            xyz = apply_pose(pose, scan.xyz) if scans else scan.xyz
            origin = apply_pose(pose, torch.zeros(1, 3)).expand_as(xyz)
            scans.append(replace(scan, xyz=xyz, lag=scan.lag + lag, origin=origin))
        return Scan.merge(scans)
