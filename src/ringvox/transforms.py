"""Training augmentation. All randomness comes from the generator that is passed in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ringvox.errors import ConfigError
from ringvox.geometry import TO_PIXEL_CORNERS, azimuth, elevation, rotate_z
from ringvox.structures import (
    NOISE,
    Cameras,
    Frame,
    Grid,
    LabelSpace,
    Occupancy,
    Scan,
    Sensor,
    TaskName,
)


def _only_for(task: TaskName, default: float) -> Any:
    return field(default=default, metadata={"task": task})


@dataclass(frozen=True)
class Augmentation:
    """What is done to a training frame.

    Occupancy frames take only what keeps voxels exact: `turn` as flips and rotations by 90
    degrees, `shift` in z by whole voxels, and `backwards`. Their cameras move with them.

    Args:
        turn: Rotate about z and flip, at random.
        scale: The greatest change of size, as a fraction.
        shift: The greatest shift along each axis, in metres.
        gain: The greatest change of a scan's reflectivity, as a fraction.
        laser_mix: The share of samples that go through LaserMix.
        polar_mix: The share of samples that go through PolarMix instead.
        sector: Keep a random sector of this many degrees, which makes a step cheaper.
        backwards: The share of samples whose sweeps are the later scans, as if the drive were
            played backwards. Occupancy labels are the same either way.
        image_scale: The greatest change of an image's size, as a fraction; the crop moves too.
        image_turn: The greatest rotation of an image, in degrees. `turn` also flips them.
        camera_dropout: The probability that each camera is left out. One always stays.
        paste_cars: PolarMix pastes cars as well as the rare objects.
        scene_mix: The share of samples that are two whole scenes in one, each augmented alone.
    """

    turn: bool = True
    scale: float = _only_for("seg", 0.05)
    shift: float = 0.0
    gain: float = _only_for("seg", 0.0)
    laser_mix: float = _only_for("seg", 0.5)
    polar_mix: float = _only_for("seg", 0.5)
    sector: float = _only_for("seg", 360.0)
    backwards: float = _only_for("occ", 0.0)
    image_scale: float = _only_for("occ", 0.1)
    image_turn: float = _only_for("occ", 5.4)
    camera_dropout: float = _only_for("occ", 0.0)
    paste_cars: bool = _only_for("seg", True)
    scene_mix: float = _only_for("seg", 0.0)
    yaw: float = _only_for("occ", 0.0)
    slide: float = _only_for("occ", 0.0)
    sector_mix: float = _only_for("occ", 0.0)

    def __post_init__(self) -> None:
        if min(self.laser_mix, self.polar_mix) < 0 or self.laser_mix + self.polar_mix > 1:
            raise ConfigError("laser_mix and polar_mix are shares: give two that sum to 1 or less.")
        if not (0 <= self.camera_dropout < 1 and 0 <= self.image_scale < 1):
            raise ConfigError("Give camera_dropout and image_scale as shares from 0 to below 1.")
        if not 0 <= self.scene_mix <= 1:
            raise ConfigError(f"scene_mix is {self.scene_mix}; give a share from 0 to 1.")
        if not 0 < self.sector <= 360:
            raise ConfigError(f"sector is {self.sector}; give degrees above 0 and up to 360.")

    def require_effect(self, task: TaskName) -> None:
        """Refuse an option that was switched on, but does nothing to this task's frames."""
        for option in fields(self):
            owner, value = option.metadata.get("task", task), getattr(self, option.name)
            if owner != task and value not in (option.default, 0):
                raise ConfigError(f"augment.{option.name} is only for '{owner}'. Leave it out.")

    def apply(
        self,
        frame: Frame,
        draw_other: Callable[[], Scan],
        sensor: Sensor,
        label_space: LabelSpace,
        rng: Generator,
    ) -> Frame:
        if frame.occupancy is not None:
            return self._apply_to_voxels(frame, frame.occupancy.grid, rng)

        scans = [frame.scan]
        if self.scene_mix and rng.random() < self.scene_mix:
            scans.append(draw_other())
        pasted = label_space.rare_objects
        if self.paste_cars and "car" in label_space.names:
            pasted += (label_space.names.index("car"),)
        parts = [self._apply_to_points(scan, draw_other, sensor, pasted, rng) for scan in scans]
        return replace(frame, scan=Scan.merge(parts) if parts[1:] else parts[0])

    def _apply_to_points(
        self,
        scan: Scan,
        draw_other: Callable[[], Scan],
        sensor: Sensor,
        pasted: tuple[int, ...],
        rng: Generator,
    ) -> Scan:
        choice = rng.random()
        if choice < self.laser_mix:
            scan = laser_mix(scan, draw_other(), sensor.elevation, bands=int(rng.integers(3, 7)))
        elif choice < self.laser_mix + self.polar_mix:
            scan = polar_mix(scan, draw_other(), pasted, rng)
        if self.sector < 360:
            scan = scan.select(_in_sector(scan, rng.uniform(0, math.tau), self.sector))

        xyz = scan.xyz
        if self.turn:
            # With any yaw, flipping y alone covers flipping x.
            xyz = rotate_z(xyz, rng.uniform(0, math.tau), flip=rng.random() < 0.5)
        xyz = xyz * (1 + rng.uniform(-self.scale, self.scale))
        xyz = xyz + xyz.new_tensor(rng.uniform(-self.shift, self.shift, 3))
        reflectivity = (scan.reflectivity * (1 + rng.uniform(-self.gain, self.gain))).clamp(max=1)
        return replace(scan, xyz=xyz, reflectivity=reflectivity)

    def _apply_to_voxels(self, frame: Frame, grid: Grid, rng: Generator) -> Frame:
        if self.turn:
            # Only what maps the grid onto itself: it may lie in front, or be oblong.
            in_x, in_y, _ = np.isclose(grid.origin, np.negative(grid.far_corner))
            quarters = int(rng.integers(4)) if in_x and in_y else 0
            quarters -= quarters % 2 * (grid.shape[0] != grid.shape[1])
            frame = rotate_quarters(frame, quarters, flip=bool(rng.random() < 0.5 and in_y))
        if self.shift:
            frame = shift_z(frame, rng.uniform(-self.shift, self.shift))
        if frame.cameras is None:
            return frame
        draws = rng.random(len(frame.cameras))
        kept = torch.from_numpy((draws >= self.camera_dropout) | (draws == draws.max()))
        cameras = frame.cameras.map(lambda values: values[kept])
        warps = [self._image_warp(cameras.images.shape[2:], rng) for _ in range(len(cameras))]
        return replace(frame, cameras=warp_images(cameras, torch.stack(warps)))

    def _image_warp(self, size: Sequence[int], rng: Generator) -> Tensor:
        """(3, 3) from old pixels to new: a zoom about a random place, a rotation and a flip."""
        zoom = 1 + rng.uniform(-self.image_scale, self.image_scale)
        angle = math.radians(rng.uniform(-self.image_turn, self.image_turn))
        flip = -1 if self.turn and rng.random() < 0.5 else 1
        cos, sin, centre = zoom * math.cos(angle), zoom * math.sin(angle), np.array(size[::-1]) / 2
        warp = np.array([[flip * cos, -flip * sin, 0], [sin, cos, 0], [0, 0, 1]])
        warp[:2, 2] = centre * (1 + (zoom - 1) * rng.uniform(-1, 1, 2)) - warp[:2, :2] @ centre
        return torch.from_numpy(warp).float()


