"""The values that pass between datasets, models and metrics.

A dataset gives a `Frame`: a `Scan`, and perhaps an `Occupancy` and `Cameras`. A model takes a
`Batch` of frames. A `LabelSpace` says what the labels mean.

Coordinates: lengths are in metres, and z is up. Positions are in the LiDAR frame of the key frame,
which is the scan being labelled; earlier scans merged into it are its sweeps. If a benchmark's
grid has a coordinate frame of its own, as Occ3D's has, positions are in that frame instead.

Labels: real classes count from 1. On a point, 0 means "ignored". In a voxel, 0 is `FREE`, and
`NOISE` means "ignored".

Shapes: N counts points, M listed voxels, K cameras and B frames. (X, Y, Z) is a grid's shape.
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
from ringvox.sensors import Sensor as Sensor  # a documented import path
from ringvox.task_names import TaskName

Colour = tuple[int, int, int]  # red, green and blue, each 0-255

FREE = 0  # the label of an empty voxel
NOISE = 255  # the label of a voxel that is neither trained on nor scored
MAX_POINTS = 5_000_000  # in a scan; a 128-beam sensor gives about half a million at most
MAX_FRAMES = 512  # in a batch; a sparse voxel's key has 9 bits for its frame

_LABEL_VALUES = 256  # a label fits in one byte


@dataclass(frozen=True)
class Grid:
    """A box of cubic voxels, indexed (x, y, z).

    Attributes:
        shape: The number of voxels along x, y and z.
        origin: The box's lowest corner, which is the outer corner of voxel (0, 0, 0), in metres.
        voxel_size: The side of a voxel, in metres.
    """

    shape: tuple[int, int, int]
    origin: tuple[float, float, float]
    voxel_size: float

    @property
    def size(self) -> int:
        """The total number of voxels."""
        return prod(self.shape)

    @property
    def far_corner(self) -> tuple[float, float, float]:
        """The box's highest corner, opposite `origin`, in metres."""
        x, y, z = (a + n * self.voxel_size for a, n in zip(self.origin, self.shape, strict=True))
        return x, y, z

    @property
    def radius(self) -> float:
        """The horizontal distance from (0, 0) to the grid's farthest corner, in metres."""
        x0, y0, _ = self.origin
        x1, y1, _ = self.far_corner
        return hypot(max(-x0, x1), max(-y0, y1))

    def centres(self, voxels: Tensor) -> Tensor:
        """Convert (M, 3) voxel indices to the (M, 3) positions of their centres, in metres."""
        return (voxels + 0.5) * self.voxel_size + constant(self.origin, voxels, torch.float32)

    def columns(self, device: torch.device | None = None) -> Tensor:
        """Return the (X * Y, 3) centres of the lowest layer of voxels, with y varying fastest."""
        offsets = torch.arange(0, self.size, self.shape[2], device=device)
        return self.centres(self.unflatten(offsets))

    def locate(self, xyz: Tensor) -> Tensor:
        """Convert (N, 3) positions to (N, 3) voxel indices, which may lie outside the grid."""
        return ((xyz - constant(self.origin, xyz)) / self.voxel_size).floor().long()

    def contains(self, voxels: Tensor) -> Tensor:
        """Return an (M,) mask of the (M, 3) voxel indices that lie inside the grid."""
        return ((voxels >= 0) & (voxels < constant(self.shape, voxels))).all(1)

    def flatten(self, voxels: Tensor) -> Tensor:
        """Convert (M, 3) voxel indices to (M,) offsets into a flattened (X, Y, Z) array."""
        x, y, z = voxels.unbind(1)
        _, ny, nz = self.shape
        return z.add(y, alpha=nz).add_(x, alpha=ny * nz)

    def unflatten(self, offsets: Tensor) -> Tensor:
        """Convert (M,) offsets into a flattened (X, Y, Z) array to (M, 3) voxel indices."""
        _, ny, nz = self.shape
        return torch.stack([offsets // (ny * nz), offsets // nz % ny, offsets % nz], 1)

    def coarsened(self, factor: int) -> "Grid":
        """Return a grid with the same origin, whose voxels are `factor` times as wide."""
        x, y, z = (n // factor for n in self.shape)
        return Grid((x, y, z), self.origin, self.voxel_size * factor)


@dataclass(frozen=True)
class LabelSpace:
    """A benchmark's classes, its rule for scoring them, and its grid if it labels voxels.

    Attributes:
        benchmark: The benchmark's name, such as `semantickitti`.
        names: Each class's name, starting at class 0.
        colours: Each class's RGB colour, starting at class 0.
        raw_ids: Each class's ids in the benchmark's label files, starting at class 0.
            A prediction is written with the first id of its class.
        absent_scores_zero: Whether a class in neither the truth nor the prediction counts as 0 in
            the mIoU. If false, such a class is left out of the mean.
        also_reported: The scores that the benchmark reports besides the mIoU.
        rare_objects: The classes whose points PolarMix pastes into other scans.
        grid: The voxels that are labelled; None for point segmentation.
        voxel_counts: Each class's number of voxels in the training split, starting at class 0.
            Only an occupancy benchmark has these.
        grid_from_lidar: The (4, 4) pose of a level LiDAR in the grid's coordinate frame; None if
            the grid is in the LiDAR's own frame.
    """

    benchmark: str
    names: tuple[str, ...]
    colours: tuple[Colour, ...]
    raw_ids: tuple[tuple[int, ...], ...]
    absent_scores_zero: bool
    also_reported: tuple[Literal["accuracy", "fwiou", "iou", "precision", "recall"], ...]
    rare_objects: tuple[int, ...] = ()
    grid: Grid | None = None
    voxel_counts: tuple[int, ...] = ()
    grid_from_lidar: tuple[tuple[float, ...], ...] | None = None

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a label space from the plain data that a checkpoint stores."""
        parts = with_tuples(stored)
        return cls(**parts | {"grid": parts["grid"] and Grid(**parts["grid"])})

    @property
    def num_classes(self) -> int:
        """The number of real classes, which leaves out class 0."""
        return len(self.names) - 1

    @property
    def task(self) -> TaskName:
        """The task that these labels are for: `occ` if there is a grid, and otherwise `seg`."""
        return "seg" if self.grid is None else "occ"

    @property
    def lidar_from_grid(self) -> NDArray[np.float64] | None:
        """The (4, 4) inverse of `grid_from_lidar`; None if the grid is in the LiDAR's frame."""
        return None if self.grid_from_lidar is None else np.linalg.inv(self.grid_from_lidar)

    def predicts_like(self, other: "LabelSpace") -> bool:
        """Check that both label spaces have the same real classes, in order, and the same grid."""
        return (list(self.names[1:]), self.grid) == (list(other.names[1:]), other.grid)

    def classes_of(self, raw: NDArray) -> Tensor:
        """Map (N,) raw ids from a label file to (N,) classes. An unknown id becomes -1."""
        # With ids of one or two bytes, a look-up table of every possible id is quicker.
        use_table = raw.dtype.kind == "u" and raw.itemsize <= 2
        ids = np.arange(256**raw.itemsize) if use_table else raw
        classes = np.full(len(ids), -1)
        for label, class_ids in enumerate(self.raw_ids):
            for raw_id in class_ids:
                classes[ids == raw_id] = label
        return torch.from_numpy(classes[raw] if use_table else classes)


@dataclass(frozen=True)
class Scan:
    """A cloud of N LiDAR points: one scan, or a key frame merged with its sweeps.

    Attributes:
        xyz: (N, 3) float32 positions in metres, in the key frame's LiDAR frame; or in the grid's
            frame, if the benchmark's grid has one of its own.
        reflectivity: (N,) float32 strength of each return, scaled to [0, 1].
        ring: (N,) int64 number of the laser beam. Points of different sweeps never share a number.
        lag: (N,) float32 seconds by which each point's scan precedes the key frame. The key
            frame's own points have exactly 0.
        source_index: (N,) int64 row of each point in its file, which cropping leaves unchanged.
        labels: (N,) int64 classes, where 0 is ignored; None if the scan is unlabelled.
        origin: (N, 3) float32 position of the sensor when it took each point's scan, in the frame
            of `xyz`; None unless sweeps were merged.
    """

    xyz: Tensor
    reflectivity: Tensor
    ring: Tensor
    lag: Tensor
    source_index: Tensor
    labels: Tensor | None = None
    origin: Tensor | None = None

    @classmethod
    def from_sensor(cls, xyz: Tensor, reflectivity: Tensor, ring: Tensor) -> Self:
        """Make an unlabelled scan without sweeps, from points in the order of their file."""
        return cls(xyz, reflectivity, ring, torch.zeros(len(xyz)), torch.arange(len(xyz)))

    @classmethod
    def concatenate(cls, scans: Sequence["Scan"]) -> Self:
        """Join scans end to end. If only some have labels, the others' points get label 0."""
        if any(scan.labels is not None for scan in scans):
            scans = [scan.labelled() for scan in scans]
        columns = ([getattr(scan, field.name) for scan in scans] for field in fields(cls))
        joined: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in columns]
        return cls(*joined)

    @classmethod
    def merge(cls, scans: Sequence["Scan"]) -> Self:
        """Join scans end to end, and renumber their rings so that no two scans share one."""
        parts = []
        first_ring = 0
        for scan in scans:
            parts.append(replace(scan, ring=scan.ring + first_ring))
            if len(scan):
                first_ring += int(scan.ring.max()) + 1
        return cls.concatenate(parts)

    def __len__(self) -> int:
        return len(self.xyz)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy of the scan with `function` applied to each per-point tensor."""
        columns: Mapping[str, Tensor | None] = vars(self)
        return replace(self, **{k: function(v) for k, v in columns.items() if v is not None})

    def moved(self, motion: Callable[[Tensor], Tensor]) -> Self:
        """Apply `motion`, a function of (N, 3) positions, to the points and the sensor origins."""
        origin = None if self.origin is None else motion(self.origin)
        return replace(self, xyz=motion(self.xyz), origin=origin)

    def select(self, mask: Tensor) -> Self:
        """Keep the points at which the (N,) `mask` is true."""
        rows = mask.nonzero()[:, 0]
        return self.map(lambda column: column.index_select(0, rows))

    def labelled(self) -> Self:
        """Return the scan with labels: its own, or else 0 (ignored) on every point."""
        return replace(self, labels=torch.zeros_like(self.ring)) if self.labels is None else self

    def key_frame(self) -> Self:
        """Keep the key frame's points, and drop those of the sweeps."""
        return self if self.origin is None else self.select(self.lag == 0)

    def rays(self) -> Tensor:
        """Return the (N, 3) vectors to the points from where the sensor was when it took them."""
        return self.xyz if self.origin is None else self.xyz - self.origin

    def beyond(self, distance: float) -> Self:
        """Drop the points whose |x| and |y| are both below `distance` metres."""
        return self.select(self.xyz[:, :2].abs().amax(1) >= distance) if distance else self


@dataclass(frozen=True)
class Occupancy:
    """A label for every voxel of a grid, stored as a list of the M voxels that are not free.

    Attributes:
        grid: The grid that the voxels belong to.
        voxels: (M, 3) int64 indices (x, y, z). Each voxel is listed once.
        labels: (M,) int64 label of each listed voxel: a real class, or `NOISE`.
        rays: The extra ground truth that RayIoU needs; None if RayIoU is not scored.
        every_label: (X, Y, Z) uint8 labels of all voxels, on an occupancy made by `from_dense`.
            It is None on any other, including a copy made by `dataclasses.replace`.
    """

    grid: Grid
    voxels: Tensor
    labels: Tensor
    rays: "RayTruth | None" = None
    every_label: ClassVar[Tensor | None] = None

    @classmethod
    def by_majority(cls, grid: Grid, voxels: Tensor, labels: Tensor) -> Self:
        """Build an occupancy from (M, 3) voxel indices that may repeat, and their (M,) labels.

        Each voxel takes its most frequent label. A tie goes to the lowest, so `NOISE` loses ties.
        """
        pairs, votes = (grid.flatten(voxels) * _LABEL_VALUES + labels).unique(return_counts=True)
        offsets, voxel = (pairs // _LABEL_VALUES).unique_consecutive(return_inverse=True)
        # One integer ranks a voxel's labels: first by their votes, and then the lowest first.
        rank = votes * _LABEL_VALUES + (NOISE - pairs % _LABEL_VALUES)
        best = torch.zeros_like(offsets).scatter_reduce(0, voxel, rank, "amax")
        return cls(grid, grid.unflatten(offsets), NOISE - best % _LABEL_VALUES)

    @classmethod
    def from_points(cls, grid: Grid, xyz: Tensor, labels: Tensor) -> Self:
        """Voxelise (N, 3) labelled points by majority vote, dropping those outside the grid."""
        voxels = grid.locate(xyz)
        inside = grid.contains(voxels)
        return cls.by_majority(grid, voxels[inside], labels[inside])

    @staticmethod
    def from_dense(grid: Grid, labels: Tensor) -> "Occupancy":
        """Build an occupancy from a label for every voxel, as (X, Y, Z) or flattened.

        The result may share memory with `labels`, so do not change them afterwards.
        """
        occupancy = object.__new__(_DenseOccupancy)
        vars(occupancy).update(grid=grid, every_label=labels.byte().reshape(grid.shape))
        return occupancy

    def dense(self) -> Tensor:
        """Return a new (X, Y, Z) uint8 tensor with the label of every voxel."""
        flat = self.labels.new_zeros(self.grid.size, dtype=torch.uint8)
        flat.scatter_(0, self.grid.flatten(self.voxels), self.labels.byte())
        return flat.view(self.grid.shape)

    def masked(self, mask: Tensor) -> "Occupancy":
        """Return a copy in which every voxel outside the (X, Y, Z) `mask` is `NOISE`."""
        return self.from_dense(self.grid, self.dense().masked_fill_(~mask, NOISE))

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to both `voxels` and `labels`."""
        return replace(self, voxels=function(self.voxels), labels=function(self.labels))

    def to(self, device: torch.device | str) -> "Occupancy":
        return self.transferred(lambda values: values.to(device))

    def transferred(self, transfer: Callable[[Tensor], Tensor]) -> "Occupancy":
        """Move or pin the occupancy's tensors with `transfer`, which must not change their values.

        Unlike `map`, this keeps a dense occupancy dense.
        """
        return self.map(transfer)


class _DenseOccupancy(Occupancy):
    """An occupancy that is held as an (X, Y, Z) array, and lists its voxels only on demand.

    Training never needs the list, which would be long where most voxels are `NOISE`.
    """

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
    """The ground truth that RayIoU casts its rays through. It always stays on the CPU.

    Attributes:
        occupancy: The true occupancy, without any visibility mask.
        origins: One row (x, y, z) for each position that rays start from, in metres in the grid's
            coordinate frame.
    """

    occupancy: Occupancy
    origins: Tensor


@dataclass(frozen=True)
class Cameras:
    """The K camera images of one frame, with their calibration.

    A camera's own axes are x right, y down and z forward.

    Attributes:
        images: (K, 3, H, W) uint8 RGB.
        intrinsics: (K, 3, 3) float32 projections from camera coordinates to pixels of `images`,
            where pixel i spans [i, i + 1).
        lidar_from_camera: (K, 3, 4) float32 rotation and translation, in metres, from each camera
            at the time of its image to the coordinate frame of the scan's points.
    """

    images: Tensor
    intrinsics: Tensor
    lidar_from_camera: Tensor

    @classmethod
    def concatenate(cls, rigs: Sequence["Cameras"]) -> Self:
        """Join the cameras of several frames along their first axis."""
        columns = ([getattr(rig, field.name) for rig in rigs] for field in fields(cls))
        return cls(*map(torch.cat, columns))

    def __len__(self) -> int:
        return len(self.images)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to the images and both calibration tensors."""
        return replace(self, **{name: function(value) for name, value in vars(self).items()})

    def moved(self, motion: Callable[[Tensor], Tensor]) -> Self:
        """Move the cameras' poses by `motion`, an affine function of (N, 3) positions."""
        columns = motion(self.lidar_from_camera.mT.flatten(0, 1)).view(-1, 4, 3)
        columns[:, :3] -= motion(columns.new_zeros(1, 3))  # the axes are directions
        return replace(self, lidar_from_camera=columns.mT.contiguous())


Labels = Tensor | Occupancy
"""The truth or a prediction for one frame: (N,) classes of its points, or its occupancy."""

OddityKind = Literal["implausible", "nearly empty", "guessed rings"]


class Oddity(NamedTuple):
    """A warning about a frame's data, which a run reports without stopping."""

    kind: OddityKind
    description: str


@dataclass(frozen=True)
class Frame:
    """One sample of a dataset: a scan, with its labels and images.

    Attributes:
        id: The frame's name in its dataset, such as `08/000000`.
        scan: The LiDAR points, which also carry the point labels.
        occupancy: The true voxel labels, if the frame has them.
        cameras: The camera images, if the model uses them.
        provenance: The sensor, input options and file conventions that the frame was read with.
        skipped: The tasks of a joint dataset whose benchmarks do not include this frame.
        oddities: The warnings that arose while the frame's files were read.
    """

    id: str
    scan: Scan
    occupancy: Occupancy | None = None
    cameras: Cameras | None = None
    provenance: Provenance = Provenance()
    skipped: frozenset[TaskName] = frozenset()
    oddities: tuple[Oddity, ...] = ()

    def moved(self, motion: Callable[[Tensor], Tensor], occupancy: Occupancy) -> Self:
        """Move the scan and cameras by `motion`, and replace the voxel labels by `occupancy`."""
        cameras = None if self.cameras is None else self.cameras.moved(motion)
        return replace(self, scan=self.scan.moved(motion), occupancy=occupancy, cameras=cameras)

    @property
    def labels(self) -> dict[TaskName, Labels]:
        """The frame's ground truth by task. A task for which it has no labels is left out."""
        every: dict[TaskName, Labels | None] = {"seg": self.scan.labels, "occ": self.occupancy}
        return {task: labels for task, labels in every.items() if labels is not None}

    def with_labels(self, labels: Labels) -> Self:
        """Return a copy of the frame with this occupancy, or with these point labels.

        Point labels cover only the key frame, whose points come first. Those of sweeps get 0.
        """
        if isinstance(labels, Occupancy):
            return replace(self, occupancy=labels)
        if self.scan.origin is not None:
            labels = torch.cat([labels, labels.new_zeros(int(self.scan.lag.count_nonzero()))])
        return replace(self, scan=replace(self.scan, labels=labels))


@dataclass(frozen=True)
class Batch:
    """A batch of B frames, whose N points are packed end to end without padding.

    Attributes:
        frame_ids: The id of each frame.
        sizes: The number of points in each frame.
        points: The points of all frames, in order. Each frame keeps its own coordinate frame and
            its own ring numbers.
        frame_index: (N,) int64 in [0, B): the frame that each point belongs to.
        occupancy: The true voxel labels of each frame; None if no frame has any. Only in a joint
            batch may some frames have them and others not.
        cameras: The images of each frame; None without cameras.
        provenance: The sensor, input options and file conventions of the first frame.
        skipped: The tasks that every frame of the batch skips.
        oddities: The warnings of all frames.
    """

    frame_ids: tuple[str, ...]
    sizes: tuple[int, ...]
    points: Scan
    frame_index: Tensor
    occupancy: tuple[Occupancy | None, ...] | None = None
    cameras: tuple[Cameras, ...] | None = None
    provenance: Provenance = Provenance()
    skipped: frozenset[TaskName] = frozenset()
    oddities: tuple[Oddity, ...] = ()

    @classmethod
    def collate(cls, frames: Sequence[Frame]) -> Self:
        """Pack frames into a batch. This is a DataLoader's `collate_fn`."""
        if len(frames) > MAX_FRAMES:
            raise ConfigError(
                f"A device takes at most {MAX_FRAMES} frames. Set --data.device_batch_size."
            )
        sizes = tuple(len(frame.scan) for frame in frames)
        occupancy = tuple(frame.occupancy for frame in frames)
        return cls(
            frame_ids=tuple(frame.id for frame in frames),
            sizes=sizes,
            points=Scan.concatenate([frame.scan for frame in frames]),
            frame_index=torch.repeat_interleave(torch.tensor(sizes)),
            occupancy=occupancy if any(occupancy) else None,
            cameras=tuple(frame.cameras for frame in frames if frame.cameras is not None) or None,
            provenance=frames[0].provenance,
            skipped=frozenset.intersection(*(frame.skipped for frame in frames)),
            oddities=tuple(oddity for frame in frames for oddity in frame.oddities),
        )

    def __len__(self) -> int:
        return len(self.frame_ids)

    def frames(self) -> list[Frame]:
        """Split the batch into its frames, which do not get their `oddities` back."""
        starts = [0, *accumulate(self.sizes)]
        return [
            Frame(
                frame_id,
                self.points.map(itemgetter(slice(starts[index], starts[index + 1]))),
                self.occupancy[index] if self.occupancy else None,
                self.cameras[index] if self.cameras else None,
                self.provenance,
                self.skipped,
            )
            for index, frame_id in enumerate(self.frame_ids)
        ]

    def select(self, indices: Sequence[int]) -> Self:
        """Return a batch of the frames at these rising `indices`, on the same device."""
        if len(indices) == len(self):
            return self
        frames = self.frames()
        part = self.collate([frames[index] for index in indices])
        frame_index = part.frame_index.to(self.frame_index.device, non_blocking=True)
        return replace(part, frame_index=frame_index)

    def without_labels(self) -> Self:
        """Return a copy of the batch with neither point labels nor occupancy."""
        return replace(self, points=replace(self.points, labels=None), occupancy=None)

    def to(self, device: torch.device | str) -> Self:
        to_gpu = torch.device(device).type == "cuda"
        return self._map(lambda values: values.to(device, non_blocking=to_gpu))

    def pin_memory(self) -> Self:
        """Pin every tensor, so that a copy to a GPU need not block. A DataLoader calls this."""
        return self._map(Tensor.pin_memory)

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        occupancy = tuple(each and each.transferred(function) for each in self.occupancy or ())
        cameras = tuple(rig.map(function) for rig in self.cameras or ())
        return replace(
            self,
            points=self.points.map(function),
            frame_index=function(self.frame_index),
            occupancy=occupancy or None,
            cameras=cameras or None,
        )
