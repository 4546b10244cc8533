"""LiDAR odometry: point-to-plane ICP, with KISS-ICP (Vizzo et al., 2023) for a coarse search.

An estimate counts only if it passes the free-space test of `range_image.py`.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy  # which imports a part on its first use
import torch

from ringvox.drives.mount import LEVEL_COSINE, Vector, find_ground
from ringvox.drives.range_image import (
    GROSS_VIOLATION,
    LOW_VIOLATION,
    MAX_VIOLATION,
    MIN_POINTS,
    Points,
    RangeImage,
)
from ringvox.geometry import Pose, moved
from ringvox.io.clouds.cloud import explaining

# Lengths, in units of `RangeImage.scale`, which is a metre outdoors.
_MIN_RANGE = 3
_MAX_RANGE = 100
_MAX_GROUND_RANGE = 15
_COARSE_KERNEL = 1.5  # the width of KISS-ICP's robust kernel
_FINE_KERNELS = np.geomspace(1, 0.1, 8)  # the same, in each iteration of point-to-plane ICP
_GUESS_SHIFT = 4
_PREDICTION_ERROR = 1  # within which a motion agrees with the constant-velocity prediction

_GUESS_YAWS = (15, -15, 30, -30, 45, -45)  # degrees
_SUBMAP_SCANS = 3
_NORMAL_NEIGHBOURS = 10
_OBSTACLES_PER_GROUND_POINT = 10
TRAFFIC_HEADROOM = (
    1.3  # times a correct pose's violation, which the next pose may have unchallenged
)


class ScanPose(NamedTuple):
    """A sensor's (4, 4) pose in the frame of one part of a drive, or None if it is unknown."""

    pose: Pose | None
    part: int = 0
    break_cause: str = ""  # why the scan has no pose, or starts a new part


class Odometry:
    """Estimates the poses of a drive's scans in order. `up` is the expected up direction."""

    def __init__(self, up: Vector) -> None:
        self._up = up
        self._parts = 0
        # The current part's submap; and that of a scan that did not fit it, and may start the next.
        self._submaps: list[Submap] = []

    def place(self, image: RangeImage, time: float) -> ScanPose:
        """Estimate the next scan's pose. A scan that fits no submap starts a new part."""
        if len(image.xyz) < MIN_POINTS:
            return ScanPose(None, 0, "it has too few points to be placed")
        if not image.constrains_motion:
            return ScanPose(None, 0, "nothing in its view shows how far it has moved")
        for submap in self._submaps:
            if (pose := submap.register(image, time)) is not None:
                self._submaps = [submap]
                return ScanPose(pose, submap.part)
        self._parts += 1
        self._submaps[1:] = [Submap(image, self._up, time, self._parts)]
        cause = "it does not fit the scan before" if self._parts > 1 else ""
        return ScanPose(np.eye(4), self._parts, cause)


