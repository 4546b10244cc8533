"""nuScenes' scans, sweeps, poses and images, and the cached index of the tables that list them."""

import hashlib
import os
import zipfile
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.drive import Drive, usual_interval
from ringvox.datasets.reader import find_folder
from ringvox.errors import DataError, WriteError
from ringvox.geometry import TO_PIXEL_CORNERS, pose_matrices
from ringvox.io.documents import read_json
from ringvox.io.files import cache_folder, replacing
from ringvox.io.images import read_image
from ringvox.scans.plausibility import MIN_POINTS_TO_JUDGE
from ringvox.scans.rings import recover_rings
from ringvox.sensors import Inputs, Sensor
from ringvox.structures import Cameras

# The official splits of each version, and how many key frames they hold.
VERSIONS = {
    "v1.0-trainval": {"train": 28_130, "val": 6_019},
    "v1.0-mini": {"mini_train": 323, "mini_val": 81},
    "v1.0-test": {"test": 6_008},
}
UNOFFICIAL = "unofficial"  # the split of a scene that is in no official one
MINI_SCENES = {
    "mini_train": [f"scene-{n:04d}" for n in (61, 553, 655, 757, 796, 1077, 1094, 1100)],
    "mini_val": ["scene-0103", "scene-0916"],
}
CAMERAS = (
    "CAM_FRONT",
    "CAM_FRONT_RIGHT",
    "CAM_BACK_RIGHT",
    "CAM_BACK",
    "CAM_BACK_LEFT",
    "CAM_FRONT_LEFT",
)
_SENSOR_TABLES = ["sensor", "calibrated_sensor", "ego_pose", "scene", "sample", "sample_data"]
_INDEX_REVISION = 2  # raise it when the index's arrays change, so that caches are not reused
_SECONDS_A_TICK = 1e-6  # the tables' timestamps are in microseconds
_UNPACK_TABLES = "Unpack the metadata download again."
_UNPACK_SWEEPS = (
    "It is a sweep. Download the full blobs and not only the key frames, or set --data.sweeps 0."
)


class KeyFrame(NamedTuple):
    """An annotated LiDAR scan, which nuScenes calls a sample."""

    token: str  # the sample's
    lidar_token: str  # its LiDAR sample_data record's
    scan_name: str  # the name of its scan's file
    scene_token: str
    scene_name: str
    split: str  # the official split that holds its scene
    row: int  # its scan's index among all scans
    number: int  # its index among the key frames


@dataclass(frozen=True)
class NuScenesIndex:
    """The sensor tables of one version, as arrays.

    There are F key frames in order of time, S LiDAR scans with sweeps, and I key-frame images.
    """

    version: str
    tokens: NDArray[np.bytes_]  # (F, 6): the text fields of a KeyFrame
    scan_rows: NDArray[np.int64]  # (F,)
    image_rows: NDArray[np.int64]  # (F, 6) in the order of CAMERAS; -1 where there is none
    ego_from_lidar: NDArray[np.float64]  # (F, 4, 4)

    filenames: NDArray[np.bytes_]  # (S,), relative to the root
    world_from_lidar: NDArray[np.float64]  # (S, 4, 4)
    timestamps: NDArray[np.int64]  # (S,) microseconds
    previous: NDArray[np.int64]  # (S,) rows; -1 at the start of a scene
    following: NDArray[np.int64]  # (S,) rows; -1 at the end of a scene

    image_filenames: NDArray[np.bytes_]  # (I,)
    image_sizes: NDArray[np.int64]  # (I, 2) height and width
    intrinsics: NDArray[np.float64]  # (I, 3, 3); whole numbers are the centres of pixels
    world_from_camera: NDArray[np.float64]  # (I, 4, 4), at the image's own time

    @cached_property
    def key_frames(self) -> dict[str, KeyFrame]:
        """All key frames, by sample token."""
        rows = zip(np.char.decode(self.tokens).tolist(), self.scan_rows.tolist(), strict=True)
        frames = (KeyFrame._make([*texts, row, n]) for n, (texts, row) in enumerate(rows))
        return {frame.token: frame for frame in frames}

    @cached_property
    def scenes(self) -> dict[str, list[KeyFrame]]:
        """Each scene's key frames in order of time, by scene token."""
        scenes = defaultdict(list)
        for frame in self.key_frames.values():
            scenes[frame.scene_token].append(frame)
        return dict(scenes)


