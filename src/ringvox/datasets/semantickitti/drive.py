"""KITTI's odometry sequences: scans, poses and times. A scan's key is `08/000004`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.drive import Drive, usual_interval
from ringvox.datasets.reader import find_level
from ringvox.errors import DataError
from ringvox.io.pose_files import as_matrices, read_rows
from ringvox.sensors import Inputs, Sensor
from ringvox.structures import Scan

_SCAN_NAME = re.compile(r"[0-9]{6}\.bin")
_MOST_MISSING = 10  # scans, which is a second; sweeps reach no further back than that for gaps
_REMEDY = (
    "Unpack SemanticKITTI's labels, and then data_odometry_calib.zip, over the scans; "
    "the calib.txt that comes with KITTI's images has no `Tr:`."
)


def find_sequences(root: Path, holding: str = "velodyne") -> Path | None:
    """The folder of numbered sequences, from any level of the download, or the one above it."""

    def sequences_in(folder: Path) -> Path | None:
        levels = (folder / "dataset" / "sequences", folder / "sequences", folder)
        return next((path for path in levels if any(path.glob(f"[0-9][0-9]/{holding}"))), None)

    above = [path.parent for path in (root, root.parent) if re.fullmatch(r"\d\d", path.name)]
    found = find_level(root, [root, *above], sequences_in)
    return found and sequences_in(found)


def scans_in(sequence: Path) -> tuple[list[str], list[Path]]:
    """The numbers of its scans, and the files among them that are named otherwise."""
    folder = sequence / "velodyne"
    names = sorted(path.name for path in folder.glob("[!.]*"))
    numbers = [name[:6] for name in names if _SCAN_NAME.fullmatch(name)]
    return numbers, [folder / n for n in names if not _SCAN_NAME.fullmatch(n)]


class KittiDrive(Drive[str]):
    sensor = Sensor(beams=64, height=1.73, forward="x", max_intensity=1.0, elevation=(-25.0, 3.0))
    fields = "x", "y", "z", "remission"

    def __init__(self, sequences: Path) -> None:
        self.sequences = sequences
        self._poses: dict[Path, NDArray[np.float64]] = {}
        self._times: dict[Path, NDArray[np.float64]] = {}

    def scan_path(self, key: str) -> Path:
        return frame_path(self.sequences, key, "velodyne", ".bin")

    def poses(self, keys: Sequence[str]) -> NDArray[np.float64]:
        path, numbers = self.sequences / keys[0][:2] / "poses.txt", [int(key[3:]) for key in keys]
        if path not in self._poses:
            camera_from_lidar = _read_matrices(path.with_name("calib.txt"), "Tr:")[0]
            self._poses[path] = _read_matrices(path) @ camera_from_lidar  # it has the camera's
        if max(numbers) >= len(self._poses[path]):
            raise DataError(f"{path} ends before the pose of scan {max(numbers)}. {_REMEDY}")
        return self._poses[path][numbers]

    def times(self, keys: Sequence[str]) -> NDArray[np.float64]:
        """(N,) in seconds."""
        path, numbers = self.sequences / keys[0][:2] / "times.txt", [int(key[3:]) for key in keys]
        if max(numbers) >= len(times := self._all_times(path)):
            raise DataError(f"{path} ends before the time of scan {max(numbers)}. {_REMEDY}")
        return times[numbers]

    def period(self, key: str) -> float | None:
        """In the scan's sequence."""
        return usual_interval(np.diff(self._all_times(self.sequences / key[:2] / "times.txt")))

    def _all_times(self, path: Path) -> NDArray[np.float64]:
        if path not in self._times:
            self._times[path] = _read_rows(path, 1)[:, 0]
        return self._times[path]

    def sweep_keys(self, key: str, sweeps: int) -> list[str]:
        """`key`, then up to `sweeps` earlier scans that are on disk."""
        keys, number = [key], int(key[3:])
        for earlier in reversed(range(max(number - sweeps - _MOST_MISSING, 0), number)):
            if len(keys) > sweeps:
                break
            if (each := f"{key[:3]}{earlier:06d}") in self._counts or self.scan_path(each).exists():
                keys.append(each)
        return keys

    def with_sweeps(self, key: str, inputs: Inputs) -> Scan:
        keys = self.sweep_keys(key, inputs.sweeps)
        lags = abs((times := self.times(keys)) - times[0])
        return self.merge(keys, lags.tolist(), inputs.min_distance, whole=True)


def frame_path(sequences: Path, key: str, folder: str, suffix: str) -> Path:
    sequence, number = key.split("/")
    return sequences / sequence / folder / f"{number}{suffix}"


def _read_matrices(path: Path, prefix: str = "") -> NDArray[np.float64]:
    """(N, 4, 4) from the lines of 12 numbers that start with `prefix`."""
    return as_matrices(_read_rows(path, 12, prefix))


def _read_rows(path: Path, width: int, prefix: str = "") -> NDArray[np.float64]:
    numbers = np.zeros(0)
    with suppress(DataError):
        numbers = read_rows(path, prefix)
    if numbers.shape[1:] != (width,) or not np.isfinite(numbers).all():
        lines_wanted = f"a line of `{prefix}` and" if prefix else "lines of"
        count = f"{width} number{'s' * (width > 1)}"
        raise DataError(f"{path} is missing, or lacks {lines_wanted} {count}. {_REMEDY}")
    return numbers
