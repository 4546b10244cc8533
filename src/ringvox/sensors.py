"""Descriptions of a LiDAR, of a model's inputs, and of how scan files are to be read.

A checkpoint stores these for its training data, so that new scans can be adapted to match.
"""

from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any, Literal, Self, get_args

from ringvox.errors import ConfigError

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}  # metres in each unit
MOUNT_FIELDS = "height", "forward", "up", "tilt"  # the `Conventions` that describe a mount


@dataclass(frozen=True)
class Sensor:
    """A dataset's LiDAR and its mount, which a model trained on that dataset expects.

    Attributes:
        beams: The number of laser beams, which is the number of rings in a scan.
        height: The LiDAR's height above the road, in metres.
        forward: The axis of the LiDAR's frame that points ahead. z is always up.
        max_intensity: The intensity in the dataset's files that becomes reflectivity 1.
        elevation: The angles of the lowest and highest beam, in degrees above the horizon.
    """

    beams: int
    height: float
    forward: Literal["x", "y"]
    max_intensity: float
    elevation: tuple[float, float]


@dataclass(frozen=True)
class Inputs:
    """The inputs that a model gets besides the key frame's scan. Each is a data option.

    Attributes:
        sweeps: The number of earlier scans that are merged into the key frame.
        min_distance: Points within this many metres of their sensor, in both x and y, are dropped.
        cameras: The names of the cameras whose images are read.
        image_size: The height and width that images are resized to, in pixels.
        blank_images: Whether the images are replaced by black ones, to measure what they add.
        random_sweeps: Whether some training frames get fewer sweeps, down to none.
    """

    sweeps: int = 0
    min_distance: float = 0.0
    cameras: tuple[str, ...] = ()
    image_size: tuple[int, int] = (896, 1600)
    blank_images: bool = False
    random_sweeps: bool = False

    def __post_init__(self) -> None:
        if self.sweeps < 0:
            raise ConfigError(f"sweeps is {self.sweeps}. Give 0 or more.")
        if any(pixels < 1 or pixels % 32 for pixels in self.image_size):
            raise ConfigError(f"image_size is {list(self.image_size)}. Give two multiples of 32.")

    @property
    def exceed_one_scan(self) -> bool:
        """True if the model needs more than one scan: it was always given sweeps, or cameras."""
        return bool((self.sweeps and not self.random_sweeps) or self.cameras)

    def __str__(self) -> str:
        text = f"{self.sweeps} sweeps, {len(self.cameras)} cameras"
        return f"{text}, blank" if self.blank_images else text


@dataclass(frozen=True)
class Conventions:
    """The axes, units and fields of a user's scan files. Unset ones are as in training.

    Args:
        height: The height of the origin above the road, in metres; 0 for a frame on the ground.
        forward: The axis that points ahead.
        up: The axis that points up.
        units: The unit of x, y and z.
        origin: The sensor's position in the file's own coordinates. The default is a PCD's
            VIEWPOINT, or else 0.
        intensity_max: The intensity that means full reflectivity. The default is 1 or 255,
            whichever fits the values.
        intensity_field: The name of the intensity field, if it is an unusual one; or `none`.
        ring_field: The name of the ring field, if it is an unusual one. With `none`, rings are
            recovered from the points.
        columns: The names of a bare array's columns, in order, such as `x,y,z,_,intensity`.
        tilt: The roll, pitch and yaw of the file's axes from level, in degrees. As in ROS, a
            positive pitch points down.
    """

    height: float | None = None
    forward: Axis | None = None
    up: Axis = "z"
    units: Literal["m", "cm", "mm", "ft"] = "m"
    origin: tuple[float, float, float] | None = None
    intensity_max: float | None = None
    intensity_field: str | None = None
    ring_field: str | None = None
    columns: str | None = None
    tilt: tuple[float, float, float] | None = None

    def __post_init__(self) -> None:
        if not {self.up, self.forward or "x"} <= set(get_args(Axis)):
            raise ConfigError(f"forward is {self.forward} and up is {self.up}. Give axes, like -y.")
        if self.units not in UNITS:
            raise ConfigError(f"units is {self.units}. Give one of {', '.join(UNITS)}.")
        if self.intensity_max is not None and not 0 < self.intensity_max < inf:
            raise ConfigError(f"intensity_max is {self.intensity_max}. Give a number above 0.")
        if not isinstance(self.columns, str | None):
            raise ConfigError(
                f'columns is {self.columns}. Give one string, like "x,y,z,intensity".'
            )
        origin, tilt = ((0, 0, 0) if each is None else each for each in (self.origin, self.tilt))
        finite = all(map(isfinite, [self.height or 0, *origin, *tilt]))
        if not finite or len(origin) != 3 or len(tilt) != 3:
            raise ConfigError("Give one number for the height, and three for the origin or tilt.")

    def updated(self, **stated: Any) -> Self:
        """Return a copy with the `stated` fields replaced.

        A new `up` or `forward` also clears the old `tilt`, which was measured from the old axes.
        """
        axes = stated.get("up", self.up), stated.get("forward", self.forward)
        if axes != (self.up, self.forward):
            stated.setdefault("tilt", None)
        return replace(self, **stated)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The sensor, input options and file conventions of the training data.

    Every frame and batch carries one, and a checkpoint stores that of its training data.

    Attributes:
        sensor: The LiDAR that recorded the scans; None for a frame that no reader made.
        inputs: The sweeps and cameras that come with each key frame.
        conventions: The axes, units and fields that the scan files were read with.
        sweep_period: The seconds from one sweep to the next; None if unknown or without sweeps.
    """

    sensor: Sensor | None = None
    inputs: Inputs = Inputs()
    conventions: Conventions = Conventions()
    sweep_period: float | None = None
