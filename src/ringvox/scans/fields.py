"""Which of a cloud's fields are its intensity and its rings, and on what scale."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.errors import DataError
from ringvox.io.clouds.cloud import Cloud
from ringvox.io.widths import in_words
from ringvox.scans.plausibility import (
    FEW,
    heuristic,
    middle_and_spread,
    note_oddity,
    require_intensity,
    varies,
)
from ringvox.scans.rings import APPROXIMATE, are_beams, could_be_beams, recover_rings
from ringvox.sensors import Conventions

# An Ouster gives both of the first two, and only reflectivity is calibrated.
_INTENSITY = ("reflectivity", "intensity", "intensities", "i", "reflectance", "remission")
_RING = ("ring", "channel", "laser_id", "laser_number", "laser", "beam", "line")
_TYPICAL_REFLECTIVITY = 0.2
_MOST_CLIPPED = 0.5  # of the points, by a stated intensity_max
_SMALLEST_SCENE = 5.0  # metres from its middle, for half of its points
_MOST_IDS = 32  # in a column of labels; a real scan has over a hundred intensities


def usual_fields(cloud: Cloud, usual: Sequence[str]) -> list[str]:
    """Those that it has of the `usual` names, in their order, as any program spells them."""
    spelled = {name: name.lower().removeprefix("scalar_") for name in cloud.columns}
    return [name for word in usual for name in spelled if spelled[name] == word]


def find_field(cloud: Cloud, given: str | None, usual: Sequence[str]) -> str | None:
    """The `given` name, or else the first of the `usual` ones."""
    if given is None:
        return next(iter(usual_fields(cloud, usual)), None)
    if given != "none" and given not in cloud.columns:
        choices = ", ".join(cloud.columns)
        raise DataError(f"{cloud.source} has no field {given}. Choose from: {choices}.")
    return None if given == "none" else given


def intensity_of(
    cloud: Cloud, rows: NDArray, conventions: Conventions, xyz: Tensor, notes: list[str]
) -> Tensor:
    """(N,) reflectivity in [0, 1] of the `rows`, which are at `xyz` around the sensor."""
    named, source = conventions.intensity_field, cloud.source
    if named == "none":
        notes.append("there is no intensity")
        return torch.full((len(rows),), _TYPICAL_REFLECTIVITY)
    if cloud.bare and len(cloud.columns) > 5 and not str(named).startswith("column_"):
        width = len(cloud.columns)
        raise DataError(
            f"{source} has {in_words(width)} values a point, and does not say which is intensity: "
            f"the others may be colours or padding. Name all {width} in order with --columns, "
            "between commas. If none is intensity, give --intensity_field none."
        )
    usual = [name for name in usual_fields(cloud, _INTENSITY) if varies(cloud.columns[name][rows])]
    field, *others = [str(find_field(cloud, named, ()))] if named else usual or [""]
    if not field:
        with heuristic():
            raise DataError(
                f"{source} has no intensity that varies, among {', '.join(cloud.columns)}. Name it "
                "with --intensity_field, or give `none` there and expect worse labels."
            )
        return torch.full((len(rows),), _TYPICAL_REFLECTIVITY)
    values = np.nan_to_num(cloud.columns[field][rows].astype(np.float64), posinf=0, neginf=0)
    with heuristic():
        if cloud.bare and not named and _are_ids(values, xyz):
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
        require_intensity(source, field, values, full, _MOST_CLIPPED)
    notes.append(f"{field} is read as 0-{full:g}")
    return torch.from_numpy((values / full).clip(0, 1)).float()


def rings_of(
    cloud: Cloud, rows: NDArray, conventions: Conventions, xyz: Tensor, beams: int, notes: list[str]
) -> Tensor:
    """(N,) rings of the same."""
    named = conventions.ring_field
    usual = usual_fields(cloud, [*_RING, "column_4"])
    for field in filter(None, [find_field(cloud, named, ())] if named else usual):
        values = cloud.columns[field][rows]
        rings = torch.from_numpy(np.unique(values, return_inverse=True)[1])
        unnamed = cloud.bare or field == "column_4"  # an array's fifth column may be anything
        if named or (are_beams(rings, xyz) if unnamed else could_be_beams(rings)):
            notes.append(f"rings are read from {field}")
            return rings
    rings, way = recover_rings(xyz, beams)
    notes.append(f"rings are recovered from {way}")
    if way == APPROXIMATE and len(rows) >= FEW:
        note_oddity("guessed rings", f"{cloud.source} has its rings guessed from {way}.")
    return rings


def _are_ids(values: NDArray[np.float64], xyz: Tensor) -> bool:
    if len(values) < FEW or (values != values.round()).any():
        return False
    if middle_and_spread(xyz.numpy())[1] < _SMALLEST_SCENE:  # one object has few intensities
        return False
    ids, numbered = np.unique(values, return_inverse=True)
    return len(ids) <= min(_MOST_IDS, len(values) // 20) or are_beams(
        torch.from_numpy(numbered), xyz
    )


def _full_scale(values: NDArray[np.float64], bits: int | None) -> float | None:
    least, greatest = values.min(initial=0), values.max(initial=0)
    if least >= 0 and greatest <= 1:
        return 1
    if least >= 0 and greatest <= 255 and (values == values.round()).all():
        return 255
    if bits and greatest >= 2 ** (bits - 1):  # many writers fill only the low bits
        return 2**bits - 1
    return None
