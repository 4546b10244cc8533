"""Recovers the rings of a scan whose file has none, and tests whether a column holds rings."""

import math

import torch
from torch import Tensor

from ringvox.geometry import elevation, planar_range, rings_from_order

_MIN_BEAMS, _MAX_BEAMS = 4, 256
_MIN_POINTS_PER_RING = 4  # on average
_BEAM_GAP = math.radians(0.05)  # of elevation with no return in it, between two beams
# How far a typical point may be from its ring's elevation. KITTI's are up to 0.4° from theirs.
_THICKNESS = math.radians(1.0)
_THICKNESS_BETWEEN_GAPS = math.radians(0.4)
_MAX_BEAM_OFFSET = 0.3  # metres above or below the origin, at which the beams may start
_SAMPLED_POINTS = 4000

# Two of the methods that `recover_rings` reports, as the user is told them.
IN_ORDER = "the order of the points"
APPROXIMATE = "elevation, approximately"


def recover_rings(xyz: Tensor, beams: int) -> tuple[Tensor, str]:
    """Return the (N,) rings of (N, 3) points around the sensor, and the method that found them.

    It tries the order of the points, and then gaps between elevations. Failing both, it divides
    the points by elevation into `beams` rings of equal size.
    """
    rings = rings_from_order(xyz)
    if are_beams(rings, xyz):
        return rings, IN_ORDER
    angles, order = elevation(xyz).sort()
    rings = (angles.diff(prepend=angles[:1]) > _BEAM_GAP).cumsum(0)[order.argsort()]
    if are_beams(rings, xyz, _THICKNESS_BETWEEN_GAPS):
        return rings, "the beams' elevations"
    ranks = _beam_slopes(xyz).argsort().argsort()
    return ranks * beams // max(len(xyz), 1), APPROXIMATE


def has_beam_count(rings: Tensor) -> bool:
    """Return whether (N,) rings, numbered from 0, are as many as a real sensor has beams."""
    return len(rings) > 0 and _MIN_BEAMS <= int(rings.max()) + 1 <= _MAX_BEAMS


def are_beams(rings: Tensor, xyz: Tensor, thickness: float = _THICKNESS) -> bool:
    """Return whether each of (N,) rings, numbered from 0, keeps within `thickness` radians of one
    elevation. It uses medians, since returns from the vehicle itself lie at any elevation."""
    if not has_beam_count(rings) or rings.max() >= len(rings) // _MIN_POINTS_PER_RING:
        return False
    stride = len(rings) // _SAMPLED_POINTS | 1  # an odd stride meets every beam
    rings = rings[::stride]
    angles = elevation(xyz[::stride]).double()
    angles = angles[(rings * 4 + angles).argsort()]  # by ring and then by elevation, as 4 > pi
    sizes = rings.bincount()
    ring_medians = angles[(sizes.cumsum(0) - sizes + sizes // 2).repeat_interleave(sizes)]
    within_rings = (angles - ring_medians).abs().median()
    overall = (angles - angles.median()).abs().median()
    # A scan with a narrow vertical view is thin however it is divided.
    return bool(within_rings < thickness and within_rings <= overall / 4)


def _beam_slopes(xyz: Tensor) -> Tensor:
    """Return each point's slope from where the beams start: the height on the z axis from which
    the histogram of slopes has the sharpest peaks."""
    heights = torch.linspace(-_MAX_BEAM_OFFSET, _MAX_BEAM_OFFSET, 31)
    slopes = (xyz[:, 2] - heights[:, None]) / planar_range(xyz).clamp(min=0.1)
    sharpness = [
        float(torch.histc(each, bins=2000, min=-1, max=1).square().sum()) for each in slopes
    ]
    return slopes[sharpness.index(max(sharpness))]
