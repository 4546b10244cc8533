"""nuScenes' splits, and its lidarseg point labels. A frame id is a sample token."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.drive import DriveReader
from ringvox.datasets.nuscenes.classes import NUSCENES
from ringvox.datasets.nuscenes.drive import (
    UNOFFICIAL,
    VERSIONS,
    KeyFrame,
    NuScenesDrive,
    find_tables,
    versions_in,
)
from ringvox.datasets.reader import PREDICT_AGAIN, Reader, existing_folder, read_frame_list
from ringvox.errors import ConfigError, DataError
from ringvox.io.binary import read_ids, require_ids, to_classes
from ringvox.io.documents import read_json
from ringvox.io.files import write_file
from ringvox.sensors import Inputs
from ringvox.structures import Labels

# The version that holds each split, and the official splits that make it up.
SPLITS = {
    **{split: (version, [split]) for version, splits in VERSIONS.items() for split in splits},
    "trainval": ("v1.0-trainval", ["train", "val"]),
    "mini_trainval": ("v1.0-mini", ["mini_train", "mini_val"]),
}
ALL = "all"
"""The split of every key frame on disk, whatever its scene is called."""

_SUBMISSION_META = {
    "use_camera": False,
    "use_lidar": True,
    "use_radar": False,
    "use_map": False,
    "use_external": False,
}


class KeyFrameReader(DriveReader):
    """The base of all benchmarks on nuScenes: the key frames of one split, without labels.

    On a root that has only the mini tables, `train` and `val` mean the mini splits. The keyword
    options are the fields of `Inputs`.
    """

    drive: NuScenesDrive
    sensor = NuScenesDrive.sensor
    _stands_in = False  # the root has no official scenes, so `all` was opened for validation

    def __init__(self, root: str | Path, split: str = "val", **inputs: Any) -> None:
        self.inputs = Inputs(**inputs) if inputs else None
        found = find_tables(existing_folder(root))
        if found is None:
            raise DataError(
                f"{root} holds none of {', '.join(VERSIONS)}. "
                "Give the folder that the nuScenes metadata and samples unpacked into."
            )
        self.root = found
        versions = versions_in(found)
        only_mini = "v1.0-mini" in versions and "v1.0-trainval" not in versions
        if only_mini and f"mini_{split}" in SPLITS:
            split = f"mini_{split}"
        if split == ALL:
            self.drive, frame_ids = self._open_all(versions)
        elif split in SPLITS:
            self.drive, frame_ids = self._open_official(split, versions)
        else:
            self.drive, frame_ids = self._open_listed(split, versions)
        if self._stands_in:
            split = ALL
        expected = len(frame_ids)
        if split in SPLITS:
            version, parts = SPLITS[split]
            expected = sum(VERSIONS[version][part] for part in parts)
        super().__init__(split, frame_ids, expected, found)

    def _open_all(self, versions: list[str]) -> tuple[NuScenesDrive, list[str]]:
        """Open the first version that has unofficial scenes, or else the first with any scans."""
        drives = [NuScenesDrive(self.root, version) for version in versions]
        for drive in sorted(drives, key=lambda drive: not drive.on_disk([UNOFFICIAL])):
            if frame_ids := drive.on_disk({*VERSIONS[drive.index.version], UNOFFICIAL}):
                return drive, frame_ids
        raise DataError(f"{self.root} has no scans. Unpack the sensor data download there.")

    def _open_official(self, split: str, versions: list[str]) -> tuple[NuScenesDrive, list[str]]:
        """Open an official split. If no scene is official, a validation split takes them all."""
        version, parts = SPLITS[split]
        if version not in versions:
            raise DataError(
                f"The split '{split}' needs {self.root / version}, which is missing. "
                "Unpack its metadata there, or choose another split."
            )
        drive = NuScenesDrive(self.root, version)
        frame_ids = drive.on_disk(parts)
        unofficial = drive.on_disk([UNOFFICIAL])
        if unofficial and not frame_ids and not drive.on_disk(VERSIONS[version]):
            if split.endswith("val"):
                self._stands_in = True
                return drive, unofficial
            raise DataError(
                f"The scenes in {self.root} have names of their own, so none is in the split "
                f"'{split}'. Give `{ALL}` as the split, or a text file of sample tokens."
            )
        if unofficial:
            self.notes = [
                f"Left out, as their scenes are in no official split: {len(unofficial):,} key "
                f"frames. The split `{ALL}` has them."
            ]
        if not frame_ids:
            raise DataError(
                f"The split '{split}' is empty: {self.root} has no scans of its scenes. Unpack "
                "them there, or give a text file of sample tokens as the split."
            )
        return drive, frame_ids

    def _open_listed(self, split: str, versions: list[str]) -> tuple[NuScenesDrive, list[str]]:
        """Open the first version that has all of the sample tokens in the text file `split`."""
        tokens = read_frame_list(split, [*SPLITS, ALL])
        unknown = []
        for version in versions:
            drive = NuScenesDrive(self.root, version)
            unknown.append([token for token in tokens if token not in drive.index.key_frames])
            if not unknown[-1]:
                return drive, tokens
        raise DataError(
            f"{split} lists {min(unknown, key=len)[0]!r}, which is not a sample token in "
            f"{self.root}. List one version's sample tokens, one a line; or give `{ALL}`."
        )

    def key_frame(self, frame_id: str) -> KeyFrame:
        """Look up a sample token in the index."""
        return self.drive.index.key_frames[frame_id]

    def scan_key(self, frame_id: str) -> int:
        return self.key_frame(frame_id).row

    def require_held_out(self, training: Reader) -> None:
        if self._stands_in and not set(self.frame_ids).isdisjoint(training.frame_ids):
            raise ConfigError(
                f"{self.root} has no validation scenes. Give a text file of sample tokens as "
                f"--data.val_split; or `{ALL}` there, to score the training frames too."
            )


class NuScenesReader(KeyFrameReader):
    """One split of nuScenes-lidarseg. The keyword options are the fields of `Inputs`."""

    label_space = NUSCENES
    has_leaderboard = True
    remedy = "Unpack the nuScenes-lidarseg download into the root (the test split has none)."

    def truth_path(self, frame_id: str) -> Path:
        token = self.key_frame(frame_id).lidar_token
        return self.root / "lidarseg" / self.drive.index.version / f"{token}_lidarseg.bin"

    def truth(self, frame_id: str) -> Tensor:
        path = self.truth_path(frame_id)
        return to_classes(self.raw_labels(frame_id), NUSCENES, path, self.remedy)

    def raw_labels(self, frame_id: str) -> NDArray[np.uint8]:
        """Read the (N,) ids of the 32 categories, as the file has them."""
        return self._read_ids(self.truth_path(frame_id), frame_id, self.remedy)

    def check_truth_files(self, frame_id: str) -> list[Path]:
        path = self.truth_path(frame_id)
        key = self.scan_key(frame_id)
        points = self.drive.count_points(key)
        require_ids(path, np.uint8, self.drive.scan_path(key), points, self.remedy)
        return [path]

    def prediction_path(self, frame_id: str) -> Path:
        frame = self.key_frame(frame_id)
        return Path("lidarseg", frame.split, f"{frame.lidar_token}_lidarseg.bin")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Tensor)
        content = prediction.byte().cpu().numpy().tobytes()
        write_file(folder / self.prediction_path(frame_id), content)
        meta = folder / self.key_frame(frame_id).split / "submission.json"
        if not meta.exists():
            write_file(meta, json.dumps({"meta": _SUBMISSION_META}))

    def read_prediction(self, folder: Path, frame_id: str) -> Labels:
        path = folder / self.prediction_path(frame_id)
        classes = self._read_ids(path, frame_id, PREDICT_AGAIN)
        invalid = (classes < 1) | (classes > self.label_space.num_classes)
        if invalid.any():
            raise DataError(
                f"{path} holds the class {classes[invalid][0]}. "
                "nuScenes wants one of 1 to 16 for every point, ignored or not."
            )
        return torch.from_numpy(classes).long()

    def submission_files(self, folder: Path) -> dict[str, str]:
        """Return each split's submission.json: the one in `folder`, or else the default."""
        splits = sorted({self.key_frame(frame_id).split for frame_id in self.frame_ids})
        names = [f"{split}/submission.json" for split in splits]
        return {name: json.dumps({"meta": _read_meta(folder / name)}) for name in names}

    def _read_ids(self, path: Path, frame_id: str, remedy: str) -> NDArray[np.uint8]:
        key = self.scan_key(frame_id)
        points = self.drive.count_points(key)
        return read_ids(path, np.uint8, self.drive.scan_path(key), points, remedy)


def _read_meta(path: Path) -> dict[str, bool]:
    """Read the five flags of a submission.json, which the user may have edited."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        meta = read_json(path)["meta"] if path.exists() else _SUBMISSION_META
        if meta.keys() == _SUBMISSION_META.keys() and {*map(type, meta.values())} == {bool}:
            return meta
    raise DataError(f"{path} is not valid. Write it like {json.dumps({'meta': _SUBMISSION_META})}.")
