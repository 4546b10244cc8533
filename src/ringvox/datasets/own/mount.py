"""How a drive's sensor is mounted: as the user says, or /tf, or else as its scans show."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.own.conventions import forward_of, level_axes
from ringvox.datasets.own.ground import find_ground
from ringvox.geometry import Pose
from ringvox.sensors import Axis, Conventions, Sensor

Vector = NDArray[np.float64]

AXES: dict[Axis, Vector] = dict(zip(get_args(Axis), [*np.eye(3), *-np.eye(3)], strict=True))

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
    vehicle, usual = vehicle_from_sensor, "as in training"
    up, up_source = AXES[conventions.up], "given" if "up" in given else usual
    if "up" not in given and vehicle is not None:
        up, up_source = vehicle[2, :3], "from /tf"
    found = (find_ground(xyz, up) for xyz in scans)
    grounds = [each for each in found if each and (up_source == usual or each.up @ up > 0.8)]
    ground = sorted(grounds, key=lambda each: each.height)[len(grounds) // 2] if grounds else None
    if up_source == usual and ground:
        up, up_source = ground.up, "from the ground"
    up_axis = nearest_axis(up, besides=conventions.forward if "forward" in given else None)
    up = _snapped(up, up_axis)

    ahead = AXES[forward_of(conventions, sensor)]
    ahead_source = "given" if "forward" in given else usual
    if "forward" not in given and vehicle is not None:
        ahead, ahead_source = vehicle[0, :3], "from /tf"
    elif "forward" not in given and travel is not None:
        ahead, ahead_source = AXES[nearest_axis(travel, up_axis)], "the direction of travel"
    elif "forward" not in given and abs(ahead @ AXES[up_axis]) > 0.5:
        ahead = AXES["z"]  # as in a camera's frame
    forward = nearest_axis(ahead, besides=up_axis)
    ahead = _snapped(ahead, forward)
    left = np.cross(up, ahead if abs(ahead @ up) < 0.99 else AXES[forward])
    left /= np.linalg.norm(left)
    tilt = np.stack([np.cross(left, up), left, up]) @ level_axes(forward, up_axis).T
    lean = math.degrees(math.acos(min((tilt.trace() - 1) / 2, 1)))

    height = expected = sensor.height if conventions.height is None else conventions.height
    height_source = "given" if "height" in given else usual
    if vehicle is not None and ground and abs(vehicle[2, 3] - ground.height) > _OFF_THE_ROAD:
        vehicle = None
    if "height" not in given and vehicle is not None:
        height, height_source = float(vehicle[2, 3]), "from /tf"
    elif "height" not in given and ground:
        height, height_source = ground.height, "from the ground"
    height = round(height, 2) + 0.0
    description = (
        f"The sensor has {up_axis} up ({up_source}) and {forward} ahead ({ahead_source}), and is "
        f"{height:.2f} m above the road ({height_source})."
    )
    description += f" It is {lean:.0f}° off those axes, which is undone." * (lean > 0.1)
    if (
        travel is not None
        and (along := nearest_axis(travel, up_axis)) != forward
        and travel @ ahead < 0.5
    ):
        description += f" But it TRAVELS along {along}; if that is ahead, give --forward {along}."
    if abs(height - expected) < _USUAL_BOB and "height" not in given:
        description += f" That is near enough the model's {expected:.2f} m." * (height != expected)
        height = expected
    mounted = replace(conventions, height=height, forward=forward, up=up_axis)
    on_road = None if "height" in given or "up" in given or "forward" in given else vehicle
    return Mount(mounted, tilt if lean > 0.1 else None, on_road, description)


def nearest_axis(direction: Vector, besides: Axis | None = None) -> Axis:
    others = [name for name in AXES if not besides or name[-1] != besides[-1]]
    return max(others, key=lambda name: AXES[name] @ direction)


def _snapped(direction: Vector, axis: Axis) -> Vector:
    return AXES[axis] if direction @ AXES[axis] > math.cos(_USUAL_LEAN) else direction
