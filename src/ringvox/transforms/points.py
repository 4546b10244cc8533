"""Mixing the labelled points of two scans."""

import math
from dataclasses import replace

import torch
from numpy.random import Generator
from torch import Tensor

from ringvox.geometry import azimuth, elevation, rotate_z
from ringvox.structures import Scan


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
            scan.select(~in_sector(scan.xyz, start, 180)),
            other.select(in_sector(other.xyz, start, 180)),
        ]
    assert other.labels is not None
    objects = other.select(torch.isin(other.labels, torch.tensor(rare_objects, dtype=torch.long)))
    copies = int(rng.integers(2, 4))
    for copy in range(copies):
        yaw = (copy + rng.random()) * math.tau / copies
        parts.append(replace(objects, xyz=rotate_z(objects.xyz, yaw)))
    return Scan.merge(parts)


def in_sector(xyz: Tensor, start: float, degrees: float) -> Tensor:
    """(N,) for a sector that runs anticlockwise from `start` radians."""
    share = (azimuth(xyz) - start) / math.tau
    return share - share.floor() < degrees / 360
