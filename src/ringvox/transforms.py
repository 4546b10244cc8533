"""Training augmentation. All chance comes from the generator that is passed in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from numpy.random import Generator
from torch import Tensor

from ringvox.errors import ConfigError
from ringvox.geometry import azimuth, elevation, turn
from ringvox.structures import Frame, LabelSpace, Occupancy, Scan, Sensor


@dataclass(frozen=True)
class Augmentation:
    """What is done to a training frame.

    Occupancy frames take only what keeps voxels exact: `turn` as flips and quarter turns, `shift`
    in z by whole voxels, and `backwards`.

    Args:
        turn: Rotate about z and mirror, at random.
        scale: The greatest change of size, as a fraction.
        shift: The greatest shift along each axis, in metres.
        gain: The greatest change of a scan's reflectivity, as a fraction.
        laser_mix: The share of samples that go through LaserMix.
        polar_mix: The share of samples that go through PolarMix instead.
        sector: Keep a random sector of this many degrees, which makes a step cheaper.
        backwards: The share of samples whose sweeps are the later scans, as if the drive were
            played backwards. Occupancy labels are the same either way.
    """

    turn: bool = True
    scale: float = 0.05
    shift: float = 0.0
    gain: float = 0.0
    laser_mix: float = 0.5
    polar_mix: float = 0.5
    sector: float = 360.0
    backwards: float = 0.0

    def __post_init__(self) -> None:
        if min(self.laser_mix, self.polar_mix) < 0 or self.laser_mix + self.polar_mix > 1:
            raise ConfigError("laser_mix and polar_mix are shares: give two that sum to 1 or less.")
        if not 0 < self.sector <= 360:
            raise ConfigError(f"sector is {self.sector}; give degrees above 0 and up to 360.")

    def apply(
        self,
        frame: Frame,
        draw_other: Callable[[], Scan],
        sensor: Sensor,
        label_space: LabelSpace,
        rng: Generator,
    ) -> Frame:
        if frame.occupancy is not None:
            if self.turn:
                frame = quarter_turn(frame, int(rng.integers(4)), mirror=rng.random() < 0.5)
            return lift(frame, rng.uniform(-self.shift, self.shift)) if self.shift else frame

        scan, choice = frame.scan, rng.random()
        if choice < self.laser_mix:
            scan = laser_mix(scan, draw_other(), sensor.elevation, bands=int(rng.integers(3, 7)))
        elif choice < self.laser_mix + self.polar_mix:
            scan = polar_mix(scan, draw_other(), label_space.rare_objects, rng)
        if self.sector < 360:
            scan = scan.select(_in_sector(scan, rng.uniform(0, math.tau), self.sector))

        xyz = scan.xyz
        if self.turn:
            # With any yaw, one mirror covers the flips of both x and y.
            xyz = turn(xyz, rng.uniform(0, math.tau), mirror=rng.random() < 0.5)
        xyz = xyz * (1 + rng.uniform(-self.scale, self.scale))
        xyz = xyz + xyz.new_tensor(rng.uniform(-self.shift, self.shift, 3))
        reflectivity = (scan.reflectivity * (1 + rng.uniform(-self.gain, self.gain))).clamp(max=1)
        return replace(frame, scan=replace(scan, xyz=xyz, reflectivity=reflectivity))


def laser_mix(scan: Scan, other: Scan, degrees: tuple[float, float], bands: int) -> Scan:
    """Cut the elevation range into bands, and take them from the two scans in turn."""
    low, high = map(math.radians, degrees)

    def in_even_band(part: Scan) -> Tensor:
        band = ((elevation(part.xyz) - low) / (high - low) * bands).long().clamp(0, bands - 1)
        return band % 2 == 0

    return Scan.merge([scan.select(in_even_band(scan)), other.select(~in_even_band(other))])


def polar_mix(scan: Scan, other: Scan, rare_objects: tuple[int, ...], rng: Generator) -> Scan:
    """Half the time swap in half a turn of `other`; always paste its rare objects at 2-3 yaws."""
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
        parts.append(replace(objects, xyz=turn(objects.xyz, yaw)))
    return Scan.merge(parts)


def quarter_turn(frame: Frame, quarters: int, mirror: bool) -> Frame:
    """Mirror y, then turn anticlockwise, both points and voxels. The grid is a centred square."""
    assert frame.occupancy is not None

    def turned(places: Tensor, opposite: int = 0) -> Tensor:
        """Negating an index means taking it from `opposite`, the grid's last."""
        x, y, z = places.unbind(1)
        y = opposite - y if mirror else y
        for _ in range(quarters):
            x, y = opposite - y, x
        return torch.stack([x, y, z], 1)

    voxels = turned(frame.occupancy.voxels, opposite=frame.occupancy.grid.shape[0] - 1)
    return Frame(frame.id, frame.scan.moved(turned), replace(frame.occupancy, voxels=voxels))


def lift(frame: Frame, metres: float) -> Frame:
    """Raise points and voxels by the nearest whole number of layers."""
    assert frame.occupancy is not None
    grid = frame.occupancy.grid
    step = torch.tensor([0, 0, round(metres / grid.voxel_size)])
    # Points beyond the grid have no labels, so they must not be moved into it.
    layer = grid.locate(frame.scan.xyz)[:, 2]
    scan = frame.scan.select((layer >= 0) & (layer < grid.shape[2]))
    voxels = frame.occupancy.voxels + step
    inside = grid.contains(voxels)
    return Frame(
        frame.id,
        scan.moved(lambda xyz: xyz + step * grid.voxel_size),
        Occupancy(grid, voxels[inside], frame.occupancy.labels[inside]),
    )


def _in_sector(scan: Scan, start: float, degrees: float) -> Tensor:
    turns = (azimuth(scan.xyz) - start) / math.tau
    return turns - turns.floor() < degrees / 360
