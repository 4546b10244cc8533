"""A drive's labels gathered into voxels by votes. Memory grows with the area, not with time."""

import os
from collections.abc import Mapping
from itertools import chain, count, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import ConfigError
from ringvox.geometry import Pose, moved
from ringvox.inference.outputs import OutputManifest, voxel_file
from ringvox.io.files import remove_temporaries
from ringvox.io.manifest import Facts, require_no_loss
from ringvox.scans.conventions import options_spelled
from ringvox.structures import Grid, LabelSpace
from ringvox.task_names import TaskName

_POINT_VOXEL_SIZE = 0.2  # metres, for a segmentation model; the occupancy benchmarks have the same
_COLUMN = 4  # voxels along a side of the vertical columns in which covering grids are counted
_MIN_OCCUPIED_FRACTION = 0.25  # of the grids that cover a voxel must call it occupied
_USABLE_RANGE = 0.45  # the sensor stays within this fraction of a map's range from its centre

# A vote is an int64 key. From the highest bits down it has the voxel's x, y and z, and the class.
_BITS = np.array([20, 20, 15])
_SHIFTS = np.array([43, 23, 8])
_CLASS_BITS = 8
_CLASSES = 2**_CLASS_BITS

_MIN_PENDING_KEYS = 2**19  # are gathered before they are merged
_MAX_PENDING_SCANS = 1000


class Voxels(NamedTuple):
    """The M occupied voxels of a map."""

    centres: NDArray[np.float64]  # (M, 3) metres, in the map's frame
    labels: NDArray[np.uint8]  # (M,) the class with the most votes
    confidence: NDArray[np.float32]  # (M,) that class's fraction of the votes


class DriveMap:
    """A drive's map: of an occupancy model's voxels, or else of the labelled points.

    Where the drive's poses break, or it leaves the range of a `VoxelMap`, a new part begins.
    """

    def __init__(self, label_spaces: Mapping[TaskName, LabelSpace]) -> None:
        self.label_space = label_spaces.get("occ") or label_spaces["seg"]
        grid = self.label_space.grid
        self.voxel_size = grid.voxel_size if grid else _POINT_VOXEL_SIZE
        self._parts: dict[int, list[VoxelMap]] = {}  # by the number of the drive's part

    @property
    def parts(self) -> list["VoxelMap"]:
        """The map's parts in order. Parts of a single scan are left out, unless all are such."""
        parts = [part for own in self._parts.values() for part in own]
        return [part for part in parts if part.scans > 1] or parts[-1:]

    @property
    def scans(self) -> int:
        """The number of scans in the map's parts."""
        return sum(part.scans for part in self.parts)

    def part(self, number: int, position: NDArray[np.float64]) -> "VoxelMap":
        """Return the part for a scan at this (3,) position, in part `number` of the drive."""
        strays = [n for n, own in self._parts.items() if own[0].scans == 1 and n != number]
        for stray in strays[1:]:  # scans that fitted nowhere would otherwise pile up
            del self._parts[stray]
        own = self._parts.setdefault(number, [])
        if not own or not own[-1].reaches(position):
            own.append(VoxelMap(self.voxel_size, position))
        return own[-1]

    def save(self, path: str | Path, overwrite: bool = False) -> list[Path]:
        """Write the map as .ply or .pcd, and return the files: later parts are `NAME.2.ply` etc."""
        with options_spelled("`{}=True`"):
            output = MapOutput(Path(path).expanduser())
            output.claim({}, overwrite)
            return output.write(self)


