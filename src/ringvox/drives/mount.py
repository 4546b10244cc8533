"""Finds how a sensor is mounted: from the user's options, /tf, the ground plane and the travel."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy  # which imports a part on its first use
from numpy.typing import NDArray

from ringvox.drives.range_image import Points
from ringvox.errors import ConfigError
from ringvox.geometry import Pose
from ringvox.scans.conventions import AXES, forward_axis, level_axes
from ringvox.sensors import MOUNT_FIELDS, Axis, Conventions, Sensor

Vector = NDArray[np.float64]
"""A (3,) direction or displacement in the sensor's frame."""

# Where a fact about the mount came from, as the user is told.
_STATED = "given"
_FROM_TF = "from /tf"
_FROM_GROUND = "from the ground"
_FROM_TRAVEL = "the direction of travel"
_AS_TRAINED = "as in training"

_MIN_TILT = 1.0  # degrees
_ANGLE_TOLERANCE = 3.5  # degrees by which the road around a vehicle may differ from that under it
_HEIGHT_TOLERANCE = 0.15  # metres; the benchmarks' sensors vary this much, and are not corrected
_MIN_TRAVEL = 1.0  # metres that show a direction
_MAX_REVERSING = 50.0  # metres
_NOTABLE_TRAVEL_ANGLE = 60  # degrees from the forward axis
_VERTICAL = 0.9  # cosine between a stated forward axis and up, above which it is refused
LEVEL_COSINE = 0.7  # the same cosine, below which an axis counts as level

_GROUND_RANGES = 2.5, 20.0  # metres; nearer is the vehicle, and farther the road bends
_RANSAC_SAMPLES = 1000  # points, and planes through them
_INLIER_DISTANCE = 0.06  # metres from a plane
_OBSTACLE_HEIGHT = 0.4  # metres from a plane, beyond which a point is clearly off it
_MAX_HEIGHT = 5  # metres from the ground to the sensor
_FACING_UP = 0.8  # cosine between a floor's normal and the expected up
# Fractions of the sampled points that lie on a plane.
_TRACE_OF_FLOOR = 0.02  # too little to measure, but it rules out every wall and ceiling
_FLOOR_SUPPORT = 0.1
_STRONG_SUPPORT = 0.2  # for a plane that faces elsewhere, or passes through the origin
# The variance of a plane's inliers along its narrower side, in square metres.
_FLOOR_VARIANCE = 1.5
_STRONG_VARIANCE = 4
_TALL = 2  # metres above the sensor
_TALL_FRACTION = 0.002  # of the points, above a plane that faces elsewhere


@dataclass(frozen=True)
class Mount:
    """A sensor's axes, tilt and height, with a sentence that tells the user where each is from."""

    conventions: Conventions
    vehicle_from_sensor: Pose | None = None  # known only if the vehicle's frame is on the road
    description: str = ""


class Ground(NamedTuple):
    """The ground plane, in the sensor's frame."""

    up: Vector  # unit normal
    height: float  # of the origin above the plane, in metres

    def is_obstacle(self, xyz: Points) -> NDArray[np.bool_]:
        """Return an (N,) mask of the points that stand clearly above the ground."""
        return xyz @ self.up + self.height > _OBSTACLE_HEIGHT


def find_mount(
    conventions: Conventions,
    stated: Collection[str],
    sensor: Sensor,
    scans: Sequence[Points],
    vehicle_from_sensor: Pose | None = None,
    travel: Vector | None = None,
) -> Mount:
    """Work out a sensor's mount. Raise if two sources of it disagree.

    Args:
        conventions: The user's values, and defaults for what nothing else shows.
        stated: The names of the fields of `conventions` that the user gave.
        sensor: The sensor that the model was trained on.
        scans: Sample scans in the sensor's frame, in which to look for the ground.
        vehicle_from_sensor: The sensor's pose in `base_link`, if /tf has it.
        travel: The sensor's displacement in its own frame, in metres.
    """
    if travel is not None and np.linalg.norm(travel) < _MIN_TRAVEL:
        travel = None
    up, up_source, ground = _find_up(conventions, stated, scans, vehicle_from_sensor)
    ahead, ahead_source = _find_ahead(conventions, stated, sensor, up, vehicle_from_sensor, travel)
    mounted = _with_axes(conventions, stated, up, ahead, up_is_known=up_source != _AS_TRAINED)
    if ground and "tilt" not in stated:
        off = _degrees_between(up, ground.up)
        if off > _ANGLE_TOLERANCE * (2 if travel is None else 1):
            by_ground = _with_axes(conventions, stated, ground.up, ahead, up_is_known=True)
            raise ConfigError(
                f"The sensor's stated mount is {off:.0f}° off the ground. If the ground is right, "
                f"give {_as_options(by_ground)}. If not, give {_as_options(mounted)}."
            )

    on_road = vehicle_from_sensor
    if (
        on_road is not None
        and ground
        and abs(on_road[2, 3] - ground.height) > 1.5 * _HEIGHT_TOLERANCE
    ):
        on_road = None  # base_link may be at an axle or an IMU
    expected = sensor.height if conventions.height is None else conventions.height
    if "height" in stated:
        height, height_source = expected, _STATED
    elif on_road is not None:
        height, height_source = round(float(on_road[2, 3]), 2) + 0.0, _FROM_TF  # never -0.0
    elif ground:
        height, height_source = round(ground.height, 2) + 0.0, _FROM_GROUND
    else:
        height, height_source = expected, _AS_TRAINED

    if "up" in stated:
        up_source = _STATED
    sentences = [
        f"The sensor has {mounted.up} up ({up_source}) and {mounted.forward} ahead "
        f"({ahead_source}), and is {height:.2f} m above the road ({height_source})."
    ]
    if 0 < abs(height - expected) < _HEIGHT_TOLERANCE:
        sentences.append(f"That is near enough the model's {expected:.2f} m.")
        height = expected
    if mounted.tilt and any(mounted.tilt):
        roll, pitch, yaw = mounted.tilt
        sentences.append(f"Its tilt is undone: roll {roll:g}°, pitch {pitch:g}° and yaw {yaw:g}°.")
    if travel is not None and _degrees_between(travel, ahead) > _NOTABLE_TRAVEL_ANGLE:
        sentences.append(f"It travels along {nearest_axis(travel, mounted.up)}.")
    if set(MOUNT_FIELDS).intersection(stated):
        on_road = None
    return Mount(replace(mounted, height=height), on_road, " ".join(sentences))


