"""nuScenes' scans, sweeps, poses and images. A scan's key is its row in the index."""

import os
from collections.abc import Container, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.drive import Drive, usual_interval
from ringvox.datasets.nuscenes.index import CAMERAS, VERSIONS, KeyFrame, load_index
from ringvox.datasets.reader import find_level
from ringvox.errors import DataError
from ringvox.geometry import TO_PIXEL_CORNERS
from ringvox.io.images import read_image
from ringvox.scans.plausibility import FEW
from ringvox.scans.rings import recover_rings
from ringvox.sensors import Inputs, Sensor
from ringvox.structures import Cameras, Scan


def find_tables(root: Path) -> Path | None:
    """The folder that holds the v1.0-* tables: `root`, or the level above or below it."""
    above = (
        [root.parent] if root.name in (*VERSIONS, "samples", "sweeps", "lidarseg", "maps") else []
    )
    return find_level(root, [root, root / "nuscenes", *above], versions_in)


def versions_in(root: Path) -> list[str]:
    return [version for version in VERSIONS if any((root / version).glob("[!.]*.json"))]


def _files_in(folder: Path) -> set[str]:
    """One listing costs less than asking for each file."""
    if not folder.is_dir():
        return set()
    with os.scandir(folder) as entries:
        return {entry.name for entry in entries if entry.is_file()}


class NuScenesDrive(Drive[int]):
    sensor = Sensor(32, height=1.84, forward="y", max_intensity=255.0, elevation=(-30.0, 10.0))
    fields = "x", "y", "z", "intensity", "ring"

    def __init__(self, root: Path, version: str) -> None:
        self.root, self.index = root, load_index(root, version)

    def scan_path(self, key: int) -> Path:
        return self.root / self.index.filenames[key].decode()

    def on_disk(self, splits: Container[str]) -> list[str]:
        """Sample tokens. The tables list every scene, even if few of the archives are unpacked."""
        frames, listing = self.index.key_frames.items(), cache(_files_in)
        paths = {token: self.scan_path(f.row) for token, f in frames if f.split in splits}
        return [token for token, path in paths.items() if path.name in listing(path.parent)]

    def rings(self, points: Tensor) -> tuple[Tensor, str | None]:
        """Some converters put zeros or times in that column."""
        rings = points[:, 4].byte()
        if len(rings) < FEW or ((rings == points[:, 4]).all() and (rings != rings[0]).any()):
            return rings.long(), None
        return recover_rings(points[:, :3], self.sensor.beams)

    def poses(self, keys: Sequence[int]) -> NDArray[np.float64]:
        return self.index.world_from_lidar[list(keys)]

    @cached_property
    def period(self) -> float | None:
        stamps, previous = self.index.timestamps, self.index.previous
        return usual_interval((stamps - stamps[previous])[previous >= 0] * 1e-6)

    def sweep_rows(self, row: int, sweeps: int, until: Container[int] | None = None) -> list[int]:
        """`row`, then up to `sweeps` earlier ones; or later ones, `until` one of those rows."""
        rows, chain = [row], self.index.previous if until is None else self.index.following
        while len(rows) <= sweeps and (row := int(chain[row])) >= 0 and row not in (until or ()):
            self.require_sweep(row)
            rows.append(row)
        return rows

    def require_sweep(self, row: int) -> None:
        self.count_points(
            row,
            "It is a sweep. Download the full blobs and not only the key frames, or set "
            "--data.sweeps 0.",
        )

    def with_sweeps(
        self, row: int, inputs: Inputs, whole: bool, until: Container[int] | None = None
    ) -> Scan:
        rows, stamps = self.sweep_rows(row, inputs.sweeps, until), self.index.timestamps
        lags = abs(stamps[row] - stamps[rows]) * 1e-6
        return self.merge(rows, lags.tolist(), inputs.min_distance, whole)

    def images(self, frame: KeyFrame, cameras: Sequence[str]) -> dict[int, Path]:
        """The key frame's files, by their rows in the index."""
        index, names = self.index, [name for name in CAMERAS if name in cameras]
        rows = index.image_rows[frame.number, [CAMERAS.index(name) for name in names]]
        if (rows < 0).any():
            raise DataError(
                f"The tables in {self.root / index.version} list no image by "
                f"{names[rows.argmin()]} for the scan {frame.lidar_token}. "
                "Leave that camera out of --data.cameras."
            )
        return {row: self.root / index.image_filenames[row].decode() for row in rows}

    def cameras(self, frame: KeyFrame, inputs: Inputs, from_lidar: NDArray[np.float64]) -> Cameras:
        """Placed in the frame that the (4, 4) pose `from_lidar` leads to."""
        index, paths = self.index, self.images(frame, inputs.cameras)
        rows, read = list(paths), partial(read_image, size=inputs.image_size)
        each = map(read, paths.values(), index.image_sizes[rows])
        images, resized_from_file = map(np.stack, zip(*each, strict=True))
        intrinsics = resized_from_file @ TO_PIXEL_CORNERS @ index.intrinsics[rows]
        poses = np.linalg.inv(index.world_from_lidar[frame.row]) @ index.world_from_camera[rows]
        return Cameras(
            torch.from_numpy(np.zeros_like(images) if inputs.blank_images else images),
            torch.from_numpy(intrinsics).float(),
            torch.from_numpy(from_lidar[:3] @ poses).float(),
        )
