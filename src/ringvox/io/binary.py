"""The headerless scan and label files of KITTI and nuScenes."""

import stat
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from ringvox.errors import DataError
from ringvox.io.widths import are_other_numbers, in_words, likely_width
from ringvox.structures import MAX_POINTS, LabelSpace

UNPACK_SCANS = "Unpack the dataset's LiDAR download into the root."


def require_scan_size(source: object, points: int) -> None:
    if points > MAX_POINTS:
        raise DataError(
            f"{source} holds {points:,} points, and a scan may have {MAX_POINTS:,}. "
            "Give single scans, and not a map."
        )


def count_points(path: Path, columns: int, remedy: str = UNPACK_SCANS) -> int:
    """How many float32 rows a scan file holds."""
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
    """Raise if the file's values show that it has another layout."""
    floats = np.fromfile(path, "<f4")
    if are_other_numbers(floats):
        raise DataError(f'{path} does not hold float32. Save it with astype("float32").')
    width = likely_width(floats) or columns
    if width != columns and len(floats) % width == 0:
        raise DataError(
            f"{path} has {in_words(width)} floats a point, and this layout has "
            f"{in_words(columns)}. Save it with x, y, z, intensity{' and ring' * (columns == 5)}."
        )


def read_points(path: Path, columns: int) -> NDArray[np.float32]:
    """(N, columns)."""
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
    """One id for each of the `points` of `scan`."""
    require_ids(path, dtype, scan, points, remedy)
    return np.fromfile(path, dtype)


def require_file(path: Path, remedy: str) -> int:
    """Its size in bytes, from one question to the file system."""
    try:
        status = path.stat()
    except PermissionError:
        raise DataError(f"{path} cannot be read. Check its folders' permissions.") from None
    except (OSError, ValueError):
        status = None
    if status is None or not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is missing. {remedy}")
    return status.st_size


def require_ids(path: Path, dtype: DTypeLike, scan: Path, points: int, remedy: str) -> None:
    size, dtype = require_file(path, remedy), np.dtype(dtype)
    if size == points * dtype.itemsize:
        return
    if points and scan.suffix == ".bin":
        require_width(scan, scan.stat().st_size // (4 * points))
    if size in (points, 2 * points, 4 * points, 8 * points) and points:
        raise DataError(
            f"{path} has {size // points} byte{'s' * (size > points)} a label, and this layout "
            f"has {dtype.itemsize}. Save it as {dtype.name}."
        )
    raise DataError(
        f"{path} holds {size / dtype.itemsize:,.10g} labels but {scan} has {points:,} points, "
        f"so one of them is truncated or belongs to another frame. {remedy}"
    )


def to_classes(raw: NDArray, label_space: LabelSpace, path: Path, remedy: str) -> Tensor:
    """Map the raw ids read from `path` to classes."""
    classes, last = label_space.classes_of(raw), label_space.num_classes
    if (classes < 0).any():
        if raw.max() <= last:
            first = ", ".join(str(ids[0]) for ids in label_space.raw_ids)
            remedy = f"These look like ids 0-{last}. Map them to the raw ids: {first}."
        raise DataError(
            f"{path} holds the id {raw[classes.numpy() < 0][0]}, which is not one of "
            f"{label_space.benchmark}'s raw class ids. {remedy}"
        )
    return classes
