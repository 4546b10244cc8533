"""Converts a file's point cloud, in its sensor's conventions, to the scan that a model expects."""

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
from ringvox.scans.fields import find_field, read_reflectivity, read_rings
from ringvox.scans.plausibility import heuristic, middle_and_spread, require_one_scan
from ringvox.sensors import MOUNT_FIELDS, UNITS, Axis, Conventions, Sensor
from ringvox.structures import Scan

AXES: dict[Axis, NDArray[np.float64]] = dict(
    zip(get_args(Axis), [*np.eye(3), *-np.eye(3)], strict=True)
)
"""The (3,) unit vector of each signed axis, such as `-y`."""

_MIN_SENSOR_HEIGHT = 0.2  # metres; an origin below it is a frame on the road, and not the sensor
_MAX_ROUNDING = 0.02  # metres between two float32 values
_MAX_COORDINATE = 1e6  # metres; a damaged value may be far larger
_SAMPLED_POINTS = 15_000  # odometry is no better with more


class AdaptedScan(NamedTuple):
    """A scan in the frame that a model expects, with the (4, 4) transforms back to its file."""

    scan: Scan  # only the returns; `source_index` has their rows in the file
    notes: list[str]  # what was inferred, for the user
    file_from_model: Pose  # includes the scale from metres to the file's units
    sensor_from_model: Pose


def adapt_scan(
    cloud: Cloud, conventions: Conventions, sensor: Sensor, map_from_sensor: Pose | None = None
) -> AdaptedScan:
    """Convert a cloud to metres in the frame of a model's training `sensor`, with reflectivity and
    rings. Rows without a return, which are NaN or all zero, are left out.

    `map_from_sensor` is the sensor's pose, for a cloud that is stored in a map's frame.
    """
    notes: list[str] = []
    stored = _stored_xyz(cloud, conventions)
    file_from_sensor = _sensor_pose(cloud, conventions, stored, map_from_sensor, notes)
    scale = UNITS[conventions.units]
    origin = file_from_sensor[:3, 3]
    offsets = stored - origin
    rows = np.flatnonzero(has_return(stored) & has_return(offsets))
    if len(rows) < len(stored):
        notes.append("rows without a return are left unlabelled")
    offsets = offsets.T.take(rows, 1).T

    with heuristic():
        require_one_scan(cloud.source, offsets, conventions.units, origin)
    rounding = np.spacing(np.abs(origin).max().astype(np.float32)) * scale
    if stored.dtype.str[1:] == "f4" and rounding > _MAX_ROUNDING:
        raise DataError(
            f"{cloud.source} is float32, which so far out rounds points to {rounding:.2f} m. "
            "Export it in the sensor's frame, or as float64 or LAS."
        )

    axes = level_axes(forward_axis(conventions, sensor), conventions.up)
    xyz = offsets @ (file_from_sensor[:3, :3] @ axes.T * scale)  # ahead, left and up
    xyz = xyz.clip(-_MAX_COORDINATE, _MAX_COORDINATE)
    lift = np.array([0, 0, 0 if conventions.height is None else conventions.height - sensor.height])
    # No beam starts on the road, so there the sensor is taken to be as high as in training.
    around_sensor = torch.from_numpy(xyz + lift if is_on_road(conventions) else xyz)
    reflectivity = read_reflectivity(cloud, rows, conventions, around_sensor, notes)
    rings = read_rings(cloud, rows, conventions, around_sensor, sensor.beams, notes)

    to_model = level_axes(sensor.forward, "z")
    if conventions.tilt is not None:
        tilt = scipy.spatial.transform.Rotation.from_euler("xyz", conventions.tilt, degrees=True)
        to_model = tilt.as_matrix().T @ to_model
    scan = Scan.from_sensor(torch.from_numpy(xyz @ to_model + lift).float(), reflectivity, rings)
    scan = replace(scan, source_index=torch.from_numpy(rows))

    sensor_from_model = np.eye(4)
    sensor_from_model[:3, :3] = axes.T @ to_model
    sensor_from_model[:3, 3] = -sensor_from_model[:3, :3] @ lift
    file_from_sensor[:3, :3] /= scale
    return AdaptedScan(scan, notes, file_from_sensor @ sensor_from_model, sensor_from_model)


def sensor_xyz(
    cloud: Cloud, conventions: Conventions, map_from_sensor: Pose | None = None, stride: int = 1
) -> NDArray[np.float64]:
    """Return every `stride`th row's (N, 3) position in the sensor's frame, in metres, unchecked.
    Rows without a return stay NaN or zero."""
    stored = _stored_xyz(cloud, conventions, stride)
    pose = _sensor_pose(cloud, conventions, stored, map_from_sensor, [])
    scale = UNITS[conventions.units]
    if np.array_equal(pose, np.eye(4)):
        return stored.astype(np.float64) * scale
    xyz = (stored - pose[:3, 3]) @ pose[:3, :3] * scale
    return np.where(has_return(stored)[:, None], xyz, stored)


def sampled_xyz(
    cloud: Cloud, conventions: Conventions, map_from_sensor: Pose | None = None
) -> NDArray[np.float64]:
    """Return (N, 3) returns in the sensor's frame, in metres: an even sample, for odometry."""
    stride = len(cloud) // _SAMPLED_POINTS | 1  # an odd stride meets every beam
    xyz = sensor_xyz(cloud, conventions, map_from_sensor, stride)
    return xyz[has_return(xyz)]


