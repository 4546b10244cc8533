"""The sensor part of the nuScenes tables, as arrays that are cached outside the root."""

import hashlib
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ringvox.datasets.nuscenes.tables import (
    SENSOR_TABLES,
    official_scenes,
    read_table,
    whole_tables,
)
from ringvox.errors import DataError, WriteError
from ringvox.geometry import pose_matrices
from ringvox.io.files import cache_folder, replacing

# The official splits of each version, and how many key frames they hold.
VERSIONS = {
    "v1.0-trainval": {"train": 28_130, "val": 6_019},
    "v1.0-mini": {"mini_train": 323, "mini_val": 81},
    "v1.0-test": {"test": 6_008},
}
UNOFFICIAL = "unofficial"  # the split of a scene that is in none of those
CAMERAS = (
    "CAM_FRONT",
    "CAM_FRONT_RIGHT",
    "CAM_BACK_RIGHT",
    "CAM_BACK",
    "CAM_BACK_LEFT",
    "CAM_FRONT_LEFT",
)
_REVISION = 2  # raise it when the arrays change, so that caches are not reused


class KeyFrame(NamedTuple):
    token: str  # the sample's
    lidar_token: str
    scan_name: str  # of its file
    scene_token: str
    scene_name: str
    split: str  # the official split that holds its scene
    row: int  # of its scan
    number: int  # among the key frames


@dataclass(frozen=True)
class NuScenesIndex:
    """F key frames in order of time; S LiDAR scans, sweeps too; and the key frames' I images."""

    version: str
    tokens: NDArray[np.bytes_]  # (F, 6): the texts of a KeyFrame
    scan_rows: NDArray[np.int64]  # (F,)
    image_rows: NDArray[np.int64]  # (F, 6) in the order of CAMERAS; -1 where there is none
    ego_from_lidar: NDArray[np.float64]  # (F, 4, 4)

    filenames: NDArray[np.bytes_]  # (S,), relative to the root
    world_from_lidar: NDArray[np.float64]  # (S, 4, 4)
    timestamps: NDArray[np.int64]  # (S,) microseconds
    previous: NDArray[np.int64]  # (S,) rows; -1 at the start of a scene
    following: NDArray[np.int64]  # (S,) rows; -1 at its end

    image_filenames: NDArray[np.bytes_]  # (I,)
    image_sizes: NDArray[np.int64]  # (I, 2) height and width
    intrinsics: NDArray[np.float64]  # (I, 3, 3); whole numbers are the centres of pixels
    world_from_camera: NDArray[np.float64]  # (I, 4, 4), at the image's own time

    @cached_property
    def key_frames(self) -> dict[str, KeyFrame]:
        """By sample token."""
        rows = zip(np.char.decode(self.tokens).tolist(), self.scan_rows.tolist(), strict=True)
        frames = (KeyFrame._make([*texts, row, n]) for n, (texts, row) in enumerate(rows))
        return {frame.token: frame for frame in frames}

    @cached_property
    def scenes(self) -> dict[str, list[KeyFrame]]:
        """By scene token, each one's key frames in order."""
        scenes = defaultdict(list)
        for frame in self.key_frames.values():
            scenes[frame.scene_token].append(frame)
        return dict(scenes)


