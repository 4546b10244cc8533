"""The headerless scan and label files of KITTI and nuScenes."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from ringvox.errors import DataError
from ringvox.structures import MAX_POINTS, LabelSpace


def require_scan_size(source: object, points: int) -> None:
    if points > MAX_POINTS:
        raise DataError(
            f"{source} holds {points:,} points, and a scan may have {MAX_POINTS:,}. "
            "Give single scans, and not a map."
        )


def count_points(path: Path, columns: int) -> int:
    """How many float32 rows a scan file holds."""
    require_file(path, "Unpack the dataset's LiDAR download into the root.")
    size = path.stat().st_size
    if size % (4 * columns):
        raise DataError(
            f"{path} is truncated: {size:,} bytes are not a whole number of "
            f"{4 * columns}-byte points. Unpack or download it again."
        )
    require_scan_size(path, size // (4 * columns))
    return size // (4 * columns)


def read_points(path: Path, columns: int) -> Tensor:
    """(N, columns) float32."""
    count = count_points(path, columns)
    points = np.fromfile(path, "<f4").reshape(count, columns)
    if not np.isfinite(points).all():
        raise DataError(f"{path} holds NaN or infinite values. Unpack or download it again.")
    return torch.from_numpy(points)


def read_ids(path: Path, dtype: DTypeLike, scan: Path, points: int, remedy: str) -> NDArray:
    """One id for each of the `points` of `scan`."""
    require_ids(path, dtype, scan, points, remedy)
    return np.fromfile(path, dtype)


def require_file(path: Path, remedy: str) -> None:
    if not path.is_file():
        raise DataError(f"{path} is missing. {remedy}")


def require_ids(path: Path, dtype: DTypeLike, scan: Path, points: int, remedy: str) -> None:
    require_file(path, remedy)
    size, width = path.stat().st_size, np.dtype(dtype).itemsize
    if size != points * width:
        raise DataError(
            f"{path} holds {size / width:,.10g} labels but {scan} has {points:,} points, "
            f"so one of them is truncated or belongs to another frame. {remedy}"
        )


def to_classes(raw: NDArray, label_space: LabelSpace, path: Path, remedy: str) -> Tensor:
    """Map the raw ids read from `path` to classes."""
    classes = label_space.classes_of(raw)
    if (classes < 0).any():
        raise DataError(
            f"{path} holds the id {raw[classes.numpy() < 0][0]}, which is not one of "
            f"{label_space.benchmark}'s raw class ids. {remedy}"
        )
    return classes
