"""What a vehicle's scan can be. These are rules of thumb; see `oddities.py` for when they raise.

A remedy names the option of `ringvox label` that mends the fault. A benchmark's layout has no
options, so its reader gives a `remedy` of its own.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringvox.errors import DataError
from ringvox.sensors import UNITS
from ringvox.structures import Oddity, OddityKind

FEW = 100  # points; too few to judge a scan by
_SAMPLED = 2000  # points
_LONGEST_RANGE = 300.0  # metres
USUAL_SPREAD, _WIDEST = 10.0, 150.0  # metres from a scan's middle, for half of its points
_NARROWEST = 1.0  # metres from the sensor, for nearly all
_DIMMEST = 0.02  # of full reflectivity, for the brightest point


def varies(values: NDArray) -> bool:
    """Writers fill the fields that they lack with one value."""
    parts = values[:: len(values) // FEW or 1], values  # a few nearly always settle it
    return len(values) < FEW or any(
        (np.nan_to_num(part) != np.nan_to_num(values[0])).any() for part in parts
    )


def middle_and_spread(xyz: NDArray) -> tuple[NDArray, float]:
    """Of (N, 3) points, by medians, so that a stray point does not count."""
    sample = _sample(xyz)
    middle = _quantile(sample, 0.5)
    return middle, float(_quantile(_lengths(sample - middle[:, None]), 0.5))


def likely_units(length: float, usual: float) -> str:
    """Those in which a stored `length` comes nearest to its `usual` metres."""
    return min(
        ("m", "cm", "mm"), key=lambda units: abs(np.log(length * UNITS[units] / usual + 1e-30))
    )


def require_one_scan(
    source: object, offsets: NDArray, units: str = "m", origin: ArrayLike = 0, remedy: str = ""
) -> None:
    """`offsets` are (N, 3) points less the sensor's `origin`, both as the file has them."""
    if not len(offsets):
        return
    middle, stored_spread = middle_and_spread(offsets)
    away, spread = np.linalg.norm(middle) * UNITS[units], stored_spread * UNITS[units]
    reach = _quantile(_lengths(_sample(offsets)), 0.95) * UNITS[units]
    fragment = len(offsets) < FEW or spread < 2  # which may lie anywhere in range
    far = away > max(_LONGEST_RANGE if fragment else 40, 3 * spread)
    if far and spread > _WIDEST:
        cause = f"spreads over {2 * spread:,.0f} m, {away:,.0f} m from the origin: it is a map or "
        cause += "an aerial survey, and not one vehicle's scan"
        option = "If it is one, give its --units and --origin."
    elif far:
        guess = " ".join(f"{value:.1f}" for value in middle + np.asarray(origin))
        cause = f"lies {away:,.0f} m from the origin, so it is in a map's frame"
        if np.any(origin):
            cause = f"lies {away:,.0f} m from where its sensor is taken to be"
        option = "Give the sensor's position with --origin X Y Z; the middle of the points is "
        option += f"at {guess}."
    elif spread > _WIDEST or not (len(offsets) < FEW or _NARROWEST < reach < _LONGEST_RANGE + away):
        likely = likely_units(stored_spread, USUAL_SPREAD)
        if likely == units and spread <= _WIDEST and reach > _NARROWEST:
            raise DataError(
                f"{source} has a twentieth of its points {reach:,.0f} m or more from the sensor, "
                "which is beyond a LiDAR's range. Take out the far points, which may stand for "
                "missing returns, and any labels of theirs."
            )
        width = f"{2 * spread:,.0f}" if spread > 1 else f"only {2 * spread:.2g}"
        cause = f"spreads over {width} m when read in {units}, which no vehicle's scan does"
        option = "Save it in metres."
        if likely != units:
            option = f"Give its units, such as --units {likely}."
    else:
        return
    raise DataError(f"{source} {cause}. {remedy or option}")


def require_intensity(
    source: object, field: str, values: NDArray, full: float, clipped: float, remedy: str = ""
) -> None:
    """`full` is full reflectivity, which the share `clipped` of the (N,) `values` may pass."""
    if not len(values):
        return
    least, greatest = values.min(), values.max()
    option = "Give the value that is full reflectivity with --intensity_max."
    if greatest > full and (values > full).mean() > clipped:
        cause = f"above {full:g}, which is taken as full reflectivity"
    elif least < 0 and (values < 0).mean() > clipped:
        cause, option = "below 0", "Choose another with --intensity_field, or `none`."
    elif greatest < _DIMMEST * full and len(values) >= FEW:
        cause = f"too dim to be on 0-{full:g}"
        option = option if greatest > 0 else "Give --intensity_field none, and expect worse labels."
    else:
        return
    raise DataError(
        f"{source} has {field} from {least:g} to {greatest:g}, {cause}. {remedy or option}"
    )


def _sample(xyz: NDArray) -> NDArray[np.float64]:
    """(3, M) of the (N, 3) points, since numpy is slow along rows of three."""
    step = len(xyz) // _SAMPLED | 1  # an odd step meets every beam
    return np.ascontiguousarray(xyz[::step].T, np.float64)


def _lengths(vectors: NDArray) -> NDArray:
    return np.sqrt(np.square(vectors).sum(0))


def _quantile(values: NDArray, fraction: float) -> NDArray:
    """Along the last axis. It runs on every scan, and `np.quantile` takes several times as long."""
    place = int(fraction * values.shape[-1])
    return np.partition(values, place)[..., place]


SAMPLED_FRAMES = 16
"""How many frames of a split are screened. One in so many may be implausible."""

_collected: ContextVar[list[Oddity] | None] = ContextVar("oddities", default=None)


@contextmanager
def collecting_oddities() -> Iterator[list[Oddity]]:
    oddities: list[Oddity] = []
    token = _collected.set(oddities)
    try:
        yield oddities
    finally:
        _collected.reset(token)


def note_oddity(kind: OddityKind, description: str) -> None:
    """`description` is a sentence that names the file or the frame."""
    if (oddities := _collected.get()) is not None:
        oddities.append(Oddity(kind, description))


@contextmanager
def heuristic(true_cause: Callable[[], None] = lambda: None) -> Iterator[None]:
    """While oddities are collected, a `DataError` in here becomes one.

    `true_cause` is called first, and may raise a fault that is certain once a rule has failed.
    """
    try:
        yield
    except DataError as error:
        true_cause()
        if _collected.get() is None:
            raise
        note_oddity("implausible", without_remedy(error))


def without_remedy(error: DataError) -> str:
    """Its last sentence is a remedy for a whole dataset, which would mislead about one frame."""
    return f"{str(error).rpartition('. ')[0]}."


def any_implausible(oddities: Sequence[Oddity]) -> bool:
    return any(oddity.kind == "implausible" for oddity in oddities)


def screen(frame_ids: Collection[str], read: Callable[[str], object]) -> list[Oddity]:
    """Read these frames, and return their oddities.

    Wrong units or scales affect many frames, and a fault of the sensor few. So if over one in
    `SAMPLED_FRAMES` is implausible, the first such frame's own error is raised.
    """
    found, implausible = [], []
    for frame_id in frame_ids:
        with collecting_oddities() as oddities:
            read(frame_id)
        found += oddities
        if any_implausible(oddities):
            implausible.append(frame_id)
            if len(implausible) * SAMPLED_FRAMES > len(frame_ids):
                read(implausible[0])
    return found