def nearest_axis(direction: Vector, besides: Axis | None = None) -> Axis:
    """Return the signed axis nearest to a direction, leaving out both signs of `besides`."""
    others = [name for name in AXES if not besides or name[-1] != besides[-1]]
    return max(others, key=lambda name: AXES[name] @ direction)


def find_ground(xyz: Points, expected_up: Vector) -> Ground | None:
    """Find the ground in one scan by RANSAC: a wide, thin plane with next to nothing below it.

    Walls and ceilings are such planes too. So a plane that does not face `expected_up` must be
    larger, and the scene must rise from it well past the sensor.
    """
    ranges = np.linalg.norm(xyz, axis=1)
    near = xyz[(ranges > _GROUND_RANGES[0]) & (ranges < _GROUND_RANGES[1])]
    if len(near) < _RANSAC_SAMPLES:
        return None
    rng = np.random.default_rng(0)
    near = near[rng.choice(len(near), _RANSAC_SAMPLES, replace=False)]
    normals, heights = _random_planes(near, expected_up, rng)

    above = normals.astype("f4") @ near.T.astype("f4") + heights.astype("f4")[:, None]
    support = (np.abs(above) < _INLIER_DISTANCE).mean(1) * normals.any(1)
    thin = support > (np.abs(above) < 3 * _INLIER_DISTANCE).mean(1) / 2  # not a slice of walls
    # A plane through the origin may be just the path of one beam.
    not_a_beam = (heights > _OBSTACLE_HEIGHT / 2) | (support > _STRONG_SUPPORT)
    little_below = (above < -_OBSTACLE_HEIGHT).mean(1) < support / 3
    support *= thin & not_a_beam & little_below & (heights < _MAX_HEIGHT)

    floor_support = support * (normals @ expected_up > _FACING_UP)
    has_floor = floor_support.max() >= _TRACE_OF_FLOOR
    best = floor_support.argmax() if has_floor else support.argmax()
    if support[best] < (_FLOOR_SUPPORT if has_floor else _STRONG_SUPPORT):
        return None
    inliers = near[np.abs(above[best]) < _INLIER_DISTANCE]
    variances, axes = np.linalg.eigh(np.cov(inliers.T))
    up = axes[:, 0] * np.sign(axes[:, 0] @ normals[best])
    if has_floor:
        is_ground = variances[1] > _FLOOR_VARIANCE
    else:
        is_ground = variances[1] > _STRONG_VARIANCE and (xyz @ up > _TALL).mean() > _TALL_FRACTION
    return Ground(up, float(-up @ inliers.mean(0))) if is_ground else None


