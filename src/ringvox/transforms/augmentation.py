"""Augmentation of training frames. All randomness comes from the generator that is passed in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ringvox.errors import ConfigError
from ringvox.geometry import TO_PIXEL_CORNERS, azimuth, elevation, rotate_z
from ringvox.sensors import Sensor
from ringvox.structures import FREE, NOISE, Cameras, Frame, Grid, LabelSpace, Occupancy, Scan

_FEWEST_BANDS, _MOST_BANDS = 3, 6  # of elevation, in LaserMix
_FEWEST_COPIES, _MOST_COPIES = 2, 3  # of the objects that PolarMix pastes

_column_centres = cache(Grid.columns)


@dataclass(frozen=True)
class Augmentation:
    """The options of the random changes that are made to each training frame.

    For occupancy, `turn` is the flips and rotations by 90 degrees that map the grid onto itself,
    and `shift` is in z, by whole voxels. Cameras and point labels move with their frame. In joint
    training, a frame without voxels is augmented as for segmentation.

    Args:
        turn: Rotate about z and flip, at random.
        scale: The greatest change of size, as a fraction.
        shift: The greatest shift along each axis, in metres.
        gain: The greatest change of a scan's reflectivity, as a fraction.
        laser_mix: The probability of LaserMix.
        polar_mix: The probability of PolarMix instead.
        sector: Keep a random sector of this many degrees, which makes a step cheaper.
        backwards: The probability that the sweeps are the later scans, as if the drive were
            played backwards. Occupancy labels are the same either way.
        image_scale: The greatest change of an image's size, as a fraction; the crop moves too.
        image_turn: The greatest rotation of an image, in degrees. `turn` also flips them.
        camera_dropout: The probability that each camera is left out. One always stays.
        paste_cars: PolarMix pastes cars as well as the rare objects.
        scene_mix: The probability of merging two whole scenes, each augmented on its own.
        yaw: The greatest further rotation of an occupancy frame, in degrees. It resamples labels.
        slide: The greatest shift of an occupancy frame in x and in y, in metres, by whole voxels.
        sector_mix: The probability that an occupancy frame takes 180 degrees from another.
        points_only: In joint training, the probability that a frame is used without its voxels.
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
            raise ConfigError("laser_mix and polar_mix are probabilities. Keep their sum to 1.")
        if not (0 <= self.camera_dropout < 1 and 0 <= self.image_scale < 1):
            raise ConfigError("Give camera_dropout and image_scale from 0 to below 1.")
        for name in ("scene_mix", "sector_mix"):
            if not 0 <= getattr(self, name) <= 1:
                raise ConfigError(f"{name} is {getattr(self, name)}; give a number from 0 to 1.")
        if not 0 <= self.points_only < 1:
            raise ConfigError(f"points_only is {self.points_only}; give 0 to below 1.")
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
        """Augment a frame. `draw_other` reads another random frame, for the mixing methods."""
        if frame.occupancy is not None:
            return self._apply_to_voxels(frame, draw_other, rng)

        scans = [frame.scan]
        if self.scene_mix and rng.random() < self.scene_mix:
            scans.append(draw_other().scan)
        pasted = label_space.rare_objects
        if self.paste_cars and "car" in label_space.names:
            pasted += (label_space.names.index("car"),)
        parts = [self._apply_to_points(scan, draw_other, sensor, pasted, rng) for scan in scans]
        return replace(frame, scan=Scan.merge(parts) if len(parts) > 1 else parts[0])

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
            other = draw_other().scan
            bands = int(rng.integers(_FEWEST_BANDS, _MOST_BANDS + 1))
            scan = laser_mix(scan, other, sensor.elevation, bands)
        elif choice < self.laser_mix + self.polar_mix:
            scan = polar_mix(scan, draw_other().scan, pasted, rng)
        if self.sector < 360:
            scan = scan.select(in_sector(scan.xyz, rng.uniform(0, math.tau), self.sector))

        if self.turn:
            # With any yaw, flipping y alone covers flipping x.
            yaw = rng.uniform(0, math.tau)
            flip = rng.random() < 0.5
            scan = scan.moved(lambda xyz: rotate_z(xyz, yaw, flip))
        size = 1 + rng.uniform(-self.scale, self.scale)
        shift = scan.xyz.new_tensor(rng.uniform(-self.shift, self.shift, 3))
        return self._scale_reflectivity(scan.moved(lambda xyz: xyz * size + shift), rng)

    def _scale_reflectivity(self, scan: Scan, rng: Generator) -> Scan:
        factor = 1 + rng.uniform(-self.gain, self.gain)
        return replace(scan, reflectivity=(scan.reflectivity * factor).clamp(max=1))

    def _move_at_random(self, frame: Frame, rng: Generator) -> Frame:
        """Flip, rotate and shift a frame with its occupancy, and scale its reflectivity."""
        assert frame.occupancy is not None
        grid = frame.occupancy.grid
        quarters = 0
        flip = False
        if self.turn:
            # Only moves that map the grid onto itself, since it may be off centre or oblong.
            centred_in_x, centred_in_y, _ = np.isclose(grid.origin, np.negative(grid.far_corner))
            if centred_in_x and centred_in_y:
                quarters = int(rng.integers(4))
            if grid.shape[0] != grid.shape[1]:
                quarters -= quarters % 2
            flip = bool(rng.random() < 0.5 and centred_in_y)
        degrees, *metres = rng.uniform(-1, 1, 4) * (self.yaw, self.slide, self.slide, self.shift)
        step = tuple(round(each / grid.voxel_size) for each in metres)
        frame = replace(frame, scan=self._scale_reflectivity(frame.scan, rng))
        return move(frame, 90 * quarters + degrees, flip, step)

    def _apply_to_voxels(
        self, frame: Frame, draw_other: Callable[[], Frame], rng: Generator
    ) -> Frame:
        if self.sector_mix and frame.cameras is not None:
            raise ConfigError("Images cannot be mixed. Set --data.augment.sector_mix 0.")
        frame = self._move_at_random(frame, rng)
        if rng.random() < self.sector_mix:
            frame = sector_mix(
                frame, self._move_at_random(draw_other(), rng), rng.uniform(0, math.tau)
            )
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
        """Draw a (3, 3) map from old pixels to new: an off-centre zoom, a rotation and a flip."""
        zoom = 1 + rng.uniform(-self.image_scale, self.image_scale)
        angle = math.radians(rng.uniform(-self.image_turn, self.image_turn))
        flip = -1 if self.turn and rng.random() < 0.5 else 1
        cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
        centre = np.array(size[::-1]) / 2
        warp = np.array([[flip * cos, -flip * sin, 0], [sin, cos, 0], [0, 0, 1]])
        warp[:2, 2] = centre * (1 + (zoom - 1) * rng.uniform(-1, 1, 2)) - warp[:2, :2] @ centre
        return torch.from_numpy(warp).float()


