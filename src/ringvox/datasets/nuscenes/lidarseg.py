"""nuScenes-lidarseg's point labels. A frame id is a sample token."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.nuscenes.classes import NUSCENES
from ringvox.datasets.nuscenes.drive import NuScenesDrive, find_tables, versions_in
from ringvox.datasets.nuscenes.index import UNOFFICIAL, VERSIONS, KeyFrame
from ringvox.datasets.reader import (
    PREDICT_AGAIN,
    Reader,
    existing_folder,
    read_frame_list,
)
from ringvox.errors import DataError
from ringvox.io.binary import read_ids, require_ids, to_classes
from ringvox.io.documents import read_json
from ringvox.io.files import write_file
from ringvox.sensors import Inputs
from ringvox.structures import Labels, Scan

# The version that holds each split, and the official splits that make it up.
SPLITS = {
    **{split: (version, [split]) for version, splits in VERSIONS.items() for split in splits},
    "trainval": ("v1.0-trainval", ["train", "val"]),
    "mini_trainval": ("v1.0-mini", ["mini_train", "mini_val"]),
}
ALL = "all"
"""The split of every key frame on disk, whatever its scene is called."""

_UNPACK = "Unpack the nuScenes-lidarseg download into the root (the test split has none)."
SUBMISSION_META = {
    "use_camera": False,
    "use_lidar": True,
    "use_radar": False,
    "use_map": False,
    "use_external": False,
}


class NuScenesReader(Reader):
    """On a root that has only the mini tables, `train` and `val` mean the mini splits.

    The other options are the fields of `Inputs`.
    """

    label_space = NUSCENES
    sensor = NuScenesDrive.sensor
    has_leaderboard = True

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
        if "v1.0-trainval" not in versions and "v1.0-mini" in versions:
            split = f"mini_{split}" if f"mini_{split}" in SPLITS else split
        if split == ALL:
            self.drive, frame_ids = self._whole(versions)
            expected = len(frame_ids)
        elif split in SPLITS:
            self.drive, frame_ids, split = self._official(split, versions)
            official = VERSIONS[self.drive.index.version]
            expected = (
                len(frame_ids) if split == ALL else sum(official[n] for n in SPLITS[split][1])
            )
        else:
            self.drive, frame_ids = self._listed(split, versions)
            expected = len(frame_ids)
        super().__init__(split, frame_ids, expected, found)

    def _whole(self, versions: list[str]) -> tuple[NuScenesDrive, list[str]]:
        """Of the first version that has scenes of its own, or else any scans."""
        drives = [NuScenesDrive(self.root, version) for version in versions]
        for drive in sorted(drives, key=lambda drive: not drive.on_disk([UNOFFICIAL])):
            if frame_ids := drive.on_disk({*VERSIONS[drive.index.version], UNOFFICIAL}):
                return drive, frame_ids
        raise DataError(f"{self.root} has no scans. Unpack the sensor data download there.")

    def _official(self, split: str, versions: list[str]) -> tuple[NuScenesDrive, list[str], str]:
        """With its name. If no scene is an official one, validation takes them all."""
        version, parts = SPLITS[split]
        if version not in versions:
            raise DataError(
                f"The split '{split}' needs {self.root / version}, which is missing. "
                "Unpack its metadata there, or choose another split."
            )
        drive = NuScenesDrive(self.root, version)
        frame_ids, own = drive.on_disk(parts), drive.on_disk([UNOFFICIAL])
        if own and not frame_ids and not drive.on_disk(VERSIONS[version]):
            if split.endswith("val"):
                return drive, own, ALL
            raise DataError(
                f"The scenes in {self.root} have names of their own, so none is in the split "
                f"'{split}'. Give `{ALL}` as the split, or a text file of sample tokens."
            )
        if own:
            self.notes = [
                f"Left out, as their scenes are in no official split: {len(own):,} key frames. "
                f"The split `{ALL}` has them."
            ]
        if not frame_ids:
            raise DataError(
                f"The split '{split}' is empty: {self.root} has no scans of its scenes. Unpack "
                "them there, or give a text file of sample tokens as the split."
            )
        return drive, frame_ids, split

    def _listed(self, split: str, versions: list[str]) -> tuple[NuScenesDrive, list[str]]:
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
        return self.drive.index.key_frames[frame_id]

    def scan(self, frame_id: str) -> Scan:
        row = self.key_frame(frame_id).row
        if self.inputs is None:
            return self.drive.scan(row)
        return self.drive.with_sweeps(row, self.inputs, whole=True)

    def sweep_period(self) -> float | None:
        return self.drive.period

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        drive, row = self.drive, self.key_frame(frame_id).row
        points = drive.count_points(row)
        scans = [*map(drive.scan_path, drive.sweep_rows(row, self.provenance.inputs.sweeps))]
        if not labelled:
            return scans
        require_ids(self.label_path(frame_id), np.uint8, scans[0], points, _UNPACK)
        return [*scans, self.label_path(frame_id)]

    def has_truth(self, frame_id: str) -> bool:
        return self.truth_path(frame_id).is_file()

    def truth_path(self, frame_id: str) -> Path:
        return self.label_path(frame_id)

    def truth(self, frame_id: str) -> Labels:
        return self.point_labels(frame_id)

    def point_labels(self, frame_id: str) -> Tensor:
        return to_classes(self.raw_labels(frame_id), NUSCENES, self.label_path(frame_id), _UNPACK)

    def raw_labels(self, frame_id: str) -> NDArray[np.uint8]:
        return self._read_ids(self.label_path(frame_id), frame_id, _UNPACK)

    def prediction_path(self, frame_id: str) -> Path:
        frame = self.key_frame(frame_id)
        return Path("lidarseg", frame.split, f"{frame.lidar_token}_lidarseg.bin")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Tensor)
        content = prediction.byte().cpu().numpy().tobytes()
        write_file(folder / self.prediction_path(frame_id), content)
        if not (meta := folder / self.key_frame(frame_id).split / "submission.json").exists():
            write_file(meta, json.dumps({"meta": SUBMISSION_META}))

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
        """Each split's submission.json: the folder's own, which the user may edit, or ours."""
        splits = sorted({self.key_frame(frame_id).split for frame_id in self.frame_ids})
        names = [f"{split}/submission.json" for split in splits]
        return {name: json.dumps({"meta": _read_meta(folder / name)}) for name in names}

    def label_path(self, frame_id: str) -> Path:
        token = self.key_frame(frame_id).lidar_token
        return self.root / "lidarseg" / self.drive.index.version / f"{token}_lidarseg.bin"

    def _read_ids(self, path: Path, frame_id: str, remedy: str) -> NDArray[np.uint8]:
        drive, row = self.drive, self.key_frame(frame_id).row
        return read_ids(path, np.uint8, drive.scan_path(row), drive.count_points(row), remedy)


def _read_meta(path: Path) -> dict[str, bool]:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        meta = read_json(path)["meta"] if path.exists() else SUBMISSION_META
        if meta.keys() == SUBMISSION_META.keys() and {*map(type, meta.values())} == {bool}:
            return meta
    raise DataError(f"{path} is not valid. Write it like {json.dumps({'meta': SUBMISSION_META})}.")
