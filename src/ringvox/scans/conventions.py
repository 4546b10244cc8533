"""From a file's columns, in its sensor's conventions, to the scan that a model expects."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, NamedTuple, get_args

import numpy as np
import scipy  # which imports a part on its first use
import torch
from numpy.typing import NDArray

from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose, pose_matrices
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import Cloud, has_return
from ringvox.options import with_tuples
from ringvox.scans.fields import find_field, intensity_of, rings_of
from ringvox.scans.plausibility import heuristic, middle_and_spread, require_one_scan
from ringvox.sensors import MOUNT_FIELDS, UNITS, Axis, Conventions, Sensor
from ringvox.structures import Scan

AXES: dict[Axis, NDArray[np.float64]] = dict(
    zip(get_args(Axis), [*np.eye(3), *-np.eye(3)], strict=True)
)

_LOWEST_MOUNT = 0.2  # metres; an origin below it is a frame on the road, and not the sensor
_SAMPLED = 15_000  # points; odometry is no better with more


class Adapted(NamedTuple):
    scan: Scan  # the returns; `source_index` has their rows
    notes: list[str]  # what was inferred
    file_from_model: Pose  # with the scale of the file's units
    sensor_from_model: Pose


def adapt(
    cloud: Cloud, conventions: Conventions, sensor: Sensor, in_map: Pose | None = None
) -> Adapted:
    """Rows without a return, which are NaN or all zero, are left out.

    `in_map` is the sensor's pose, for a cloud that is stored in a map's frame.
    """
    source, notes = cloud.source, list[str]()
    stored = _stored_xyz(cloud, conventions)
    pose, scale = _sensor_pose(cloud, conventions, stored, in_map, notes), UNITS[conventions.units]
    origin = pose[:3, 3]
    offsets = stored - origin
    rows = np.flatnonzero(has_return(stored) & has_return(offsets))
    notes += ["rows without a return are left unlabelled"] * (len(rows) < len(stored))

    offsets = offsets.T.take(rows, 1).T
    with heuristic():
        require_one_scan(source, offsets, conventions.units, origin)
    step = np.spacing(np.abs(origin).max().astype(np.float32)) * scale
    if stored.dtype.str[1:] == "f4" and step > 0.02:
        raise DataError(
            f"{source} is float32, which so far out rounds points to {step:.2f} m. "
            "Export it in the sensor's frame, or as float64 or LAS."
        )

    axes = level_axes(forward_of(conventions, sensor), conventions.up)
    xyz = (offsets @ (pose[:3, :3] @ axes.T * scale)).clip(-1e6, 1e6)  # ahead, left and up
    lift = np.array([0, 0, 0 if conventions.height is None else conventions.height - sensor.height])
    # No beam starts on the road, so there the sensor is taken to be as high as in training.
    around_sensor = torch.from_numpy(xyz + lift * is_on_road(conventions))
    reflectivity = intensity_of(cloud, rows, conventions, around_sensor, notes)
    rings = rings_of(cloud, rows, conventions, around_sensor, sensor.beams, notes)
    to_model = level_axes(sensor.forward, "z")
    if conventions.tilt is not None:
        tilt = scipy.spatial.transform.Rotation.from_euler("xyz", conventions.tilt, degrees=True)
        to_model = tilt.as_matrix().T @ to_model
    scan = Scan.from_sensor(torch.from_numpy(xyz @ to_model + lift).float(), reflectivity, rings)

    sensor_from_model = np.eye(4)
    sensor_from_model[:3, :3] = axes.T @ to_model
    sensor_from_model[:3, 3] = -sensor_from_model[:3, :3] @ lift
    pose[:3, :3] /= scale
    scan = replace(scan, source_index=torch.from_numpy(rows))
    return Adapted(scan, notes, pose @ sensor_from_model, sensor_from_model)


def sensor_xyz(
    cloud: Cloud, conventions: Conventions, in_map: Pose | None = None, step: int = 1
) -> NDArray[np.float64]:
    """(N, 3) in metres in the sensor's frame. Rows without a return are left as they are."""
    stored = _stored_xyz(cloud, conventions, step)
    pose, scale = _sensor_pose(cloud, conventions, stored, in_map, []), UNITS[conventions.units]
    if np.array_equal(pose, np.eye(4)):
        return stored.astype(np.float64) * scale
    return np.where(
        has_return(stored)[:, None], (stored - pose[:3, 3]) @ pose[:3, :3] * scale, stored
    )


