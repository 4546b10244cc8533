"""Labelling a drive scan by scan, with its sweeps and its map: from a recording, or live."""

from collections.abc import Callable, Mapping
from math import isfinite
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ringvox.checkpoint.spec import ModelSpec
from ringvox.datasets.superimposing import beyond_vehicle
from ringvox.drives.drive import DriveScan
from ringvox.drives.mount import Mount, find_mount
from ringvox.drives.odometry import Odometry
from ringvox.drives.pose_check import JUMP_CAUSE, PoseCheck
from ringvox.drives.range_image import RangeImage
from ringvox.drives.sweeps import PoseStamper, StampedPose, SweepBuffer
from ringvox.errors import ConfigError
from ringvox.geometry import Pose, moved
from ringvox.inference.outputs.voxel_map import DriveMap
from ringvox.inference.results import PointLabels, VoxelLabels
from ringvox.io.clouds import Cloud
from ringvox.io.clouds.arrays import cloud_of
from ringvox.io.pose_files import are_rotations
from ringvox.scans.conventions import AXES, AdaptedScan, options_spelled, sampled_xyz
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import LabelSpace, Scan
from ringvox.task_names import TaskName


class ScanModel(Protocol):
    """The part of `Predictor` that a drive uses. `Predictor` imports this module."""

    @property
    def spec(self) -> ModelSpec: ...
    @property
    def conventions(self) -> Conventions: ...
    @property
    def label_spaces(self) -> Mapping[TaskName, LabelSpace]: ...
    @property
    def knows_mount(self) -> bool: ...
    @property
    def predict_adapted(self) -> Callable[..., PointLabels | VoxelLabels]: ...
    def input_points(self, adapted: AdaptedScan, sweeps: SweepBuffer | None) -> Scan: ...
    def sensor(self, conventions: Conventions) -> Sensor: ...
    def require_inputs(self, sweeps: int | None, drive: bool) -> None: ...


class TakenScan(NamedTuple):
    """A scan of a drive, ready for the network."""

    scan: DriveScan
    adapted: AdaptedScan
    points: Scan  # with those of its sweeps


class DriveLabeller:
    """Runs a model along a drive: keeps the latest scans as sweeps, and adds results to a map.

    Args:
        mount: The sensor's axes and height on the vehicle.
        sweeps: How many of the latest scans to add to each. With None, the sweeps span the time
            that they did in training.
        map: A map that receives each result, in the frame of the drive's first scan.
        in_world: Build the map in the frame that the poses were given in instead.
    """

    def __init__(
        self,
        predictor: ScanModel,
        mount: Mount,
        sweeps: int | None,
        map: DriveMap | None = None,
        in_world: bool = False,
    ) -> None:
        self.predictor = predictor
        self.mount = mount
        self.map = map
        self.sensor = predictor.sensor(mount.conventions)
        self._in_world = in_world
        if sweeps is None:
            self.sweeps = SweepBuffer(predictor.spec.inputs.sweeps, predictor.spec.sweep_period)
        else:
            self.sweeps = SweepBuffer(sweeps, None)

    @property
    def description(self) -> str:
        """A sentence that tells the user which sweeps each scan gets. It is empty if none."""
        count, period = self.sweeps.count, self.sweeps.period
        if not count:
            return ""
        noun = "sweeps" if count > 1 else "sweep"
        span = f"from the last {count * period:.2g} s, as in training" if period else "the latest"
        return f"Each scan has up to {count} {noun}, {span}."

    def take(self, scan: DriveScan, to_label: bool = True) -> TakenScan:
        """Convert the drive's next scan to the model's frame, and keep it as a sweep.

        Call this for every scan in order, even for one that is not `to_label`.
        """
        adapted = scan.adapted(self.mount, self.sensor)
        self.sweeps.add(adapted, scan.stamped)
        points = self.predictor.input_points(adapted, self.sweeps) if to_label else adapted.scan
        return TakenScan(scan, adapted, points)

    def predict(self, taken: TakenScan, model: ScanModel) -> PointLabels | VoxelLabels:
        """Label a scan with the model or a copy of it. Any thread may, and in any order."""
        scan, adapted, points = taken
        return model.predict_adapted(
            adapted, len(scan.cloud), points, self.mount.vehicle_from_sensor
        )

    def add_to_map(self, taken: TakenScan, result: PointLabels | VoxelLabels) -> None:
        """Add a scan's labels to the map, if there is one and the scan has a pose."""
        scan, adapted, _ = taken
        map_from_sensor = scan.stamped.world_pose if self._in_world else scan.stamped.pose
        if self.map is None or map_from_sensor is None:
            return
        part = self.map.part(scan.stamped.part, map_from_sensor[:3, 3])
        if isinstance(result, VoxelLabels):
            map_from_grid = map_from_sensor @ result.sensor_from_grid
            part.add(moved(map_from_grid, result.centres), result.predicted.labels.numpy())
            part.cover(result.predicted.grid, map_from_grid)
        else:
            points = adapted.scan.select(beyond_vehicle(adapted.scan.xyz, self.sensor.forward))
            xyz = moved(map_from_sensor @ adapted.sensor_from_model, points.xyz.numpy())
            part.add(xyz, result.labels[points.source_index.numpy()])


