"""From a file's columns, in its sensor's conventions, to the scan that a model expects."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets.own.fields import find_field, intensity_of, rings_of
from ringvox.datasets.plausibility import middle_and_spread, require_one_scan
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import pose_matrices
from ringvox.io.clouds.cloud import Cloud, has_return
from ringvox.sensors import UNITS, Conventions, Sensor
from ringvox.structures import Scan

_LOWEST_MOUNT = 0.2  # metres; an origin below it is a frame on the road, and not the sensor


class Adapted(NamedTuple):
    scan: Scan  # the returns; `source_index` has their rows
    notes: list[str]  # what was inferred
    file_from_model: NDArray[np.float64]  # (4, 4), with the scale of the file's units


def adapt(cloud: Cloud, conventions: Conventions, sensor: Sensor) -> Adapted:
    """Rows without a return, which are NaN or all zero, are left out."""
    source, notes = cloud.source, list[str]()
    axes = [find_field(cloud, None, [axis]) for axis in "xyz"]
    if None in axes:
        remedy = " Name them with --columns." * bool(conventions.columns)
        raise DataError(
            f"{source} has no x, y and z. Its fields: {', '.join(cloud.columns)}.{remedy}"
        )
    # With each column contiguous, since numpy is slow along rows of three.
    stored = np.stack([cloud.columns[str(axis)] for axis in axes]).T
    on_road = conventions.height is not None and conventions.height < _LOWEST_MOUNT
    pose = np.eye(4)
    if conventions.origin is not None:
        pose[:3, 3] = conventions.origin
    elif cloud.viewpoint and not on_road:
        pose = _viewpoint(cloud.viewpoint, stored[has_return(stored)], notes)
    origin, scale = pose[:3, 3], UNITS[conventions.units]
    offsets = stored - origin
    rows = np.flatnonzero(has_return(stored) & has_return(offsets))
    notes += ["rows without a return are left unlabelled"] * (len(rows) < len(stored))

    offsets = offsets.T.take(rows, 1).T
    require_one_scan(source, offsets, conventions.units, origin)
    step = np.spacing(np.abs(origin).max().astype(np.float32)) * scale
    if stored.dtype.str[1:] == "f4" and step > 0.02:
        raise DataError(
            f"{source} is float32, which so far out rounds points to {step:.2f} m. "
            "Export it in the sensor's frame, or as float64 or LAS."
        )

    usual_forward = sensor.forward if sensor.forward not in conventions.up else "z"
    to_level = pose[:3, :3] @ _axes(conventions.forward or usual_forward, conventions.up).T * scale
    xyz = (offsets @ to_level).clip(-1e6, 1e6)  # ahead, left and up
    lift = np.array([0, 0, 0 if conventions.height is None else conventions.height - sensor.height])
    # No beam starts on the road, so there the sensor is taken to be as high as in training.
    around_sensor = torch.from_numpy(xyz + lift * on_road)
    reflectivity = intensity_of(cloud, rows, conventions, around_sensor, notes)
    rings = rings_of(cloud, rows, conventions, around_sensor, sensor.beams, notes)
    to_model = _axes(sensor.forward, "z")
    scan = Scan.from_sensor(torch.from_numpy(xyz @ to_model + lift).float(), reflectivity, rings)

    pose[:3, :3] = np.linalg.inv(to_level @ to_model).T
    pose[:3, 3] -= pose[:3, :3] @ lift
    return Adapted(replace(scan, source_index=torch.from_numpy(rows)), notes, pose)


@contextmanager
def options_spelled(form: str) -> Iterator[None]:
    """Errors name the options as `ringvox label` has them. Inside this, as `form` with a {}."""
    names = "|".join(["sweeps", *(field.name for field in fields(Conventions))])
    try:
        yield
    except (DataError, ConfigError) as error:
        respelled = re.sub(rf"(?<= )--({names})\b", lambda m: form.format(m[1]), str(error))
        raise type(error)(respelled) from None


def _viewpoint(viewpoint: tuple[float, ...], xyz: NDArray, notes: list[str]) -> NDArray[np.float64]:
    """Some writers store the sensor's place in a map there, and leave the points around it."""
    pose = pose_matrices([viewpoint[:3]], [viewpoint[3:]])[0]
    middle, spread = middle_and_spread(xyz) if len(xyz) else (pose[:3, 3], 0.0)
    if np.linalg.norm(middle - pose[:3, 3]) > np.linalg.norm(middle) + spread / 2:
        notes.append("VIEWPOINT is not used, since the points lie around the origin")
        return np.eye(4)
    notes.append("the sensor is placed by VIEWPOINT")
    return pose


def _axes(forward: str, up: str) -> NDArray[np.float64]:
    """(3, 3): ahead, left and up, as rows."""
    if forward[-1] == up[-1] or not {forward.lstrip("-"), up.lstrip("-")} <= set("xyz"):
        raise ConfigError(f"forward is {forward} and up is {up}. Give two different axes.")
    ahead, above = (
        np.eye(3)["xyz".index(a[-1])] * (-1 if a[0] == "-" else 1) for a in (forward, up)
    )
    return np.stack([ahead, np.cross(above, ahead), above])
