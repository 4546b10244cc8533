"""Finds which of a cloud's fields hold its intensity and its rings, and the intensity's scale."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.errors import DataError
from ringvox.io.binary import in_words
from ringvox.io.clouds.cloud import Cloud
from ringvox.scans.plausibility import (
    MIN_POINTS_TO_JUDGE,
    heuristic,
    middle_and_spread,
    note_oddity,
    require_intensity,
    varies,
)
from ringvox.scans.rings import APPROXIMATE, are_beams, has_beam_count, recover_rings
from ringvox.sensors import Conventions

# An Ouster gives both of the first two, and only reflectivity is calibrated.
_INTENSITY_NAMES = ("reflectivity", "intensity", "intensities", "i", "reflectance", "remission")
_RING_NAMES = ("ring", "channel", "laser_id", "laser_number", "laser", "beam", "line")
TYPICAL_REFLECTIVITY = 0.2  # given to every point of a scan that has no intensity
_MAX_CLIPPED = 0.5  # fraction of the points that a stated intensity_max may clip
_MIN_SCENE_SPREAD = 5.0  # metres from a scan's middle, for half of its points
_MAX_IDS = 32  # in a column of labels; a real scan has over a hundred intensities
_MIN_POINTS_PER_ID = 20


def matching_fields(cloud: Cloud, names: Sequence[str]) -> list[str]:
    """List a cloud's fields that match lower-case `names`, in their order. Case is ignored, and so
    is CloudCompare's prefix `scalar_`."""
    plain = {field: field.lower().removeprefix("scalar_") for field in cloud.columns}
    return [field for name in names for field in plain if plain[field] == name]


def find_field(cloud: Cloud, stated: str | None, usual: Sequence[str] = ()) -> str | None:
    """Return the field that the user `stated`, which must exist unless it is `none`; or if they
    stated nothing, the first field that has a `usual` name."""
    if stated is None:
        return next(iter(matching_fields(cloud, usual)), None)
    if stated == "none":
        return None
    if stated not in cloud.columns:
        choices = ", ".join(cloud.columns)
        raise DataError(f"{cloud.source} has no field {stated}. Choose from: {choices}.")
    return stated


def read_reflectivity(
    cloud: Cloud, rows: NDArray, conventions: Conventions, xyz: Tensor, notes: list[str]
) -> Tensor:
    """Return the (N,) reflectivity in [0, 1] of a cloud's `rows`, and add to `notes` how it was
    read. `xyz` has those rows' (N, 3) positions around the sensor, in metres."""
    source = cloud.source
    stated = conventions.intensity_field
    candidates = _intensity_fields(cloud, rows, stated)
    if not candidates:
        if stated == "none":
            notes.append("there is no intensity")
        return torch.full((len(rows),), TYPICAL_REFLECTIVITY)
    field, *others = candidates
    values = np.nan_to_num(cloud.columns[field][rows].astype(np.float64), posinf=0, neginf=0)
    with heuristic():
        if cloud.bare and not stated and _look_like_ids(values, xyz):
            raise DataError(
                f"{source} has only {len(np.unique(values))} whole numbers in its fourth column, "
                "as labels or rings do. Name the columns in order with --columns, between commas."
            )
    full = conventions.intensity_max or _full_scale(values, cloud.intensity_bits)
    if full is None and cloud.bare and values.min() < 0:
        raise DataError(
            f"{source} has values below 0 in its fourth column, so that is not intensity. "
            "Name the columns in order with --columns, between commas."
        )
    if full is None:
        other = f" Or give --intensity_field {others[0]}, and the same for that." if others else ""
        raise DataError(
            f"{source} has {field} from {values.min():g} to {values.max():g}, on a scale that "
            f"cannot be told. Give the value that is full reflectivity with --intensity_max.{other}"
        )
    with heuristic():
        require_intensity(source, field, values, full, _MAX_CLIPPED)
    notes.append(f"{field} is read as 0-{full:g}")
    return torch.from_numpy((values / full).clip(0, 1)).float()


def read_rings(
    cloud: Cloud, rows: NDArray, conventions: Conventions, xyz: Tensor, beams: int, notes: list[str]
) -> Tensor:
    """Return the (N,) rings of a cloud's `rows`, numbered from 0, and add to `notes` where they
    are from: a field, or else the rows' (N, 3) positions `xyz` around the sensor."""
    stated = conventions.ring_field
    if stated:
        candidates = [stated] if find_field(cloud, stated) else []
    else:
        candidates = matching_fields(cloud, [*_RING_NAMES, "column_4"])
    for field in candidates:
        rings = torch.from_numpy(np.unique(cloud.columns[field][rows], return_inverse=True)[1])
        unnamed = cloud.bare or field == "column_4"  # an array's fifth column may be anything
        if stated or (are_beams(rings, xyz) if unnamed else has_beam_count(rings)):
            notes.append(f"rings are read from {field}")
            return rings
    rings, method = recover_rings(xyz, beams)
    notes.append(f"rings are recovered from {method}")
    if method == APPROXIMATE and len(rows) >= MIN_POINTS_TO_JUDGE:
        note_oddity("guessed rings", f"{cloud.source} has its rings guessed from {method}.")
    return rings


def _intensity_fields(cloud: Cloud, rows: NDArray, stated: str | None) -> list[str]:
    """List the fields that may hold the intensity, the best first."""
    if stated == "none":
        return []
    width = len(cloud.columns)
    if cloud.bare and width > 5 and not (stated or "").startswith("column_"):
        raise DataError(
            f"{cloud.source} has {in_words(width)} values a point, and does not say which is "
            f"intensity: the others may be colours or padding. Name all {width} in order with "
            "--columns, between commas. If none is intensity, give --intensity_field none."
        )
    if stated and find_field(cloud, stated):
        return [stated]
    usual = [f for f in matching_fields(cloud, _INTENSITY_NAMES) if varies(cloud.columns[f][rows])]
    if not usual:
        with heuristic():
            raise DataError(
                f"{cloud.source} has no intensity that varies, among {', '.join(cloud.columns)}. "
                "Name it with --intensity_field, or give `none` there and expect worse labels."
            )
    return usual


def _look_like_ids(values: NDArray[np.float64], xyz: Tensor) -> bool:
    """Return whether a column of (N,) values holds labels or rings, and not intensities."""
    if len(values) < MIN_POINTS_TO_JUDGE or (values != values.round()).any():
        return False
    _, spread = middle_and_spread(xyz.numpy())
    if spread < _MIN_SCENE_SPREAD:  # a single object has few intensities too
        return False
    ids, indices = np.unique(values, return_inverse=True)
    are_few = len(ids) <= min(_MAX_IDS, len(values) // _MIN_POINTS_PER_ID)
    return are_few or are_beams(torch.from_numpy(indices), xyz)


def _full_scale(values: NDArray[np.float64], bits: int | None) -> float | None:
    """Infer the intensity that means full reflectivity: 1, 255 or the format's largest value."""
    least, greatest = values.min(initial=0), values.max(initial=0)
    if least >= 0 and greatest <= 1:
        return 1
    if least >= 0 and greatest <= 255 and (values == values.round()).all():
        return 255
    if bits and greatest >= 2 ** (bits - 1):  # many writers fill only the low bits
        return 2**bits - 1
    return None
