"""The base class of transforms, and three that test how robust a model is."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial

import numpy as np
import scipy
import torch
from numpy.random import Generator
from torch.nn import functional as F

from ringvox.errors import ConfigError
from ringvox.geometry import apply_pose
from ringvox.options import Configurable
from ringvox.structures import Frame
from ringvox.transforms.augmentation import move


class Transform(Configurable, ABC):
    """The base class of changes to a frame. A subclass's constructor arguments are its options."""

    @abstractmethod
    def __call__(self, frame: Frame, rng: Generator) -> Frame:
        """Return a changed copy of a labelled frame. All randomness must come from `rng`."""


class Rotate(Transform):
    """Rotates each frame about the origin by a random angle, with its labels and cameras.

    Args:
        yaw: The greatest rotation about z, in degrees.
        tilt: Also tilt by exactly this many degrees, in a random direction. Only for points.
    """

    def __init__(self, yaw: float = 180.0, tilt: float = 0.0) -> None:
        if not (0 <= yaw <= 180 and 0 <= tilt <= 180):
            raise ConfigError("Give Rotate's yaw and tilt in degrees, from 0 to 180.")
        self.yaw = yaw
        self.tilt = tilt

    def __call__(self, frame: Frame, rng: Generator) -> Frame:
        yaw = rng.uniform(-self.yaw, self.yaw)
        if frame.occupancy is not None:
            if self.tilt:
                raise ConfigError("A grid of voxels cannot be tilted. Leave out Rotate's tilt.")
            return move(frame, yaw)
        direction = rng.uniform(0, math.tau)
        axis = np.array([math.cos(direction), math.sin(direction), 0])
        about = partial(scipy.spatial.transform.Rotation.from_rotvec, degrees=True)
        pose = np.eye(4)
        pose[:3, :3] = (about(self.tilt * axis) * about([0, 0, yaw])).as_matrix()
        return replace(frame, scan=frame.scan.moved(partial(apply_pose, pose)))


class DropBeams(Transform):
    """Thins the laser beams out evenly, as if the sensor had fewer.

    Args:
        keep_every: Keep one ring in this many; 2 keeps half of them.
    """

    def __init__(self, keep_every: int = 2) -> None:
        if keep_every < 1:
            raise ConfigError(f"keep_every is {keep_every}. Give 1 or more.")
        self.keep_every = keep_every

    def __call__(self, frame: Frame, rng: Generator) -> Frame:
        return replace(frame, scan=frame.scan.select(frame.scan.ring % self.keep_every == 0))


class RangeNoise(Transform):
    """Moves each point along its laser beam by Gaussian noise.

    Args:
        deviation: The noise's standard deviation, in metres.
    """

    def __init__(self, deviation: float = 0.05) -> None:
        if not 0 <= deviation < math.inf:
            raise ConfigError(f"deviation is {deviation}. Give 0 or more metres.")
        self.deviation = deviation

    def __call__(self, frame: Frame, rng: Generator) -> Frame:
        scan = frame.scan
        noise = torch.from_numpy(rng.normal(0, self.deviation, (len(scan), 1))).float()
        return replace(frame, scan=replace(scan, xyz=scan.xyz + noise * F.normalize(scan.rays())))
