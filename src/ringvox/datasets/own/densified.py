"""The folder that `ringvox densify` makes of a user's drives. A frame id is a scan's number.

drive.json           the classes, grid and sensor; each scan's time, pose and stretch; the splits
scans/000000.bin     float32 x, y, z, reflectivity and ring, in the frame of that sensor
voxels/000000.npz    `labels`: (X, Y, Z) uint8
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ringvox.datasets.drive import choose_sweeps, merge_sweeps, usual_interval
from ringvox.datasets.reader import Reader, existing_folder, read_frame_list
from ringvox.datasets.semantickitti import SemanticKittiCompletionReader
from ringvox.errors import DataError
from ringvox.geometry import apply_pose
from ringvox.io.binary import read_points, require_file
from ringvox.io.documents import read_json
from ringvox.io.pose_files import as_matrices
from ringvox.io.voxel_arrays import read_grids
from ringvox.options import with_tuples
from ringvox.sensors import Conventions, Inputs, Sensor
from ringvox.structures import NOISE, LabelSpace, Occupancy, Scan

INDEX, BENCHMARK = "drive.json", "drive"

_AGAIN = "Run `ringvox densify` on the drive again."
_LOOKED_BACK = 50  # scans for each sweep


@dataclass(frozen=True)
class Index:
    label_space: LabelSpace
    sensor: Sensor
    conventions: Conventions  # of the drive's own files
    model_labelled: bool
    times: list[float]
    poses: list[list[float]]  # 12 numbers each
    stretches: list[int]  # the same for scans that follow one another
    splits: dict[str, list[int]]
    same_place: bool = True  # the labels of the two splits overlap


def read_index(root: Path) -> Index:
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
    return torch.column_stack([scan.xyz, scan.reflectivity, scan.ring.float()]).numpy().tobytes()


def read_scan(root: Path, number: int) -> Scan:
    require_file(path := scan_path(root, number), _AGAIN)
    rows = torch.from_numpy(read_points(path, 5))
    return Scan.from_sensor(rows[:, :3].contiguous(), rows[:, 3].clone(), rows[:, 4].long())


class DensifiedReader(Reader):
    """Sweeps are `sweep_period` seconds apart, or by default the latest scans. The other options
    are the fields of `Inputs`."""

    # Until the folder's replace them.
    label_space = SemanticKittiCompletionReader.label_space
    sensor = SemanticKittiCompletionReader.sensor
    densified = True
    inputs: Inputs

    def __init__(
        self, root: str | Path, split: str = "val", sweep_period: float | None = None, **inputs: Any
    ) -> None:
        self.root, self.inputs, self._period = existing_folder(root), Inputs(**inputs), sweep_period
        self.index = index = read_index(self.root)
        self.label_space, self.sensor = index.label_space, index.sensor
        self.conventions, self.model_labelled = index.conventions, index.model_labelled
        self._times, self._poses = np.array(index.times), as_matrices(np.array(index.poses))
        self._stretches, self.same_place = np.array(index.stretches), index.same_place
        self._interval = usual_interval(np.diff(self._times))
        splits = {name: [f"{n:06d}" for n in numbers] for name, numbers in index.splits.items()}
        frame_ids = splits.get(split) or read_frame_list(split, splits)
        if unknown := set(frame_ids).difference(*splits.values()):
            raise DataError(f"{split} lists {min(unknown)}. List names of files in {root}/voxels.")
        super().__init__(split, frame_ids, len(frame_ids), self.root)

    def sweep_period(self) -> float | None:
        return self._period or self._interval

    def scan(self, frame_id: str) -> Scan:
        numbers = self._sweep_numbers(int(frame_id))
        poses, lags = self._poses[numbers], self._times[numbers[0]] - self._times[numbers]
        scans = (read_scan(self.root, number) for number in numbers)
        relative = np.linalg.inv(poses[0]) @ poses
        scan = merge_sweeps(scans, relative, lags.tolist(), self.inputs.min_distance, False)
        if self.label_space.grid_from_lidar is None:
            return scan
        return scan.moved(partial(apply_pose, np.array(self.label_space.grid_from_lidar, float)))

    def truth(self, frame_id: str) -> Occupancy:
        path, grid = voxels_path(self.root, int(frame_id)), self.label_space.grid
        assert grid is not None
        (labels,) = read_grids(path, {"labels": NOISE}, grid, _AGAIN)
        return Occupancy.from_dense(grid, torch.from_numpy(labels))

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        paths = [scan_path(self.root, number) for number in self._sweep_numbers(int(frame_id))]
        paths += [voxels_path(self.root, int(frame_id))] * labelled
        for path in paths:
            require_file(path, _AGAIN)
        return paths

    def _sweep_numbers(self, number: int) -> list[int]:
        earlier = np.arange(number, max(number - _LOOKED_BACK * self.inputs.sweeps, 0) - 1, -1)
        earlier = earlier[self._stretches[earlier] == self._stretches[number]]
        lags = self._times[number] - self._times[earlier]
        return earlier[choose_sweeps(lags, self.inputs.sweeps, self._period)].tolist()
