"""How many floats a point has in a file that does not say."""

import numpy as np
from numpy.typing import NDArray

MAX_WIDTH = 16
_FEWEST_FLOATS = 100
_BINS = 8
_RUNS, _RUN_LENGTH = 16, 1000  # the part of a large file that is looked at
# On real scans the true width explains over 0.8 of the most that any does, and a divisor under 0.7.
_ENOUGH = 0.72
_BEYOND_CHANCE = 30.0  # nats over the whole sample


def likely_width(floats: NDArray) -> int | None:
    """The period at which (M,) values repeat in kind, or None if too few show one.

    Heights, intensities and times each keep to values of their own, so a value's place in its row
    tells of its size. The width is the shortest period that tells nearly as much as any does.
    """
    places = np.arange(min(len(floats), _RUNS * _RUN_LENGTH))
    if len(floats) > len(places):
        starts = np.linspace(0, len(floats) - _RUN_LENGTH, _RUNS).astype(int)
        places = (starts[:, None] + np.arange(_RUN_LENGTH)).ravel()
    places = places[np.isfinite(floats[places])]
    values = floats[places].astype(np.float64)
    if np.count_nonzero(values) < _FEWEST_FLOATS:
        return None
    edges = np.quantile(values[values != 0], np.arange(1, _BINS) / _BINS)
    bins = np.where(values == 0, _BINS, np.searchsorted(edges, values))
    told = {width: _information(places % width, bins) for width in range(3, MAX_WIDTH + 1)}
    most = max(told.values())
    widths = (width for width, nats in told.items() if nats >= _ENOUGH * most)
    return next(widths) if most > _BEYOND_CHANCE else None


def are_other_numbers(floats: NDArray) -> bool:
    """Whether (M,) float32 are really float64 or integers, whose bits make absurd floats."""
    sizes = np.abs(floats[: 2 * _RUN_LENGTH : 2])  # the low halves, if they are float64
    absurd = (np.isfinite(sizes) & (sizes > 1e19)) | ((sizes > 0) & (sizes < 1e-18))
    # One column in three may be such, as packed colours are.
    return bool(absurd.sum() > 0.4 * np.count_nonzero(sizes))


def in_words(width: int) -> str:
    words = dict(enumerate(["three", "four", "five", "six", "seven", "eight", "nine"], start=3))
    return words.get(width, str(width))


def _information(columns: NDArray, bins: NDArray) -> float:
    """The mutual information of two (M,) codes times M, less what chance would give."""
    kinds = _BINS + 1
    counts = np.bincount(columns * kinds + bins, minlength=(columns.max() + 1) * kinds)
    counts = counts.reshape(-1, kinds)
    expected, seen = counts.sum(1, keepdims=True) * counts.sum(0) / len(bins), counts > 0
    chance = (len(counts) - 1) * (seen.any(0).sum() - 1) / 2
    return float((counts[seen] * np.log(counts[seen] / expected[seen])).sum() - chance)
