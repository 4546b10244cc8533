"""From a file's columns, in its sensor's conventions, to the scan that a model expects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets.own.rings import are_beams, recover_rings
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import elevation
from ringvox.io.clouds.cloud import Columns, has_return
from ringvox.sensors import UNITS, Conventions, Sensor
from ringvox.structures import Scan

# An Ouster gives both of the first two, and only reflectivity is calibrated.
_INTENSITY = ("reflectivity", "intensity", "intensities", "i", "reflectance", "remission")
_RING = ("ring", "channel", "laser_id", "laser_number", "laser", "beam", "line")
_TYPICAL_REFLECTIVITY = 0.2
_LOWEST_MOUNT, _LONGEST_RANGE = 0.2, 250.0  # metres
_FEW = 100  # points; too few to judge a scan by
_WIDEST = 150.0  # metres; half of a real scan's points are within about 10 of its middle


class Adapted(NamedTuple):
    scan: Scan  # the returns; `source_index` has their rows
    notes: list[str]  # what was inferred


def adapt(
    columns: Columns,
    conventions: Conventions,
    sensor: Sensor,
    source: str,
    intensity_bits: int | None = None,
) -> Adapted:
    """Rows without a return, which are NaN or all zero, are left out."""
    axes = [find_column(columns, None, [axis], source) for axis in "xyz"]
    if None in axes:
        raise DataError(f"{source} has no x, y and z. Its fields: {', '.join(columns)}.")
    stored = np.stack([columns[str(axis)] for axis in axes], 1)
    offsets = stored - np.array(conventions.origin)
    rows = np.flatnonzero(has_return(stored) & has_return(offsets))
    stored, metres = stored[rows], offsets[rows] * UNITS[conventions.units]
    _require_one_scan(stored, metres, conventions, source)
    notes = ["rows without a return are left unlabelled"] * (len(rows) < len(offsets))

    # Writers fill the fields that they lack with one value.
    filled = {n: c for n, c in columns.items() if len(rows) < _FEW or (c[rows] != c[rows[0]]).any()}
    named = conventions.intensity_field
    intensity = find_column(columns if named else filled, named, _INTENSITY, source)
    if intensity is not None:
        values = np.nan_to_num(columns[intensity][rows].astype(np.float64), posinf=0, neginf=0)
        full = conventions.intensity_max or _full_scale(values, intensity_bits, source)
        reflectivity = (values / full).clip(0, 1)
        notes.append(f"{intensity} is read as 0-{full:g}")
    elif conventions.intensity_field == "none":
        reflectivity = np.full(len(rows), _TYPICAL_REFLECTIVITY)
    else:
        raise DataError(
            f"{source} has no intensity that varies, among {', '.join(columns)}. Name it with "
            "--intensity_field, or give `none` there and expect worse labels."
        )

    forward = conventions.forward or (
        sensor.forward if sensor.forward not in conventions.up else "z"
    )
    xyz = metres @ _axes(forward, conventions.up).T  # ahead, left and up
    named = conventions.ring_field
    ring = find_column(columns if named else filled, named, _RING, source)
    if not (ring or named) and "column_4" in filled:  # an array's, which may be anything
        guess = torch.from_numpy(np.unique(columns["column_4"][rows], return_inverse=True)[1])
        ring = "column_4" if are_beams(guess, elevation(torch.from_numpy(xyz))) else None
    if ring is not None:
        rings = torch.from_numpy(np.unique(columns[ring][rows], return_inverse=True)[1])
        notes.append(f"rings are read from {ring}")
    else:
        # No beam starts on the road, so there the sensor is taken to be as high as in training.
        on_road = conventions.height is not None and conventions.height < _LOWEST_MOUNT
        start = np.array([0, 0, sensor.height - (conventions.height or 0)]) * on_road
        rings, way = recover_rings(torch.from_numpy(xyz - start), sensor.beams)
        notes.append(f"rings are recovered from {way}")
    xyz = xyz @ _axes(sensor.forward, "z")
    xyz[:, 2] += 0 if conventions.height is None else conventions.height - sensor.height
    points = torch.from_numpy(xyz.clip(-1e6, 1e6)).float()
    scan = Scan.from_sensor(points, torch.from_numpy(reflectivity).float(), rings)
    return Adapted(replace(scan, source_index=torch.from_numpy(rows)), notes)


def find_column(
    columns: Columns, given: str | None, usual: Sequence[str], source: str
) -> str | None:
    """The `given` name, or the first of the `usual` ones, as any program spells it."""
    if given == "none" or given in columns:
        return None if given == "none" else given
    if given is not None:
        raise DataError(f"{source} has no field {given}. Choose from: {', '.join(columns)}.")
    spelled = {name.lower().removeprefix("scalar_"): name for name in reversed(list(columns))}
    return next((spelled[name] for name in usual if name in spelled), None)


def _axes(forward: str, up: str) -> NDArray[np.float64]:
    """(3, 3): ahead, left and up, as rows."""
    if forward[-1] == up[-1] or not {forward.lstrip("-"), up.lstrip("-")} <= set("xyz"):
        raise ConfigError(f"forward is {forward} and up is {up}. Give two different axes.")
    ahead, above = (
        np.eye(3)["xyz".index(a[-1])] * (-1 if a[0] == "-" else 1) for a in (forward, up)
    )
    return np.stack([ahead, np.cross(above, ahead), above])


def _full_scale(values: NDArray[np.float64], bits: int | None, source: str) -> float:
    least, greatest = values.min(initial=0), values.max(initial=0)
    if least >= 0 and greatest <= 1:
        return 1
    if least >= 0 and greatest <= 255 and (values == values.round()).all():
        return 255
    if bits and greatest >= 2 ** (bits - 1):  # many writers fill only the low bits
        return 2**bits - 1
    raise DataError(
        f"{source} has intensity from {least:g} to {greatest:g}, on a scale that cannot be told. "
        "Give the value that is full reflectivity with --intensity_max."
    )


def _require_one_scan(
    stored: NDArray, metres: NDArray, conventions: Conventions, source: str
) -> None:
    """By medians, so that a stray point does not count."""
    if not len(metres):
        return
    middle = np.median(metres, 0)
    away, spread = np.linalg.norm(middle), np.median(np.linalg.norm(metres - middle, axis=1))
    fragment = len(metres) < _FEW or spread < 2  # which may lie anywhere in range
    far = away > max(_LONGEST_RANGE if fragment else 40, 3 * spread)
    if far and spread > _WIDEST:
        raise DataError(
            f"{source} spreads over {2 * spread:,.0f} m, {away:,.0f} m from the origin: it is a "
            "map or an aerial survey, and not one vehicle's scan. If it is one, give its --units "
            "and --origin."
        )
    if far:
        guess = " ".join(f"{value:.1f}" for value in np.median(stored, 0))
        raise DataError(
            f"{source} lies {away:,.0f} m from the origin, so it is in a map's frame. Give the "
            f"sensor's position with --origin X Y Z; the middle of the points is at {guess}."
        )
    if spread > _WIDEST:
        raise DataError(
            f"{source} spreads over {2 * spread:,.0f} m, which no vehicle's scan does. "
            f"Give its units, such as --units {'mm' if spread > 20 * _WIDEST else 'cm'}."
        )
    step = (
        np.spacing(np.abs(conventions.origin).max().astype(np.float32)) * UNITS[conventions.units]
    )
    if stored.dtype.str[1:] == "f4" and step > 0.02:
        raise DataError(
            f"{source} is float32, which so far out rounds points to {step:.2f} m. "
            "Export it in the sensor's frame, or as float64 or LAS."
        )
