"""How a drive's sensor is mounted: as the user says, or /tf, or else as its scans show."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy  # which imports a part on its first use

from ringvox.drives.ground import Ground, Vector, find_ground
from ringvox.drives.view import Points
from ringvox.errors import ConfigError
from ringvox.geometry import Pose
from ringvox.scans.conventions import AXES, forward_of, level_axes
from ringvox.sensors import MOUNT_FIELDS, Axis, Conventions, Sensor

_GIVEN, _TF, _GROUND, _USUAL = "given", "from /tf", "from the ground", "as in training"

_LEAST_TILT = 1.0  # degrees
_SLOPE = 3.5  # degrees by which the road around a moving vehicle may differ from that under it
_BOB = 0.15  # metres; the benchmarks' own sensors vary this much, and are not corrected
_LONGEST_REVERSE = 50.0  # metres


@dataclass(frozen=True)
class Mount:
    conventions: Conventions
    vehicle_from_sensor: Pose | None = None  # if the vehicle's frame is on the road
    description: str = ""


def find_mount(
    conventions: Conventions,
    given: Collection[str],
    sensor: Sensor,
    scans: Sequence[Points],
    vehicle: Pose | None = None,
    travel: Vector | None = None,
) -> Mount:
    """The fields of `conventions` that are not `given` stand only where nothing else tells.

    `vehicle` is the sensor's pose in the vehicle, and `travel` its path in metres, as `travel_of`.
    """
    travel = travel if travel is not None and np.linalg.norm(travel) >= 1 else None
    up, up_source = AXES[conventions.up], _GIVEN if "up" in given else _USUAL
    if vehicle is not None and (
        "up" not in given or nearest_axis(vehicle[2, :3]) == conventions.up
    ):
        up, up_source = vehicle[2, :3], _TF
    ground = _usual_ground(scans, up)
    if ground and "up" in given and nearest_axis(ground.up) != conventions.up:
        ground = None
    if ground and up_source != _TF:
        up, up_source = ground.up, _GROUND
    ahead, ahead_source = _ahead(conventions, given, sensor, up, vehicle, travel)
    mounted = _with_axes(conventions, given, up, ahead, up_source != _USUAL)
    if ground and "tilt" not in given:
        limit = _SLOPE * (2 if travel is None else 1)
        if (off := _degrees(up, ground.up)) > limit:
            by_ground = _with_axes(conventions, given, ground.up, ahead, True)
            raise ConfigError(
                f"The sensor's stated mount is {off:.0f}° off the ground. If the ground is right, "
                f"give {_as_options(by_ground)}. If not, give {_as_options(mounted)}."
            )

    expected = sensor.height if conventions.height is None else conventions.height
    if vehicle is not None and ground and abs(vehicle[2, 3] - ground.height) > 1.5 * _BOB:
        vehicle = None  # base_link may be at an axle or an IMU
    height, height_source = expected, _GIVEN if "height" in given else _USUAL
    if "height" not in given and vehicle is not None:
        height, height_source = round(float(vehicle[2, 3]), 2) + 0.0, _TF
    elif "height" not in given and ground:
        height, height_source = round(ground.height, 2) + 0.0, _GROUND

    up_source = _GIVEN if "up" in given else up_source
    sentences = [
        f"The sensor has {mounted.up} up ({up_source}) and {mounted.forward} ahead "
        f"({ahead_source}), and is {height:.2f} m above the road ({height_source})."
    ]
    if 0 < abs(height - expected) < _BOB:
        sentences.append(f"That is near enough the model's {expected:.2f} m.")
        height = expected
    if mounted.tilt and any(mounted.tilt):
        roll, pitch, yaw = mounted.tilt
        sentences.append(f"Its tilt is undone: roll {roll:g}°, pitch {pitch:g}° and yaw {yaw:g}°.")
    if travel is not None and _degrees(travel, ahead) > 60:
        sentences.append(f"It travels along {nearest_axis(travel, mounted.up)}.")
    on_road = None if set(MOUNT_FIELDS).intersection(given) else vehicle
    return Mount(replace(mounted, height=height), on_road, " ".join(sentences))


def nearest_axis(direction: Vector, besides: Axis | None = None) -> Axis:
    others = [name for name in AXES if not besides or name[-1] != besides[-1]]
    return max(others, key=lambda name: AXES[name] @ direction)


def _usual_ground(scans: Sequence[Points], up: Vector) -> Ground | None:
    """The median, if most of the scans agree on it."""
    grounds = [ground for xyz in scans if (ground := find_ground(xyz, up))]
    middle = np.median([each.up for each in grounds] or [up], axis=0)
    heights = [each.height for each in grounds if _degrees(each.up, middle) < 2 * _SLOPE]
    if 2 * len(heights) <= len(scans):
        return None
    return Ground(middle / np.linalg.norm(middle), float(np.median(heights)))


def _ahead(
    conventions: Conventions,
    given: Collection[str],
    sensor: Sensor,
    up: Vector,
    vehicle: Pose | None,
    travel: Vector | None,
) -> tuple[Vector, str]:
    usual = AXES[forward := forward_of(conventions, sensor)]
    if "forward" in given:
        if abs(up @ usual) > 0.9:
            raise ConfigError(f"{forward} points up or down. Give --up, or another --forward.")
        return usual, _GIVEN
    usual = usual if abs(up @ usual) < 0.7 else AXES["z"]  # as in a camera's frame
    level = None if travel is None else travel - travel @ up * up
    if level is None or np.linalg.norm(level) < 1:
        return (usual, _USUAL) if vehicle is None else (vehicle[0, :3], _TF)
    along, stated = nearest_axis(level), usual if vehicle is None else vehicle[0, :3]
    if vehicle is None and along == "-x" != forward:
        stated = AXES["x"]  # as most sensors have it
    off = _degrees(level, stated)
    sideways = vehicle is not None and 45 < off < 135
    if sideways or (vehicle is None and off > 135 and np.linalg.norm(level) < _LONGEST_REVERSE):
        other = "its stated mount has" if sideways else "it may be reversing, with"
        raise ConfigError(
            f"The sensor travels along {along}, but {other} {nearest_axis(stated)} ahead. "
            f"Give --forward {along} or --forward {nearest_axis(stated)}."
        )
    if vehicle is not None:
        return stated, _TF
    slips = _degrees(level, AXES[along]) < _SLOPE  # as it does in bends, ahead of the rear axle
    return AXES[along] if slips else level, "the direction of travel"


def _with_axes(
    conventions: Conventions, given: Collection[str], up: Vector, ahead: Vector, measured: bool
) -> Conventions:
    """With the axes that are nearest to these directions, and the tilt that is left."""
    up_axis = nearest_axis(up, conventions.forward if "forward" in given else None)
    forward, tilt = nearest_axis(ahead, besides=up_axis), conventions.tilt
    if "tilt" not in given and (measured or forward != conventions.forward):
        left = np.cross(up, ahead) / np.linalg.norm(np.cross(up, ahead))
        rotation = np.stack([np.cross(left, up), left, up]) @ level_axes(forward, up_axis).T
        turn = scipy.spatial.transform.Rotation.from_matrix(rotation)
        roll, pitch, yaw = (turn.as_euler("xyz", degrees=True).round(1) + 0.0).tolist()
        tilt = (roll, pitch, yaw) if math.degrees(turn.magnitude()) >= _LEAST_TILT else None
    return replace(conventions, up=up_axis, forward=forward, tilt=tilt)


def _as_options(mounted: Conventions) -> str:
    tilt = " ".join(f"{angle:g}" for angle in mounted.tilt or (0, 0, 0))
    return f"--up {mounted.up} --forward {mounted.forward} --tilt {tilt}"


def _degrees(first: Vector, second: Vector) -> float:
    return math.degrees(math.atan2(np.linalg.norm(np.cross(first, second)), first @ second))
