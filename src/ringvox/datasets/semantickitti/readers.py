"""SemanticKITTI's scans, point labels and scene-completion voxels. A frame id is `08/000004`."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.drive import Drive, DriveReader, usual_interval
from ringvox.datasets.reader import (
    DENSIFIED_MARKER,
    PREDICT_AGAIN,
    existing_folder,
    find_folder,
    read_frame_list,
)
from ringvox.datasets.semantickitti.classes import (
    COMPLETION_GRID,
    SEMANTICKITTI,
    SEMANTICKITTI_COMPLETION,
)
from ringvox.errors import DataError
from ringvox.io.binary import read_ids, require_file, require_ids, to_classes
from ringvox.io.clouds import left_out_notes
from ringvox.io.files import write_file
from ringvox.io.pose_files import as_matrices, read_rows
from ringvox.scans.plausibility import heuristic
from ringvox.sensors import Inputs, Sensor
from ringvox.structures import FREE, NOISE, Labels, Occupancy

# Each split's sequences, and how many scans they hold.
SPLITS = {
    "train": ([0, 1, 2, 3, 4, 5, 6, 7, 9, 10], 19_130),
    "val": ([8], 4_071),
    "trainval": (list(range(11)), 23_201),
    "test": (list(range(11, 22)), 20_351),
}
_FRAMES_WITH_VOXELS = {"train": 3_834, "val": 815, "trainval": 4_649, "test": 3_901}

SIX_DIGITS = "[0-9]" * 6  # a scan's number, as a glob or a regular expression
MISNAMED = "a scan's name is six digits and .bin"
_SCAN_NAME = re.compile(rf"{SIX_DIGITS}\.bin")
_MOST_MISSING = 10  # scans, or one second; sweeps reach at most this much further back over gaps
_UNPACK_POSES = (
    "Unpack SemanticKITTI's labels, and then data_odometry_calib.zip, over the scans; "
    "the calib.txt that comes with KITTI's images has no `Tr:`."
)

# The test for shifted voxels looks at every seventh point of a scan. Voxels are shifted if, once
# lowered, they hold over 90% of those points, and 10 percentage points more than before.
_SHIFT_TEST_STRIDE = 7
_SHIFT_TEST_FEWEST_POINTS = 100
_SHIFTED_OVERLAP, _SHIFTED_MARGIN = 0.9, 0.1


class KittiDrive(Drive[str]):
    """KITTI's odometry sequences: scans, poses and times. A scan's key is `08/000004`."""

    sensor = Sensor(beams=64, height=1.73, forward="x", max_intensity=1.0, elevation=(-25.0, 3.0))
    fields = "x", "y", "z", "remission"

    def __init__(self, sequences: Path) -> None:
        self.sequences = sequences
        self._poses: dict[Path, NDArray[np.float64]] = {}
        self._times: dict[Path, NDArray[np.float64]] = {}

    def scan_path(self, key: str) -> Path:
        return frame_path(self.sequences, key, "velodyne", ".bin")

    def poses(self, keys: Sequence[str]) -> NDArray[np.float64]:
        path = self.sequences / keys[0][:2] / "poses.txt"
        if path not in self._poses:
            camera_from_lidar = as_matrices(_read_rows(path.with_name("calib.txt"), 12, "Tr:"))[0]
            self._poses[path] = as_matrices(_read_rows(path, 12)) @ camera_from_lidar
        return _rows_for(keys, self._poses[path], f"{path} ends before the pose")

    def sweep_keys(self, key: str, sweeps: int) -> list[str]:
        """Return `key`, then up to `sweeps` earlier scans, skipping those that are not on disk."""
        keys = [key]
        number = int(key[3:])
        for earlier in reversed(range(max(number - sweeps - _MOST_MISSING, 0), number)):
            if len(keys) > sweeps:
                break
            candidate = f"{key[:3]}{earlier:06d}"
            if candidate in self._point_counts or self.scan_path(candidate).exists():
                keys.append(candidate)
        return keys

    def sweep_lags(self, keys: Sequence[str]) -> NDArray[np.float64]:
        path = self.sequences / keys[0][:2] / "times.txt"
        times = _rows_for(keys, self._read_times(path), f"{path} ends before the time")
        return abs(times - times[0])

    def sweep_period(self, key: str) -> float | None:
        return usual_interval(np.diff(self._read_times(self.sequences / key[:2] / "times.txt")))

    def _read_times(self, path: Path) -> NDArray[np.float64]:
        if path not in self._times:
            self._times[path] = _read_rows(path, 1)[:, 0]
        return self._times[path]


class _KittiReader(DriveReader):
    """The base of SemanticKITTI's two benchmarks: their scans, splits and prediction files."""

    drive: KittiDrive
    sensor = KittiDrive.sensor
    has_leaderboard = True

    def __init__(self, root: str | Path, split: str = "val", **inputs: Any) -> None:
        self.inputs = Inputs(**inputs) if inputs else None
        sequences = find_sequences(existing_folder(root))
        if sequences is None:
            raise DataError(
                f"{root} holds no sequences/NN/velodyne folder. "
                "Give the folder that the KITTI odometry scans unpacked into."
            )
        self.sequences = sequences
        self.drive = KittiDrive(sequences)
        if split in SPLITS:
            frame_ids, expected = self._official_frames(split)
        else:
            frame_ids = self._listed_frames(split)
            expected = len(frame_ids)
        super().__init__(split, frame_ids, expected, sequences)

    @abstractmethod
    def _official_frames(self, split: str) -> tuple[list[str], int]:
        """Return an official split's frames that are on disk, and how many it should have."""

    def _listed_frames(self, split: str) -> list[str]:
        frame_ids = read_frame_list(split, SPLITS)
        for frame_id in frame_ids:
            if not re.fullmatch(r"\d\d/\d{6}", frame_id):
                raise DataError(f"{split} lists {frame_id!r}. Write frame ids like 08/000004.")
            if not (path := self.drive.scan_path(frame_id)).is_file():
                raise DataError(
                    f"{split} lists {frame_id}, but {path} is missing. "
                    "Unpack that scan, or take it off the list."
                )
        return frame_ids

    def check_input_files(self, frame_id: str) -> list[Path]:
        paths = super().check_input_files(frame_id)
        if self.inputs:  # these raise if poses.txt or times.txt does not reach the frame
            self.drive.poses([frame_id])
            self.drive.sweep_lags([frame_id])
        return paths

    def prediction_path(self, frame_id: str) -> Path:
        return frame_path(Path("sequences"), frame_id, "predictions", ".label")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        write_labels(folder / self.prediction_path(frame_id), prediction)


