"""How frames are recorded and read. A model keeps this from its training, and expects the same."""

from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any, Literal, Self, get_args

from ringvox.errors import ConfigError

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}
MOUNT_FIELDS = "height", "forward", "up", "tilt"  # of `Conventions`


@dataclass(frozen=True)
class Sensor:
    """The convention that a dataset's scans follow, and that a model trained on them expects."""

    beams: int
    height: float  # above the road
    forward: Literal["x", "y"]  # z is always up
    max_intensity: float  # the file value that is reflectivity 1
    elevation: tuple[float, float]  # lowest and highest beam, in degrees


@dataclass(frozen=True)
class Inputs:
    """What a model is given besides the key frame's scan. Each is an option of a data module."""

    sweeps: int = 0  # earlier scans
    min_distance: float = 0.0  # metres; points this near their sensor in both x and y are dropped
    cameras: tuple[str, ...] = ()
    image_size: tuple[int, int] = (896, 1600)  # height and width
    blank_images: bool = False
    random_sweeps: bool = False  # training drew fewer sweeps too, down to none

    def __post_init__(self) -> None:
        if self.sweeps < 0:
            raise ConfigError(f"sweeps is {self.sweeps}. Give 0 or more.")
        if any(pixels < 1 or pixels % 32 for pixels in self.image_size):
            raise ConfigError(f"image_size is {list(self.image_size)}. Give two multiples of 32.")

    @property
    def exceed_one_scan(self) -> bool:
        return bool((self.sweeps and not self.random_sweeps) or self.cameras)

    def __str__(self) -> str:
        return f"{self.sweeps} sweeps, {len(self.cameras)} cameras" + ", blank" * self.blank_images


@dataclass(frozen=True)
class Conventions:
    """How a sensor's files are to be read. What is left out is taken to be as in training.

    Args:
        height: Of the origin above the road, in metres. 0 for a frame on the ground.
        forward: The axis that points ahead.
        up: The axis that points up.
        units: Of x, y and z.
        origin: Where the sensor is, in the file's own coordinates. By default a PCD's VIEWPOINT,
            or else 0.
        intensity_max: The value that is full reflectivity. By default 1 or 255, as the values show.
        intensity_field: Its name, if it is not a usual one; or `none`.
        ring_field: The same. With `none`, rings are recovered.
        columns: The names of a bare array's columns, in order, such as `x,y,z,_,intensity`.
        tilt: Roll, pitch and yaw of those axes from level, in degrees, as in ROS: a positive pitch
            points down.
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
        """These conventions with the `stated` ones. Other axes drop the tilt from the old ones."""
        turned = any(stated.get(n, getattr(self, n)) != getattr(self, n) for n in ("up", "forward"))
        return replace(replace(self, tilt=None) if turned else self, **stated)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """All of these, as a frame carries them."""

    sensor: Sensor | None = None  # unknown for a frame that no reader made
    inputs: Inputs = Inputs()
    conventions: Conventions = Conventions()
    sweep_period: float | None = None  # seconds from one sweep to the next, if there are any