def load_index(root: Path, version: str) -> NuScenesIndex:
    paths = [root / version / f"{name}.json" for name in SENSOR_TABLES]
    states = [path.stat() for path in paths if path.is_file()]
    # An unpacked file keeps the archive's mtime, but not its ctime.
    stamp = [
        _REVISION,
        *((state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states),
    ]
    return _load_index(root.resolve(), version, repr(stamp))


@lru_cache(maxsize=len(VERSIONS))
def _load_index(root: Path, version: str, stamp: str) -> NuScenesIndex:
    name = hashlib.sha256(os.fsencode(root / version)).hexdigest()[:16]
    path = cache_folder() / "nuscenes-index" / f"{name}.npz"
    if index := _read_cache(path, version, stamp):
        return index
    with ExitStack() as stack:
        # The tables take gigabytes to open, so ranks that start together wait for one of them.
        with suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if index := _read_cache(path, version, stamp):
            return index
        with whole_tables(root / version):
            arrays = _arrays(root / version)
        with suppress(WriteError), replacing(path) as file:  # without a cache it is only slower
            np.savez(file, stamp=stamp, **arrays)
    return NuScenesIndex(version, **arrays)


def _read_cache(path: Path, version: str, stamp: str) -> NuScenesIndex | None:
    with (
        suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(path) as file,
    ):
        if file["stamp"] == stamp:
            return NuScenesIndex(
                version, *(file[field.name] for field in fields(NuScenesIndex)[1:])
            )
    return None


def _arrays(folder: Path) -> dict[str, Any]:
    split_of = {s: split for split, names in official_scenes(folder.name).items() for s in names}
    other = "test" if folder.name == "v1.0-test" else UNOFFICIAL
    tables = {name: {r["token"]: r for r in read_table(folder, name)} for name in SENSOR_TABLES}

    def linked(records: Iterable[Any], table: str, field: str) -> list[Any]:
        return [tables[table][record[f"{table}_token"]][field] for record in records]

    sensors = tables["calibrated_sensor"]
    channels = dict(zip(sensors, linked(sensors.values(), "sensor", "channel"), strict=True))
    scans: list[Any] = []
    images: list[Any] = []
    captures: dict[str, dict[str, str]] = {token: {} for token in tables["sample"]}
    for record in tables["sample_data"].values():
        channel, key = channels[record["calibrated_sensor_token"]], record["is_key_frame"]
        if channel == "LIDAR_TOP" or (key and channel in CAMERAS):
            (scans if channel == "LIDAR_TOP" else images).append(record)
        if key:
            captures[record["sample_token"]][channel] = record["token"]
    if not scans:
        raise DataError(f"{folder} lists no LiDAR scans. Unpack the metadata again.")
    row_of = {record["token"]: row for part in (scans, images) for row, record in enumerate(part)}
    row_of[""] = -1

    def poses(records: list[Any], table: str) -> NDArray[np.float64]:
        return pose_matrices(*(linked(records, table, key) for key in ("translation", "rotation")))

    def world_from_sensor(records: list[Any]) -> NDArray[np.float64]:
        return poses(records, "ego_pose") @ poses(records, "calibrated_sensor")

    samples = sorted(tables["sample"].values(), key=lambda sample: sample["timestamp"])
    taken = [captures[sample["token"]] for sample in samples]
    key_scans = [scans[row_of[by["LIDAR_TOP"]]] for by in taken]
    names = linked(samples, "scene", "name")
    tokens = [
        (
            *(sample["token"], scan["token"], scan["filename"].rpartition("/")[2]),
            *(sample["scene_token"], scene, split_of.get(scene, other)),
        )
        for sample, scan, scene in zip(samples, key_scans, names, strict=True)
    ]
    lenses = linked(images, "calibrated_sensor", "camera_intrinsic")
    return {
        "tokens": np.char.encode(np.array(tokens, str)).reshape(-1, 6),
        "scan_rows": np.array([row_of[by["LIDAR_TOP"]] for by in taken]),
        "image_rows": np.array([[row_of[by.get(c, "")] for c in CAMERAS] for by in taken]),
        "ego_from_lidar": poses(key_scans, "calibrated_sensor"),
        "filenames": np.array([scan["filename"].encode() for scan in scans]),
        "world_from_lidar": world_from_sensor(scans),
        "timestamps": np.array([scan["timestamp"] for scan in scans]),
        "previous": np.array([row_of[scan["prev"]] for scan in scans]),
        "following": np.array([row_of[scan["next"]] for scan in scans]),
        "image_filenames": np.array([image["filename"].encode() for image in images]),
        "image_sizes": np.array([(image["height"], image["width"]) for image in images]),
        "intrinsics": np.array(lenses, np.float64).reshape(-1, 3, 3),
        "world_from_camera": world_from_sensor(images) if images else np.zeros((0, 4, 4)),
    }
