"""Poses, projections, angles and rings."""

import math

import numpy as np
import scipy  # which imports a part on its first use
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ringvox.structures import Cameras

Pose = NDArray[np.float64]
"""(4, 4), named for what it does to points, as `world_from_sensor` is."""

TO_PIXEL_CORNERS = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
"""To our pixels, where pixel i spans [i, i + 1), from those with their centres at whole numbers."""


def pose_matrices(translations: ArrayLike, quaternions: ArrayLike) -> NDArray[np.float64]:
    """(N, 3) translations and (N, 4) quaternions, w first, to (N, 4, 4) poses."""
    rotations = scipy.spatial.transform.Rotation.from_quat(
        np.roll(quaternions, -1, axis=1)
    ).as_matrix()
    poses = np.tile(np.eye(4), (len(rotations), 1, 1))
    poses[:, :3, :3] = rotations
    poses[:, :3, 3] = translations
    return poses


def apply_pose(pose: NDArray[np.float64], xyz: Tensor) -> Tensor:
    """Move (N, 3) points by a (4, 4) pose, in float64 because poses may be kilometres long."""
    matrix = torch.from_numpy(pose).to(xyz.device, non_blocking=True)
    return (xyz.double() @ matrix[:3, :3].T + matrix[:3, 3]).float()


def moved(pose: Pose, xyz: NDArray) -> NDArray[np.float64]:
    """The same in numpy, which stays in float64."""
    return xyz @ pose[:3, :3].T + pose[:3, 3]


def project(cameras: Cameras, xyz: Tensor) -> Tensor:
    """(N, 3) points to (K, N, 3): the pixel's column and row, and the depth along the axis."""
    with torch.autocast(xyz.device.type, enabled=False):
        axes, place = cameras.lidar_from_camera[..., :3], cameras.lidar_from_camera[:, None, :, 3]
        scaled = (xyz - place) @ (cameras.intrinsics @ torch.linalg.inv_ex(axes).inverse).mT
    return torch.cat([scaled[..., :2] / scaled[..., 2:], scaled[..., 2:]], -1)


def unproject(cameras: Cameras, samples: Tensor) -> Tensor:
    """The inverse of `project`: (N, 3) or (K, N, 3) samples to (K, N, 3) points."""
    scaled = torch.cat([samples[..., :2] * samples[..., 2:], samples[..., 2:]], -1)
    with torch.autocast(samples.device.type, enabled=False):
        axes, place = cameras.lidar_from_camera[..., :3], cameras.lidar_from_camera[:, None, :, 3]
        return scaled @ (axes @ torch.linalg.inv_ex(cameras.intrinsics).inverse).mT + place


def rotate_z(xyz: Tensor, yaw: float, flip: bool = False) -> Tensor:
    """Negate y if `flip`, then rotate (N, 3) points about z by `yaw` radians."""
    x, y, z = xyz.unbind(1)
    y = -y if flip else y
    # Not a matrix product, which autocast would round to half precision.
    cos, sin = math.cos(yaw), math.sin(yaw)
    return torch.stack([cos * x - sin * y, sin * x + cos * y, z], 1)


def planar_range(xyz: Tensor) -> Tensor:
    return torch.hypot(xyz[:, 0].contiguous(), xyz[:, 1].contiguous())


def azimuth(xyz: Tensor) -> Tensor:
    """Radians in [-pi, pi], anticlockwise from x."""
    return torch.atan2(xyz[:, 1].contiguous(), xyz[:, 0].contiguous())


def elevation(xyz: Tensor) -> Tensor:
    """Radians above the horizon."""
    return torch.atan2(xyz[:, 2].contiguous(), planar_range(xyz))


def wrap_angle(angle: Tensor) -> Tensor:
    """The same direction in [-pi, pi)."""
    return (angle + math.pi) % math.tau - math.pi


def rings_from_order(xyz: Tensor) -> Tensor:
    """Rings (N,) of a scan stored ring by ring, each anticlockwise from x, as KITTI's are."""
    share = azimuth(xyz) / math.tau
    share = share + (share < 0)
    starts = torch.zeros(len(xyz), dtype=torch.bool)
    starts[1:] = (share[:-1] > 0.8) & (share[1:] < 0.2)
    return starts.cumsum(0)
