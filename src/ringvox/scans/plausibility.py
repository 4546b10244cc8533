"""Rules of thumb for what a vehicle's scan can be, and the choice of raising or only noting them.

A rule runs inside `heuristic()`. Its `DataError` normally stops the command; but while a loader is
`collecting_oddities()`, it is only noted, so that one odd frame does not end a training.

A rule's remedy names the option of `ringvox label` that mends the fault. A benchmark's layout has
no options, so its reader passes a `remedy` of its own.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ringvox.errors import DataError
from ringvox.sensors import UNITS
from ringvox.structures import Oddity, OddityKind

SAMPLED_FRAMES = 16
"""How many frames of a split are screened. One in this many may be implausible."""

MIN_POINTS_TO_JUDGE = 100
_SAMPLED_POINTS = 2000

# A scan's spread is the median distance of its points from their middle. All are in metres.
USUAL_SPREAD = 10.0
_MAX_SPREAD = 150.0
_FRAGMENT_SPREAD = 2  # below it, the points are a fragment that may lie anywhere in range
_MAX_OFFSET = 40  # from the sensor to a whole scan's middle
_MIN_REACH, _MAX_REACH = 1.0, 300.0  # from the sensor, for 95% of the points

_MIN_BRIGHTEST = 0.02  # fraction of full reflectivity

_collected: ContextVar[list[Oddity] | None] = ContextVar("oddities", default=None)


@contextmanager
def collecting_oddities() -> Iterator[list[Oddity]]:
    """Yield a list that collects the oddities noted in the block, failed rules of thumb too."""
    oddities: list[Oddity] = []
    token = _collected.set(oddities)
    try:
        yield oddities
    finally:
        _collected.reset(token)


def note_oddity(kind: OddityKind, description: str) -> None:
    """Note an oddity, if they are being collected. `description` names the file or the frame."""
    if (oddities := _collected.get()) is not None:
        oddities.append(Oddity(kind, description))


@contextmanager
def heuristic(true_cause: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Mark a rule of thumb: while oddities are being collected, its `DataError` becomes one.

    When the rule fails, `true_cause` is called first, and may raise a fault that is certain.
    """
    try:
        yield
    except DataError as error:
        true_cause()
        if _collected.get() is None:
            raise
        note_oddity("implausible", without_remedy(error))


def without_remedy(error: DataError) -> str:
    """Drop an error's last sentence, whose remedy is for a whole dataset and not for one frame."""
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
                read(implausible[0])  # raises, now that nothing collects
    return found


def require_one_scan(
    source: object, offsets: NDArray, units: str = "m", origin: ArrayLike = 0, remedy: str = ""
) -> None:
    """Raise unless points lie around their sensor, and span what one vehicle's scan does.

    `offsets` are the (N, 3) points less the sensor's `origin`, both in the file's `units`.
    """
    if not len(offsets):
        return
    middle, stored_spread = middle_and_spread(offsets)
    away = np.linalg.norm(middle) * UNITS[units]
    spread = stored_spread * UNITS[units]
    reach = _quantile(_lengths(_sample(offsets)), 0.95) * UNITS[units]
    too_few = len(offsets) < MIN_POINTS_TO_JUDGE
    is_fragment = too_few or spread < _FRAGMENT_SPREAD
    is_far = away > max(_MAX_REACH if is_fragment else _MAX_OFFSET, 3 * spread)
    is_wide = spread > _MAX_SPREAD
    reach_is_plausible = too_few or _MIN_REACH < reach < _MAX_REACH + away

    if is_far and is_wide:
        cause = (
            f"spreads over {2 * spread:,.0f} m, {away:,.0f} m from the origin: it is a map or "
            "an aerial survey, and not one vehicle's scan"
        )
        option = "If it is one, give its --units and --origin."
    elif is_far:
        if np.any(origin):
            cause = f"lies {away:,.0f} m from where its sensor is taken to be"
        else:
            cause = f"lies {away:,.0f} m from the origin, so it is in a map's frame"
        guess = " ".join(f"{value:.1f}" for value in middle + np.asarray(origin))
        option = (
            "Give the sensor's position with --origin X Y Z; the middle of the points is "
            f"at {guess}."
        )
    elif is_wide or not reach_is_plausible:
        likely = likely_units(stored_spread, USUAL_SPREAD)
        if likely == units and not is_wide and reach > _MIN_REACH:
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
    """Raise unless (N,) intensities suit the range from 0 to `full`: they are not all dim, and at
    most the fraction `clipped` lies beyond either end."""
    if not len(values):
        return
    least, greatest = values.min(), values.max()
    option = "Give the value that is full reflectivity with --intensity_max."
    if greatest > full and (values > full).mean() > clipped:
        cause = f"above {full:g}, which is taken as full reflectivity"
    elif least < 0 and (values < 0).mean() > clipped:
        cause = "below 0"
        option = "Choose another with --intensity_field, or `none`."
    elif greatest < _MIN_BRIGHTEST * full and len(values) >= MIN_POINTS_TO_JUDGE:
        cause = f"too dim to be on 0-{full:g}"
        if greatest <= 0:
            option = "Give --intensity_field none, and expect worse labels."
    else:
        return
    raise DataError(
        f"{source} has {field} from {least:g} to {greatest:g}, {cause}. {remedy or option}"
    )


def varies(values: NDArray) -> bool:
    """Return whether a field has several values, or too few points to tell. Writers fill the
    fields that they lack with a constant."""
    if len(values) < MIN_POINTS_TO_JUDGE:
        return True
    sample = values[:: len(values) // MIN_POINTS_TO_JUDGE]  # which nearly always settles it
    first = np.nan_to_num(values[0])
    return any((np.nan_to_num(part) != first).any() for part in (sample, values))


def middle_and_spread(xyz: NDArray) -> tuple[NDArray, float]:
    """Return the (3,) median of (N, 3) points, and the median distance of the points from it."""
    sample = _sample(xyz)
    middle = _quantile(sample, 0.5)
    return middle, float(_quantile(_lengths(sample - middle[:, None]), 0.5))


def likely_units(length: float, usual: float) -> str:
    """Return the units, m, cm or mm, in which a stored `length` comes nearest to `usual` metres."""
    return min(
        ("m", "cm", "mm"), key=lambda units: abs(np.log(length * UNITS[units] / usual + 1e-30))
    )


def _sample(xyz: NDArray) -> NDArray[np.float64]:
    """Return an even sample of (N, 3) points as (3, M), since numpy is slow along rows of three."""
    stride = len(xyz) // _SAMPLED_POINTS | 1  # an odd stride meets every beam
    return np.ascontiguousarray(xyz[::stride].T, np.float64)


def _lengths(vectors: NDArray) -> NDArray:
    return np.sqrt(np.square(vectors).sum(0))


def _quantile(values: NDArray, fraction: float) -> NDArray:
    """Return a quantile along the last axis, several times faster than `np.quantile` does."""
    index = int(fraction * values.shape[-1])
    return np.partition(values, index)[..., index]