class SemanticKittiReader(_KittiReader):
    """One split of SemanticKITTI's point labels.

    The keyword options are `sweeps` and `random_sweeps`, as in `Inputs`.
    """

    label_space = SEMANTICKITTI
    remedy = "Unpack the SemanticKITTI labels over the scans (the test split has none)."

    def _official_frames(self, split: str) -> tuple[list[str], int]:
        sequence_numbers, expected = SPLITS[split]
        names = [f"{number:02d}" for number in sequence_numbers]
        frame_ids, misnamed = [], []
        for name in names:
            numbers, others = scans_in(self.sequences / name)
            frame_ids += [f"{name}/{number}" for number in numbers]
            misnamed += others
        if misnamed:
            self.notes = left_out_notes(misnamed, MISNAMED)
            if not frame_ids:
                raise DataError(f"The split '{split}' is empty. {self.notes[0]}. Rename them.")
        if not frame_ids:
            raise DataError(
                f"The split '{split}' is empty: {self.sequences} has no scans of sequence "
                f"{', '.join(names)}. Unpack them there, or give a text file of frame ids."
            )
        return frame_ids, expected

    def truth_path(self, frame_id: str) -> Path:
        return frame_path(self.sequences, frame_id, "labels", ".label")

    def truth(self, frame_id: str) -> Tensor:
        path = self.truth_path(frame_id)
        return to_classes(self.raw_labels(frame_id), SEMANTICKITTI, path, self.remedy)

    def raw_labels(self, frame_id: str) -> NDArray[np.uint16]:
        """Read the (N,) class ids as the file has them, without the instance ids."""
        return self._read_ids(self.truth_path(frame_id), frame_id, self.remedy)

    def check_truth_files(self, frame_id: str) -> list[Path]:
        path = self.truth_path(frame_id)
        points = self.drive.count_points(frame_id)
        require_ids(path, "<u4", self.drive.scan_path(frame_id), points, self.remedy)
        return [path]

    def read_prediction(self, folder: Path, frame_id: str) -> Labels:
        path = folder / self.prediction_path(frame_id)
        raw = self._read_ids(path, frame_id, PREDICT_AGAIN)
        return to_classes(raw, SEMANTICKITTI, path, PREDICT_AGAIN)

    def _read_ids(self, path: Path, frame_id: str, remedy: str) -> NDArray[np.uint16]:
        points = self.drive.count_points(frame_id)
        ids = read_ids(path, "<u4", self.drive.scan_path(frame_id), points, remedy)
        return ids.astype(np.uint16)  # the high 16 bits are the instance


