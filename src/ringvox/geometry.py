"""Poses, camera projections, and the angles and rings of LiDAR points."""

import math

import numpy as np
import scipy  # scipy loads a subpackage only when it is first used
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ringvox.sensors import Sensor
from ringvox.structures import Cameras

Pose = NDArray[np.float64]
"""A (4, 4) rigid transform. One named `a_from_b` takes points from frame b to frame a."""

TO_PIXEL_CORNERS = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
"""Converts pixel coordinates with centres at whole numbers to ours: pixel i spans [i, i + 1)."""

_TURN_START, _TURN_END = 0.2, 0.8  # fractions of a turn; a jump from end to start begins a ring


def pose_matrices(translations: ArrayLike, quaternions: ArrayLike) -> NDArray[np.float64]:
    """Build (N, 4, 4) poses from (N, 3) translations and (N, 4) quaternions (w, x, y, z)."""
    w_last = np.roll(quaternions, -1, axis=1)
    rotations = scipy.spatial.transform.Rotation.from_quat(w_last).as_matrix()
    poses = np.tile(np.eye(4), (len(rotations), 1, 1))
    poses[:, :3, :3] = rotations
    poses[:, :3, 3] = translations
    return poses


def apply_pose(pose: NDArray[np.float64], xyz: Tensor) -> Tensor:
    """Transform (N, 3) points by a (4, 4) pose, and return them as float32.

    The product is taken in float64, because a translation may be kilometres long.
    """
    matrix = torch.from_numpy(pose).to(xyz.device, non_blocking=True)
    return (xyz.double() @ matrix[:3, :3].T + matrix[:3, 3]).float()


def moved(pose: Pose, xyz: NDArray) -> NDArray[np.float64]:
    """Transform an (N, 3) numpy array of points by a (4, 4) pose, and return it as float64."""
    return xyz @ pose[:3, :3].T + pose[:3, 3]


def project(cameras: Cameras, xyz: Tensor) -> Tensor:
    """Project (N, 3) points into K cameras, as (K, N, 3): pixel column, pixel row and z depth."""
    axes = cameras.lidar_from_camera[..., :3]
    position = cameras.lidar_from_camera[:, None, :, 3]
    with torch.autocast(xyz.device.type, enabled=False):
        scaled = (xyz - position) @ (cameras.intrinsics @ torch.linalg.inv_ex(axes).inverse).mT
    return torch.cat([scaled[..., :2] / scaled[..., 2:], scaled[..., 2:]], -1)


def unproject(cameras: Cameras, samples: Tensor) -> Tensor:
    """Lift (N, 3) or (K, N, 3) rows of pixel column, pixel row and z depth to (K, N, 3) points."""
    scaled = torch.cat([samples[..., :2] * samples[..., 2:], samples[..., 2:]], -1)
    axes = cameras.lidar_from_camera[..., :3]
    position = cameras.lidar_from_camera[:, None, :, 3]
    with torch.autocast(samples.device.type, enabled=False):
        return scaled @ (axes @ torch.linalg.inv_ex(cameras.intrinsics).inverse).mT + position


def rotate_z(xyz: Tensor, yaw: float, flip: bool = False) -> Tensor:
    """Negate y if `flip`, then rotate (N, 3) points about z by `yaw` radians."""
    x, y, z = xyz.unbind(1)
    y = -y if flip else y
    # Written out, because autocast would round a matrix product to half precision.
    cos, sin = math.cos(yaw), math.sin(yaw)
    return torch.stack([cos * x - sin * y, sin * x + cos * y, z], 1)


def planar_range(xyz: Tensor) -> Tensor:
    """Return the (N,) horizontal distances of (N, 3) points from the origin."""
    return torch.hypot(xyz[:, 0].contiguous(), xyz[:, 1].contiguous())


def azimuth(xyz: Tensor) -> Tensor:
    """Return the (N,) azimuths of (N, 3) points: radians in [-pi, pi], anticlockwise from x."""
    return torch.atan2(xyz[:, 1].contiguous(), xyz[:, 0].contiguous())


def elevation(xyz: Tensor) -> Tensor:
    """Return the (N,) elevations of (N, 3) points, in radians above the horizon."""
    return torch.atan2(xyz[:, 2].contiguous(), planar_range(xyz))


def wrap_angle(angle: Tensor) -> Tensor:
    """Wrap angles in radians into [-pi, pi)."""
    return (angle + math.pi) % math.tau - math.pi


def rings_from_order(xyz: Tensor) -> Tensor:
    """Number the rings of (N, 3) points that are stored ring by ring, as KITTI's are.

    Each ring must run anticlockwise from the x axis. Returns (N,) int64.
    """
    turns = azimuth(xyz) / math.tau
    turns = turns + (turns < 0)
    starts = torch.zeros(len(xyz), dtype=torch.bool)
    starts[1:] = (turns[:-1] > _TURN_END) & (turns[1:] < _TURN_START)
    return starts.cumsum(0)


def pose_between(source: Sensor, target: Sensor) -> Pose:
    """Return the pose that gives a scan of `source` the forward axis and height of `target`."""
    headings = {"x": 0, "y": 90}
    yaw = headings[target.forward] - headings[source.forward]
    pose = np.eye(4)
    pose[:3, :3] = scipy.spatial.transform.Rotation.from_euler("z", yaw, degrees=True).as_matrix()
    pose[2, 3] = source.height - target.height
    return pose