class NuScenesDrive(Drive[int]):
    """The scans and images of one version of nuScenes. A scan's key is its row in the index."""

    sensor = Sensor(32, height=1.84, forward="y", max_intensity=255.0, elevation=(-30.0, 10.0))
    fields = "x", "y", "z", "intensity", "ring"

    def __init__(self, root: Path, version: str) -> None:
        self.root = root
        self.index = load_index(root, version)

    def scan_path(self, key: int) -> Path:
        return self.root / self.index.filenames[key].decode()

    def image_path(self, row: int) -> Path:
        return self.root / self.index.image_filenames[row].decode()

    def on_disk(self, splits: Container[str]) -> list[str]:
        """List the sample tokens of these splits whose scans are on disk; the tables list all."""
        names_in = cache(_file_names)  # one listing costs less than asking for each file
        frames = self.index.key_frames.values()
        paths = {each.token: self.scan_path(each.row) for each in frames if each.split in splits}
        return [token for token, path in paths.items() if path.name in names_in(path.parent)]

    def rings(self, points: Tensor) -> tuple[Tensor, str | None]:
        """Take the rings from their column, unless a converter has put zeros or times there."""
        rings = points[:, 4].byte()
        if len(rings) < MIN_POINTS_TO_JUDGE or (
            (rings == points[:, 4]).all() and (rings != rings[0]).any()
        ):
            return rings.long(), None
        return recover_rings(points[:, :3], self.sensor.beams)

    def poses(self, keys: Sequence[int]) -> NDArray[np.float64]:
        return self.index.world_from_lidar[list(keys)]

    def sweep_keys(
        self, key: int, sweeps: int, later_until: Container[int] | None = None
    ) -> list[int]:
        """Return `key`, then up to `sweeps` earlier scans, whose files must exist.

        If `later_until` is given, they are later scans instead, and stop before any of its keys.
        """
        neighbour = self.index.previous if later_until is None else self.index.following
        keys = [key]
        while len(keys) <= sweeps:
            row = int(neighbour[keys[-1]])
            if row < 0 or row in (later_until or ()):
                break
            self.require_sweep(row)
            keys.append(row)
        return keys

    def require_sweep(self, key: int) -> None:
        """Raise if a sweep's file is missing or truncated."""
        self.count_points(key, _UNPACK_SWEEPS)

    def sweep_lags(self, keys: Sequence[int]) -> NDArray[np.float64]:
        stamps = self.index.timestamps[list(keys)]
        return abs(stamps[0] - stamps) * _SECONDS_A_TICK

    def sweep_period(self, key: int) -> float | None:
        return self._period

    @cached_property
    def _period(self) -> float | None:
        stamps, previous = self.index.timestamps, self.index.previous
        return usual_interval((stamps - stamps[previous])[previous >= 0] * _SECONDS_A_TICK)

    def image_rows(self, frame: KeyFrame, cameras: Sequence[str]) -> list[int]:
        """Return the index rows of a key frame's images by these cameras, in `CAMERAS` order."""
        names = [name for name in CAMERAS if name in cameras]
        rows = self.index.image_rows[frame.number, [CAMERAS.index(name) for name in names]]
        if (rows < 0).any():
            raise DataError(
                f"The tables in {self.root / self.index.version} list no image by "
                f"{names[rows.argmin()]} for the scan {frame.lidar_token}. "
                "Leave that camera out of --data.cameras."
            )
        return rows.tolist()

    def cameras(self, frame: KeyFrame, inputs: Inputs, grid_from_lidar: NDArray) -> Cameras:
        """Read a key frame's images, with the cameras' poses in the frame of the grid."""
        index = self.index
        rows = self.image_rows(frame, inputs.cameras)
        read = [
            read_image(self.image_path(n), index.image_sizes[n], inputs.image_size) for n in rows
        ]
        images, resized_from_file = map(np.stack, zip(*read, strict=True))
        intrinsics = resized_from_file @ TO_PIXEL_CORNERS @ index.intrinsics[rows]
        lidar_from_world = np.linalg.inv(index.world_from_lidar[frame.row])
        lidar_from_camera = lidar_from_world @ index.world_from_camera[rows]
        return Cameras(
            torch.from_numpy(np.zeros_like(images) if inputs.blank_images else images),
            torch.from_numpy(intrinsics).float(),
            torch.from_numpy(grid_from_lidar[:3] @ lidar_from_camera).float(),
        )