class SemanticKittiCompletionReader(_KittiReader):
    """One split of SemanticKITTI's scene-completion voxels.

    The voxels lie beside the scans, unless `occupancy_root` names another folder. The other
    options are `sweeps` and `random_sweeps`, as in `Inputs`.
    """

    label_space = SEMANTICKITTI_COMPLETION
    remedy = (
        "Unpack SemanticKITTI's voxel download over the scans (the test split has no labels), "
        "or make labels with `ringvox densify` and name their occupancy_root."
    )

    def __init__(
        self,
        root: str | Path,
        split: str = "val",
        occupancy_root: str | Path | None = None,
        **inputs: Any,
    ) -> None:
        folder = existing_folder(occupancy_root or root)
        if not occupancy_root:
            folder = find_sequences(folder) or folder
        self.voxels = find_sequences(folder, holding="voxels") or folder
        super().__init__(root, split, **inputs)
        self.densified = (self.voxels / DENSIFIED_MARKER).is_file()

    def _official_frames(self, split: str) -> tuple[list[str], int]:
        frame_ids = {
            f"{number:02d}/{path.stem}"
            for number in SPLITS[split][0]
            for path in (self.voxels / f"{number:02d}" / "voxels").glob(f"{SIX_DIGITS}.*")
        }
        if not frame_ids:
            raise DataError(
                f"{self.voxels} has no NN/voxels files of the split {split}. {self.remedy}"
            )
        # One of the downloads has voxels for every scan, and not only for every fifth.
        return sorted(frame_ids), max(_FRAMES_WITH_VOXELS[split], len(frame_ids))

    def truth_path(self, frame_id: str) -> Path:
        return frame_path(self.voxels, frame_id, "voxels", ".label")

    def truth(self, frame_id: str) -> Occupancy:
        path = self.truth_path(frame_id)
        with heuristic():
            self.require_unshifted(frame_id)
        classes = _read_voxel_classes(path, self.remedy)
        invalid = self._read_mask(path.with_suffix(".invalid"))
        classes[torch.from_numpy(invalid).bool()] = NOISE
        return Occupancy.from_dense(COMPLETION_GRID, classes)

    def check_truth_files(self, frame_id: str) -> list[Path]:
        labels = self.truth_path(frame_id)
        invalid = labels.with_suffix(".invalid")
        _require_grid_size(labels, 16, self.remedy)
        _require_grid_size(invalid, 1, self.remedy)
        return [labels, invalid]

    def require_unshifted(self, frame_id: str) -> None:
        """Raise if the voxels lie one layer above the scan, as in the older downloads.

        The scan is compared with its voxelised form, the .bin, or without that with its labels.
        """
        labels = self.truth_path(frame_id)
        path = labels.with_suffix(".bin") if labels.with_suffix(".bin").is_file() else labels
        if not (path.is_file() and self.drive.scan_path(frame_id).is_file()):
            return
        voxels = COMPLETION_GRID.locate(self.drive.xyz(frame_id)[::_SHIFT_TEST_STRIDE])
        inside = COMPLETION_GRID.contains(voxels) & (voxels[:, 2] < COMPLETION_GRID.shape[2] - 1)
        offsets = COMPLETION_GRID.flatten(voxels[inside]).numpy()
        if len(offsets) < _SHIFT_TEST_FEWEST_POINTS:
            return
        occupied = _read_voxel_ids(path, self.remedy) if path == labels else self._read_mask(path)
        as_stored = (occupied[offsets] != 0).mean()
        lowered = (occupied[offsets + 1] != 0).mean()
        if lowered > max(_SHIFTED_OVERLAP, as_stored + _SHIFTED_MARGIN):
            raise DataError(
                f"{path} is shifted up by one voxel, as in downloads from before August 2020: "
                f"{as_stored:.0%} of the scan lies in it, and {lowered:.0%} once it is lowered. "
                "Download the voxels again."
            )

    def read_prediction(self, folder: Path, frame_id: str) -> Occupancy:
        path = folder / self.prediction_path(frame_id)
        classes = _read_voxel_classes(path, PREDICT_AGAIN)
        if (classes == NOISE).any():
            raise DataError(f"{path} predicts an ignored id. Give each voxel a scored class, or 0.")
        return Occupancy.from_dense(COMPLETION_GRID, classes)

    def _read_mask(self, path: Path) -> NDArray:
        """Read a file that has a bit for each voxel, as a flat array of 0 and 1."""
        _require_grid_size(path, 1, self.remedy)
        return np.unpackbits(np.fromfile(path, np.uint8))


