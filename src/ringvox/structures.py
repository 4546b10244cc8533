"""The values that pass between datasets, models and metrics.

Lengths are in metres, in the LiDAR frame of the key frame; or in the grid's, where a benchmark's
grid has a frame of its own. Real classes count from 1. Class 0 is "ignored" on a point and "free"
in a voxel, where `NOISE` is the ignored one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from math import hypot, prod
from operator import itemgetter
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import constant
from ringvox.errors import ConfigError
from ringvox.options import with_tuples
from ringvox.sensors import Provenance
from ringvox.sensors import Sensor as Sensor
from ringvox.task_names import TaskName as TaskName

Colour = tuple[int, int, int]

FREE = 0
NOISE = 255
MAX_POINTS = 5_000_000  # in a scan; a 128-beam sensor gives about half a million at most
MAX_FRAMES = 512  # in a batch; a sparse voxel's key has 9 bits for its frame


@dataclass(frozen=True)
class Grid:
    """A box of cubic voxels, indexed (x, y, z)."""

    shape: tuple[int, int, int]
    origin: tuple[float, float, float]  # the outer corner of voxel (0, 0, 0)
    voxel_size: float

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def far_corner(self) -> tuple[float, float, float]:
        """The corner opposite the origin."""
        x, y, z = (a + n * self.voxel_size for a, n in zip(self.origin, self.shape, strict=True))
        return x, y, z

    @property
    def radius(self) -> float:
        """How far the farthest corner is from the sensor, seen from above."""
        (x0, y0, _), (x1, y1, _) = self.origin, self.far_corner
        return hypot(max(-x0, x1), max(-y0, y1))

    def centres(self, voxels: Tensor) -> Tensor:
        """(M, 3) indices to (M, 3) positions."""
        return (voxels + 0.5) * self.voxel_size + constant(self.origin, voxels, torch.float32)

    def columns(self, device: torch.device | None = None) -> Tensor:
        """(X Y, 3) the centres of the lowest layer, in C order."""
        return self.centres(
            self.unflatten(torch.arange(0, self.size, self.shape[2], device=device))
        )

    def locate(self, xyz: Tensor) -> Tensor:
        """(N, 3) positions to (N, 3) indices, which may lie outside the grid."""
        return ((xyz - constant(self.origin, xyz)) / self.voxel_size).floor().long()

    def contains(self, voxels: Tensor) -> Tensor:
        return ((voxels >= 0) & (voxels < constant(self.shape, voxels))).all(1)

    def flatten(self, voxels: Tensor) -> Tensor:
        """(M, 3) indices to (M,) offsets in C order."""
        (x, y, z), (_, ny, nz) = voxels.unbind(1), self.shape
        return z.add(y, alpha=nz).add_(x, alpha=ny * nz)

    def unflatten(self, offsets: Tensor) -> Tensor:
        _, ny, nz = self.shape
        return torch.stack([offsets // (ny * nz), offsets // nz % ny, offsets % nz], 1)

    def coarsened(self, factor: int) -> "Grid":
        x, y, z = (n // factor for n in self.shape)
        return Grid((x, y, z), self.origin, self.voxel_size * factor)


@dataclass(frozen=True)
class LabelSpace:
    """A benchmark's classes and its rule for scoring them. Each tuple starts at class 0."""

    benchmark: str
    names: tuple[str, ...]
    colours: tuple[Colour, ...]
    raw_ids: tuple[tuple[int, ...], ...]  # ids in the label files; predictions use the first
    absent_scores_zero: bool  # else a class in neither truth nor prediction leaves the mean
    also_reported: tuple[Literal["accuracy", "fwiou", "iou", "precision", "recall"], ...]
    rare_objects: tuple[int, ...] = ()  # the classes that PolarMix pastes
    grid: Grid | None = None  # occupancy only
    voxel_counts: tuple[int, ...] = ()  # occupancy only: totals over the training split
    # If the grid is not in the LiDAR's frame: where a level LiDAR lies in the grid's, as (4, 4).
    grid_from_lidar: tuple[tuple[float, ...], ...] | None = None

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> Self:
        parts = with_tuples(stored)
        return cls(**parts | {"grid": parts["grid"] and Grid(**parts["grid"])})

    @property
    def num_classes(self) -> int:
        """How many real classes there are; class 0 is not one."""
        return len(self.names) - 1

    @property
    def task(self) -> TaskName:
        return "seg" if self.grid is None else "occ"

    @property
    def lidar_from_grid(self) -> NDArray[np.float64] | None:
        return None if self.grid_from_lidar is None else np.linalg.inv(self.grid_from_lidar)

    def predicts_like(self, other: "LabelSpace") -> bool:
        """Whether a prediction means the same in both, whatever their files' ids."""
        return (list(self.names[1:]), self.grid) == (list(other.names[1:]), other.grid)

    def classes_of(self, raw: NDArray) -> Tensor:
        """(N,) the class that lists each raw id, or -1."""
        packed = raw.dtype.kind == "u" and raw.itemsize <= 2  # so a table of all ids is quicker
        ids = np.arange(256**raw.itemsize) if packed else raw
        classes = np.full(len(ids), -1)
        for label, own in enumerate(self.raw_ids):
            for each in own:
                classes[ids == each] = label
        return torch.from_numpy(classes[raw] if packed else classes)