def find_tables(root: Path) -> Path | None:
    """Find the folder that holds the v1.0-* tables: `root`, or the level above or below it."""
    usual = [root, root / "nuscenes"]
    if root.name in (*VERSIONS, "samples", "sweeps", "lidarseg", "maps"):
        usual.append(root.parent)
    return find_folder(root, usual, versions_in)


def versions_in(root: Path) -> list[str]:
    """List the versions of which `root` has any tables."""
    return [version for version in VERSIONS if any((root / version).glob("[!.]*.json"))]


def _file_names(folder: Path) -> set[str]:
    if not folder.is_dir():
        return set()
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries if entry.is_file()}


def read_table(folder: Path, name: str) -> list[dict[str, Any]]:
    """Read the records of one table, such as `sample_data`, from a version's folder."""
    path = folder / f"{name}.json"
    try:
        return read_json(path)
    except (FileNotFoundError, ValueError):
        raise DataError(f"{path} is missing or damaged. {_UNPACK_TABLES}") from None


@contextmanager
def blaming_tables(folder: Path) -> Iterator[None]:
    """Report a `KeyError` in the block as a token or field that the tables in `folder` lack."""
    try:
        yield
    except KeyError as error:
        raise DataError(
            f"The tables in {folder} refer to {error}, which they lack. {_UNPACK_TABLES}"
        ) from None


def official_scenes(version: str) -> dict[str, list[str]]:
    """Return the scene names of a version's splits. The test version is one split, and has none."""
    if version == "v1.0-mini":
        return MINI_SCENES
    if version != "v1.0-trainval":
        return {}
    try:
        from nuscenes.utils.splits import train, val
    except ImportError:
        raise DataError(
            "The train and val splits are listed in nuscenes-devkit, whose pin on numpy keeps pip "
            "from installing it on Python 3.13. It runs there all the same: "
            "pip install --no-deps nuscenes-devkit"
        ) from None
    return {"train": train, "val": val}


def load_index(root: Path, version: str) -> NuScenesIndex:
    """Return a version's index from the user's cache, and build it if the tables have changed."""
    paths = [root / version / f"{name}.json" for name in _SENSOR_TABLES]
    states = [path.stat() for path in paths if path.is_file()]
    # An unpacked file keeps the archive's mtime, but not its ctime.
    stamps = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]
    return _load_index(root.resolve(), version, repr([_INDEX_REVISION, *stamps]))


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
        with blaming_tables(root / version):
            arrays = _index_arrays(root / version)
        with suppress(WriteError), replacing(path) as file:  # without a cache it is only slower
            np.savez(file, stamp=stamp, **arrays)
    return NuScenesIndex(version, **arrays)


