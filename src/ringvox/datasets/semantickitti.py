"""SemanticKITTI's point labels. A frame id is `08/000004`."""

import re
from pathlib import Path

import numpy as np
from torch import Tensor

from ringvox.datasets.label_spaces import SEMANTICKITTI
from ringvox.datasets.reader import PREDICT_AGAIN, Reader, existing_folder, read_frame_list
from ringvox.errors import DataError
from ringvox.geometry import rings_from_order
from ringvox.io.binary import count_points, read_ids, read_points, to_classes
from ringvox.structures import Labels, Scan, Sensor

# Each split's sequences, and how many scans they hold.
SPLITS = {
    "train": ([0, 1, 2, 3, 4, 5, 6, 7, 9, 10], 19_130),
    "val": ([8], 4_071),
    "trainval": (list(range(11)), 23_201),
    "test": (list(range(11, 22)), 20_351),
}


def find_sequences(root: Path) -> Path | None:
    """The folder of numbered sequences, from any of the three levels of the download."""
    candidates = (root / "dataset" / "sequences", root / "sequences", root)
    return next((path for path in candidates if any(path.glob("[0-9][0-9]/velodyne"))), None)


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
        frame_ids = self._official(split) if split in SPLITS else self._listed(split)
        expected = SPLITS[split][1] if split in SPLITS else len(frame_ids)
        super().__init__(split, frame_ids, expected, sequences)

    def _official(self, split: str) -> list[str]:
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
        return frame_ids

    def _listed(self, split: str) -> list[str]:
        frame_ids = read_frame_list(split, SPLITS)
        for frame_id in frame_ids:
            if not re.fullmatch(r"\d\d/\d{6}", frame_id):
                raise DataError(f"{split} lists {frame_id!r}. Write frame ids like 08/000004.")
            if not self._scan_path(frame_id).is_file():
                raise DataError(
                    f"{split} lists {frame_id}, but {self._scan_path(frame_id)} is missing. "
                    "Unpack that scan, or take it off the list."
                )
        return frame_ids

    def scan(self, frame_id: str) -> Scan:
        points = read_points(self._scan_path(frame_id), columns=4)
        xyz = points[:, :3].contiguous()
        return Scan.from_sensor(xyz, points[:, 3].contiguous(), rings_from_order(xyz))

    def truth(self, frame_id: str) -> Tensor:
        sequence, number = frame_id.split("/")
        path = self.sequences / sequence / "labels" / f"{number}.label"
        remedy = "Unpack the SemanticKITTI labels over the scans (the test split has none)."
        return self._read_classes(path, frame_id, remedy)

    def prediction_path(self, frame_id: str) -> Path:
        sequence, number = frame_id.split("/")
        return Path("sequences", sequence, "predictions", f"{number}.label")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Tensor)
        raw_ids = np.array([ids[0] for ids in self.label_space.raw_ids], "<u4")
        raw_ids[prediction.cpu().numpy()].tofile(self._new_prediction_file(folder, frame_id))

    def read_prediction(self, folder: Path, frame_id: str) -> Tensor:
        return self._read_classes(folder / self.prediction_path(frame_id), frame_id, PREDICT_AGAIN)

    def _scan_path(self, frame_id: str) -> Path:
        sequence, number = frame_id.split("/")
        return self.sequences / sequence / "velodyne" / f"{number}.bin"

    def _read_classes(self, path: Path, frame_id: str, remedy: str) -> Tensor:
        scan = self._scan_path(frame_id)
        raw = read_ids(path, "<u4", scan, count_points(scan, columns=4), remedy)
        return to_classes(raw & 0xFFFF, self.label_space, path, remedy)  # the rest is the instance