class LiveDrive:
    """Labels a drive's scans as they arrive, as in a ROS node. `Predictor.drive` makes one.

    Args:
        sweeps: How many of the latest scans to add to each. By default they are as in training.
        map: Gather the results into a voxel map.
        mount: The (4, 4) pose of the sensor in a frame of the vehicle that has x ahead and z up.
            Without it, the first scan's ground gives the height and which way is up.
        in_map: The points are in the frame of the poses, and not in the sensor's.
        **conventions: Fields of `Conventions`, such as `forward="x"`.

    Attributes:
        pose: The (4, 4) pose of the sensor at the latest scan, in the first scan's frame.
        map: The `DriveMap` so far, if one was asked for.
    """

    def __init__(
        self,
        predictor: ScanModel,
        sweeps: int | None = None,
        map: bool = False,
        mount: ArrayLike | None = None,
        in_map: bool = False,
        **conventions: Any,
    ) -> None:
        self._predictor = predictor
        self._sweeps = sweeps
        self._in_map = in_map
        self._conventions = predictor.conventions.updated(**conventions)
        self._given = [name for name, value in conventions.items() if value is not None]
        with options_spelled("`{}`"):
            predictor.require_inputs(sweeps, drive=True)
        if mount is not None and not predictor.knows_mount:
            raise ConfigError("The model keeps the frame of its training scans. Leave out `mount`.")
        self._mount = None if mount is None else _as_pose(mount, "mount")
        self._odometry = Odometry(AXES[self._conventions.up])
        self._check = PoseCheck(AXES[self._conventions.up])
        self._stamper = PoseStamper()
        self._count = 0
        self._labeller: DriveLabeller | None = None  # the first scan makes it
        self._estimating: bool | None = None  # the first scan decides it
        self.pose: Pose | None = None
        self.map = DriveMap(predictor.label_spaces) if map else None

    def predict(
        self, points: np.ndarray | Tensor, time: float, pose: ArrayLike | None = None
    ) -> PointLabels | VoxelLabels:
        """Label the drive's next scan, and return what `Predictor.predict` does.

        Args:
            points: (N, 4) x, y, z and intensity, perhaps with the ring; or a structured array.
            time: The scan's time in seconds.
            pose: The sensor's (4, 4) pose in any fixed frame, in metres. Without it, kiss-icp
                estimates the pose. Give one with every scan, or with none.
        """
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
            labeller = self._labeller or self._new_labeller(xyz)
            self._estimating = pose is None
            stamped = self._stamped_pose(RangeImage(xyz), time, world_from_sensor)
            taken = labeller.take(DriveScan(self._count, cloud, stamped, in_map))
            result = labeller.predict(taken, self._predictor)
            labeller.add_to_map(taken, result)
        if self._labeller is None:
            result.notes.extend(filter(None, [labeller.mount.description, labeller.description]))
        if stamped.break_cause:
            result.notes.append(f"the drive starts a new segment, since {stamped.break_cause}")
        self._labeller = labeller
        self.pose = stamped.pose
        self._count += 1
        return result

    def _stamped_pose(self, image: RangeImage, time: float, pose: Pose | None) -> StampedPose:
        """Estimate a scan's pose, or test the given one.

        A live drive cannot look ahead, so every pose that does not fit starts a new part.
        """
        if pose is None:
            return self._stamper.add(time, *self._odometry.place(image, time))
        fits = self._check.add(self._count, image, pose)
        return self._stamper.add(time, pose, len(self._check.jumps), "" if fits else JUMP_CAUSE)

    def _new_labeller(self, xyz: np.ndarray) -> DriveLabeller:
        """Make the labeller, with the mount that the first scan's (N, 3) points show."""
        mount = Mount(self._conventions)
        if self._predictor.knows_mount:
            sensor = self._predictor.sensor(self._conventions)
            mount = find_mount(self._conventions, self._given, sensor, [xyz], self._mount)
        return DriveLabeller(self._predictor, mount, self._sweeps, self.map)


def cloud_of_array(points: np.ndarray | Tensor, conventions: Conventions) -> Cloud:
    """Wrap a caller's (N, 3 or more) or structured array as a cloud with named columns."""
    array = points.detach().cpu().numpy() if isinstance(points, Tensor) else np.asarray(points)
    if not array.dtype.names and (array.ndim != 2 or array.shape[1] < 3):
        raise ConfigError(f"The points are {array.shape}. Give (N, 4): x, y, z and intensity.")
    return cloud_of(array, "The array", "", conventions.columns)


def _as_pose(given: ArrayLike, name: str) -> Pose:
    """Return a (3, 4) or (4, 4) matrix as a (4, 4) pose, or raise if it is no rigid motion."""
    pose = np.array(given, float)
    if pose.shape == (3, 4):
        pose = np.vstack([pose, [0, 0, 0, 1]])
    affine = pose.shape == (4, 4) and np.isfinite(pose).all() and np.allclose(pose[3], [0, 0, 0, 1])
    if not affine or not are_rotations(pose[None]):
        raise ConfigError(
            f"`{name}` is not a rigid motion. Give a (4, 4) rotation and translation."
        )
    return pose
