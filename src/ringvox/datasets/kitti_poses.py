"""Where the LiDAR was for each scan of a KITTI odometry sequence."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError

_REMEDY = (
    "Unpack SemanticKITTI's labels, and then data_odometry_calib.zip, over the scans; "
    "the calib.txt that comes with KITTI's images has no `Tr:`."
)


class Poses:
    def __init__(self, sequence: Path) -> None:
        self.path = sequence / "poses.txt"
        camera_from_lidar = _read_matrices(sequence / "calib.txt", "Tr:")[0]
        # The file holds the camera's poses.
        self.matrices = _read_matrices(self.path) @ camera_from_lidar

    def of(self, numbers: Sequence[int]) -> NDArray[np.float64]:
        """(N, 4, 4) from the LiDAR to the sequence's own frame, for the scans of these numbers."""
        if max(numbers) >= len(self.matrices):
            raise DataError(f"{self.path} ends before the pose of scan {max(numbers)}. {_REMEDY}")
        return self.matrices[list(numbers)]


def _read_matrices(path: Path, prefix: str = "") -> NDArray[np.float64]:
    """(N, 4, 4) from the lines of 12 numbers that start with `prefix`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        rows = [line.removeprefix(prefix).split() for line in lines if line.startswith(prefix)]
        numbers = np.array([row for row in rows if row], np.float64)
    except (OSError, ValueError):
        numbers = np.zeros(0)
    if numbers.shape[1:] != (12,) or not np.isfinite(numbers).all():
        lines_wanted = f"a line of `{prefix}` and" if prefix else "lines of"
        raise DataError(f"{path} is missing, or lacks {lines_wanted} 12 numbers. {_REMEDY}")
    matrices = np.tile(np.eye(4), (len(numbers), 1, 1))
    matrices[:, :3] = numbers.reshape(-1, 3, 4)
    return matrices
