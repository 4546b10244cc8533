"""SemanticKITTI's point labels. A frame id is `08/000004`."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.reader import (
    PREDICT_AGAIN,
    Reader,
    existing_folder,
    read_frame_list,
)
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.datasets.semantickitti.drive import KittiDrive, find_sequences, frame_path, scans_in
from ringvox.errors import DataError
from ringvox.io.binary import read_ids, require_ids, to_classes
from ringvox.io.clouds import left_out_notes
from ringvox.io.files import write_file
from ringvox.sensors import Inputs
from ringvox.structures import NOISE, Labels, Scan

# Each split's sequences, and how many scans they hold.
SPLITS = {
    "train": ([0, 1, 2, 3, 4, 5, 6, 7, 9, 10], 19_130),
    "val": ([8], 4_071),
    "trainval": (list(range(11)), 23_201),
    "test": (list(range(11, 22)), 20_351),
}
MISNAMED = "a scan's name is six digits and .bin"
_UNPACK = "Unpack the SemanticKITTI labels over the scans (the test split has none)."


class SemanticKittiReader(Reader):
    """The other options are `sweeps` and `random_sweeps`, as in `Inputs`."""

    label_space = SEMANTICKITTI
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
        self.sequences, self.drive = sequences, KittiDrive(sequences)
        frame_ids, expected = self._official(split) if split in SPLITS else self._listed(split)
        super().__init__(split, frame_ids, expected, sequences)

    def _official(self, split: str) -> tuple[list[str], int]:
        """The frames on disk, and how many there should be."""
        names = [f"{number:02d}" for number in SPLITS[split][0]]
        found = {name: scans_in(self.sequences / name) for name in names}
        frame_ids = [f"{name}/{number}" for name in names for number in found[name][0]]
        misnamed = (path for _, others in found.values() for path in others)
        self.notes = left_out_notes(misnamed, MISNAMED)
        if not frame_ids and self.notes:
            raise DataError(f"The split '{split}' is empty. {self.notes[0]}. Rename them.")
        if not frame_ids:
            raise DataError(
                f"The split '{split}' is empty: {self.sequences} has no scans of sequence "
                f"{', '.join(names)}. Unpack them there, or give a text file of frame ids."
            )
        return frame_ids, SPLITS[split][1]

    def _listed(self, split: str) -> tuple[list[str], int]:
        frame_ids = read_frame_list(split, SPLITS)
        for frame_id in frame_ids:
            if not re.fullmatch(r"\d\d/\d{6}", frame_id):
                raise DataError(f"{split} lists {frame_id!r}. Write frame ids like 08/000004.")
            if not (path := self.drive.scan_path(frame_id)).is_file():
                raise DataError(
                    f"{split} lists {frame_id}, but {path} is missing. "
                    "Unpack that scan, or take it off the list."
                )
        return frame_ids, len(frame_ids)

    def scan(self, frame_id: str) -> Scan:
        if self.inputs is None:
            return self.drive.scan(frame_id)
        return self.drive.with_sweeps(frame_id, self.inputs)

    def sweep_period(self) -> float | None:
        return self.drive.period(self.frame_ids[0])

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        drive = self.drive
        keys = drive.sweep_keys(frame_id, self.provenance.inputs.sweeps)
        scans, (points, *_) = [*map(drive.scan_path, keys)], map(drive.count_points, keys)
        if self.inputs:
            drive.poses(keys), drive.times(keys)
        if not labelled:
            return scans
        require_ids(self.label_path(frame_id), "<u4", scans[0], points, _UNPACK)
        return [*scans, self.label_path(frame_id)]

    def has_truth(self, frame_id: str) -> bool:
        return self.truth_path(frame_id).is_file()

    def truth_path(self, frame_id: str) -> Path:
        return self.label_path(frame_id)

    def truth(self, frame_id: str) -> Labels:
        return self.point_labels(frame_id)

    def point_labels(self, frame_id: str) -> Tensor:
        path = self.label_path(frame_id)
        return to_classes(self.raw_labels(frame_id), SEMANTICKITTI, path, _UNPACK)

    def raw_labels(self, frame_id: str) -> NDArray:
        return self._read_ids(self.label_path(frame_id), frame_id, _UNPACK)

    def prediction_path(self, frame_id: str) -> Path:
        return frame_path(Path("sequences"), frame_id, "predictions", ".label")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        write_labels(folder / self.prediction_path(frame_id), prediction)

    def read_prediction(self, folder: Path, frame_id: str) -> Labels:
        path = folder / self.prediction_path(frame_id)
        raw = self._read_ids(path, frame_id, PREDICT_AGAIN)
        return to_classes(raw, SEMANTICKITTI, path, PREDICT_AGAIN)

    def label_path(self, frame_id: str) -> Path:
        return frame_path(self.sequences, frame_id, "labels", ".label")

    def _read_ids(self, path: Path, frame_id: str, remedy: str) -> NDArray[np.uint16]:
        scan, points = self.drive.scan_path(frame_id), self.drive.count_points(frame_id)
        return read_ids(path, "<u4", scan, points, remedy).astype(np.uint16)  # drops the instance


def write_labels(path: Path, labels: Labels) -> None:
    """Raw ids: a uint32 a point, or a uint16 a voxel in C order. Noise is 1, an outlier."""
    dtype, classes = ("<u4", labels) if isinstance(labels, Tensor) else ("<u2", labels.dense())
    raw_ids = np.ones(NOISE + 1, dtype)
    raw_ids[: len(SEMANTICKITTI.names)] = [ids[0] for ids in SEMANTICKITTI.raw_ids]
    write_file(path, raw_ids[classes.cpu().numpy()].tobytes())