@dataclass(frozen=True)
class Scan:
    """N points, of one sweep of the sensor or of several merged."""

    xyz: Tensor  # (N, 3) float32
    reflectivity: Tensor  # (N,) float32 in [0, 1]
    ring: Tensor  # (N,) int64; points of different sweeps never share a ring
    lag: Tensor  # (N,) float32, seconds before the key frame
    source_index: Tensor  # (N,) int64, the point's row in its file
    labels: Tensor | None = None  # (N,) int64
    origin: Tensor | None = None  # (N, 3) where the sensor was; only with sweeps

    @classmethod
    def from_sensor(cls, xyz: Tensor, reflectivity: Tensor, ring: Tensor) -> Self:
        return cls(xyz, reflectivity, ring, torch.zeros(len(xyz)), torch.arange(len(xyz)))

    @classmethod
    def concatenate(cls, scans: Sequence["Scan"]) -> Self:
        if any(scan.labels is not None for scan in scans):
            scans = [scan.labelled() for scan in scans]
        columns = ([getattr(scan, field.name) for scan in scans] for field in fields(cls))
        joined: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in columns]
        return cls(*joined)

    @classmethod
    def merge(cls, scans: Sequence["Scan"]) -> Self:
        """Concatenate into one scan in which each part keeps rings of its own."""
        parts, first_ring = [], 0
        for scan in scans:
            parts.append(replace(scan, ring=scan.ring + first_ring))
            first_ring += int(scan.ring.max()) + 1 if len(scan) else 0
        return cls.concatenate(parts)

    def __len__(self) -> int:
        return len(self.xyz)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        columns: Mapping[str, Tensor | None] = vars(self)
        return replace(self, **{k: function(v) for k, v in columns.items() if v is not None})

    def moved(self, motion: Callable[[Tensor], Tensor]) -> Self:
        """With `motion` applied to each of its (N, 3) positions."""
        origin = None if self.origin is None else motion(self.origin)
        return replace(self, xyz=motion(self.xyz), origin=origin)

    def select(self, mask: Tensor) -> Self:
        rows = mask.nonzero()[:, 0]
        return self.map(lambda column: column.index_select(0, rows))

    def labelled(self) -> Self:
        """If it has no labels, with every point ignored."""
        return replace(self, labels=torch.zeros_like(self.ring)) if self.labels is None else self

    def key_frame(self) -> Self:
        """Without the points of its sweeps."""
        return self if self.origin is None else self.select(self.lag == 0)

    def beyond(self, distance: float) -> Self:
        """Without the points that are nearer the origin than this in both x and y."""
        return self.select(self.xyz[:, :2].abs().amax(1) >= distance) if distance else self