def sampled_xyz(
    cloud: Cloud, conventions: Conventions, in_map: Pose | None = None
) -> NDArray[np.float64]:
    """The same for some of the returns. Nothing is checked."""
    xyz = sensor_xyz(cloud, conventions, in_map, len(cloud) // _SAMPLED | 1)  # odd, for every beam
    return xyz[has_return(xyz)]


def position_fields(cloud: Cloud, conventions: Conventions) -> list[str]:
    axes = [field for axis in "xyz" if (field := find_field(cloud, None, [axis]))]
    if len(axes) < 3:
        remedy = " Name them with --columns." * bool(conventions.columns)
        raise DataError(
            f"{cloud.source} has no x, y and z. Its fields: {', '.join(cloud.columns)}.{remedy}"
        )
    return axes


def forward_of(conventions: Conventions, sensor: Sensor) -> Axis:
    return conventions.forward or (sensor.forward if sensor.forward not in conventions.up else "z")


def recorded_mount(cloud: Cloud) -> dict[str, Any]:
    """The conventions with which `label` read a copy's sensor, as its header says."""
    try:
        return _unusual(Conventions(**with_tuples(json.loads(cloud.mount or "{}"))))
    except (ValueError, TypeError, AttributeError, ConfigError):
        raise DataError(
            f"{cloud.source} has a damaged mount in its header. Label it again."
        ) from None


def with_recorded_mount(conventions: Conventions, cloud: Cloud) -> Conventions:
    """The conventions with the mount in a copy's header, where they state none of their own."""
    return replace(conventions, **recorded_mount(cloud)).updated(**_unusual(conventions))


def mount_text(conventions: Conventions) -> str:
    """The mount and units as JSON, for a copy's header. It is empty if they are as in training."""
    return json.dumps(mount) if (mount := _unusual(conventions)) else ""


def _unusual(conventions: Conventions) -> dict[str, Any]:
    values = {name: getattr(conventions, name) for name in (*MOUNT_FIELDS, "units")}
    return {name: value for name, value in values.items() if value != getattr(Conventions, name)}


def is_on_road(conventions: Conventions) -> bool:
    return conventions.height is not None and conventions.height < _LOWEST_MOUNT


def _stored_xyz(cloud: Cloud, conventions: Conventions, step: int = 1) -> NDArray:
    """(N, 3) with each column contiguous, since numpy is slow along rows of three."""
    require_scan_size(cloud.source, len(cloud))
    return np.stack([cloud.columns[axis][::step] for axis in position_fields(cloud, conventions)]).T


def _sensor_pose(
    cloud: Cloud, conventions: Conventions, stored: NDArray, in_map: Pose | None, notes: list[str]
) -> Pose:
    """In the file's frame and units."""
    pose = np.eye(4)
    if conventions.origin is not None:
        pose[:3, 3] = conventions.origin
    elif in_map is not None:
        pose[:3, :3], pose[:3, 3] = in_map[:3, :3], in_map[:3, 3] / UNITS[conventions.units]
    elif cloud.viewpoint and not is_on_road(conventions):
        pose = _viewpoint(cloud.viewpoint, stored[has_return(stored)], notes)
    return pose


@contextmanager
def options_spelled(form: str) -> Iterator[None]:
    """Errors name the options as `ringvox label` has them. Inside this, as `form` with a {}."""
    names = "|".join(
        ["sweeps", "poses", "overwrite", *(field.name for field in fields(Conventions))]
    )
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


def level_axes(forward: Axis, up: Axis) -> NDArray[np.float64]:
    """(3, 3): ahead, left and up, as rows."""
    if forward[-1] == up[-1]:
        raise ConfigError(f"forward is {forward} and up is {up}. Give two different axes.")
    ahead, above = AXES[forward], AXES[up]
    return np.stack([ahead, np.cross(above, ahead), above])
