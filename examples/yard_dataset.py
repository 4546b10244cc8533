"""A whole dataset for ringvox's own tree, with both tasks. See docs/extending.md.

To build it in, copy this file to src/ringvox/datasets/yard/__init__.py, and add `yard.DATASET` to
`DATASETS`. A root has this layout, for a sensor that stands still:

    yard.txt                   marks the root
    SPLIT/NAME.bin             float32 x, y, z and reflectivity
    SPLIT/NAME.npy             (N,) point classes
    voxels/SPLIT/NAME.npy      rows of (z, y, x, class), as `ringvox densify` writes them
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.dataset import Dataset, DensifiedFrame
from ringvox.datasets.drive import Drive, DriveReader
from ringvox.datasets.label_spaces import own_classes
from ringvox.datasets.reader import DENSIFIED_MARKER, Reader
from ringvox.io.documents import map_npy
from ringvox.io.voxels import read_occupancy, write_occupancy
from ringvox.sensors import Inputs, Sensor
from ringvox.structures import Grid, Occupancy

CLASSES = ["ground", "obstacle"]
GRID = Grid(shape=(64, 64, 16), origin=(-12.8, -12.8, -3.2), voxel_size=0.4)
SPLITS = {"train": ["train"], "val": ["val"], "trainval": ["train", "val"]}  # and their folders


class YardDrive(Drive[str]):
    """The scans under a root. A scan's key is `SPLIT/NAME`, which is also its frame's id."""

    sensor = Sensor(beams=64, height=1.73, forward="x", max_intensity=1.0, elevation=(-25.0, 3.0))
    fields = "x", "y", "z", "reflectivity"

    def __init__(self, root: Path) -> None:
        self.root = root

    def scan_path(self, key: str) -> Path:
        return self.root / f"{key}.bin"

    def poses(self, keys: Sequence[str]) -> NDArray[np.float64]:
        return np.tile(np.eye(4), (len(keys), 1, 1))


class YardReader(DriveReader):
    """The base of the two benchmarks: the scans of one split."""

    sensor = YardDrive.sensor

    def __init__(self, root: str | Path, split: str, **inputs: Any) -> None:
        self.root = Path(root)
        self.drive = YardDrive(self.root)
        self.inputs = Inputs(**inputs) if inputs else None
        paths = (path for name in SPLITS[split] for path in (self.root / name).glob("*.bin"))
        frame_ids = sorted(f"{path.parent.name}/{path.stem}" for path in paths)
        super().__init__(split, frame_ids, len(frame_ids), self.root)


class YardPointsReader(YardReader):
    """The segmentation benchmark, `yard`."""

    label_space = replace(own_classes(CLASSES), benchmark="yard")

    def truth_path(self, frame_id: str) -> Path:
        return self.root / f"{frame_id}.npy"

    def truth(self, frame_id: str) -> Tensor:
        return torch.tensor(map_npy(self.truth_path(frame_id), self.remedy)).long()


class YardVoxelsReader(YardReader):
    """The occupancy benchmark, `yard-voxels`."""

    label_space = replace(own_classes(CLASSES, GRID), benchmark="yard-voxels")

    def __init__(
        self, root: str | Path, split: str, occupancy_root: str | None = None, **inputs: Any
    ) -> None:
        super().__init__(root, split, **inputs)
        self.voxels = Path(occupancy_root or self.root / "voxels")
        self.densified = (self.voxels / DENSIFIED_MARKER).is_file()

    def truth_path(self, frame_id: str) -> Path:
        return self.voxels / f"{frame_id}.npy"

    def truth(self, frame_id: str) -> Occupancy:
        return read_occupancy(self.truth_path(frame_id), self.remedy, self.label_space)


def make_occupancy(_: type[Reader], root: str, split: str) -> tuple[int, Iterator[DensifiedFrame]]:
    """Voxelise each labelled scan on its own. A moving sensor would use `superimpose` here."""
    reader = YardPointsReader(root, split)

    def write(frame_id: str, occupancy: Occupancy, folder: Path) -> None:
        write_occupancy(folder / f"{frame_id}.npy", occupancy)

    def voxelise(frame_id: str) -> DensifiedFrame:
        occupancy = Occupancy.from_points(GRID, reader.scan(frame_id).xyz, reader.truth(frame_id))
        return DensifiedFrame(occupancy, partial(write, frame_id, occupancy))

    return len(reader), map(voxelise, reader.frame_ids)


DATASET = Dataset(
    name="yard",
    readers=(YardPointsReader, YardVoxelsReader),
    splits=tuple(SPLITS),
    find=lambda root: root if (root / "yard.txt").is_file() else None,
    make_occupancy=make_occupancy,
)
