"""Rings for a scan whose file has none."""

import math

import torch
from torch import Tensor

from ringvox.geometry import elevation, planar_range, rings_from_order
from ringvox.nn.pooling import group_mean

_FEWEST, _MOST = 4, 256  # beams
_GAP = math.radians(0.05)  # with no return in it, between two beams
_THICKNESS = math.radians(0.4)  # how far a typical point may be from its ring's elevation


def recover_rings(xyz: Tensor, beams: int) -> tuple[Tensor, str]:
    """(N,) for (N, 3) points around the sensor, and how they were found.

    Failing all else there are `beams` of them, each with as many points.
    """
    angles = elevation(xyz)
    if are_beams(rings := rings_from_order(xyz), angles):
        return rings, "the order of the points"
    ordered, order = angles.sort()
    ranks = order.argsort()
    if are_beams(rings := (ordered.diff(prepend=ordered[:1]) > _GAP).cumsum(0)[ranks], angles):
        return rings, "the beams' elevations"
    ranks = _sharpest_slopes(xyz).argsort().argsort()
    return ranks * beams // max(len(xyz), 1), "elevation, approximately"


def are_beams(rings: Tensor, angles: Tensor) -> bool:
    """Whether each of (N,) rings keeps to one of (N,) elevations."""
    count = int(rings.max()) + 1 if len(rings) else 0
    if not _FEWEST <= count <= _MOST:
        return False
    means = group_mean(angles[:, None], rings, count)[:, 0]
    return bool((angles - means[rings]).abs().median() < _THICKNESS)


def _sharpest_slopes(xyz: Tensor) -> Tensor:
    """Beams need not start at the origin. Slopes from the height at which they bunch the most."""
    slopes = (xyz[:, 2] - torch.linspace(-0.3, 0.3, 31)[:, None]) / planar_range(xyz).clamp(min=0.1)
    bunching = [float(torch.histc(each, 2000, -1, 1).square().sum()) for each in slopes]
    return slopes[bunching.index(max(bunching))]
