"""The LiDAR part of the nuScenes tables, read through the devkit and kept as arrays."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.geometry import pose_matrices

# The official splits of each version, and how many key frames they hold.
VERSIONS = {
    "v1.0-trainval": {"train": 28_130, "val": 6_019},
    "v1.0-mini": {"mini_train": 323, "mini_val": 81},
    "v1.0-test": {"test": 6_008},
}
_TABLES = ["sensor", "calibrated_sensor", "ego_pose", "scene", "sample", "sample_data"]


@dataclass(frozen=True)
class KeyFrame:
    lidar_token: str
    scene_token: str
    split: str  # the official split that holds its scene
    row: int  # in the index's arrays


@dataclass(frozen=True)
class NuScenesIndex:
    """The key frames by sample token, and a row for each of the S LiDAR scans, sweeps too."""

    version: str
    key_frames: dict[str, KeyFrame]
    filenames: NDArray[np.bytes_]  # (S,), relative to the root
    world_from_lidar: NDArray[np.float64]  # (S, 4, 4)
    timestamps: NDArray[np.int64]  # (S,) microseconds
    previous: NDArray[np.int64]  # (S,) rows; -1 at the start of a scene
    following: NDArray[np.int64]  # (S,) rows; -1 at its end


@cache
def load_index(root: Path, version: str) -> NuScenesIndex:
    try:
        return _build_index(_open_tables(root, version), version)
    except KeyError as error:
        raise DataError(
            f"The tables in {root / version} refer to {error}, which they lack. "
            "Unpack the metadata download again."
        ) from None


def _open_tables(root: Path, version: str) -> Any:
    from nuscenes import NuScenes

    class SensorTables(NuScenes):
        """The devkit's database without its maps and boxes, which are slow and may be absent."""

        def __init__(self) -> None:
            self.dataroot, self.version, self.table_names = str(root), version, _TABLES
            self.sample_annotation: list = []
            self.log: list = []
            self.map: list = [{"log_tokens": []}]
            for name in _TABLES:
                try:
                    setattr(self, name, self.__load_table__(name))
                except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
                    raise DataError(
                        f"{root / version / name}.json is missing or damaged. "
                        "Unpack the metadata download again."
                    ) from None
            self.__make_reverse_index__(verbose=False)

    return SensorTables()


def _build_index(tables: Any, version: str) -> NuScenesIndex:
    from nuscenes.utils.splits import create_splits_scenes

    scans = [record for record in tables.sample_data if record["channel"] == "LIDAR_TOP"]
    if not scans:
        raise DataError(f"{tables.table_root} lists no LiDAR scans. Unpack the metadata again.")
    row_of = {record["token"]: row for row, record in enumerate(scans)}

    def poses(table: str) -> NDArray[np.float64]:
        records = [tables.get(table, scan[f"{table}_token"]) for scan in scans]
        return pose_matrices([r["translation"] for r in records], [r["rotation"] for r in records])

    scenes = create_splits_scenes()
    split_of = {scene: split for split in VERSIONS[version] for scene in scenes[split]}
    key_frames = {}
    for sample in sorted(tables.sample, key=lambda sample: sample["timestamp"]):
        token, scene = sample["data"]["LIDAR_TOP"], tables.get("scene", sample["scene_token"])
        split = split_of.get(scene["name"], "unofficial")
        key_frames[sample["token"]] = KeyFrame(token, scene["token"], split, row_of[token])

    return NuScenesIndex(
        version,
        key_frames,
        np.array([scan["filename"].encode() for scan in scans]),
        poses("ego_pose") @ poses("calibrated_sensor"),
        np.array([scan["timestamp"] for scan in scans]),
        np.array([row_of[scan["prev"]] if scan["prev"] else -1 for scan in scans]),
        np.array([row_of[scan["next"]] if scan["next"] else -1 for scan in scans]),
    )