def warp_images(cameras: Cameras, warps: Tensor) -> Cameras:
    """Move the pixels by (K, 3, 3) affine maps. The intrinsics follow, so lifting undoes it."""
    import cv2

    cv2.setNumThreads(torch.get_num_threads())  # which is 1 in a loader's worker
    # OpenCV's pixel i has its centre at i.
    maps = (np.linalg.inv(TO_PIXEL_CORNERS) @ warps.numpy() @ TO_PIXEL_CORNERS)[:, :2]
    given = cameras.images.movedim(1, -1).contiguous()
    warped = torch.zeros_like(given)
    for image, matrix, result in zip(given.numpy(), maps, warped.numpy(), strict=True):
        cv2.warpAffine(image, matrix, image.shape[1::-1], result)
    images = warped.movedim(-1, 1)
    return replace(cameras, images=images, intrinsics=warps @ cameras.intrinsics)


def laser_mix(scan: Scan, other: Scan, degrees: tuple[float, float], bands: int) -> Scan:
    """Cut the elevation range into bands, and take them from the two scans alternately."""
    low, high = map(math.radians, degrees)

    def in_even_band(part: Scan) -> Tensor:
        band = ((elevation(part.xyz) - low) / (high - low) * bands).long().clamp(0, bands - 1)
        return band % 2 == 0

    return Scan.merge([scan.select(in_even_band(scan)), other.select(~in_even_band(other))])


