"""Training augmentation. All randomness comes from the generator that is passed in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ringvox.errors import ConfigError
from ringvox.geometry import rotate_z
from ringvox.structures import Frame, LabelSpace, Scan, Sensor
from ringvox.transforms.images import warp_images
from ringvox.transforms.points import in_sector, laser_mix, polar_mix
from ringvox.transforms.voxels import cropped_to_grid, move, sector_mix


@dataclass(frozen=True)
class Augmentation:
    """What is done to a training frame.

    For occupancy, `turn` is the flips and rotations by 90 degrees that map the grid onto itself,
    and `shift` is in z, by whole voxels. Cameras and point labels move with their frame. In joint
    training, a frame without voxels is augmented as for segmentation.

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
        yaw: The greatest further rotation of an occupancy frame, in degrees. It resamples labels.
        slide: The greatest shift of an occupancy frame in x and in y, in metres, by whole voxels.
        sector_mix: The share of occupancy samples that take 180 degrees from another frame.
        points_only: In joint training, the share of frames with voxels that are used without them.
        crop_to_grid: In joint training, a frame with voxels keeps only the points over or under
            its grid, which makes a step cheaper.
    """

    turn: bool = True
    scale: float = 0.05
    shift: float = 0.0
    gain: float = 0.0
    laser_mix: float = 0.5
    polar_mix: float = 0.5
    sector: float = 360.0
    backwards: float = 0.0
    image_scale: float = 0.1
    image_turn: float = 5.4
    camera_dropout: float = 0.0
    paste_cars: bool = True
    scene_mix: float = 0.0
    yaw: float = 0.0
    slide: float = 0.0
    sector_mix: float = 0.0
    points_only: float = 0.0
    crop_to_grid: bool = False

    def __post_init__(self) -> None:
        if min(self.laser_mix, self.polar_mix) < 0 or self.laser_mix + self.polar_mix > 1:
            raise ConfigError("laser_mix and polar_mix are shares: give two that sum to 1 or less.")
        if not (0 <= self.camera_dropout < 1 and 0 <= self.image_scale < 1):
            raise ConfigError("Give camera_dropout and image_scale as shares from 0 to below 1.")
        for name in ("scene_mix", "sector_mix"):
            if not 0 <= getattr(self, name) <= 1:
                raise ConfigError(f"{name} is {getattr(self, name)}; give a share from 0 to 1.")
        if not 0 <= self.points_only < 1:
            raise ConfigError(f"points_only is {self.points_only}; give a share from 0 to below 1.")
        if min(self.shift, self.gain, self.yaw, self.slide) < 0:
            raise ConfigError("shift, gain, yaw and slide are greatest changes. Give 0 or more.")
        if not 0 < self.sector <= 360:
            raise ConfigError(f"sector is {self.sector}; give degrees above 0 and up to 360.")

    def apply(
        self,
        frame: Frame,
        draw_other: Callable[[], Frame],
        sensor: Sensor,
        label_space: LabelSpace,
        rng: Generator,
    ) -> Frame:
        if frame.occupancy is not None:
            return self._apply_to_voxels(frame, draw_other, rng)

        scans = [frame.scan]
        if self.scene_mix and rng.random() < self.scene_mix:
            scans.append(draw_other().scan)
        pasted = label_space.rare_objects
        if self.paste_cars and "car" in label_space.names:
            pasted += (label_space.names.index("car"),)
        parts = [self._apply_to_points(scan, draw_other, sensor, pasted, rng) for scan in scans]
        return replace(frame, scan=Scan.merge(parts) if parts[1:] else parts[0])

    def _apply_to_points(
        self,
        scan: Scan,
        draw_other: Callable[[], Frame],
        sensor: Sensor,
        pasted: tuple[int, ...],
        rng: Generator,
    ) -> Scan:
        choice = rng.random()
        if choice < self.laser_mix:
            scan = laser_mix(
                scan, draw_other().scan, sensor.elevation, bands=int(rng.integers(3, 7))
            )
        elif choice < self.laser_mix + self.polar_mix:
            scan = polar_mix(scan, draw_other().scan, pasted, rng)
        if self.sector < 360:
            scan = scan.select(in_sector(scan.xyz, rng.uniform(0, math.tau), self.sector))

        if self.turn:
            # With any yaw, flipping y alone covers flipping x.
            yaw, flip = rng.uniform(0, math.tau), rng.random() < 0.5
            scan = scan.moved(lambda xyz: rotate_z(xyz, yaw, flip))
        size = 1 + rng.uniform(-self.scale, self.scale)
        shift = scan.xyz.new_tensor(rng.uniform(-self.shift, self.shift, 3))
        return self._gained(scan.moved(lambda xyz: xyz * size + shift), rng)

    def _gained(self, scan: Scan, rng: Generator) -> Scan:
        gain = 1 + rng.uniform(-self.gain, self.gain)
        return replace(scan, reflectivity=(scan.reflectivity * gain).clamp(max=1))

    def _moved(self, frame: Frame, rng: Generator) -> Frame:
        assert frame.occupancy is not None
        grid, quarters, flip = frame.occupancy.grid, 0, False
        if self.turn:
            # Only what maps the grid onto itself: it may lie in front, or be oblong.
            in_x, in_y, _ = np.isclose(grid.origin, np.negative(grid.far_corner))
            quarters = int(rng.integers(4)) if in_x and in_y else 0
            quarters -= quarters % 2 * (grid.shape[0] != grid.shape[1])
            flip = bool(rng.random() < 0.5 and in_y)
        degrees, *metres = rng.uniform(-1, 1, 4) * (self.yaw, self.slide, self.slide, self.shift)
        step = tuple(round(each / grid.voxel_size) for each in metres)
        frame = replace(frame, scan=self._gained(frame.scan, rng))
        return move(frame, 90 * quarters + degrees, flip, step)

    def _apply_to_voxels(
        self, frame: Frame, draw_other: Callable[[], Frame], rng: Generator
    ) -> Frame:
        if self.sector_mix and frame.cameras is not None:
            raise ConfigError("Images cannot be mixed. Set --data.augment.sector_mix 0.")
        frame = self._moved(frame, rng)
        if rng.random() < self.sector_mix:
            frame = sector_mix(frame, self._moved(draw_other(), rng), rng.uniform(0, math.tau))
        if self.crop_to_grid:
            frame = cropped_to_grid(frame)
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
