"""The folder that `ringvox densify` makes of a user's drives. A frame id is a scan's number.

drive.json           the classes, grid and sensor; each scan's time, pose and segment; the splits
scans/000000.bin     float32 x, y, z, reflectivity and ring, in the frame of that sensor
voxels/000000.npz    `labels`: (X, Y, Z) uint8
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets.drive import Drive, DriveReader, choose_sweeps, usual_interval
from ringvox.datasets.reader import existing_folder, read_frame_list
from ringvox.datasets.semantickitti.readers import SemanticKittiCompletionReader
from ringvox.errors import DataError
from ringvox.geometry import apply_pose
from ringvox.io.binary import read_points, require_file
from ringvox.io.documents import read_json
from ringvox.io.pose_files import as_matrices
from ringvox.io.voxels import read_grids
from ringvox.options import with_tuples
from ringvox.sensors import Conventions, Inputs, Sensor
from ringvox.structures import NOISE, LabelSpace, Occupancy, Scan

INDEX = "drive.json"
BENCHMARK = "drive"  # the benchmark name in the label space of such a folder

_AGAIN = "Run `ringvox densify` on the drive again."
_MOST_SCANS_A_SWEEP = 50  # bounds the search back in time for sweeps


@dataclass(frozen=True)
class Index:
    """The content of a densified folder's drive.json."""

    label_space: LabelSpace
    sensor: Sensor
    conventions: Conventions  # of the drive's own files
    model_labelled: bool  # a model's predictions gave the classes
    times: list[float]  # seconds, for each scan
    poses: list[list[float]]  # the first three rows of each scan's pose, as 12 numbers
    stretches: list[int]  # each scan's segment, a run of scans without a break in time or pose
    splits: dict[str, list[int]]  # the numbers of each split's scans
    same_place: bool = True  # the labels of the two splits overlap


def read_index(root: Path) -> Index:
    """Read the drive.json of a densified folder."""
    path = root / INDEX
    require_file(path, "Give the --out folder of `ringvox densify DRIVE`, once it has finished.")
    try:
        stored = read_json(path)
        parts = {
            "label_space": LabelSpace.from_plain(stored["label_space"]),
            "sensor": Sensor(**with_tuples(stored["sensor"])),
            "conventions": Conventions(**with_tuples(stored["conventions"])),
        }
        return Index(**stored | parts)
    except (ValueError, LookupError, TypeError):
        raise DataError(f"{path} is damaged. {_AGAIN}") from None


def scan_path(root: Path, number: int) -> Path:
    return root / "scans" / f"{number:06d}.bin"


def voxels_path(root: Path, number: int) -> Path:
    return root / "voxels" / f"{number:06d}.npz"


def scan_bytes(scan: Scan) -> bytes:
    """Return the content of a scan's file in a densified folder."""
    return torch.column_stack([scan.xyz, scan.reflectivity, scan.ring.float()]).numpy().tobytes()


def read_scan(root: Path, number: int) -> Scan:
    """Read the scan file that `scan_bytes` made."""
    path = scan_path(root, number)
    require_file(path, _AGAIN)
    rows = torch.from_numpy(read_points(path, len(DensifiedDrive.fields)))
    return Scan.from_sensor(rows[:, :3].contiguous(), rows[:, 3].clone(), rows[:, 4].long())


class DensifiedDrive(Drive[int]):
    """The scans of a densified folder, by number.

    Sweeps are `period` seconds apart, or if that is None, the latest scans.
    """

    fields = "x", "y", "z", "reflectivity", "ring"

    def __init__(self, root: Path, index: Index, period: float | None) -> None:
        self.root = root
        self.sensor = index.sensor
        self._period = period
        self._times = np.array(index.times)
        self._poses = as_matrices(np.array(index.poses))
        self._segments = np.array(index.stretches)
        self._interval = usual_interval(np.diff(self._times))

    def scan_path(self, key: int) -> Path:
        return scan_path(self.root, key)

    def scan(self, key: int) -> Scan:
        return read_scan(self.root, key)

    def poses(self, keys: Sequence[int]) -> NDArray[np.float64]:
        return self._poses[list(keys)]

    def sweep_keys(self, key: int, sweeps: int) -> list[int]:
        earlier = np.arange(key, max(key - _MOST_SCANS_A_SWEEP * sweeps, 0) - 1, -1)
        earlier = earlier[self._segments[earlier] == self._segments[key]]
        lags = self._times[key] - self._times[earlier]
        return earlier[choose_sweeps(lags, sweeps, self._period)].tolist()

    def sweep_lags(self, keys: Sequence[int]) -> NDArray[np.float64]:
        return self._times[keys[0]] - self._times[list(keys)]

    def sweep_period(self, key: int) -> float | None:
        return self._period or self._interval


class DensifiedReader(DriveReader):
    """One split of a folder that `ringvox densify` made of a user's drives.

    Sweeps are `sweep_period` seconds apart, or by default the latest scans. The other options are
    the fields of `Inputs`.
    """

    # Placeholders; each instance takes these from its folder.
    label_space = SemanticKittiCompletionReader.label_space
    sensor = SemanticKittiCompletionReader.sensor
    densified = True
    whole_key_frame = False
    remedy = _AGAIN

    def __init__(
        self, root: str | Path, split: str = "val", sweep_period: float | None = None, **inputs: Any
    ) -> None:
        self.root = existing_folder(root)
        self.inputs = Inputs(**inputs)
        self.index = index = read_index(self.root)
        self.drive = DensifiedDrive(self.root, index, sweep_period)
        self.label_space = index.label_space
        self.sensor = index.sensor
        self.conventions = index.conventions
        self.model_labelled = index.model_labelled
        self.same_place = index.same_place
        splits = {name: [f"{n:06d}" for n in numbers] for name, numbers in index.splits.items()}
        frame_ids = splits.get(split) or read_frame_list(split, splits)
        if unknown := set(frame_ids).difference(*splits.values()):
            raise DataError(f"{split} lists {min(unknown)}. List names of files in {root}/voxels.")
        super().__init__(split, frame_ids, len(frame_ids), self.root)

    def scan_key(self, frame_id: str) -> int:
        return int(frame_id)

    def scan(self, frame_id: str) -> Scan:
        scan = super().scan(frame_id)
        if self.label_space.grid_from_lidar is None:
            return scan
        return scan.moved(partial(apply_pose, np.array(self.label_space.grid_from_lidar, float)))

    def truth_path(self, frame_id: str) -> Path:
        return voxels_path(self.root, int(frame_id))

    def truth(self, frame_id: str) -> Occupancy:
        grid = self.label_space.grid
        assert grid is not None
        (labels,) = read_grids(self.truth_path(frame_id), {"labels": NOISE}, grid, _AGAIN)
        return Occupancy.from_dense(grid, torch.from_numpy(labels))

    def check_input_files(self, frame_id: str) -> list[Path]:
        paths = [self.drive.scan_path(key) for key in self.sweep_keys(frame_id)]
        for path in paths:
            require_file(path, _AGAIN)
        return paths
