"""SemanticKITTI's scene-completion voxels. A frame id is `08/000005`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets.reader import DENSIFIED_MARKER, PREDICT_AGAIN, existing_folder
from ringvox.datasets.semantickitti.classes import (
    COMPLETION_GRID,
    SEMANTICKITTI,
    SEMANTICKITTI_COMPLETION,
)
from ringvox.datasets.semantickitti.drive import find_sequences, frame_path
from ringvox.datasets.semantickitti.points import SPLITS, SemanticKittiReader
from ringvox.errors import DataError
from ringvox.io.binary import require_file, to_classes
from ringvox.io.files import write_file
from ringvox.scans.plausibility import heuristic
from ringvox.structures import FREE, NOISE, Occupancy

_FRAMES = {"train": 3_834, "val": 815, "trainval": 4_649, "test": 3_901}
_EVERY_POINT, _FEWEST_POINTS = 7, 100  # to tell a shift by
_REMEDY = (
    "Unpack SemanticKITTI's voxel download over the scans (the test split has no labels), "
    "or make labels with `ringvox densify` and name their occupancy_root."
)


class SemanticKittiCompletionReader(SemanticKittiReader):
    """The voxels lie beside the scans, unless `occupancy_root` says."""

    label_space = SEMANTICKITTI_COMPLETION

    def __init__(
        self,
        root: str | Path,
        split: str = "val",
        occupancy_root: str | Path | None = None,
        **inputs: Any,
    ) -> None:
        folder = existing_folder(occupancy_root or root)
        folder = folder if occupancy_root else find_sequences(folder) or folder
        self.voxels = find_sequences(folder, holding="voxels") or folder
        super().__init__(root, split, **inputs)
        self.densified = (self.voxels / DENSIFIED_MARKER).is_file()

    def _official(self, split: str) -> tuple[list[str], int]:
        frame_ids = [
            f"{number:02d}/{path.stem}"
            for number in SPLITS[split][0]
            for path in (self.voxels / f"{number:02d}" / "voxels").glob("[0-9]" * 6 + ".*")
        ]
        if not frame_ids:
            raise DataError(f"{self.voxels} has no NN/voxels files of the split {split}. {_REMEDY}")
        frame_ids = sorted(set(frame_ids))
        return frame_ids, max(_FRAMES[split], len(frame_ids))  # one download has every scan's

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        paths, path = super().check_files(frame_id, labelled=False), self.truth_path(frame_id)
        if labelled:
            paths.append(_require_grid(path, 16, _REMEDY))
            paths.append(_require_grid(path.with_suffix(".invalid"), 1, _REMEDY))
        return paths

    def truth_path(self, frame_id: str) -> Path:
        return frame_path(self.voxels, frame_id, "voxels", ".label")

    def truth(self, frame_id: str) -> Occupancy:
        path = self.truth_path(frame_id)
        with heuristic():
            self.require_unshifted(frame_id)
        classes = _read_classes(path, _REMEDY)
        packed = np.fromfile(_require_grid(path.with_suffix(".invalid"), 1, _REMEDY), np.uint8)
        classes[torch.from_numpy(np.unpackbits(packed)).bool()] = NOISE
        return Occupancy.from_dense(COMPLETION_GRID, classes)

    def require_unshifted(self, frame_id: str) -> None:
        """The scan's points lie in the voxels of its .bin, or without one, of its labels."""
        labels, scan = self.truth_path(frame_id), self.drive.scan_path(frame_id)
        path = labels.with_suffix(".bin") if labels.with_suffix(".bin").is_file() else labels
        if not (path.is_file() and scan.is_file()):
            return
        voxels = COMPLETION_GRID.locate(self.drive.xyz(frame_id)[::_EVERY_POINT])
        inside = COMPLETION_GRID.contains(voxels) & (voxels[:, 2] < COMPLETION_GRID.shape[2] - 1)
        offsets = COMPLETION_GRID.flatten(voxels[inside]).numpy()
        if len(offsets) < _FEWEST_POINTS:
            return
        if path == labels:
            occupied = np.fromfile(_require_grid(path, 16, _REMEDY), "<u2")
        else:
            occupied = np.unpackbits(np.fromfile(_require_grid(path, 1, _REMEDY), np.uint8))
        level, raised = ((occupied[offsets + up] != 0).mean() for up in (0, 1))
        if raised > max(0.9, level + 0.1):
            raise DataError(
                f"{path} is shifted up by one voxel, as in downloads from before August 2020: "
                f"{level:.0%} of the scan lies in it, and {raised:.0%} once it is lowered. "
                "Download the voxels again."
            )

    def read_prediction(self, folder: Path, frame_id: str) -> Occupancy:
        path = folder / self.prediction_path(frame_id)
        classes = _read_classes(path, PREDICT_AGAIN)
        if (classes == NOISE).any():
            raise DataError(f"{path} predicts an ignored id. Give each voxel a scored class, or 0.")
        return Occupancy.from_dense(COMPLETION_GRID, classes)


def write_mask(path: Path, mask: NDArray[np.bool_]) -> None:
    write_file(path, np.packbits(mask).tobytes())


def _read_classes(path: Path, remedy: str) -> torch.Tensor:
    """Raw 0 is free; every other id of the ignored class is noise."""
    raw = np.fromfile(_require_grid(path, 16, remedy), "<u2")
    classes = to_classes(raw, SEMANTICKITTI, path, remedy).byte()
    return classes.masked_fill_((classes == FREE) & torch.from_numpy(raw != 0), NOISE)


def _require_grid(path: Path, bits_a_voxel: int, remedy: str) -> Path:
    expected = COMPLETION_GRID.size * bits_a_voxel // 8
    if (size := require_file(path, remedy)) != expected:
        raise DataError(
            f"{path} has {size:,} bytes and not the {expected:,} of a 256 x 256 x 32 grid, so it "
            f"is truncated, or is another benchmark's, such as point labels. {remedy}"
        )
    return path
