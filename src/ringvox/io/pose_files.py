"""Text files of numbers with a line for each scan: KITTI's poses and times, and TUM's poses."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.io.documents import map_npy

POSES, TIMES = "poses.txt", "times.txt"
MAP_POSES = "map_poses.txt"  # written beside scans that are stored in a map's frame

_ROTATION_TOLERANCE = 0.02  # text files round their matrices
_HEADING_LINES = 10  # column names are looked for in this many lines
_DATE = re.compile(r"\d{4}-\d\d-\d\d[ T][\d:.]+")


def read_rows(path: Path, prefix: str = "") -> NDArray[np.float64]:
    """Read (N, M) numbers from a .npy, or from the text lines that start with `prefix`.

    Comments and a heading are skipped. A line that is a date becomes a Unix time in seconds.
    """
    if path.suffix.lower() == ".npy":
        remedy = "Save the poses as (N, 4, 4) numbers."
        array = map_npy(path, remedy)
        if array.ndim < 2 or not array.size or array.dtype.kind not in "fiu":
            raise DataError(f"{path} holds {array.dtype} {array.shape}. {remedy}")
        return np.array(array, float).reshape(len(array), -1)
    rows: list[list[float]] = []
    for number, line in enumerate(_lines(path), start=1):
        numbers = line.removeprefix(prefix).partition("#")[0].replace('"', "")
        # A comma is a decimal mark only where semicolons or spaces separate the numbers.
        numbers = numbers.replace(",", "." if re.search(r";|\d\s+[-+.\d]", numbers) else " ")
        words = numbers.replace(";", " ").split()
        if not words or not line.startswith(prefix):
            continue
        try:
            if date := _DATE.fullmatch(line.strip()):
                row = [np.datetime64(date[0], "ns").astype(float) / 1e9]
            else:
                row = [float(word) for word in words]
        except ValueError:
            if not rows and not re.search(r"(^|\s)[-+]?\.?\d", numbers):  # a heading
                continue
            raise DataError(f"{path}, line {number}, is not all numbers. Correct it.") from None
        if rows and len(row) != len(rows[0]):
            raise DataError(
                f"{path}, line {number}, has {len(row)} numbers, and those before it have "
                f"{len(rows[0])}. Correct it."
            )
        rows.append(row)
    if not rows:
        raise DataError(f"{path} has no lines of numbers. Give one for each scan.")
    return np.array(rows)


def as_matrices(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Build (N, 4, 4) poses from rows that start with a flattened 3 x 4 matrix, as KITTI's do."""
    matrices = np.tile(np.eye(4), (len(rows), 1, 1))
    matrices[:, :3] = rows[:, :12].reshape(-1, 3, 4)
    return matrices


def are_rotations(poses: NDArray[np.float64]) -> bool:
    """Check that (N, 4, 4) poses are rigid: none scales, shears or mirrors."""
    linear = poses[:, :3, :3]
    orthonormal = np.allclose(
        linear @ linear.transpose(0, 2, 1), np.eye(3), atol=_ROTATION_TOLERANCE
    )
    return bool(orthonormal and (np.linalg.det(linear) > 0).all())


def says_w_first(path: Path) -> bool:
    """Check whether a pose file's column names put the quaternion's w before its x."""
    heading = "" if path.suffix.lower() == ".npy" else "\n".join(_lines(path)[:_HEADING_LINES])
    return bool(re.search(r"[q_.]w\b.*[q_.]x\b", heading, re.IGNORECASE))


def rows_text(rows: NDArray[np.float64]) -> bytes:
    """Format (N, M) numbers as lines of text, with nine decimals and spaces between."""
    return "".join(" ".join(f"{value:.9f}" for value in row) + "\n" for row in rows).encode()


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
