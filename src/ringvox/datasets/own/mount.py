"""How a drive's sensor is mounted: as the user says, or /tf, or else as its scans show."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.own.conventions import forward_of, level_axes
from ringvox.datasets.own.ground import Ground, find_ground
from ringvox.errors import ConfigError
from ringvox.geometry import Pose
from ringvox.sensors import Axis, Conventions, Sensor

Vector = NDArray[np.float64]

AXES: dict[Axis, Vector] = dict(zip(get_args(Axis), [*np.eye(3), *-np.eye(3)], strict=True))

_GIVEN, _TF, _GROUND, _USUAL = "given", "from /tf", "from the ground", "as in training"

# The benchmarks' own sensors lean and bob by this much, and their scans are not corrected.
_USUAL_LEAN, _USUAL_BOB = math.radians(5), 0.15
_OFF_THE_ROAD = 0.25  # metres; base_link may be at an axle or an IMU


@dataclass(frozen=True)
class Mount:
    conventions: Conventions
    tilt: NDArray[np.float64] | None = None  # as `adapt` takes it
    vehicle_from_sensor: Pose | None = None  # if the vehicle's frame is on the road
    description: str = ""


def find_mount(
    conventions: Conventions,
    given: Collection[str],
    sensor: Sensor,
    scans: Sequence[NDArray[np.float64]],
    vehicle_from_sensor: Pose | None = None,
    travel: Vector | None = None,
) -> Mount:
    """The fields of `conventions` that are not `given` stand only where nothing else tells.

    `scans` are (N, 3) points around the sensor, and `travel` is the direction in which it moves.
    """
    vehicle, stated = vehicle_from_sensor, conventions.forward if "forward" in given else None
    up, up_source, ground = _find_up(AXES[conventions.up], "up" in given, vehicle, scans)
    if stated and abs(up @ AXES[stated]) > 0.9:
        raise ConfigError(
            f"{stated} points up or down ({up_source}). Give --up, or another --forward."
        )
    up = _snapped(up, up_axis := nearest_axis(up, besides=stated))

    ahead, ahead_source = AXES[forward_of(conventions, sensor)], _GIVEN if stated else _USUAL
    if not stated and vehicle is not None:
        ahead, ahead_source = vehicle[0, :3], _TF
    elif not stated and travel is not None:
        ahead, ahead_source = AXES[nearest_axis(travel, up_axis)], "the direction of travel"
    elif not stated and abs(ahead @ AXES[up_axis]) > 0.5:
        ahead = AXES["z"]  # as in a camera's frame
    ahead = _snapped(ahead, forward := nearest_axis(ahead, besides=up_axis))
    left = np.cross(up, ahead)
    left /= np.linalg.norm(left)
    tilt = np.stack([np.cross(left, up), left, up]) @ level_axes(forward, up_axis).T
    lean = round(math.degrees(math.acos(min((tilt.trace() - 1) / 2, 1))))

    expected = sensor.height if conventions.height is None else conventions.height
    if vehicle is not None and ground and abs(vehicle[2, 3] - ground.height) > _OFF_THE_ROAD:
        vehicle = None
    height, height_source = expected, _GIVEN if "height" in given else _USUAL
    if "height" not in given and vehicle is not None:
        height, height_source = round(float(vehicle[2, 3]), 2) + 0.0, _TF
    elif "height" not in given and ground:
        height, height_source = round(ground.height, 2) + 0.0, _GROUND

    sentences = [
        f"The sensor has {up_axis} up ({up_source}) and {forward} ahead ({ahead_source}), and is "
        f"{height:.2f} m above the road ({height_source})."
    ]
    if 0 < abs(height - expected) < _USUAL_BOB:
        sentences.append(f"That is near enough the model's {expected:.2f} m.")
        height = expected
    if lean:
        sentences.append(f"It is {lean}° off those axes, which is undone.")
    if travel is not None and travel @ ahead < 0.5:
        along = nearest_axis(travel, up_axis)
        sentences += [f"But it TRAVELS along {along}: try --forward {along}."] * (along != forward)
    mounted = replace(conventions, height=height, forward=forward, up=up_axis)
    on_road = None if {"height", "up", "forward"}.intersection(given) else vehicle
    return Mount(mounted, tilt if lean else None, on_road, " ".join(sentences))


def _find_up(
    usual: Vector, given: bool, vehicle: Pose | None, scans: Sequence[NDArray[np.float64]]
) -> tuple[Vector, str, Ground | None]:
    """With its source, and the ground that agrees with it."""
    up, source = usual, _GIVEN if given else _USUAL
    if not given and vehicle is not None:
        up, source = vehicle[2, :3], _TF
    found = (find_ground(xyz, up) for xyz in scans)
    grounds = [each for each in found if each and (source == _USUAL or each.up @ up > 0.8)]
    ground = sorted(grounds, key=lambda each: each.height)[len(grounds) // 2] if grounds else None
    return (ground.up, _GROUND, ground) if source == _USUAL and ground else (up, source, ground)


def nearest_axis(direction: Vector, besides: Axis | None = None) -> Axis:
    others = [name for name in AXES if not besides or name[-1] != besides[-1]]
    return max(others, key=lambda name: AXES[name] @ direction)


def _snapped(direction: Vector, axis: Axis) -> Vector:
    return AXES[axis] if direction @ AXES[axis] > math.cos(_USUAL_LEAN) else direction