def laser_mix(scan: Scan, other: Scan, degrees: tuple[float, float], bands: int) -> Scan:
    """Apply LaserMix: cut the elevation range into bands, and take them from each scan in turn."""
    low, high = map(math.radians, degrees)

    def in_even_band(part: Scan) -> Tensor:
        band = ((elevation(part.xyz) - low) / (high - low) * bands).long().clamp(0, bands - 1)
        return band % 2 == 0

    return Scan.merge([scan.select(in_even_band(scan)), other.select(~in_even_band(other))])


def polar_mix(scan: Scan, other: Scan, rare_objects: tuple[int, ...], rng: Generator) -> Scan:
    """Apply PolarMix, which takes points from the scan `other` in two ways.

    Half of the time, a 180 degree sector is replaced by that of `other`. The points of `other` in
    the classes `rare_objects` are always pasted in, at two or three rotations about z.
    """
    parts = [scan]
    if rng.random() < 0.5:
        start = rng.uniform(0, math.tau)
        parts = [
            scan.select(~in_sector(scan.xyz, start, 180)),
            other.select(in_sector(other.xyz, start, 180)),
        ]
    assert other.labels is not None
    objects = other.select(torch.isin(other.labels, torch.tensor(rare_objects, dtype=torch.long)))
    copies = int(rng.integers(_FEWEST_COPIES, _MOST_COPIES + 1))
    for copy in range(copies):
        yaw = (copy + rng.random()) * math.tau / copies
        parts.append(replace(objects, xyz=rotate_z(objects.xyz, yaw)))
    return Scan.merge(parts)


