"""Points as dots and voxels as shaded cubes, drawn without a display."""

import numpy as np
from numpy.typing import NDArray

from ringvox.jit import cached_jit
from ringvox.viz.camera import Camera

FACE_LIGHT = 0.8, 0.62, 1.0  # of the faces that look along x, y and z
EDGE_LIGHT = 0.75

_SAMPLES = 2  # along each side of a pixel
_DOT = 4  # samples
_LEAST_EDGED = 4.0  # samples; a smaller cube would be all edges


def render(
    xyz: NDArray, colours: NDArray, voxel_size: float | None, camera: Camera, size: tuple[int, int]
) -> NDArray[np.uint8]:
    """(height, width, 3), with the first row at the bottom, for (N, 3) positions and colours."""
    width, height = size
    depth = np.full((height * _SAMPLES, width * _SAMPLES), np.inf)
    nearest, light = np.full(depth.shape, -1), np.ones(depth.shape, np.float32)
    focal = depth.shape[0] / 2 / camera.half_angle
    _draw(xyz - camera.eye, (voxel_size or 0) / 2, camera.axes, focal, depth, nearest, light)

    # What lies just behind something else is darkened, which sets things off from the ground.
    drawn, step = nearest >= 0, camera.half_height / 25
    depth = np.where(drawn, depth, np.nan).astype(np.float32)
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
    """`offsets` are from the eye. Each sample near a cube casts its ray at it."""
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
                distance, lit = ahead, 1.0
                if half:
                    right, up = (column + 0.5 - columns / 2) / focal, (row + 0.5 - rows / 2) / focal
                    distance, lit = _hit(offsets[item], half, axes, right, up, side)
                if distance < depth[row, column]:
                    depth[row, column], nearest[row, column], light[row, column] = (
                        distance,
                        item,
                        lit,
                    )


@cached_jit(error_model="numpy", inline="always")
def _hit(
    centre: NDArray, half: float, axes: NDArray, right: float, up: float, side: float
) -> tuple[float, float]:
    """How far ahead a ray enters a cube that is `side` samples wide, and how light it is there."""
    enter, leave, face, outermost = -np.inf, np.inf, 0, 0.0
    for axis in range(3):
        ray = axes[2, axis] + right * axes[0, axis] + up * axes[1, axis]
        a, b = (centre[axis] - half) / ray, (centre[axis] + half) / ray
        if min(a, b) > enter:
            enter, face = min(a, b), axis
        leave = min(leave, max(a, b))
    if enter > leave:
        return np.inf, 1.0
    for axis in range(3):
        ray = axes[2, axis] + right * axes[0, axis] + up * axes[1, axis]
        outermost = max(outermost, abs(enter * ray - centre[axis]) / half * (axis != face))
    edged = min(max(side / _LEAST_EDGED - 1, 0), 1) * (outermost > 1 - 1 / side)
    return enter, FACE_LIGHT[face] * (1 - edged * (1 - EDGE_LIGHT))
