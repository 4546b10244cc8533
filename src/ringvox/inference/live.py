"""Labelling a drive scan by scan, as its scans arrive."""

from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ringvox.drives.mount import Mount, find_mount
from ringvox.drives.odometry import Odometry
from ringvox.drives.pose_check import JUMP, PoseCheck
from ringvox.drives.recorded import Step
from ringvox.drives.timeline import StampedPose, Timeline
from ringvox.drives.view import View
from ringvox.errors import ConfigError
from ringvox.geometry import Pose
from ringvox.inference.drive_labeller import DriveLabeller
from ringvox.inference.predictor import PointLabels, Predictor, VoxelLabels, cloud_of_array
from ringvox.inference.voxel_map import DriveMap
from ringvox.io.pose_files import are_rotations
from ringvox.scans.conventions import AXES, options_spelled, sampled_xyz


class LiveDrive:
    """After each scan, `pose` is the sensor's in the first scan's frame, and `map` has its votes.

    Args:
        sweeps: How many of the latest scans to add. By default, as in training.
        map: Gather a voxel map.
        mount: The (4, 4) pose of the sensor in a frame of the vehicle that has x ahead and z up.
            Without it the first scan's ground gives the height, and which way is up.
        in_map: The points are in the frame of the poses, and not in the sensor's.
        conventions: The fields of `Conventions`.
    """

    def __init__(
        self,
        predictor: Predictor,
        sweeps: int | None = None,
        map: bool = False,
        mount: ArrayLike | None = None,
        in_map: bool = False,
        **conventions: Any,
    ) -> None:
        self._predictor, self._sweeps, self._in_map = predictor, sweeps, in_map
        self._conventions = predictor.conventions.updated(**conventions)
        self._given = [name for name, value in conventions.items() if value is not None]
        with options_spelled("`{}`"):
            predictor.require_inputs(sweeps, drive=True)
        if mount is not None and not predictor.knows_mount:
            raise ConfigError("The model keeps the frame of its training scans. Leave out `mount`.")
        self._mount = None if mount is None else _as_pose(mount, "mount")
        up = AXES[self._conventions.up]
        self._odometry, self._check, self._timeline = Odometry(up), PoseCheck(up), Timeline()
        self._count = 0
        self._labeller: DriveLabeller | None = None
        self._estimating: bool | None = None
        self.pose: Pose | None = None
        self.map = DriveMap(predictor.label_spaces) if map else None

    def predict(
        self, points: np.ndarray | Tensor, time: float, pose: ArrayLike | None = None
    ) -> PointLabels | VoxelLabels:
        """As `Predictor.predict`, for the scan at `time` in seconds. `pose` is the (4, 4) one of
        the sensor in any fixed frame, in metres; without it, kiss-icp estimates it."""
        if not isfinite(time):
            raise ConfigError(f"time is {time}. Give seconds.")
        if self._estimating not in (None, pose is None) or (self._in_map and pose is None):
            raise ConfigError(
                "Give a pose with every scan; or with none, unless they are `in_map`."
            )
        with options_spelled("`{}`"):
            cloud = cloud_of_array(points, self._conventions)
            world_from_sensor = None if pose is None else _as_pose(pose, "pose")
            in_map = world_from_sensor if self._in_map else None
            xyz = sampled_xyz(cloud, self._conventions, in_map)
            labeller, self._estimating = self._labeller or self._new_labeller(xyz), pose is None
            fix = self._fix(View(xyz), time, world_from_sensor)
            step = Step(self._count, cloud, fix, in_map)
            result = labeller.predict(step, labeller.take(step))
        if self._labeller is None:
            result.notes.extend(filter(None, [labeller.mount.description, labeller.description]))
        if fix.break_cause:
            result.notes.append(f"the drive starts afresh, since {fix.break_cause}")
        self._labeller, self.pose, self._count = labeller, fix.pose, self._count + 1
        return result

    def _fix(self, view: View, time: float, pose: Pose | None) -> StampedPose:
        """It cannot look ahead, so at any pose that does not fit it starts afresh."""
        if pose is None:
            return self._timeline.add(time, *self._odometry.place(view, time))
        fits = self._check.add(self._count, view, pose)
        return self._timeline.add(time, pose, len(self._check.jumps), JUMP * (not fits))

    def _new_labeller(self, xyz: np.ndarray) -> DriveLabeller:
        predictor, mount = self._predictor, Mount(self._conventions)
        if predictor.knows_mount:
            sensor = predictor.sensor(self._conventions)
            mount = find_mount(self._conventions, self._given, sensor, [xyz], self._mount)
        return DriveLabeller(predictor, mount, self._sweeps, self.map)


def _as_pose(given: ArrayLike, name: str) -> Pose:
    pose = np.array(given, float)
    if pose.shape == (3, 4):
        pose = np.vstack([pose, [0, 0, 0, 1]])
    rigid = pose.shape == (4, 4) and np.isfinite(pose).all() and np.allclose(pose[3], [0, 0, 0, 1])
    if not rigid or not are_rotations(pose[None]):
        raise ConfigError(
            f"`{name}` is not a rigid motion. Give a (4, 4) rotation and translation."
        )
    return pose