def find_sequences(root: Path, holding: str = "velodyne") -> Path | None:
    """Find the folder of numbered sequences, from any level of the download or the one above it.

    A sequence counts if it has the subfolder `holding`.
    """

    def sequences_in(folder: Path) -> Path | None:
        levels = (folder / "dataset" / "sequences", folder / "sequences", folder)
        return next((path for path in levels if any(path.glob(f"[0-9][0-9]/{holding}"))), None)

    above = [path.parent for path in (root, root.parent) if re.fullmatch(r"\d\d", path.name)]
    found = find_folder(root, [root, *above], sequences_in)
    return found and sequences_in(found)


def scans_in(sequence: Path) -> tuple[list[str], list[Path]]:
    """List the six-digit numbers of a sequence's scans, and the other files in their folder."""
    folder = sequence / "velodyne"
    names = sorted(path.name for path in folder.glob("[!.]*"))
    numbers = [name[:6] for name in names if _SCAN_NAME.fullmatch(name)]
    return numbers, [folder / name for name in names if not _SCAN_NAME.fullmatch(name)]


def frame_path(sequences: Path, frame_id: str, folder: str, suffix: str) -> Path:
    """Return a frame's file, such as `sequences/08/labels/000004.label`."""
    sequence, number = frame_id.split("/")
    return sequences / sequence / folder / f"{number}{suffix}"


def write_labels(path: Path, labels: Labels) -> None:
    """Write raw ids: a uint32 for each point, or a uint16 for each voxel in C order."""
    if isinstance(labels, Tensor):
        dtype, classes = "<u4", labels
    else:
        dtype, classes = "<u2", labels.dense()
    raw_ids = np.ones(NOISE + 1, dtype)  # noise becomes the raw id 1, "outlier"
    raw_ids[: len(SEMANTICKITTI.names)] = [ids[0] for ids in SEMANTICKITTI.raw_ids]
    write_file(path, raw_ids[classes.cpu().numpy()].tobytes())


def _read_rows(path: Path, width: int, prefix: str = "") -> NDArray[np.float64]:
    """Read the (N, width) numbers on the lines of a text file that start with `prefix`."""
    numbers = np.zeros(0)
    with suppress(DataError):
        numbers = read_rows(path, prefix)
    if numbers.shape[1:] != (width,) or not np.isfinite(numbers).all():
        lines = f"a line of `{prefix}` and" if prefix else "lines of"
        count = "1 number" if width == 1 else f"{width} numbers"
        raise DataError(f"{path} is missing, or lacks {lines} {count}. {_UNPACK_POSES}")
    return numbers


def _rows_for(keys: Sequence[str], rows: NDArray, fault: str) -> NDArray:
    """Pick these scans' rows from a sequence's table. `fault` starts the error if it is short."""
    numbers = [int(key[3:]) for key in keys]
    if max(numbers) >= len(rows):
        raise DataError(f"{fault} of scan {max(numbers)}. {_UNPACK_POSES}")
    return rows[numbers]


def _read_voxel_ids(path: Path, remedy: str) -> NDArray:
    _require_grid_size(path, 16, remedy)
    return np.fromfile(path, "<u2")


def _read_voxel_classes(path: Path, remedy: str) -> Tensor:
    """Read each voxel's class as flat uint8. Raw 0 is free, and other ignored ids are noise."""
    raw = _read_voxel_ids(path, remedy)
    classes = to_classes(raw, SEMANTICKITTI, path, remedy).byte()
    return classes.masked_fill_((classes == FREE) & torch.from_numpy(raw != 0), NOISE)


def _require_grid_size(path: Path, bits_a_voxel: int, remedy: str) -> None:
    expected = COMPLETION_GRID.size * bits_a_voxel // 8
    if (size := require_file(path, remedy)) != expected:
        raise DataError(
            f"{path} has {size:,} bytes and not the {expected:,} of a 256 x 256 x 32 grid, so it "
            f"is truncated, or is another benchmark's, such as point labels. {remedy}"
        )
