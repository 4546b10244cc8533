"""Headerless binary files of points and of labels, as KITTI and nuScenes store them.

Such a file does not state its width, the number of floats per point, so its values are checked.
"""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from ringvox.errors import DataError
from ringvox.io.files import require_file
from ringvox.structures import MAX_POINTS, LabelSpace

UNPACK_SCANS = "Unpack the dataset's LiDAR download into the root."
MAX_WIDTH = 16  # the most floats per point that `likely_width` can detect

_FEWEST_FLOATS = 100  # non-zero values; fewer show no width
_BINS = 8  # values are grouped into this many quantiles, and zeros have a bin of their own
_RUNS, _RUN_LENGTH = 16, 1000  # a large file is sampled in this many runs of this many values
# On real scans, the true width scores over 0.8 of the best score, and a divisor of it under 0.7.
_NEAR_BEST = 0.72
_LEAST_INFORMATION = 30.0  # nats over the whole sample; less may be chance
_SMALLEST, _LARGEST = 1e-18, 1e19  # no real measurement has a magnitude outside these
_MOST_ABSURD = 0.4  # of the values; one column in three may be absurd, as packed colours are


def require_scan_size(source: object, points: int) -> None:
    """Raise if `source` has too many points to be a single scan."""
    if points > MAX_POINTS:
        raise DataError(
            f"{source} holds {points:,} points, and a scan may have {MAX_POINTS:,}. "
            "Give single scans, and not a map."
        )


def count_points(path: Path, columns: int, remedy: str = UNPACK_SCANS) -> int:
    """Count the points in a scan file of `columns` float32 each, from the file's size."""
    size = require_file(path, remedy)
    require_scan_size(path, size // (4 * columns))
    if size % (4 * columns):
        require_width(path, columns)
        raise DataError(
            f"{path} is truncated: {size:,} bytes are not a whole number of "
            f"{4 * columns}-byte points. Unpack or download it again."
        )
    return size // (4 * columns)


def require_width(path: Path, columns: int) -> None:
    """Raise if a scan file's values show that it is not rows of `columns` float32."""
    floats = np.fromfile(path, "<f4")
    if is_not_float32(floats):
        raise DataError(f'{path} does not hold float32. Save it with astype("float32").')
    width = likely_width(floats) or columns
    if width != columns and len(floats) % width == 0:
        fields = "x, y, z, intensity and ring" if columns == 5 else "x, y, z, intensity"
        raise DataError(
            f"{path} has {in_words(width)} floats a point, and this layout has "
            f"{in_words(columns)}. Save it with {fields}."
        )


def read_points(path: Path, columns: int) -> NDArray[np.float32]:
    """Read a scan file as (N, columns) float32. NaN and infinite values are refused."""
    count = count_points(path, columns)
    points = np.fromfile(path, "<f4").reshape(count, columns)
    if not np.isfinite(points).all():
        require_width(path, columns)
        raise DataError(
            f"{path} holds NaN or infinite values, which a benchmark's scans do not. "
            "Take those points out of it and of its labels."
        )
    return points


def read_ids(path: Path, dtype: DTypeLike, scan: Path, points: int, remedy: str) -> NDArray:
    """Read a label file as (N,) raw ids, one for each of the N `points` of the file `scan`."""
    require_ids(path, dtype, scan, points, remedy)
    return np.fromfile(path, dtype)


def require_ids(path: Path, dtype: DTypeLike, scan: Path, points: int, remedy: str) -> None:
    """Raise unless a label file's size fits one `dtype` for each of the `points` of `scan`."""
    size = require_file(path, remedy)
    dtype = np.dtype(dtype)
    if size == points * dtype.itemsize:
        return
    if points and scan.suffix == ".bin":
        require_width(scan, scan.stat().st_size // (4 * points))
    if size in (points, 2 * points, 4 * points, 8 * points) and points:
        unit = "bytes" if size > points else "byte"
        raise DataError(
            f"{path} has {size // points} {unit} a label, and this layout "
            f"has {dtype.itemsize}. Save it as {dtype.name}."
        )
    raise DataError(
        f"{path} holds {size / dtype.itemsize:,.10g} labels but {scan} has {points:,} points, "
        f"so one of them is truncated or belongs to another frame. {remedy}"
    )


def to_classes(raw: NDArray, label_space: LabelSpace, path: Path, remedy: str) -> Tensor:
    """Map the (N,) raw ids read from `path` to (N,) classes. An unknown id is refused."""
    classes = label_space.classes_of(raw)
    if (classes < 0).any():
        last = label_space.num_classes
        if raw.max() <= last:
            first = ", ".join(str(ids[0]) for ids in label_space.raw_ids)
            remedy = f"These look like ids 0-{last}. Map them to the raw ids: {first}."
        raise DataError(
            f"{path} holds the id {raw[classes.numpy() < 0][0]}, which is not one of "
            f"{label_space.benchmark}'s raw class ids. {remedy}"
        )
    return classes


def likely_width(floats: NDArray) -> int | None:
    """Guess the floats per point from a file's (M,) values; None if they do not show it.

    Coordinates, intensities and times each have their own range. So at the true width, a value's
    column predicts its size. Each width is scored by the mutual information of column and size,
    and the smallest that scores nearly as well as the best is taken.
    """
    indices = np.arange(min(len(floats), _RUNS * _RUN_LENGTH))
    if len(floats) > len(indices):
        starts = np.linspace(0, len(floats) - _RUN_LENGTH, _RUNS).astype(int)
        indices = (starts[:, None] + np.arange(_RUN_LENGTH)).ravel()
    indices = indices[np.isfinite(floats[indices])]
    values = floats[indices].astype(np.float64)
    if np.count_nonzero(values) < _FEWEST_FLOATS:
        return None
    edges = np.quantile(values[values != 0], np.arange(1, _BINS) / _BINS)
    bins = np.where(values == 0, _BINS, np.searchsorted(edges, values))
    scores = {width: _information(indices % width, bins) for width in range(3, MAX_WIDTH + 1)}
    best = max(scores.values())
    widths = (width for width, nats in scores.items() if nats >= _NEAR_BEST * best)
    return next(widths) if best > _LEAST_INFORMATION else None


def is_not_float32(floats: NDArray) -> bool:
    """Detect float64 or integers that were read as (M,) float32, by their absurd magnitudes."""
    sizes = np.abs(floats[: 2 * _RUN_LENGTH : 2])  # in a float64 file, these are the low halves
    absurd = (np.isfinite(sizes) & (sizes > _LARGEST)) | ((sizes > 0) & (sizes < _SMALLEST))
    return bool(absurd.sum() > _MOST_ABSURD * np.count_nonzero(sizes))


def in_words(width: int) -> str:
    """Spell out a number from three to nine for a message. Any other stays in digits."""
    words = dict(enumerate(["three", "four", "five", "six", "seven", "eight", "nine"], start=3))
    return words.get(width, str(width))


def _information(columns: NDArray, bins: NDArray) -> float:
    """Return M times the mutual information of two (M,) codes, less what chance would give."""
    kinds = _BINS + 1
    counts = np.bincount(columns * kinds + bins, minlength=(columns.max() + 1) * kinds)
    counts = counts.reshape(-1, kinds)
    expected = counts.sum(1, keepdims=True) * counts.sum(0) / len(bins)
    seen = counts > 0
    chance = (len(counts) - 1) * (seen.any(0).sum() - 1) / 2
    return float((counts[seen] * np.log(counts[seen] / expected[seen])).sum() - chance)