@dataclass(frozen=True)
class Occupancy:
    """The voxels of a grid that are not free, each listed once."""

    grid: Grid
    voxels: Tensor  # (M, 3) int64
    labels: Tensor  # (M,) int64: a real class or NOISE
    rays: "RayTruth | None" = None  # with a truth that RayIoU scores too
    # (X, Y, Z) uint8, if it came from `from_dense`; a copy by `replace` has only the list.
    every_label: ClassVar[Tensor | None] = None

    @classmethod
    def by_majority(cls, grid: Grid, voxels: Tensor, labels: Tensor) -> Self:
        """Settle rows that share a voxel. Ties go to the lowest class, so NOISE loses them."""
        pairs, votes = (grid.flatten(voxels) * 256 + labels).unique(return_counts=True)
        offsets, voxel = (pairs // 256).unique_consecutive(return_inverse=True)
        merit = votes * 256 + (255 - pairs % 256)
        best = torch.zeros_like(offsets).scatter_reduce(0, voxel, merit, "amax")
        return cls(grid, grid.unflatten(offsets), 255 - best % 256)

    @classmethod
    def from_points(cls, grid: Grid, xyz: Tensor, labels: Tensor) -> Self:
        voxels = grid.locate(xyz)
        inside = grid.contains(voxels)
        return cls.by_majority(grid, voxels[inside], labels[inside])

    @staticmethod
    def from_dense(grid: Grid, labels: Tensor) -> "Occupancy":
        """From a label for every voxel, in C order. It may keep `labels`: do not change them."""
        occupancy = object.__new__(_DenseOccupancy)
        vars(occupancy).update(grid=grid, every_label=labels.byte().reshape(grid.shape))
        return occupancy

    def dense(self) -> Tensor:
        """(X, Y, Z) uint8."""
        flat = self.labels.new_zeros(self.grid.size, dtype=torch.uint8)
        flat.scatter_(0, self.grid.flatten(self.voxels), self.labels.byte())
        return flat.view(self.grid.shape)

    def masked(self, mask: Tensor) -> "Occupancy":
        """With noise wherever the (X, Y, Z) `mask` is false."""
        return self.from_dense(self.grid, self.dense().masked_fill_(~mask, NOISE))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, voxels=function(self.voxels), labels=function(self.labels))

    def to(self, device: torch.device | str) -> "Occupancy":
        return self.transferred(lambda values: values.to(device))

    def transferred(self, transfer: Callable[[Tensor], Tensor]) -> "Occupancy":
        """With whatever tensors hold it moved or pinned, and their values left as they are."""
        return self.map(transfer)


class _DenseOccupancy(Occupancy):
    """It lists its voxels only when asked. Training never asks, and most may be noise."""

    @cached_property
    def voxels(self) -> Tensor:
        return self.dense().nonzero()

    @cached_property
    def labels(self) -> Tensor:
        return self.dense().view(-1).gather(0, self.grid.flatten(self.voxels)).long()

    def dense(self) -> Tensor:
        return super().dense() if self.every_label is None else self.every_label.clone()

    def transferred(self, transfer: Callable[[Tensor], Tensor]) -> Occupancy:
        if self.every_label is None:
            return self.map(transfer)
        return self.from_dense(self.grid, transfer(self.every_label))


@dataclass(frozen=True)
class RayTruth:
    """What RayIoU casts its rays through, and from where. It stays on the CPU."""

    occupancy: Occupancy  # without any visibility mask
    origins: Tensor  # (K, 3)


@dataclass(frozen=True)
class Cameras:
    """K images of one frame. A camera has x right, y down and z forward."""

    images: Tensor  # (K, 3, H, W) uint8 RGB
    intrinsics: Tensor  # (K, 3, 3) float32, to pixels of `images`, where pixel i spans [i, i + 1)
    lidar_from_camera: Tensor  # (K, 3, 4) float32, at the time of each image

    @classmethod
    def concatenate(cls, rigs: Sequence["Cameras"]) -> Self:
        return cls(
            *(torch.cat([getattr(rig, field.name) for rig in rigs]) for field in fields(cls))
        )

    def __len__(self) -> int:
        return len(self.images)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(value) for name, value in vars(self).items()})

    def moved(self, motion: Callable[[Tensor], Tensor]) -> Self:
        """Carried along by an affine `motion` of (N, 3) positions."""
        columns = motion(self.lidar_from_camera.mT.flatten(0, 1)).view(-1, 4, 3)
        columns[:, :3] -= motion(columns.new_zeros(1, 3))  # the axes are directions
        return replace(self, lidar_from_camera=columns.mT.contiguous())


Labels = Tensor | Occupancy
"""The truth or a prediction for one frame: (N,) classes of its points, or its occupancy."""


OddityKind = Literal["implausible", "nearly empty", "guessed rings"]


class Oddity(NamedTuple):
    """Something unusual about a frame, which a run reports and does not stop for."""

    kind: OddityKind
    description: str


