"""A drive's labels gathered into voxels, by votes. It grows with the area, and not with time."""

import os
from collections.abc import Mapping
from itertools import chain, count, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import ConfigError
from ringvox.geometry import Pose, moved
from ringvox.inference.sidecars import voxel_file
from ringvox.io.files import remove_drafts
from ringvox.io.manifest import Facts, Manifest, require_no_loss
from ringvox.scans.conventions import options_spelled
from ringvox.structures import Grid, LabelSpace, TaskName

_POINTS_VOXEL = 0.2  # metres, as the occupancy benchmarks have
_BITS = np.array([20, 20, 15])  # of a key, for x, y and z; the lowest 8 are the class
_SHIFTS = np.array([43, 23, 8])
_COLUMN = 4  # voxels along a side of the squares for which grids are counted
_LEAST_SHARE = 0.25  # of the grids that cover a voxel, for it to be occupied
_LEAST_PENDING = 2**19  # keys


class Voxels(NamedTuple):
    centres: NDArray[np.float64]  # (M, 3) metres, in the map's frame
    labels: NDArray[np.uint8]
    confidence: NDArray[np.float32]  # the winning class's share of the votes


class DriveMap:
    """Of an occupancy model's voxels, or else of the points. Where the drive's poses break, a new
    one of its `parts` begins."""

    def __init__(self, label_spaces: Mapping[TaskName, LabelSpace]) -> None:
        self.label_space = space = label_spaces.get("occ") or label_spaces["seg"]
        self.voxel_size = space.grid.voxel_size if space.grid else _POINTS_VOXEL
        self._parts: dict[int, list[VoxelMap]] = {}  # by the drive's own

    @property
    def parts(self) -> list["VoxelMap"]:
        """Without those of a scan that fitted nowhere."""
        parts = [part for own in self._parts.values() for part in own]
        return [part for part in parts if part.scans > 1] or parts[-1:]

    @property
    def scans(self) -> int:
        return sum(part.scans for part in self.parts)

    def part(self, number: int, position: NDArray[np.float64]) -> "VoxelMap":
        """That of a scan in this part of the drive."""
        for stray in [n for n, own in self._parts.items() if own[0].scans == 1 and n != number][1:]:
            del self._parts[stray]
        own = self._parts.setdefault(number, [])
        if not own or not own[-1].reaches(position):
            own.append(VoxelMap(self.voxel_size, position))
        return own[-1]

    def save(self, path: str | Path, overwrite: bool = False) -> list[Path]:
        """As .ply or .pcd, with `NAME.2.ply` and so on for the later parts. Returns the files."""
        with options_spelled("`{}=True`"):
            return MapFiles(Path(path).expanduser(), {}, overwrite).write(self)


