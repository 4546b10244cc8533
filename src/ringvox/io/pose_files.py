"""Text files of numbers with a line for each scan: KITTI's poses and times, and TUM's poses."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError

POSES, TIMES = "poses.txt", "times.txt"
MAP_POSES = "map_poses.txt"  # beside copies that are in a map's frame: their poses in that

_W_FIRST = re.compile(r"\bq_?w\b.*\bq_?x\b", re.IGNORECASE)
_OUR_NUMBER = re.compile(rb"[+-](\d+\.\d{9}|nan)")


def read_rows(path: Path, prefix: str = "") -> NDArray[np.float64]:
    """(N, M) from the lines that start with `prefix`. Comments and a heading are skipped."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    rows: list[list[float]] = []
    for number, line in enumerate(lines, start=1):
        if not rows and _W_FIRST.search(line):
            raise DataError(f"{path} has each quaternion's w first. Put it last, as TUM does.")
        numbers = line.removeprefix(prefix).partition("#")[0].replace('"', "")
        # A comma is a decimal mark only where something else parts the numbers.
        numbers = numbers.replace(",", "." if re.search(r";|\d\s+[-+.\d]", numbers) else " ")
        if not (words := numbers.replace(";", " ").split()) or not line.startswith(prefix):
            continue
        try:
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
    """(N, 4, 4) from rows that start with a pose's top 12 numbers."""
    matrices = np.tile(np.eye(4), (len(rows), 1, 1))
    matrices[:, :3] = rows[:, :12].reshape(-1, 3, 4)
    return matrices


def rows_text(rows: NDArray[np.float64]) -> bytes:
    """For (N, M) numbers. Each has a sign, by which `is_our_text` tells it from a user's file."""
    return "".join(" ".join(f"{value:+.9f}" for value in row) + "\n" for row in rows).encode()


def is_our_text(content: bytes) -> bool:
    return all(map(_OUR_NUMBER.fullmatch, content.split()))