class Submap:
    """The latest few scans that were registered to each other, in the frame of the first scan."""

    def __init__(self, image: RangeImage, up: Vector, time: float = 0.0, part: int = 0) -> None:
        with explaining("Registering scans", "failed", ""):
            from kiss_icp.config import KISSConfig
            from kiss_icp.kiss_icp import KissICP

        self.part = part
        self._scale = scale = image.scale
        config = KISSConfig(
            data={
                "max_range": _MAX_RANGE * scale,
                "min_range": _MIN_RANGE * scale,
                "deskew": False,
            },
            mapping={"voxel_size": scale},
            registration={
                "max_num_iterations": 100,
                "convergence_criterion": 1e-3,
                "max_num_threads": torch.get_num_threads(),
            },
        )
        self._kiss = KissICP(config)
        self._ground = find_ground(image.xyz, up)
        self._up = self._ground.up if self._ground else up
        self._last_image = image
        self._last_pose = np.eye(4)
        self._last_time = time
        self._last_motion: tuple[Pose, float] | None = None  # with the seconds that it took
        self._usual_violation = LOW_VIOLATION  # which needs no search; traffic raises it
        _, dense = self._downsample(image)
        self._points = deque([dense], maxlen=_SUBMAP_SCANS)

    def register(self, image: RangeImage, time: float) -> Pose | None:
        """Add the next scan and return its pose; or return None, if no pose fits it."""
        sparse, dense = self._downsample(image)
        seconds = time - self._last_time
        if self._last_motion:
            last_motion, duration = self._last_motion
            predicted = _scaled(last_motion, seconds / duration if duration > 0 else 1)
            guesses = [predicted, predicted]  # without the coarse search, and then with it
            good_enough = min(self._usual_violation, MAX_VIOLATION)
        else:
            predicted = None
            guesses = [np.eye(4)]
            good_enough = LOW_VIOLATION / 2
        all_guesses = chain(guesses, self.shifted_guesses(), self._turned_guesses())
        motion, violation = self.search(image, all_guesses, good_enough, sparse)

        limit = MAX_VIOLATION
        if predicted is not None:
            error = image.motion_size(np.linalg.inv(predicted) @ motion)
            if error < _PREDICTION_ERROR:
                limit = max(MAX_VIOLATION, min(2 * self._usual_violation, GROSS_VIOLATION))
        if violation > limit:
            return None
        self._last_image = image
        self._last_pose = _orthonormalised(self._last_pose @ motion)
        self._last_time = time
        self._last_motion = motion, seconds
        self._usual_violation = max(LOW_VIOLATION, TRAFFIC_HEADROOM * violation)
        self._points.append(moved(self._last_pose, dense))
        return self._last_pose

    def search(
        self,
        image: RangeImage,
        guesses: Iterable[Pose],
        good_enough: float,
        sparse: Points | None = None,
    ) -> tuple[Pose, float]:
        """Run ICP from each guess of the motion since the last scan, until a result's free-space
        violation is below `good_enough`. Return the best motion and its violation.

        The first guess is usually near, so it skips KISS-ICP's coarse search. `sparse` is the
        downsampled scan, if the caller has it already.
        """
        if sparse is None:
            sparse, _ = self._downsample(image)
        points = np.vstack(self._points)
        fine_icp = _PointToPlaneIcp(points)
        kernel = _COARSE_KERNEL * self._scale
        voxel_map = self._kiss.local_map
        voxel_map.clear()
        best_motion, best_violation = np.eye(4), math.inf
        for attempt, guess in enumerate(guesses):
            pose = _orthonormalised(self._last_pose @ guess)
            if attempt == 1:
                voxel_map.add_points(points)
            if attempt >= 1:
                pose = self._kiss.registration.align_points_to_map(
                    sparse, voxel_map, pose, 3 * kernel, kernel
                )
            pose = fine_icp.refine(sparse, pose, self._scale)
            motion = np.linalg.inv(self._last_pose) @ pose
            violation = self._last_image.violation(image, motion)
            if violation < best_violation:
                best_motion, best_violation = motion, violation
            if best_violation < good_enough:
                break
        return best_motion, best_violation

    def shifted_guesses(self) -> Iterator[Pose]:
        """Yield no motion, then a shift along each level axis: ICP reaches only a few metres."""
        yield np.eye(4)
        for axis in np.vstack([np.eye(3), -np.eye(3)]):
            if abs(axis @ self._up) < LEVEL_COSINE:
                shift = np.eye(4)
                shift[:3, 3] = _GUESS_SHIFT * self._scale * (axis - axis @ self._up * self._up)
                yield shift

    def _turned_guesses(self) -> Iterator[Pose]:
        for degrees in _GUESS_YAWS:
            yield _rigid_motion(self._up * math.radians(degrees), np.zeros(3))

    def _downsample(self, image: RangeImage) -> tuple[Points, Points]:
        """Return a scan's sparse points for registration, and its denser points for the submap.

        The rings on the ground travel with the sensor and would hold ICP back, so only enough of
        the ground stays to constrain the height and the tilt.
        """
        xyz = np.ascontiguousarray(image.xyz)
        xyz = self._kiss.preprocessor.preprocess(xyz, np.zeros(0), np.eye(4))
        if self._ground is None:
            return self._kiss.voxelize(xyz)
        is_obstacle = self._ground.is_obstacle(xyz)
        is_near = np.linalg.norm(xyz, axis=1) < _MAX_GROUND_RANGE * self._scale
        sparse, dense = self._kiss.voxelize(xyz[is_obstacle])
        sparse_ground, dense_ground = self._kiss.voxelize(xyz[~is_obstacle & is_near])
        stride = 1 + _OBSTACLES_PER_GROUND_POINT * len(sparse_ground) // (len(sparse) + 1)
        return np.vstack([sparse, sparse_ground[::stride]]), np.vstack([dense, dense_ground])


class _PointToPlaneIcp:
    """Point-to-plane ICP against fixed (N, 3) points. KISS-ICP is point-to-point, which a sparse
    sensor's ring pattern biases towards no motion."""

    def __init__(self, xyz: Points) -> None:
        self._xyz = xyz
        self._tree = scipy.spatial.KDTree(xyz, balanced_tree=False)
        self._normals = np.full_like(xyz, np.nan)  # computed as they are needed

    def refine(self, points: Points, pose: Pose, scale: float) -> Pose:
        """Improve the pose of (M, 3) points by damped Gauss-Newton steps with Cauchy weights."""
        if len(self._xyz) <= MIN_POINTS:
            return pose
        for width in _FINE_KERNELS * scale:
            position = pose[:3, 3]
            placed = moved(pose, points)
            distances, nearest = self._tree.query(placed, distance_upper_bound=scale + 2 * width)
            matched = distances < np.inf
            placed, nearest = placed[matched], nearest[matched]
            normals = self._normals_at(nearest)
            residuals = ((placed - self._xyz[nearest]) * normals).sum(1)
            jacobian = np.hstack([np.cross(placed - position, normals), normals])
            weighted = jacobian.T / (1 + (residuals / width) ** 2)
            update = -np.linalg.solve(weighted @ jacobian + np.eye(6), weighted @ residuals)
            pose = _rigid_motion(update[:3], np.zeros(3)) @ pose
            pose[:3, 3] = position + update[3:]
        return pose

    def _normals_at(self, rows: np.ndarray) -> Points:
        new = np.unique(rows[np.isnan(self._normals[rows, 0])])
        around = self._xyz[self._tree.query(self._xyz[new], _NORMAL_NEIGHBOURS)[1]]
        around -= around.mean(1, keepdims=True)
        self._normals[new] = np.linalg.eigh(around.transpose(0, 2, 1) @ around)[1][:, :, 0]
        return self._normals[rows]


def _orthonormalised(pose: Pose) -> Pose:
    """Return the pose with an exact rotation. kiss-icp aborts on one that is 1e-10 off."""
    return _scaled(pose, 1)


def _scaled(motion: Pose, factor: float) -> Pose:
    """Multiply a motion's rotation angle and its translation by `factor`."""
    rotation_vector = scipy.spatial.transform.Rotation.from_matrix(motion[:3, :3]).as_rotvec()
    return _rigid_motion(rotation_vector * factor, motion[:3, 3] * factor)


def _rigid_motion(rotation_vector: Vector, translation: Vector) -> Pose:
    pose = np.eye(4)
    pose[:3, :3] = scipy.spatial.transform.Rotation.from_rotvec(rotation_vector).as_matrix()
    pose[:3, 3] = translation
    return pose
