"""SemanticKITTI's point labels. A frame id is `08/000004`."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.kitti_poses import Poses
from ringvox.datasets.label_spaces import SEMANTICKITTI
from ringvox.datasets.reader import (
    PREDICT_AGAIN,
    Reader,
    existing_folder,
    find_level,
    read_frame_list,
)
from ringvox.errors import DataError
from ringvox.geometry import rings_from_order
from ringvox.io.binary import count_points, read_ids, read_points, require_ids, to_classes
from ringvox.structures import Labels, Scan, Sensor

# Each split's sequences, and how many scans they hold.
SPLITS = {
    "train": ([0, 1, 2, 3, 4, 5, 6, 7, 9, 10], 19_130),
    "val": ([8], 4_071),
    "trainval": (list(range(11)), 23_201),
    "test": (list(range(11, 22)), 20_351),
}
_UNPACK = "Unpack the SemanticKITTI labels over the scans (the test split has none)."


def find_sequences(root: Path, holding: str = "velodyne") -> Path | None:
    """The folder of numbered sequences, from any level of the download, or the one above it."""

    def sequences_in(folder: Path) -> Path | None:
        levels = (folder / "dataset" / "sequences", folder / "sequences", folder)
        return next((path for path in levels if any(path.glob(f"[0-9][0-9]/{holding}"))), None)

    above = [path.parent for path in (root, root.parent) if re.fullmatch(r"\d\d", path.name)]
    found = find_level(root, [root, *above], sequences_in)
    return found and sequences_in(found)


class SemanticKittiReader(Reader):
    label_space = SEMANTICKITTI
    sensor = Sensor(beams=64, height=1.73, forward="x", max_intensity=1.0, elevation=(-25.0, 3.0))

    def __init__(self, root: str | Path, split: str = "val") -> None:
        sequences = find_sequences(existing_folder(root))
        if sequences is None:
            raise DataError(
                f"{root} holds no sequences/NN/velodyne folder. "
                "Give the folder that the KITTI odometry scans unpacked into."
            )
        self.sequences = sequences
        frame_ids, expected = self._official(split) if split in SPLITS else self._listed(split)
        super().__init__(split, frame_ids, expected, sequences)

    def _official(self, split: str) -> tuple[list[str], int]:
        """The frames on disk, and how many there should be."""
        names = [f"{number:02d}" for number in SPLITS[split][0]]
        frame_ids = [
            f"{name}/{path.stem}"
            for name in names
            for path in sorted((self.sequences / name / "velodyne").glob("[0-9]" * 6 + ".bin"))
        ]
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
            if not self.has_scan(frame_id):
                raise DataError(
                    f"{split} lists {frame_id}, but {self.scan_path(frame_id)} is missing. "
                    "Unpack that scan, or take it off the list."
                )
        return frame_ids, len(frame_ids)

    def has_scan(self, frame_id: str) -> bool:
        return self.scan_path(frame_id).is_file()

    def poses(self, sequence: str) -> Poses:
        return Poses(self.sequences / sequence)

    def scan(self, frame_id: str) -> Scan:
        points = read_points(self.scan_path(frame_id), columns=4)
        xyz = points[:, :3].contiguous()
        return Scan.from_sensor(xyz, points[:, 3].contiguous(), rings_from_order(xyz))

    def check_files(self, frame_id: str, labelled: bool) -> None:
        points = count_points(scan := self.scan_path(frame_id), columns=4)
        if labelled:
            require_ids(self.label_path(frame_id), "<u4", scan, points, _UNPACK)

    def truth(self, frame_id: str) -> Labels:
        return self.point_labels(frame_id)

    def point_labels(self, frame_id: str) -> Tensor:
        path = self.label_path(frame_id)
        return to_classes(self.raw_labels(frame_id), SEMANTICKITTI, path, _UNPACK)

    def raw_labels(self, frame_id: str) -> NDArray:
        return self._read_ids(self.label_path(frame_id), frame_id, _UNPACK)

    def prediction_path(self, frame_id: str) -> Path:
        sequence, number = frame_id.split("/")
        return Path("sequences", sequence, "predictions", f"{number}.label")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Tensor)
        raw_ids = np.array([ids[0] for ids in self.label_space.raw_ids], "<u4")
        raw_ids[prediction.cpu().numpy()].tofile(self._new_prediction_file(folder, frame_id))

    def read_prediction(self, folder: Path, frame_id: str) -> Labels:
        path = folder / self.prediction_path(frame_id)
        raw = self._read_ids(path, frame_id, PREDICT_AGAIN)
        return to_classes(raw, SEMANTICKITTI, path, PREDICT_AGAIN)

    def label_path(self, frame_id: str) -> Path:
        sequence, number = frame_id.split("/")
        return self.sequences / sequence / "labels" / f"{number}.label"

    def scan_path(self, frame_id: str) -> Path:
        sequence, number = frame_id.split("/")
        return self.sequences / sequence / "velodyne" / f"{number}.bin"

    def _read_ids(self, path: Path, frame_id: str, remedy: str) -> NDArray:
        scan = self.scan_path(frame_id)
        ids = read_ids(path, "<u4", scan, count_points(scan, columns=4), remedy)
        return ids & 0xFFFF  # the rest is the instance
