"""A virtual camera: where a scene is viewed from, and rendering it without a display.

The PNG and the HTML page start from the same camera, and shade voxels alike.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.jit import cached_jit
from ringvox.viz.scene import Scene

View = Literal["behind", "above"]

WIDTH, HEIGHT = 720, 520  # of a panel, in pixels
ASPECT = WIDTH / HEIGHT
FACE_LIGHT = 0.8, 0.62, 1.0  # the brightness of a cube's faces that are normal to x, y and z
EDGE_LIGHT = 0.75  # the brightness of its edges, relative to the face

_FRAMED_POINTS = 20_000  # about this many points of a panel decide the framing
_SAMPLES = 2  # along each side of a pixel, for anti-aliasing
_DOT = 4  # the side of a point's dot, in samples
_LEAST_EDGED = 4.0  # a cube that is fewer samples wide gets no edges, or it would be all edges


class _Framing(NamedTuple):
    """The angles and zoom with which one view shows a scene."""

    yaw: float  # radians to the left of the vehicle's heading
    pitch: float  # radians below the horizon
    half_angle: float  # the tangent of half the vertical field of view
    outliers: float  # the fraction of points, at each end of each axis, that may be left out
    setback: float  # how far the target is behind the scene's middle, as a fraction of its length
    half_height: float  # half the visible height, as a fraction of the scene's size


_FRAMINGS = {
    "behind": _Framing(math.radians(20), math.radians(33), 0.4, 0.07, 0.08, 0.36),
    "above": _Framing(0.0, math.pi / 2, 0.004, 0.005, 0.0, 0.56),  # nearly orthographic
}


@dataclass(frozen=True)
class Camera:
    """A pinhole camera that looks at `target`, with z up."""

    target: tuple[float, ...]  # the (x, y, z) that it looks at, in metres
    yaw: float  # radians from x to its viewing direction
    pitch: float  # radians below the horizon
    half_height: float  # half the height that is visible at the target, in metres
    half_angle: float  # the tangent of half the vertical field of view

    @property
    def axes(self) -> NDArray[np.float64]:
        """The camera's right, up and ahead directions, as the rows of a (3, 3) matrix."""
        level = np.array([math.cos(self.yaw), math.sin(self.yaw), 0])
        ahead = level * math.cos(self.pitch) - [0, 0, math.sin(self.pitch)]
        right = np.array([level[1], -level[0], 0])
        return np.stack([right, np.cross(right, ahead), ahead])

    @property
    def eye(self) -> NDArray[np.float64]:
        """The camera's (3,) position, in metres."""
        return self.target - self.axes[2] * self.half_height / self.half_angle