def polar_mix(scan: Scan, other: Scan, rare_objects: tuple[int, ...], rng: Generator) -> Scan:
    """Half the time swap in 180 degrees of `other`; always paste its rare objects at 2-3 yaws."""
    parts = [scan]
    if rng.random() < 0.5:
        start = rng.uniform(0, math.tau)
        parts = [
            scan.select(~_in_sector(scan, start, 180)),
            other.select(_in_sector(other, start, 180)),
        ]
    assert other.labels is not None
    objects = other.select(torch.isin(other.labels, torch.tensor(rare_objects, dtype=torch.long)))
    copies = int(rng.integers(2, 4))
    for copy in range(copies):
        yaw = (copy + rng.random()) * math.tau / copies
        parts.append(replace(objects, xyz=rotate_z(objects.xyz, yaw)))
    return Scan.merge(parts)


def rotate_quarters(frame: Frame, quarters: int, flip: bool) -> Frame:
    """Flip y, then rotate anticlockwise by 90 degrees each: points, cameras and voxels. The grid
    must map onto itself."""
    assert frame.occupancy is not None

    def rotated(places: Tensor, last_x: int = 0, last_y: int = 0) -> Tensor:
        """Negating an index means taking it from its axis' last."""
        x, y, z = places.unbind(1)
        y = last_y - y if flip else y
        for _ in range(quarters):
            x, y, last_x, last_y = last_y - y, x, last_y, last_x
        return torch.stack([x, y, z], 1)

    voxels = rotated(frame.occupancy.voxels, *(n - 1 for n in frame.occupancy.grid.shape[:2]))
    return frame.moved(rotated, replace(frame.occupancy, voxels=voxels))


def shift_z(frame: Frame, metres: float) -> Frame:
    """Raise points, cameras and voxels by the nearest whole number of layers."""
    assert frame.occupancy is not None
    grid = frame.occupancy.grid
    step = torch.tensor([0, 0, round(metres / grid.voxel_size)])
    # Points beyond the grid have no labels, so they must not be moved into it.
    layer = grid.locate(frame.scan.xyz)[:, 2]
    scan = frame.scan.select((layer >= 0) & (layer < grid.shape[2]))
    voxels = frame.occupancy.voxels + step
    inside = grid.contains(voxels)
    # Nothing is known of the layers that come in from beyond the grid.
    x, y, z = map(torch.arange, grid.shape)
    unknown = torch.cartesian_prod(x, y, z[(z < step[2]) | (z >= len(z) + step[2])])
    labels = torch.cat([frame.occupancy.labels[inside], torch.full((len(unknown),), NOISE)])
    occupancy = Occupancy(grid, torch.cat([voxels[inside], unknown]), labels)
    return replace(frame, scan=scan).moved(lambda xyz: xyz + step * grid.voxel_size, occupancy)


def _in_sector(scan: Scan, start: float, degrees: float) -> Tensor:
    share = (azimuth(scan.xyz) - start) / math.tau
    return share - share.floor() < degrees / 360
