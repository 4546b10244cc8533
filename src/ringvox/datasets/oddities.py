"""What is unusual about a frame, but no reason to end a long run.

A rule of thumb, such as "no scan is this dim", runs inside `heuristic()`. It raises as usual,
unless `collecting_oddities()` is in force, as it is in a data loader. So `ringvox check` lists a
fault where a training notes the frame and goes on, and no reader has to pass either choice along.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ringvox.errors import DataError
from ringvox.structures import Oddity, OddityKind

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