class MapOutput:
    """Writes a map's parts to `path` and to numbered files beside it. Call `claim`, then `write`.

    Attributes:
        earlier: The unedited files of an earlier map there, which the new map replaces.
    """

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".ply", ".pcd"):
            raise ConfigError(f"The map is {path}. Give a name that ends in .ply or .pcd.")
        folder = next(each for each in path.absolute().parents if each.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ConfigError(f"{path} cannot be written in {folder}. Choose another place.")
        self.path = path
        self._manifest = OutputManifest(path.parent, path.name)
        self.claim({}, overwrite=True)  # raises if the file is the user's

    def claim(self, job: Facts, overwrite: bool) -> None:
        """Raise unless the map of this `job` may replace what is at the path."""
        manifest = self._manifest
        self._job = job
        self._earlier_facts = manifest.claim(self.path, job, overwrite)
        self.earlier = [path for path, _ in manifest.files() if manifest.facts_of(path)]

    def write(self, drive_map: DriveMap, failed: int = 0, **facts: Any) -> list[Path]:
        """Write a file for each part of the map, and return their paths.

        A new part starts where the poses break. `failed` is the number of unreadable scans.
        """
        require_no_loss(self.path, self._earlier_facts, drive_map.scans, failed)
        numbered = (self.path.with_stem(f"{self.path.stem}.{number}") for number in count(2))
        free = (path for path in numbered if path in self.earlier or not path.exists())
        written = []
        with self._manifest as manifest:
            for part, path in zip(drive_map.parts, chain([self.path], free), strict=False):
                content = voxel_file(path, drive_map.label_space, part.voxel_size, *part.voxels())
                remove_temporaries(path.parent, [path.name])
                manifest.stage(path, content, self._job)
                written.append(path)
            stale = set(self.earlier).difference(written) if written else ()
            manifest.commit(stale, scans=drive_map.scans, failed=failed, **facts)
        return written


class VoxelMap:
    """One part of a map: the votes for each voxel's class, around the (3,) position `centre`."""

    def __init__(self, voxel_size: float, centre: NDArray[np.float64]) -> None:
        self.voxel_size = voxel_size
        self.scans = 0
        self._lowest = (centre // (voxel_size * _COLUMN)).astype(int) * _COLUMN - 2 ** (_BITS - 1)
        self._votes = _KeyCounter()
        self._coverage = _KeyCounter()  # how many predicted grids cover each column
        self._up = 2  # the vertical axis; the map has the sensor's axes, so it need not be z

    def reaches(self, position: NDArray[np.float64]) -> bool:
        """Whether a scan taken at this (3,) position lies well within the range of the keys."""
        fraction = (position / self.voxel_size - self._lowest) / 2**_BITS
        return bool((abs(fraction - 0.5) < _USABLE_RANGE).all())

    def add(self, xyz: NDArray[np.float64], labels: NDArray) -> None:
        """Add one scan's votes: (N, 3) points or voxel centres in metres, with (N,) classes."""
        keys = labels.astype(np.int64)
        inside = np.ones(len(xyz), bool)
        for axis in range(3):
            index = np.floor(xyz[:, axis] / self.voxel_size).astype(np.int64) - self._lowest[axis]
            inside &= index >> _BITS[axis] == 0
            keys |= index << _SHIFTS[axis]
        self._votes.add(keys[inside])
        self.scans += 1

    def cover(self, grid: Grid, map_from_grid: Pose) -> None:
        """Count the columns that a predicted grid covers, since its empty voxels vote for free."""
        side = self.voxel_size * _COLUMN
        far = np.array(grid.far_corner)
        corners = moved(map_from_grid, np.array([*product(*zip(grid.origin, far, strict=True))]))
        if self.scans <= 1:
            self._up = int(np.abs(map_from_grid[:3, 2]).argmax())
        low, high = corners.min(0) // side, corners.max(0) // side + 1
        low[self._up] = corners.mean(0)[self._up] // side  # one layer, through the grid's middle
        high[self._up] = low[self._up] + 1
        cells = np.indices((high - low).astype(int)).reshape(3, -1).T + low.astype(int)
        xy = moved(np.linalg.inv(map_from_grid), (cells + 0.5) * side)[:, :2]
        covered = cells[((xy >= grid.origin[:2]) & (xy < far[:2])).all(1)]
        self._coverage.add(self._column_keys(covered * _COLUMN - self._lowest))

    def voxels(self) -> Voxels:
        """Count the votes so far, and return the occupied voxels with their majority classes."""
        keys, votes = self._votes.totals()
        starts = np.flatnonzero(np.diff(keys >> _CLASS_BITS, prepend=-1))  # of each voxel's keys
        indices = (keys[starts, None] >> _SHIFTS) % 2**_BITS
        occupied_votes = np.add.reduceat(votes, starts)
        # The count and the class share one number, so that a tie goes to the lowest class.
        best = np.maximum.reduceat(votes * _CLASSES + (_CLASSES - 1) - keys % _CLASSES, starts)
        labels = (_CLASSES - 1 - best % _CLASSES).astype(np.uint8)

        all_votes = occupied_votes
        columns, grid_counts = self._coverage.totals()
        if len(columns):
            own = self._column_keys(indices)
            place = np.searchsorted(columns, own).clip(max=len(columns) - 1)
            all_votes = np.maximum(occupied_votes, grid_counts[place] * (columns[place] == own))
        kept = occupied_votes >= _MIN_OCCUPIED_FRACTION * all_votes
        confidence = (best // _CLASSES / all_votes).astype(np.float32)
        centres = (indices[kept] + self._lowest + 0.5) * self.voxel_size
        return Voxels(centres, labels[kept], confidence[kept])

    def _column_keys(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the key of the vertical column that holds each of (M, 3) voxel indices."""
        return (indices // _COLUMN << _SHIFTS) @ (np.arange(3) != self._up)


class _KeyCounter:
    """Counts int64 keys. New keys are merged in batches, so that each is seldom sorted."""

    def __init__(self) -> None:
        self._batches = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]  # keys, and their counts

    def add(self, keys: NDArray[np.int64]) -> None:
        self._batches.append(np.unique(keys, return_counts=True))
        merged, *pending = (len(keys) for keys, _ in self._batches)
        if sum(pending) > max(merged // 2, _MIN_PENDING_KEYS) or len(pending) > _MAX_PENDING_SCANS:
            self.totals()

    def totals(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Merge the batches, and return the distinct keys in order with their counts."""
        keys, counts = map(np.concatenate, zip(*self._batches, strict=True))
        order = keys.argsort(kind="stable")
        keys = keys[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._batches = [(keys[starts], np.add.reduceat(counts[order], starts))]
        return self._batches[0]
