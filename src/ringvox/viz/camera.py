"""Where a scene is looked at from. The PNG and the page start from the same place."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ringvox.viz.scene import Scene

View = Literal["behind", "above"]

ASPECT = 720 / 520  # of a panel
_ASIDE, _PITCH = math.radians(20), math.radians(33)
_HALF_ANGLE = 0.4  # the tangent of half the vertical field of view
_FLAT = 0.004  # the same from above, where so narrow a one gives a true scale


@dataclass(frozen=True)
class Camera:
    target: tuple[float, ...]  # (3,)
    yaw: float  # radians from x to where it looks
    pitch: float  # radians below the horizon
    half_height: float  # of what it sees at the target
    half_angle: float

    @property
    def axes(self) -> NDArray[np.float64]:
        """(3, 3): right, up and ahead, as rows."""
        level = np.array([math.cos(self.yaw), math.sin(self.yaw), 0])
        ahead = level * math.cos(self.pitch) - [0, 0, math.sin(self.pitch)]
        right = np.array([level[1], -level[0], 0])
        return np.stack([right, np.cross(right, ahead), ahead])

    @property
    def eye(self) -> NDArray[np.float64]:
        return self.target - self.axes[2] * self.half_height / self.half_angle


def camera_for(scene: Scene, view: View) -> Camera:
    """From behind it shows the nearer part, where voxels are large; from above, nearly all."""
    xyz = np.concatenate([panel.xyz[:: len(panel.xyz) // 20_000 | 1] for panel in scene.panels])
    cos, sin = math.cos(scene.heading), math.sin(scene.heading)
    to_vehicle = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    cut = 0.005 if view == "above" else 0.07
    low, high = np.quantile(xyz @ to_vehicle.T, [cut, 1 - cut], 0) if len(xyz) else np.zeros((2, 3))
    (length, width, _), middle = high - low + 4 * (scene.voxel_size or 0.25), (low + high) / 2
    middle[2] = low[2]
    if view == "above":
        half_height = 0.56 * max(length, width / ASPECT)
        return Camera(tuple(middle @ to_vehicle), scene.heading, math.pi / 2, half_height, _FLAT)
    middle[0] -= 0.08 * length
    half_height = 0.36 * max(length, width / ASPECT)
    target = tuple(middle @ to_vehicle)
    return Camera(target, scene.heading + _ASIDE, _PITCH, half_height, _HALF_ANGLE)