class MapFiles:
    """The place of a map that a `job` makes. `earlier` has the files that it will replace."""

    def __init__(self, path: Path, job: Facts, overwrite: bool) -> None:
        if path.suffix.lower() not in (".ply", ".pcd"):
            raise ConfigError(f"The map is {path}. Give a name that ends in .ply or .pcd.")
        folder = next(each for each in path.absolute().parents if each.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ConfigError(f"{path} cannot be written in {folder}. Choose another place.")
        self.path, self._job, self._manifest = path, job, Manifest(path.parent, path.name)
        self._facts = self._manifest.claim(path, job, overwrite)
        self.earlier = [each for each, _ in self._manifest.files() if self._manifest.facts_of(each)]

    def write(self, gathered: DriveMap, failed: int = 0, **facts: Any) -> list[Path]:
        path, written = self.path, []
        require_no_loss(path, self._facts, gathered.scans, failed)
        later = (path.with_stem(f"{path.stem}.{number}") for number in count(2))
        paths = chain([path], (each for each in later if each in self.earlier or not each.exists()))
        with self._manifest as manifest:
            for part, own in zip(gathered.parts, paths, strict=False):
                content = voxel_file(own, gathered.label_space, part.voxel_size, *part.voxels())
                remove_drafts(own.parent, [own.name])
                manifest.stage(own, content, self._job)
                written.append(own)
            stale = set(self.earlier).difference(written) if written else ()
            manifest.commit(stale, scans=gathered.scans, failed=failed, **facts)
        return written


class VoxelMap:
    """Around the (3,) position `centre`."""

    def __init__(self, voxel_size: float, centre: NDArray[np.float64]) -> None:
        self.voxel_size, self.scans = voxel_size, 0
        self._lowest = (centre // (voxel_size * _COLUMN)).astype(int) * _COLUMN - 2 ** (_BITS - 1)
        self._votes, self._grids = _Tally(), _Tally()
        self._up = 2  # which of its axes, since it has those of the sensor

    def reaches(self, position: NDArray[np.float64]) -> bool:
        share = (position / self.voxel_size - self._lowest) / 2**_BITS
        return bool((abs(share - 0.5) < 0.45).all())

    def add(self, xyz: NDArray[np.float64], labels: NDArray) -> None:
        """A vote of each of (N, 3) points, or of voxels' centres."""
        keys, inside = labels.astype(np.int64), np.ones(len(xyz), bool)
        for axis, (lowest, bits, shift) in enumerate(
            zip(self._lowest, _BITS, _SHIFTS, strict=True)
        ):
            index = np.floor(xyz[:, axis] / self.voxel_size).astype(np.int64) - lowest
            inside &= index >> bits == 0
            keys |= index << shift
        self._votes.add(keys[inside])
        self.scans += 1

    def cover(self, grid: Grid, map_from_grid: Pose) -> None:
        """Where a grid has no voxel, it votes for free space."""
        side, far = self.voxel_size * _COLUMN, np.array(grid.far_corner)
        corners = moved(map_from_grid, np.array([*product(*zip(grid.origin, far, strict=True))]))
        if self.scans <= 1:
            self._up = int(np.abs(map_from_grid[:3, 2]).argmax())
        low, high = corners.min(0) // side, corners.max(0) // side + 1
        low[self._up], high[self._up] = (middle := corners.mean(0)[self._up] // side), middle + 1
        cells = np.indices((high - low).astype(int)).reshape(3, -1).T + low.astype(int)
        xy = moved(np.linalg.inv(map_from_grid), (cells + 0.5) * side)[:, :2]
        covered = cells[((xy >= grid.origin[:2]) & (xy < far[:2])).all(1)]
        self._grids.add(self._column_keys(covered * _COLUMN - self._lowest))

    def voxels(self) -> Voxels:
        keys, votes = self._votes.totals()
        starts = np.flatnonzero(np.diff(keys >> 8, prepend=-1))
        total = np.add.reduceat(votes, starts)
        best = np.maximum.reduceat(votes * 256 + 255 - keys % 256, starts)  # ties go to the lowest
        indices = (keys[starts, None] >> _SHIFTS) % 2**_BITS
        columns, grids = self._grids.totals()
        kept, cast = np.ones(len(starts), bool), total
        if len(columns):
            place = np.searchsorted(columns, own := self._column_keys(indices)).clip(
                max=len(grids) - 1
            )
            cast = np.maximum(total, grids[place] * (columns[place] == own))
            kept = total >= _LEAST_SHARE * cast
        centres = (indices[kept] + self._lowest + 0.5) * self.voxel_size
        labels, shares = (
            (255 - best % 256).astype(np.uint8),
            (best // 256 / cast).astype(np.float32),
        )
        return Voxels(centres, labels[kept], shares[kept])

    def _column_keys(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return (indices // _COLUMN << _SHIFTS) @ (np.arange(3) != self._up)


class _Tally:
    """How often each key was added. New keys wait, so that each is merged only a few times."""

    def __init__(self) -> None:
        self._parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]  # keys, and their counts

    def add(self, keys: NDArray[np.int64]) -> None:
        self._parts.append(np.unique(keys, return_counts=True))
        merged, *pending = (len(keys) for keys, _ in self._parts)
        if sum(pending) > max(merged // 2, _LEAST_PENDING) or len(pending) > 1000:
            self.totals()

    def totals(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The keys in order, each once, and their counts."""
        keys, counts = map(np.concatenate, zip(*self._parts, strict=True))
        keys = keys[order := keys.argsort(kind="stable")]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._parts = [(keys[starts], np.add.reduceat(counts[order], starts))]
        return self._parts[0]