def in_sector(xyz: Tensor, start: float, degrees: float) -> Tensor:
    """Mask the (N, 3) points that lie within `degrees` anticlockwise of `start` radians."""
    turns = (azimuth(xyz) - start) / math.tau
    return turns - turns.floor() < degrees / 360


def move(
    frame: Frame, degrees: float = 0, flip: bool = False, step: tuple[int, ...] = (0, 0, 0)
) -> Frame:
    """Move a frame's points, cameras and voxels: flip y, rotate about z, then shift `step` voxels.

    Each column of voxels takes the labels of the column that it came from, so there are no gaps or
    overlaps. Voxels that come in from beyond the grid are noise, and their points are left out.
    """
    assert frame.occupancy is not None
    grid = frame.occupancy.grid
    nx, ny, nz = grid.shape
    labels = frame.occupancy.dense()
    yaw = math.radians(degrees)
    shift = torch.tensor(step) * grid.voxel_size
    rise = step[2]

    def motion(xyz: Tensor) -> Tensor:
        return rotate_z(xyz, yaw, flip) + shift

    # A rotation after a flip is its own inverse.
    came_from = rotate_z(_column_centres(grid) - shift, yaw if flip else -yaw, flip)
    x, y, _ = grid.locate(came_from).unbind(1)
    known = (x >= 0) & (x < nx) & (y >= 0) & (y < ny)
    moved = labels.view(-1, nz).index_select(0, (x * ny + y) * known)
    moved = moved.index_fill_(0, (~known).nonzero()[:, 0], NOISE)
    if rise:
        layers = rise if abs(rise) < nz else nz
        moved = torch.nn.functional.pad(moved, (layers, -layers), value=NOISE)

    original_xyz = frame.scan.xyz
    frame = frame.moved(motion, frame.occupancy)
    if degrees % 90 or rise or not known.all():  # else the grid maps onto itself
        before, after = grid.locate(original_xyz), grid.locate(frame.scan.xyz)
        was_inside, is_inside = grid.contains(before), grid.contains(after)
        frame = replace(frame, scan=frame.scan.select(was_inside | ~is_inside))
    if degrees % 90:  # voxels no longer meet one to one, so each return takes its label along
        rows = (was_inside & is_inside).nonzero()[:, 0]
        own = labels.view(-1)[grid.flatten(before)[rows]]
        rows, own = rows[own != FREE], own[own != FREE]
        moved.view(-1)[grid.flatten(after)[rows]] = own
    return frame.with_labels(Occupancy.from_dense(grid, moved))


def sector_mix(frame: Frame, other: Frame, start: float) -> Frame:
    """Take the points and voxels of `other` in the 180 degrees that begin at `start` radians."""
    assert frame.occupancy is not None and other.occupancy is not None
    grid = frame.occupancy.grid
    ours, theirs = frame.scan, other.scan

    def swapped(xyz: Tensor) -> Tensor:
        """Mask the sector by whole columns of voxels, so that each point stays with its voxel."""
        return in_sector(grid.centres(grid.locate(xyz)), start, 180)

    scan = Scan.merge([ours.select(~swapped(ours.xyz)), theirs.select(swapped(theirs.xyz))])
    columns = swapped(_column_centres(grid)).view(*grid.shape[:2], 1)
    labels = torch.where(columns, other.occupancy.dense(), frame.occupancy.dense())
    return replace(frame, scan=scan, occupancy=Occupancy.from_dense(grid, labels))


def cropped_to_grid(frame: Frame) -> Frame:
    """Drop the points whose x or y is outside the frame's grid, whatever their height."""
    assert frame.occupancy is not None
    grid = frame.occupancy.grid
    columns = grid.locate(frame.scan.xyz) * torch.tensor([1, 1, 0])
    return replace(frame, scan=frame.scan.select(grid.contains(columns)))


def warp_images(cameras: Cameras, warps: Tensor) -> Cameras:
    """Warp K images by (K, 3, 3) affine maps of pixels, and update the intrinsics to match."""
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
