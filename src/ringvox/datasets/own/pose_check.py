"""Trying a recording's poses on two of its scans."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from ringvox.datasets.own.conventions import sampled_xyz
from ringvox.datasets.own.mount import AXES
from ringvox.datasets.own.odometry import FITS, Reference
from ringvox.datasets.plausibility import middle_and_spread
from ringvox.errors import DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.sensors import Conventions

Placed = tuple[Pose, Callable[[], Cloud]]

_STILL, _APART, _TOO_FAR, _OUT_OF_SIGHT = 1.0, 5.0, 12.0, 40.0  # metres
_REPEATED = 0.99  # the overlap of a scan with itself


class Verdict(Enum):
    FITS = auto()
    IN_MAP = auto()  # the scans are stored in the poses' frame
    MISFITS = auto()
    UNKNOWN = auto()


def try_poses(first: Placed, later: Iterator[Placed], conventions: Conventions) -> Verdict:
    second, distance = _apart(first, later)
    try:
        clouds = [replace(read(), viewpoint=None) for _, read in (first, second)]
        before, after = (sampled_xyz(cloud, conventions) for cloud in clouds)
    except DataError:
        return Verdict.UNKNOWN
    if conventions.origin is not None or not (len(before) and len(after)):
        return Verdict.UNKNOWN
    (start, _), (end, _) = middle_and_spread(before), middle_and_spread(after)
    for place, middle in ((first[0][:3, 3], start), (second[0][:3, 3], end)):
        telling = np.linalg.norm(place) > _OUT_OF_SIGHT or distance < _STILL
        if telling and np.linalg.norm(middle - place) + _APART < np.linalg.norm(middle):
            return Verdict.IN_MAP

    reference = Reference(before, AXES[conventions.up])
    as_stored = reference.overlap(after, np.eye(4))
    as_posed = reference.overlap(after, np.linalg.inv(first[0]) @ second[0])
    if distance > _TOO_FAR or not as_stored < _REPEATED:
        return Verdict.UNKNOWN
    if distance < _STILL:
        return Verdict.FITS if as_posed >= FITS else Verdict.MISFITS
    went_along = (end - start) @ (second[0] - first[0])[:3, 3] > distance**2 / 4
    if as_stored > max(as_posed, FITS) and went_along:
        return Verdict.IN_MAP
    # Sparse scans overlap little even at their true poses, but far more than at none.
    return Verdict.FITS if as_posed >= min(0.7 * FITS, 1.5 * as_stored) else Verdict.MISFITS


def goes_nowhere(path: Sequence[Pose | None]) -> bool:
    """As a vehicle at rest does; but also odometry that has failed, or an IMU's bare rotations."""
    places = np.array([pose[:3, 3] for pose in path if pose is not None]).reshape(-1, 3)
    return bool((np.linalg.norm(places - places[:1], axis=1) < _APART).all())


def _apart(first: Placed, later: Iterator[Placed]) -> tuple[Placed, float]:
    """The first scan that is well away, or else the farthest; or the last, if none has moved."""
    second, distance = first, 0.0
    for each in later:
        away = float(np.linalg.norm((each[0] - first[0])[:3, 3]))
        if away > distance or distance < _STILL:
            second, distance = each, away
        if distance >= _APART:
            break
    return second, distance
