"""Rings for a scan whose file has none, or has a column that may not be rings."""

import math

import torch
from torch import Tensor

from ringvox.geometry import elevation, planar_range, rings_from_order

_FEWEST, _MOST = 4, 256  # beams
_GAP = math.radians(0.05)  # with no return in it, between two beams
# How far a typical point may be from its ring's elevation. KITTI's are up to 0.4° from theirs.
_THICKNESS, _THICKNESS_BETWEEN_GAPS = math.radians(1.0), math.radians(0.4)
_FEWEST_POINTS = 4  # in a typical ring
_SAMPLED = 4000  # points

IN_ORDER = "the order of the points"
APPROXIMATE = "elevation, approximately"


def recover_rings(xyz: Tensor, beams: int) -> tuple[Tensor, str]:
    """(N,) for (N, 3) points around the sensor, and how they were found.

    Failing all else there are `beams` of them, each with as many points.
    """
    if are_beams(rings := rings_from_order(xyz), xyz):
        return rings, IN_ORDER
    ordered, order = elevation(xyz).sort()
    rings = (ordered.diff(prepend=ordered[:1]) > _GAP).cumsum(0)[order.argsort()]
    if are_beams(rings, xyz, _THICKNESS_BETWEEN_GAPS):
        return rings, "the beams' elevations"
    ranks = _sharpest_slopes(xyz).argsort().argsort()
    return ranks * beams // max(len(xyz), 1), APPROXIMATE


def could_be_beams(rings: Tensor) -> bool:
    """Whether a sensor has as many as these (N,) rings, which count from 0."""
    return len(rings) > 0 and _FEWEST <= int(rings.max()) + 1 <= _MOST


def are_beams(rings: Tensor, xyz: Tensor, thickness: float = _THICKNESS) -> bool:
    """Whether each of (N,) rings, which count from 0, keeps to one elevation.

    By medians, since a beam's returns from the vehicle itself lie at any elevation.
    """
    if not could_be_beams(rings) or rings.max() >= len(rings) // _FEWEST_POINTS:
        return False
    step = len(rings) // _SAMPLED | 1
    rings, angles = rings[::step], elevation(xyz[::step]).double()
    angles, sizes = angles[(rings * 4 + angles).argsort()], rings.bincount()
    medians = angles[(sizes.cumsum(0) - sizes + sizes // 2).repeat_interleave(sizes)]
    within, overall = ((angles - each).abs().median() for each in (medians, angles.median()))
    return bool(within < thickness and within <= overall / 4)  # a narrow scan is thin anyhow


def _sharpest_slopes(xyz: Tensor) -> Tensor:
    """Beams need not start at the origin. Slopes from the height at which they bunch the most."""
    slopes = (xyz[:, 2] - torch.linspace(-0.3, 0.3, 31)[:, None]) / planar_range(xyz).clamp(min=0.1)
    bunching = [float(torch.histc(each, 2000, -1, 1).square().sum()) for each in slopes]
    return slopes[bunching.index(max(bunching))]