def _read_cache(path: Path, version: str, stamp: str) -> NuScenesIndex | None:
    """Read a cached index, unless it is missing, damaged, or has another `stamp`."""
    unreadable = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
    with suppress(*unreadable), np.load(path) as file:
        if file["stamp"] == stamp:
            arrays = (file[field.name] for field in fields(NuScenesIndex)[1:])
            return NuScenesIndex(version, *arrays)
    return None


def _index_arrays(folder: Path) -> dict[str, Any]:
    """Build the arrays of a `NuScenesIndex` from the tables in a version's folder."""
    scenes = official_scenes(folder.name)
    split_of = {scene: split for split, names in scenes.items() for scene in names}
    other_split = "test" if folder.name == "v1.0-test" else UNOFFICIAL
    tables = {name: {r["token"]: r for r in read_table(folder, name)} for name in _SENSOR_TABLES}

    def linked(records: Iterable[Any], table: str, field: str) -> list[Any]:
        """Look up a field of the record in `table` to which each of the `records` refers."""
        return [tables[table][record[f"{table}_token"]][field] for record in records]

    def poses(records: list[Any], table: str) -> NDArray[np.float64]:
        return pose_matrices(*(linked(records, table, key) for key in ("translation", "rotation")))

    def world_from_sensor(records: list[Any]) -> NDArray[np.float64]:
        return poses(records, "ego_pose") @ poses(records, "calibrated_sensor")

    sensors = tables["calibrated_sensor"]
    channels = dict(zip(sensors, linked(sensors.values(), "sensor", "channel"), strict=True))
    scans: list[Any] = []
    images: list[Any] = []
    # For each sample, the token of its sample_data record on each channel.
    data_tokens: dict[str, dict[str, str]] = {token: {} for token in tables["sample"]}
    for record in tables["sample_data"].values():
        channel = channels[record["calibrated_sensor_token"]]
        if channel == "LIDAR_TOP":
            scans.append(record)
        if record["is_key_frame"]:
            data_tokens[record["sample_token"]][channel] = record["token"]
            if channel in CAMERAS:
                images.append(record)
    if not scans:
        raise DataError(f"{folder} lists no LiDAR scans. Unpack the metadata again.")
    row_of = {record["token"]: row for part in (scans, images) for row, record in enumerate(part)}
    row_of[""] = -1

    samples = sorted(tables["sample"].values(), key=lambda sample: sample["timestamp"])
    texts, scan_rows, image_rows = [], [], []
    for sample, scene in zip(samples, linked(samples, "scene", "name"), strict=True):
        by_channel = data_tokens[sample["token"]]
        scan_rows.append(row_of[by_channel["LIDAR_TOP"]])
        image_rows.append([row_of[by_channel.get(camera, "")] for camera in CAMERAS])
        scan = scans[scan_rows[-1]]
        scan_name = scan["filename"].rpartition("/")[2]
        split = split_of.get(scene, other_split)
        texts.append(
            (sample["token"], scan["token"], scan_name, sample["scene_token"], scene, split)
        )
    intrinsics = linked(images, "calibrated_sensor", "camera_intrinsic")
    return {
        "tokens": np.char.encode(np.array(texts, str)).reshape(-1, 6),
        "scan_rows": np.array(scan_rows),
        "image_rows": np.array(image_rows),
        "ego_from_lidar": poses([scans[row] for row in scan_rows], "calibrated_sensor"),
        "filenames": np.array([scan["filename"].encode() for scan in scans]),
        "world_from_lidar": world_from_sensor(scans),
        "timestamps": np.array([scan["timestamp"] for scan in scans]),
        "previous": np.array([row_of[scan["prev"]] for scan in scans]),
        "following": np.array([row_of[scan["next"]] for scan in scans]),
        "image_filenames": np.array([image["filename"].encode() for image in images]),
        "image_sizes": np.array([(image["height"], image["width"]) for image in images]),
        "intrinsics": np.array(intrinsics, np.float64).reshape(-1, 3, 3),
        "world_from_camera": world_from_sensor(images) if images else np.zeros((0, 4, 4)),
    }