def _random_planes(
    xyz: Points, expected_up: Vector, rng: np.random.Generator
) -> tuple[NDArray, NDArray]:
    """Return the (P, 3) normals of planes through random triples of points, and the origin's (P,)
    heights above them. A third go through the lowest points, as a floor may have few returns."""
    lowest = xyz[np.argsort(xyz @ expected_up)[: _RANSAC_SAMPLES // 10]]
    a, b, c = np.hstack(
        [rng.choice(pool, (3, _RANSAC_SAMPLES // 3)) for pool in (xyz, xyz, lowest)]
    )
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    # A normal points to the sensor; or if the origin is on the road, to most of the points.
    inside = np.where(abs((normals * a).sum(1, keepdims=True)) > _OBSTACLE_HEIGHT, 0, xyz.mean(0))
    normals *= np.sign(((inside - a) * normals).sum(1, keepdims=True))
    return normals, -(normals * a).sum(1)


def _median_ground(scans: Sequence[Points], expected_up: Vector) -> Ground | None:
    """Return the median of the scans' ground planes, if most of the scans agree with it."""
    grounds = [ground for xyz in scans if (ground := find_ground(xyz, expected_up))]
    up = np.median([ground.up for ground in grounds] or [expected_up], axis=0)
    heights = [g.height for g in grounds if _degrees_between(g.up, up) < 2 * _ANGLE_TOLERANCE]
    if 2 * len(heights) <= len(scans):
        return None
    return Ground(up / np.linalg.norm(up), float(np.median(heights)))


def _find_up(
    conventions: Conventions,
    stated: Collection[str],
    scans: Sequence[Points],
    vehicle_from_sensor: Pose | None,
) -> tuple[Vector, str, Ground | None]:
    """Return the up direction, its source and the ground. /tf comes before the ground, and either
    is ignored if it contradicts a stated `--up`."""

    def is_allowed(up: Vector) -> bool:
        return "up" not in stated or nearest_axis(up) == conventions.up

    up = AXES[conventions.up]
    source = _STATED if "up" in stated else _AS_TRAINED
    if vehicle_from_sensor is not None and is_allowed(vehicle_from_sensor[2, :3]):
        up, source = vehicle_from_sensor[2, :3], _FROM_TF
    ground = _median_ground(scans, up)
    if not ground or not is_allowed(ground.up):
        return up, source, None
    if source == _FROM_TF:
        return up, source, ground
    return ground.up, _FROM_GROUND, ground


def _find_ahead(
    conventions: Conventions,
    stated: Collection[str],
    sensor: Sensor,
    up: Vector,
    vehicle_from_sensor: Pose | None,
    travel: Vector | None,
) -> tuple[Vector, str]:
    """Return the forward direction and its source. Raise if the travel leaves it in doubt."""
    forward = forward_axis(conventions, sensor)
    ahead = AXES[forward]
    if "forward" in stated:
        if abs(up @ ahead) > _VERTICAL:
            raise ConfigError(f"{forward} points up or down. Give --up, or another --forward.")
        return ahead, _STATED

    level_travel = np.zeros(3) if travel is None else travel - travel @ up * up
    distance = np.linalg.norm(level_travel)
    if vehicle_from_sensor is not None:
        ahead = vehicle_from_sensor[0, :3]
        if distance >= _MIN_TRAVEL and 45 < _degrees_between(level_travel, ahead) < 135:
            raise _forward_in_doubt(level_travel, ahead, "its stated mount has")
        return ahead, _FROM_TF

    if abs(up @ ahead) >= LEVEL_COSINE:
        ahead = AXES["z"]  # as in a camera's frame
    if distance < _MIN_TRAVEL:
        return ahead, _AS_TRAINED
    along = nearest_axis(level_travel)
    if along == "-x" and forward != "-x":
        ahead = AXES["x"]  # as most sensors have it
    if _degrees_between(level_travel, ahead) > 135 and distance < _MAX_REVERSING:
        raise _forward_in_doubt(level_travel, ahead, "it may be reversing, with")
    # A sensor ahead of the rear axle slips a little sideways in bends.
    if _degrees_between(level_travel, AXES[along]) < _ANGLE_TOLERANCE:
        return AXES[along], _FROM_TRAVEL
    return level_travel, _FROM_TRAVEL


def _forward_in_doubt(travel: Vector, ahead: Vector, reason: str) -> ConfigError:
    along, other = nearest_axis(travel), nearest_axis(ahead)
    return ConfigError(
        f"The sensor travels along {along}, but {reason} {other} ahead. "
        f"Give --forward {along} or --forward {other}."
    )


def _with_axes(
    conventions: Conventions, stated: Collection[str], up: Vector, ahead: Vector, up_is_known: bool
) -> Conventions:
    """Return the conventions with the axes nearest to two directions, and the tilt that is left."""
    up_axis = nearest_axis(up, besides=conventions.forward if "forward" in stated else None)
    forward = nearest_axis(ahead, besides=up_axis)
    tilt = conventions.tilt
    if "tilt" not in stated and (up_is_known or forward != conventions.forward):
        left = np.cross(up, ahead) / np.linalg.norm(np.cross(up, ahead))
        matrix = np.stack([np.cross(left, up), left, up]) @ level_axes(forward, up_axis).T
        rotation = scipy.spatial.transform.Rotation.from_matrix(matrix)
        roll, pitch, yaw = (rotation.as_euler("xyz", degrees=True).round(1) + 0.0).tolist()
        tilt = (roll, pitch, yaw) if math.degrees(rotation.magnitude()) >= _MIN_TILT else None
    return replace(conventions, up=up_axis, forward=forward, tilt=tilt)


def _as_options(mounted: Conventions) -> str:
    tilt = " ".join(f"{angle:g}" for angle in mounted.tilt or (0, 0, 0))
    return f"--up {mounted.up} --forward {mounted.forward} --tilt {tilt}"


def _degrees_between(first: Vector, second: Vector) -> float:
    return math.degrees(math.atan2(np.linalg.norm(np.cross(first, second)), first @ second))
