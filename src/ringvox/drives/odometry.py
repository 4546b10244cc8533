"""Poses from the scans alone, each put to the test. KISS-ICP (Vizzo et al., 2023) searches."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import scipy  # which imports a part on its first use
import torch

from ringvox.drives.ground import Vector, find_ground
from ringvox.drives.view import CLEAR, FEWEST_POINTS, FITS, GROSS, Points, View
from ringvox.geometry import Pose, moved
from ringvox.io.clouds.cloud import explaining

_NEAR_GROUND, _KERNEL = 15, 1.5  # in units of a view's scale


class Track:
    """Scans that have been registered to each other. Poses are in the frame of the first."""

    def __init__(self, view: View, up: Vector, time: float = 0.0, part: int = 0) -> None:
        with explaining("Registering scans", "failed", ""):
            from kiss_icp.config import KISSConfig
            from kiss_icp.kiss_icp import KissICP

        config = KISSConfig(
            data={"max_range": 100 * view.scale, "min_range": 3 * view.scale, "deskew": False},
            mapping={"voxel_size": view.scale},
            registration={
                "max_num_iterations": 100,
                "convergence_criterion": 1e-3,
                "max_num_threads": torch.get_num_threads(),
            },
        )
        self._icp, self._scale, self.part = KissICP(config), view.scale, part
        self._ground = find_ground(view.xyz, up)
        self._up = self._ground.up if self._ground else up
        self._view, self._pose, self._time = view, np.eye(4), time
        self._step: tuple[Pose, float] | None = None  # the latest, and its seconds
        self._usual = CLEAR  # a conflict that needs no search; traffic raises it
        self._recent = deque([self._thinned(view)[1]], maxlen=3)  # the latest scans, placed

    def follow(self, view: View, time: float) -> Pose | None:
        """The next scan's pose, if one fits. Only then does it join the track."""
        sparse, dense = self._thinned(view)
        guess, seconds = np.eye(4), time - self._time
        if self._step:
            guess = _scaled(self._step[0], seconds / self._step[1] if self._step[1] > 0 else 1)
        starts = chain([guess] * (2 if self._step else 1), self.shifts(), self._turns())
        step, conflict = self.search(
            view, starts, min(self._usual, FITS) if self._step else CLEAR / 2, sparse
        )
        expected = self._step and view.size_of(np.linalg.inv(guess) @ step) < 1
        if conflict > (max(FITS, min(2 * self._usual, GROSS)) if expected else FITS):
            return None
        self._view, self._pose, self._time = view, _scaled(self._pose @ step, 1), time
        self._step, self._usual = (step, seconds), max(CLEAR, 1.3 * conflict)
        self._recent.append(moved(self._pose, dense))
        return self._pose

    def search(
        self, view: View, starts: Iterable[Pose], enough: float, sparse: Points | None = None
    ) -> tuple[Pose, float]:
        """The step from the latest scan that has the least conflict, and that, by ICP from each
        start until one is low `enough`."""
        sparse = self._thinned(view)[0] if sparse is None else sparse
        best, recent = (np.eye(4), math.inf), np.vstack(self._recent)
        surfaces, voxels, kernel = _Surfaces(recent), self._icp.local_map, _KERNEL * self._scale
        voxels.clear()
        for number, start in enumerate(starts):
            pose = _scaled(self._pose @ start, 1)
            if number:  # the first is usually near, and needs no coarse search
                if number == 1:
                    voxels.add_points(recent)
                pose = self._icp.registration.align_points_to_map(
                    sparse, voxels, pose, 3 * kernel, kernel
                )
            pose = surfaces.refined(sparse, pose, self._scale)
            step = np.linalg.inv(self._pose) @ pose
            if (conflict := self._view.conflict(view, step)) < best[1]:
                best = step, conflict
            if best[1] < enough:
                break
        return best

    def shifts(self) -> Iterator[Pose]:
        """Starts around the latest scan, since ICP only reaches a few metres."""
        yield np.eye(4)
        for direction in np.vstack([np.eye(3), -np.eye(3)]):
            if abs(direction @ self._up) < 0.7:
                shift = np.eye(4)
                shift[:3, 3] = 4 * self._scale * (direction - direction @ self._up * self._up)
                yield shift

    def _turns(self) -> Iterator[Pose]:
        for degrees in (15, -15, 30, -30, 45, -45):
            yield _motion(self._up * math.radians(degrees), np.zeros(3))

    def _thinned(self, view: View) -> tuple[Points, Points]:
        """For registering and for the map. The ground's rings travel with the sensor and would
        hold ICP back, so only enough of it stays to fix the height and the tilt."""
        xyz = np.ascontiguousarray(view.xyz)
        xyz = self._icp.preprocessor.preprocess(xyz, np.zeros(0), np.eye(4))
        if self._ground is None:
            return self._icp.voxelize(xyz)
        standing = self._ground.is_under(xyz)
        near = ~standing & (np.linalg.norm(xyz, axis=1) < _NEAR_GROUND * self._scale)
        (sparse, dense), (few, ground) = (self._icp.voxelize(xyz[own]) for own in (standing, near))
        few = few[:: 1 + 10 * len(few) // (len(sparse) + 1)]
        return np.vstack([sparse, few]), np.vstack([dense, ground])


class _Surfaces:
    """Point-to-plane ICP. KISS-ICP pairs points, so a sparse sensor's pattern holds it back."""

    def __init__(self, xyz: Points) -> None:
        self._xyz, self._tree = xyz, scipy.spatial.KDTree(xyz, balanced_tree=False)
        self._normals = np.full_like(xyz, np.nan)  # found as they are needed

    def refined(self, points: Points, pose: Pose, scale: float) -> Pose:
        for width in np.geomspace(1, 0.1, 8) * scale if len(self._xyz) > FEWEST_POINTS else ():
            placed = moved(pose, points)
            distances, nearest = self._tree.query(placed, distance_upper_bound=scale + 2 * width)
            placed, nearest = placed[distances < np.inf], nearest[distances < np.inf]
            normals = self._normals_at(nearest)
            residuals = ((placed - self._xyz[nearest]) * normals).sum(1)
            slopes = np.hstack([np.cross(placed - pose[:3, 3], normals), normals])
            weighted = slopes.T / (1 + (residuals / width) ** 2)
            change = -np.linalg.solve(weighted @ slopes + np.eye(6), weighted @ residuals)
            turned = _motion(change[:3], np.zeros(3)) @ pose
            turned[:3, 3], pose = pose[:3, 3] + change[3:], turned
        return pose

    def _normals_at(self, rows: np.ndarray) -> Points:
        new = np.unique(rows[np.isnan(self._normals[rows, 0])])
        around = self._xyz[self._tree.query(self._xyz[new], 10)[1]]
        around -= around.mean(1, keepdims=True)
        self._normals[new] = np.linalg.eigh(around.transpose(0, 2, 1) @ around)[1][:, :, 0]
        return self._normals[rows]


class Odometry:
    """An estimator of poses, scan by scan in order. `up` is where the sky is expected."""

    def __init__(self, up: Vector) -> None:
        self._up, self._parts = up, 0
        # The one that is being followed; and a scan that did not fit it, and may start the next.
        self._tracks: list[Track] = []

    def place(self, view: View, time: float) -> tuple[Pose | None, int, str]:
        """The next scan's pose, the part of the drive in whose frame that is, and why if it does
        not follow on."""
        if len(view.xyz) < FEWEST_POINTS:
            return None, 0, "it has too few points to be placed"
        if not view.shows_motion:
            return None, 0, "nothing in its view shows how far it has moved"
        for track in self._tracks:
            if (pose := track.follow(view, time)) is not None:
                self._tracks = [track]
                return pose, track.part, ""
        self._parts += 1
        self._tracks[1:] = [Track(view, self._up, time, self._parts)]
        return np.eye(4), self._parts, "it does not fit the scan before" * (self._parts > 1)


def _scaled(step: Pose, factor: float) -> Pose:
    """Its rotation is exact too. kiss-icp aborts on one that is 1e-10 off."""
    turn = scipy.spatial.transform.Rotation.from_matrix(step[:3, :3]).as_rotvec()
    return _motion(turn * factor, step[:3, 3] * factor)


def _motion(turn: Vector, shift: Vector) -> Pose:
    pose = np.eye(4)
    pose[:3, :3] = scipy.spatial.transform.Rotation.from_rotvec(turn).as_matrix()
    pose[:3, 3] = shift
    return pose
