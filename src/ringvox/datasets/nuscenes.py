"""nuScenes-lidarseg's point labels. A frame id is a sample token."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.label_spaces import NUSCENES
from ringvox.datasets.nuscenes_index import VERSIONS, NuScenesIndex, load_index
from ringvox.datasets.reader import (
    PREDICT_AGAIN,
    Reader,
    existing_folder,
    find_level,
    read_frame_list,
)
from ringvox.errors import DataError
from ringvox.geometry import apply_pose
from ringvox.io.binary import count_points, read_ids, read_points, require_ids, to_classes
from ringvox.structures import Labels, Scan, Sensor

# The version that holds each split, and the official splits that make it up.
SPLITS = {
    **{split: (version, [split]) for version, splits in VERSIONS.items() for split in splits},
    "trainval": ("v1.0-trainval", ["train", "val"]),
    "mini_trainval": ("v1.0-mini", ["mini_train", "mini_val"]),
}
_UNPACK = "Unpack the nuScenes-lidarseg download into the root (the test split has none)."
SUBMISSION_META = {
    "use_camera": False,
    "use_lidar": True,
    "use_radar": False,
    "use_map": False,
    "use_external": False,
}


def find_tables(root: Path) -> Path | None:
    """The folder that holds the v1.0-* tables: `root`, or the level above or below it."""
    above = (
        [root.parent] if root.name in (*VERSIONS, "samples", "sweeps", "lidarseg", "maps") else []
    )
    return find_level(root, [root, root / "nuscenes", *above], versions_in)


def versions_in(root: Path) -> list[str]:
    return [version for version in VERSIONS if any((root / version).glob("[!.]*.json"))]


class NuScenesReader(Reader):
    """On a root that has only the mini tables, `train` and `val` mean the mini splits."""

    label_space = NUSCENES
    sensor = Sensor(
        beams=32, height=1.84, forward="y", max_intensity=255.0, elevation=(-30.0, 10.0)
    )

    def __init__(self, root: str | Path, split: str = "val") -> None:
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
        if split in SPLITS:
            self.index, frame_ids = self._official(split, versions)
            expected = sum(VERSIONS[self.index.version][part] for part in SPLITS[split][1])
        else:
            self.index, frame_ids = self._listed(split, versions)
            expected = len(frame_ids)
        super().__init__(split, frame_ids, expected, found)

    def _official(self, split: str, versions: list[str]) -> tuple[NuScenesIndex, list[str]]:
        version, parts = SPLITS[split]
        if version not in versions:
            raise DataError(
                f"The split '{split}' needs {self.root / version}, which is missing. "
                "Unpack its metadata there, or choose another split."
            )
        index = load_index(self.root, version)
        # The tables list every scene, even if only some of the ten archives are unpacked.
        frame_ids = [
            token
            for token, frame in index.key_frames.items()
            if frame.split in parts and (self.root / index.filenames[frame.row].decode()).is_file()
        ]
        if not frame_ids:
            raise DataError(
                f"The split '{split}' is empty: {self.root} has no scans of its scenes. Unpack "
                "them there, or give a text file of sample tokens as the split."
            )
        return index, frame_ids

    def _listed(self, split: str, versions: list[str]) -> tuple[NuScenesIndex, list[str]]:
        tokens = read_frame_list(split, SPLITS)
        strangers = []
        for version in versions:
            index = load_index(self.root, version)
            strangers.append([token for token in tokens if token not in index.key_frames])
            if not strangers[-1]:
                return index, tokens
        raise DataError(
            f"{split} lists {min(strangers, key=len)[0]!r}, which is not a sample token in "
            f"{self.root}. List one token a line, all from one version's sample.json."
        )

    def scan(self, frame_id: str) -> Scan:
        return self.read_scan(self.index.key_frames[frame_id].row)

    def scan_with_sweeps(
        self, frame_id: str, sweeps: int, min_distance: float = 0.0, backwards: bool = False
    ) -> Scan:
        """The key frame, then up to `sweeps` earlier scans moved into its frame.

        Points within `min_distance` of their own sensor in both x and y are dropped. `backwards`
        takes later scans instead, up to the first key frame that is not in this split.
        """
        index, rows = self.index, self.sweep_rows(frame_id, sweeps, backwards)
        key_from_world = np.linalg.inv(index.world_from_lidar[rows[0]])
        scans = []
        for row in rows:
            if row != rows[0]:
                self.require_sweep(row)
            scan = self.read_scan(row)
            if min_distance:
                scan = scan.select(scan.xyz[:, :2].abs().amax(1) >= min_distance)
            pose = key_from_world @ index.world_from_lidar[row]
            scan = replace(scan, origin=apply_pose(pose, torch.zeros(1, 3)).expand_as(scan.xyz))
            if row != rows[0]:
                xyz = apply_pose(pose, scan.xyz)
                lag = abs(float(index.timestamps[rows[0]] - index.timestamps[row])) * 1e-6
                scan = replace(scan, xyz=xyz, lag=scan.lag + lag)
            scans.append(scan)
        return Scan.merge(scans)

    def sweep_rows(self, frame_id: str, sweeps: int, backwards: bool = False) -> list[int]:
        """The key frame's row in the index, then its sweeps'."""
        rows = [self.index.key_frames[frame_id].row]
        chain = self.index.following if backwards else self.index.previous
        while len(rows) <= sweeps and (row := int(chain[rows[-1]])) >= 0:
            if backwards and row in self._rows_of_other_splits:
                break
            rows.append(row)
        return rows

    def require_sweep(self, row: int) -> None:
        if not self.scan_path(row).is_file():
            raise DataError(
                f"The sweep {self.scan_path(row)} is missing. Download the full blobs and "
                "not only the key frames, or set --data.sweeps 0."
            )
        count_points(self.scan_path(row), columns=5)

    def check_files(self, frame_id: str, labelled: bool) -> None:
        points = count_points(
            scan := self.scan_path(self.index.key_frames[frame_id].row), columns=5
        )
        if labelled:
            require_ids(self.label_path(frame_id), np.uint8, scan, points, _UNPACK)

    def truth(self, frame_id: str) -> Labels:
        return self.point_labels(frame_id)

    def point_labels(self, frame_id: str) -> Tensor:
        return to_classes(self.raw_labels(frame_id), NUSCENES, self.label_path(frame_id), _UNPACK)

    def raw_labels(self, frame_id: str) -> NDArray[np.uint8]:
        return self._read_ids(self.label_path(frame_id), frame_id, _UNPACK)

    def prediction_path(self, frame_id: str) -> Path:
        frame = self.index.key_frames[frame_id]
        return Path("lidarseg", frame.split, f"{frame.lidar_token}_lidarseg.bin")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Tensor)
        prediction.byte().cpu().numpy().tofile(self._new_prediction_file(folder, frame_id))
        meta = folder / self.index.key_frames[frame_id].split / "submission.json"
        if not meta.exists():
            meta.parent.mkdir(exist_ok=True)
            meta.write_text(json.dumps({"meta": SUBMISSION_META}))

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

    @cached_property
    def _rows_of_other_splits(self) -> set[int]:
        key_frames = self.index.key_frames
        return {key_frames[token].row for token in key_frames.keys() - set(self.frame_ids)}

    def label_path(self, frame_id: str) -> Path:
        token = self.index.key_frames[frame_id].lidar_token
        return self.root / "lidarseg" / self.index.version / f"{token}_lidarseg.bin"

    def scan_path(self, row: int) -> Path:
        return self.root / self.index.filenames[row].decode()

    def read_scan(self, row: int) -> Scan:
        points = read_points(self.scan_path(row), columns=5)
        reflectivity = points[:, 3] / self.sensor.max_intensity
        return Scan.from_sensor(points[:, :3].contiguous(), reflectivity, points[:, 4].long())

    def _read_ids(self, path: Path, frame_id: str, remedy: str) -> NDArray[np.uint8]:
        scan = self.scan_path(self.index.key_frames[frame_id].row)
        return read_ids(path, np.uint8, scan, count_points(scan, columns=5), remedy)
