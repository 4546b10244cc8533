"""Poses from the scans alone, by KISS-ICP (Vizzo et al., 2023), with a check of each."""

from typing import Any

import numpy as np
import scipy  # which imports a part on its first use
import torch
from numpy.typing import NDArray

from ringvox.datasets.own.ground import find_ground, is_off_ground
from ringvox.geometry import Pose, moved
from ringvox.io.clouds.cloud import explaining

# Overlaps. Real scans that are registered have 0.65 to 0.9; those of one street that are not, up
# to 0.35; and those of two places, up to 0.15.
FITS = 0.5
_STILL_FITS = 0.3  # once the velocity is known, and traffic may hide much
_SURELY_FITS = 0.75

_FEWEST_POINTS = 50
# In voxels, which are a metre out of doors.
_RANGE, _BLIND, _NEAR_GROUND, _NEAR_ENOUGH = 100, 3, 15, 0.5
# A recording may start at speed, and ICP only reaches a few metres.
_FIRST_STEPS = np.array([[0, 0, 0], [4, 0, 0], [0, 4, 0], [-4, 0, 0], [0, -4, 0]])
_MOST_SEARCHES = 4  # in a row that fail


class Reference:
    """A scan's (N, 3) points around its sensor, to compare others with. `up` is as expected."""

    def __init__(self, xyz: NDArray[np.float64], up: NDArray[np.float64]) -> None:
        self.ground = find_ground(xyz, up)
        reach = np.quantile(np.linalg.norm(xyz, axis=1), 0.95) if len(xyz) else 0
        self.voxel = float(np.clip(reach / 25, 0.25, 1.0))
        self.replace(xyz)

    def replace(self, xyz: NDArray[np.float64]) -> None:
        """By a later scan of the same sensor and surroundings."""
        self.xyz, self._tree = xyz, scipy.spatial.KDTree(xyz, balanced_tree=False)

    def telling(self, xyz: NDArray[np.float64]) -> NDArray[np.float64]:
        """Without the far ground. Its rings travel with the sensor, and would hold ICP back."""
        near = np.linalg.norm(xyz, axis=1) < _NEAR_GROUND * self.voxel
        return xyz[near | is_off_ground(xyz, self.ground)]

    def overlap(self, xyz: NDArray[np.float64], pose: Pose) -> float:
        """The share of what stands around another scan's sensor, at `pose`, that this has too.

        The ground and the vehicle look alike anywhere. Each voxel counts once, since points crowd
        near a sensor. It is NaN if too few do."""
        xyz = xyz[is_off_ground(xyz, self.ground)]
        reach = np.linalg.norm(xyz, axis=1) / self.voxel
        xyz = xyz[(reach > _BLIND) & (reach < 0.4 * _RANGE)]
        cells = np.floor(xyz / self.voxel) @ [1, 2**8, 2**16]
        xyz = xyz[np.unique(cells, return_index=True)[1]]
        if len(xyz) < _FEWEST_POINTS:
            return np.nan
        limit = _NEAR_ENOUGH * self.voxel
        return float((self._tree.query(moved(pose, xyz), 1, 0, 2, limit)[0] < limit).mean())


class Odometry:
    def __init__(self, up: NDArray[np.float64]) -> None:
        self._up, self._failures = up, 0
        self._last: Reference | None = None
        self._icp: Any = None  # None until two scans have been registered

    def can_place(self, xyz: NDArray[np.float64]) -> bool:
        """A driver may send an empty or partial scan, which must not become the reference."""
        usual = len(self._last.xyz) if self._last else 0
        return len(xyz) >= max(_FEWEST_POINTS, usual // 10)

    def register(self, xyz: NDArray[np.float64], intervals: float | None) -> Pose | None:
        """The pose of a scan's (N, 3) points in the frame of the scan before. None if it does not
        fit there, and then it is the first of a new path.

        `intervals` is the time since that scan, over the time before it; None after a gap."""
        step = None
        if self._last is not None:
            if self._icp is not None and intervals is not None:
                step = self._follow(self._last, xyz, intervals)
            if step is None:
                step = self._search(self._last, xyz)
            self._failures = 0 if step is not None else self._failures + 1
        if self._last is None or step is None:
            self._last, self._icp = Reference(xyz, self._up), None
        else:
            self._last.replace(xyz)
        return step

    def _follow(self, last: Reference, xyz: NDArray, intervals: float) -> Pose | None:
        repeats = max(round(intervals), 1)  # scans may have been dropped
        guess = np.linalg.matrix_power(self._icp.last_delta, repeats)
        if intervals < 0.75:
            guess[:3, 3] *= intervals
        step = _registered(self._icp, last.telling(xyz), guess)
        return step if last.overlap(xyz, step) >= _STILL_FITS else None

    def _search(self, last: Reference, xyz: NDArray) -> Pose | None:
        best, self._icp = FITS, None
        for shift in _FIRST_STEPS[: None if self._failures < _MOST_SEARCHES else 1]:
            icp, guess = _new_icp(last.voxel), np.eye(4)
            _registered(icp, last.telling(last.xyz), np.eye(4))
            guess[:3, 3] = shift * last.voxel
            step = _registered(icp, last.telling(xyz), guess)
            if (overlap := last.overlap(xyz, step)) > best:
                best, self._icp = overlap, icp
            if best >= _SURELY_FITS:
                break
        return self._icp and self._icp.last_delta.copy()


def _new_icp(voxel: float) -> Any:
    with explaining("Estimating poses", "failed", "Give --poses."):
        from kiss_icp.config import KISSConfig
        from kiss_icp.kiss_icp import KissICP

    config = KISSConfig(
        data={"max_range": _RANGE * voxel, "min_range": _BLIND * voxel, "deskew": False},
        mapping={"voxel_size": voxel},
        adaptive_threshold={"initial_threshold": 2 * voxel},
        registration={
            "max_num_iterations": 100,
            "convergence_criterion": 1e-3,
            "max_num_threads": torch.get_num_threads(),
        },
    )
    return KissICP(config)


def _registered(icp: Any, xyz: NDArray, guess: Pose) -> Pose:
    """The step from the scan before."""
    icp.last_delta = guess
    icp.register_frame(np.ascontiguousarray(xyz), np.zeros(0))
    return icp.last_delta.copy()