def position_fields(cloud: Cloud, conventions: Conventions) -> list[str]:
    """Return the names of a cloud's x, y and z fields. Raise if it lacks one."""
    names = [field for axis in "xyz" if (field := find_field(cloud, None, [axis]))]
    if len(names) < 3:
        remedy = " Name them with --columns." if conventions.columns else ""
        raise DataError(
            f"{cloud.source} has no x, y and z. Its fields: {', '.join(cloud.columns)}.{remedy}"
        )
    return names


def forward_axis(conventions: Conventions, sensor: Sensor) -> Axis:
    """Return the stated forward axis, or else the training sensor's; or z, if that one is up."""
    if conventions.forward:
        return conventions.forward
    return "z" if sensor.forward in conventions.up else sensor.forward


def level_axes(forward: Axis, up: Axis) -> NDArray[np.float64]:
    """Return the (3, 3) rotation whose rows point ahead, left and up."""
    if forward[-1] == up[-1]:
        raise ConfigError(f"forward is {forward} and up is {up}. Give two different axes.")
    return np.stack([AXES[forward], np.cross(AXES[up], AXES[forward]), AXES[up]])


def is_on_road(conventions: Conventions) -> bool:
    """Return whether the scans' origin is on the road, as `base_link` is, and not at the sensor."""
    return conventions.height is not None and conventions.height < _MIN_SENSOR_HEIGHT


def _stored_xyz(cloud: Cloud, conventions: Conventions, stride: int = 1) -> NDArray:
    """Return the file's (N, 3) positions, column-major since numpy is slow along rows of three."""
    require_scan_size(cloud.source, len(cloud))
    names = position_fields(cloud, conventions)
    return np.stack([cloud.columns[name][::stride] for name in names]).T


def _sensor_pose(
    cloud: Cloud,
    conventions: Conventions,
    stored: NDArray,
    map_from_sensor: Pose | None,
    notes: list[str],
) -> Pose:
    """Return the sensor's pose in the file's frame and units."""
    pose = np.eye(4)
    if conventions.origin is not None:
        pose[:3, 3] = conventions.origin
    elif map_from_sensor is not None:
        pose[:3, :3] = map_from_sensor[:3, :3]
        pose[:3, 3] = map_from_sensor[:3, 3] / UNITS[conventions.units]
    elif cloud.viewpoint and not is_on_road(conventions):
        pose = _viewpoint_pose(cloud.viewpoint, stored[has_return(stored)], notes)
    return pose


def _viewpoint_pose(viewpoint: tuple[float, ...], xyz: NDArray, notes: list[str]) -> Pose:
    """Return a PCD's VIEWPOINT as a pose, or the identity if the points lie around the origin:
    some writers store the sensor's pose in a map there, but leave the points in its own frame."""
    pose = pose_matrices([viewpoint[:3]], [viewpoint[3:]])[0]
    middle, spread = middle_and_spread(xyz) if len(xyz) else (pose[:3, 3], 0.0)
    if np.linalg.norm(middle - pose[:3, 3]) > np.linalg.norm(middle) + spread / 2:
        notes.append("VIEWPOINT is not used, since the points lie around the origin")
        return np.eye(4)
    notes.append("the sensor is placed by VIEWPOINT")
    return pose


def mount_text(conventions: Conventions) -> str:
    """Return the mount and units as JSON for a labelled copy's header, or "" for the defaults."""
    mount = _non_default_mount(conventions)
    return json.dumps(mount) if mount else ""


def recorded_mount(cloud: Cloud) -> dict[str, Any]:
    """Return the fields of `Conventions` that `ringvox label` wrote into a copy's header."""
    try:
        return _non_default_mount(Conventions(**with_tuples(json.loads(cloud.mount or "{}"))))
    except (ValueError, TypeError, AttributeError, ConfigError):
        raise DataError(
            f"{cloud.source} has a damaged mount in its header. Label it again."
        ) from None


def with_recorded_mount(conventions: Conventions, cloud: Cloud) -> Conventions:
    """Fill in the mount and units that `conventions` leave at their defaults from a labelled
    copy's header."""
    return replace(conventions, **recorded_mount(cloud)).updated(**_non_default_mount(conventions))


def _non_default_mount(conventions: Conventions) -> dict[str, Any]:
    values = {name: getattr(conventions, name) for name in (*MOUNT_FIELDS, "units")}
    return {name: value for name, value in values.items() if value != getattr(Conventions, name)}


@contextmanager
def options_spelled(template: str) -> Iterator[None]:
    """Respell the options in errors raised inside the block, for a caller other than `label`.

    Remedies name options as `ringvox label` has them. The template "--data.conventions.{}" turns
    --units into --data.conventions.units, and "`{}`" turns it into a Python argument.
    """
    try:
        yield
    except (DataError, ConfigError) as error:
        names = ["sweeps", "poses", "overwrite", *(field.name for field in fields(Conventions))]
        option = re.compile(rf"(?<= )--({'|'.join(names)})\b")
        raise type(error)(option.sub(template.format(r"\1"), str(error))) from None