def camera_for(scene: Scene, view: View) -> Camera:
    """Place a camera to show a scene's central part from behind, or nearly all from above."""
    framing = _FRAMINGS[view]
    xyz = np.concatenate([p.xyz[:: len(p.xyz) // _FRAMED_POINTS | 1] for p in scene.panels])
    cos, sin = math.cos(scene.heading), math.sin(scene.heading)
    to_vehicle = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    low, high = np.zeros((2, 3))
    if len(xyz):
        low, high = np.quantile(xyz @ to_vehicle.T, [framing.outliers, 1 - framing.outliers], 0)
    margin = 4 * scene.voxel_size if scene.voxel_size else 1.0  # metres
    length, width, _ = high - low + margin
    middle = (low + high) / 2
    middle[0] -= framing.setback * length
    middle[2] = low[2]
    half_height = framing.half_height * max(length, width / ASPECT)
    yaw = scene.heading + framing.yaw
    return Camera(tuple(middle @ to_vehicle), yaw, framing.pitch, half_height, framing.half_angle)


def render(
    xyz: NDArray, colours: NDArray, voxel_size: float | None, camera: Camera, size: tuple[int, int]
) -> NDArray[np.uint8]:
    """Draw (N, 3) positions with (N, 3) RGB colours: as shaded cubes of `voxel_size`, or as dots.

    `size` is (width, height). Returns a (height, width, 3) image whose first row is the bottom.
    """
    width, height = size
    depth = np.full((height * _SAMPLES, width * _SAMPLES), np.inf)
    nearest = np.full(depth.shape, -1)
    light = np.ones(depth.shape, np.float32)
    focal = depth.shape[0] / 2 / camera.half_angle
    _draw(xyz - camera.eye, (voxel_size or 0) / 2, camera.axes, focal, depth, nearest, light)

    # Darken each sample that lies behind its neighbours, to set objects off from the ground.
    step = camera.half_height / 25
    depth = np.where(nearest >= 0, depth, np.nan).astype(np.float32)
    shifts = ((shift, axis) for shift in (-_SAMPLES, _SAMPLES) for axis in (0, 1))
    hidden = sum(
        np.fmax((depth - np.roll(depth, *each)) / step - 0.5, 0).clip(0, 1) for each in shifts
    )
    light *= 1 - 0.25 * np.minimum(hidden, 1.5)
    image = np.vstack([colours, np.full(3, 255)]).astype(np.float32)[nearest] * light[..., None]
    parts = (
        image[row::_SAMPLES, column::_SAMPLES] for row, column in np.ndindex(_SAMPLES, _SAMPLES)
    )
    return np.round(sum(parts) / _SAMPLES**2).astype(np.uint8)


@cached_jit(error_model="numpy")
def _draw(
    offsets: NDArray, half: float, axes: NDArray, focal: float,
    depth: NDArray, nearest: NDArray, light: NDArray,
) -> None:  # fmt: skip
    """Rasterise (N, 3) `offsets` from the eye as cubes of side 2 * `half`, or else as dots.

    Each sample gets the `depth` of its nearest item, that item's row in `nearest`, and its
    brightness in `light`. The samples around a cube each cast a ray at it.
    """
    rows, columns = depth.shape
    for item in range(len(offsets)):
        x, y, z = offsets[item]
        ahead = x * axes[2, 0] + y * axes[2, 1] + z * axes[2, 2]
        if not ahead > 4 * half + 1e-3:
            continue
        u = (x * axes[0, 0] + y * axes[0, 1] + z * axes[0, 2]) / ahead * focal
        v = (x * axes[1, 0] + y * axes[1, 1] + z * axes[1, 2]) / ahead * focal
        side = 2 * half * focal / ahead
        reach = side * (0.9 + (abs(u) + abs(v)) / focal) if half else _DOT / 2
        if abs(u) > columns / 2 + reach or abs(v) > rows / 2 + reach:
            continue
        u, v = u + columns / 2, v + rows / 2
        for row in range(max(round(v - reach), 0), min(round(v + reach), rows)):
            for column in range(max(round(u - reach), 0), min(round(u + reach), columns)):
                if ahead - 2 * half > depth[row, column]:
                    continue
                distance = ahead
                brightness = 1.0
                if half:
                    right, up = (column + 0.5 - columns / 2) / focal, (row + 0.5 - rows / 2) / focal
                    distance, brightness = _hit(offsets[item], half, axes, right, up, side)
                if distance < depth[row, column]:
                    depth[row, column] = distance
                    nearest[row, column] = item
                    light[row, column] = brightness


@cached_jit(error_model="numpy", inline="always")
def _hit(
    centre: NDArray, half: float, axes: NDArray, right: float, up: float, side: float
) -> tuple[float, float]:
    """Return the depth at which a ray enters a cube (inf on a miss), and its brightness there.

    The ray runs along (`right`, `up`, 1) in the camera's axes. The cube is `side` samples wide.
    """
    enter, leave = -np.inf, np.inf
    face = 0
    for axis in range(3):
        ray = axes[2, axis] + right * axes[0, axis] + up * axes[1, axis]
        a, b = (centre[axis] - half) / ray, (centre[axis] + half) / ray
        if min(a, b) > enter:
            enter = min(a, b)
            face = axis
        leave = min(leave, max(a, b))
    if enter > leave:
        return np.inf, 1.0
    outermost = 0.0  # 0 at the middle of the face, and 1 on its edge
    for axis in range(3):
        if axis != face:
            ray = axes[2, axis] + right * axes[0, axis] + up * axes[1, axis]
            outermost = max(outermost, abs(enter * ray - centre[axis]) / half)
    edged = min(max(side / _LEAST_EDGED - 1, 0), 1) if outermost > 1 - 1 / side else 0.0
    return enter, FACE_LIGHT[face] * (1 - edged * (1 - EDGE_LIGHT))