@dataclass(frozen=True)
class Frame:
    id: str
    scan: Scan
    occupancy: Occupancy | None = None
    cameras: Cameras | None = None
    provenance: Provenance = Provenance()
    skipped: frozenset[TaskName] = frozenset()  # tasks whose benchmarks do not have this frame
    oddities: tuple[Oddity, ...] = ()  # of all that was read for it

    def moved(self, motion: Callable[[Tensor], Tensor], occupancy: Occupancy) -> Self:
        """With both sensors moved, and the `occupancy` that goes with them."""
        cameras = None if self.cameras is None else self.cameras.moved(motion)
        return replace(self, scan=self.scan.moved(motion), occupancy=occupancy, cameras=cameras)

    @property
    def labels(self) -> dict[TaskName, Labels]:
        """By task, those that it has. The points' are a column of the scan, to follow each crop."""
        every: dict[TaskName, Labels | None] = {"seg": self.scan.labels, "occ": self.occupancy}
        return {task: labels for task, labels in every.items() if labels is not None}

    def with_labels(self, labels: Labels) -> Self:
        """Also labelled for the task whose kind of `labels` these are. The key frame's points
        come first, and those of its sweeps are ignored."""
        if isinstance(labels, Occupancy):
            return replace(self, occupancy=labels)
        if self.scan.origin is not None:
            labels = torch.cat([labels, labels.new_zeros(int(self.scan.lag.count_nonzero()))])
        return replace(self, scan=replace(self.scan, labels=labels))


@dataclass(frozen=True)
class Batch:
    """B frames with their points packed end to end."""

    frame_ids: tuple[str, ...]
    sizes: tuple[int, ...]  # points in each frame
    points: Scan
    frame_index: Tensor  # (N,) int64 in [0, B)
    occupancy: tuple[Occupancy | None, ...] | None = None  # only a joint batch has gaps
    cameras: tuple[Cameras, ...] | None = None
    provenance: Provenance = Provenance()  # the first frame's
    skipped: frozenset[TaskName] = frozenset()  # by all of its frames
    oddities: tuple[Oddity, ...] = ()

    @classmethod
    def collate(cls, frames: Sequence[Frame]) -> Self:
        if len(frames) > MAX_FRAMES:
            raise ConfigError(
                f"A device takes at most {MAX_FRAMES} frames. Set --data.device_batch_size."
            )
        sizes, grids = tuple(len(frame.scan) for frame in frames), [f.occupancy for f in frames]
        return cls(
            tuple(frame.id for frame in frames),
            sizes,
            Scan.concatenate([frame.scan for frame in frames]),
            torch.repeat_interleave(torch.tensor(sizes)),
            tuple(grids) if any(grids) else None,
            tuple(frame.cameras for frame in frames if frame.cameras is not None) or None,
            frames[0].provenance,
            frozenset.intersection(*(frame.skipped for frame in frames)),
            tuple(oddity for frame in frames for oddity in frame.oddities),
        )

    def __len__(self) -> int:
        return len(self.frame_ids)

    def frames(self) -> list[Frame]:
        return [
            Frame(
                frame_id,
                self.points.map(itemgetter(slice(end - size, end))),
                self.occupancy[index] if self.occupancy else None,
                self.cameras[index] if self.cameras else None,
                self.provenance,
                self.skipped,
            )
            for index, (frame_id, size, end) in enumerate(
                zip(self.frame_ids, self.sizes, accumulate(self.sizes), strict=True)
            )
        ]

    def select(self, indices: Sequence[int]) -> Self:
        """Only these frames, on the same device."""
        if len(indices) == len(self):
            return self
        frames = self.frames()
        part, device = self.collate([frames[index] for index in indices]), self.frame_index.device
        return replace(part, frame_index=part.frame_index.to(device, non_blocking=True))

    def without_labels(self) -> Self:
        return replace(self, points=replace(self.points, labels=None), occupancy=None)

    def to(self, device: torch.device | str) -> Self:
        to_gpu = torch.device(device).type == "cuda"
        return self._map(lambda values: values.to(device, non_blocking=to_gpu))

    def pin_memory(self) -> Self:
        """A DataLoader calls this, so that `to` need not wait."""
        return self._map(Tensor.pin_memory)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            points=self.points.map(function),
            frame_index=function(self.frame_index),
            occupancy=self.occupancy
            and tuple(grid and grid.transferred(function) for grid in self.occupancy),
            cameras=self.cameras and tuple(rig.map(function) for rig in self.cameras),
        )
