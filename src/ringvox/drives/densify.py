"""Occupancy labels for a user's drives: their classes and grid, and the superimposing of scans."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy  # which imports a part on its first use
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets import READERS, SemanticKittiReader
from ringvox.datasets.label_spaces import own_classes
from ringvox.datasets.own.densified import (
    BENCHMARK,
    INDEX,
    Index,
    scan_bytes,
    scan_path,
    voxels_path,
)
from ringvox.datasets.superimposing import Source, beyond_vehicle, superimpose
from ringvox.drives.mount import Vector, find_ground
from ringvox.drives.range_image import Points, RangeImage
from ringvox.drives.sweeps import MAX_SCAN_INTERVAL, StampedPose
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose, moved
from ringvox.io.binary import read_points
from ringvox.io.files import draft_of, remove_temporaries
from ringvox.io.manifest import Facts, Manifest, require_no_loss
from ringvox.io.voxels import npz_bytes
from ringvox.options import plain
from ringvox.scans.conventions import AdaptedScan, is_on_road
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import Grid, LabelSpace

COMPLETION = "semantickitti-completion"

_ALL_ROUND = (-51.2, -51.2, -3.0, 51.2, 51.2, 3.4)  # metres around SemanticKITTI's sensor
_MAX_VOXELS = 2**28
_GROUND_CLASS = re.compile("road|drive|parking|sidewalk|terrain")
# A name's last word says what the thing is: a car park does not move.
_MOVABLE_CLASS = re.compile(
    r"((?<![a-z])(car|truck|bus|van|tram|train|trailer|adult|child|worker|moving)|vehicle|cycle|cyclist"
    r"|bike|rider|person|people|pedestrian|human|animal|forklift)(e?s)?$",
    re.IGNORECASE,
)

_FRAME_PERIOD = 0.5  # seconds from one labelled frame to the next, as in the benchmarks
_MIN_FRAMES = 20  # a drive that would have fewer gets frames more often
_VAL_FRACTION = 0.2  # of each drive, at its end
_SOURCE_SPACING = 0.5  # metres; scans that are closer together add little to a frame
_SOURCE_RANGE = 0.55  # scans join a frame from this fraction of the grid's reach along the path
_MAX_SOURCES = 40  # scans that are superimposed in a frame
_WITNESS_OFFSETS = np.array([-9, -3, 3, 9])  # the sources, around a scan, that may see through it


@dataclass(frozen=True)
class Target:
    """The classes, grid and frame of the occupancy labels that are to be made."""

    label_space: LabelSpace  # with the grid
    sensor: Sensor  # scans are stored in its frame
    movable: Collection[str] | None  # the classes that may move; None if the scans have no labels
    marks_unseen: bool  # voxels that no ray reaches are ignored, and not free

    @property
    def grid(self) -> Grid:
        assert self.label_space.grid is not None
        return self.label_space.grid

    @property
    def reach(self) -> float:
        """The horizontal distance from the sensor to the grid's farthest corner, in metres."""
        return float(np.hypot(*np.abs([self.grid.origin, self.grid.far_corner]).max(0)[:2]))

    def __str__(self) -> str:
        grid, names = self.grid, ", ".join(self.label_space.names[1:])
        spans = (f"{a:g} to {b:g}" for a, b in zip(grid.origin, grid.far_corner, strict=True))
        text = f"The grid has voxels of {grid.voxel_size:g} m, from {', '.join(spans)} m."
        if self.movable is None:
            return f"{text} The scans have no labels, so each voxel is occupied or free."
        movable = ", ".join(self.movable) or "none"
        return f"{text} The classes are {names}. These may move: {movable}."


def target_for(
    points: LabelSpace | None,
    movable: Collection[str] | None,
    benchmark: str | None,
    extent: Sequence[float] | None,
    voxel_size: float | None,
) -> Target:
    """Choose the labels to make for scans with the classes of `points`, or with none.

    The other arguments are options of `ringvox.densify`; `extent` is its `range`.
    """
    names = points.names[1:] if points else ("occupied",)
    if unknown := set(movable or ()).difference(names if points else ()):
        choices = ", ".join(names)
        remedy = f"Give --movable some of: {choices}." if points else "Leave out --movable."
        raise ConfigError(f"There is no class {min(unknown)}. {remedy}")
    if points is None:
        movable = None
    elif movable is None:
        movable = movable_classes(points)

    like_kitti = not points or names == SemanticKittiReader.label_space.names[1:]
    reader = READERS[benchmark or (COMPLETION if like_kitti else "openoccupancy")]
    space, grid = reader.label_space, reader.label_space.grid
    assert grid is not None
    all_round = like_kitti and not benchmark  # SemanticKITTI's own grid lies only ahead
    usual = _ALL_ROUND if all_round else (*grid.origin, *grid.far_corner)
    if extent or voxel_size is not None or all_round:
        grid = _grid(extent or usual, grid.voxel_size if voxel_size is None else voxel_size, usual)
    # Keep the benchmark's label space if it has these classes, so that its models' heads fit.
    if names != space.names[1 : len(names) + 1]:
        own = own_classes(names, grid, fewest=1)
        space = replace(own, colours=(points or own).colours, grid_from_lidar=space.grid_from_lidar)
    space = replace(space, grid=grid, benchmark=BENCHMARK, absent_scores_zero=False)
    return Target(space, reader.sensor, movable, marks_unseen=benchmark in (None, COMPLETION))


def movable_classes(label_space: LabelSpace) -> list[str]:
    """Return the class names that end in a word for a vehicle, a person or an animal."""
    return list(filter(_MOVABLE_CLASS.search, label_space.names[1:]))


def have_raw_ids(space: LabelSpace, scans: Iterable[tuple[Points, NDArray]], up: Vector) -> bool:
    """Whether scans' ids are a benchmark's raw ids, judged by the classes they give the ground.

    Each scan is its (N, 3) points and their (N,) ids.
    """
    is_ground_class = [bool(_GROUND_CLASS.search(name)) for name in space.names]
    right = wrong = 0
    for xyz, ids in scans:
        if ground := find_ground(xyz, up):
            classes = space.classes_of(ids[~ground.is_obstacle(xyz)]).numpy()
            fitting = np.take(is_ground_class, classes[classes > 0])
            right += fitting.sum()
            wrong += (~fitting).sum() + (classes < 0).sum()
    return right > wrong


def _grid(extent: Sequence[float], size: float, usual: Sequence[float]) -> Grid:
    """Make a grid whose sides are multiples of four voxels, for networks that halve them twice.

    `extent` is two corners, or one distance each way with the heights of the `usual` corners.
    """
    if len(extent) == 1:
        extent = -extent[0], -extent[0], usual[2], extent[0], extent[0], usual[5]
    sides = np.subtract(extent[3:], extent[:3]) if len(extent) == 6 else np.zeros(3)
    if not (0 < size < np.inf and (sides > 0).all() and np.prod(sides / size) < _MAX_VOXELS):
        raise ConfigError(
            "Give --range one distance, or the lowest x, y and z and then the highest; and a "
            f"--voxel_size above 0 that makes under {_MAX_VOXELS:,} voxels."
        )
    nx, ny, nz = (4 * np.ceil((sides / size / 4).round(6))).astype(int).tolist()
    return Grid((nx, ny, nz), (extent[0], extent[1], extent[2]), size)


class _StoredScan(NamedTuple):
    """The time and place of a scan whose points wait in a temporary file."""

    time: float  # seconds
    pose: Pose  # of the target sensor's frame, in the frame of its drive's first scan
    segment: int  # shared by scans that follow one another without a break; unique across drives
    drive: int
    part: int  # of its drive; the poses of different parts do not fit together
    ray_origin: NDArray[np.float64]  # (3,) in the scan's frame


class Densifier:
    """Makes the folder of occupancy labels that `DensifiedReader` reads.

    For each drive call `start_drive`, and `add` for each of its scans; then run through `write`.
    No file in the manifest's folder is replaced before the end of that.
    """

    def __init__(self, manifest: Manifest, job: Facts, overwrite: bool, target: Target) -> None:
        self.out = manifest.folder
        self.target = target
        self.model_labelled = False
        self._manifest = manifest
        self._job = job
        self._mounts: list[Conventions] = []  # of each drive
        self._scans: list[_StoredScan] = []
        self._earlier = [path for path, _ in manifest.files()]
        visible = (path for path in self.out.rglob("[!.]*") if not path.is_dir())
        if not self._earlier and any(path != manifest.path for path in visible):
            raise ConfigError(
                f"{self.out} holds files that densify did not write. Give a new --out."
            )
        claimed = [manifest.claim(path, job, overwrite) for path in self._earlier]
        if any(facts and "scans" not in facts for facts in claimed):
            raise ConfigError(f"{self.out} holds what `label` wrote. Give a new --out.")
        self._earlier_facts = claimed[0] if claimed else None
        for folder in (self.out, self.out / "scans", self.out / "voxels"):
            remove_temporaries(folder)

    def start_drive(self, conventions: Conventions) -> None:
        """Begin a drive whose sensor is mounted as `conventions` say."""
        self._mounts.append(conventions)
        self._drive_segment: int | None = None  # the latest scan's, as its own drive numbers them

    def add(self, adapted: AdaptedScan, classes: Tensor, stamped: StampedPose) -> None:
        """Store the drive's next scan with the (N,) classes of its points, if it has a pose."""
        if stamped.pose is None:
            return
        path = scan_path(self.out, len(self._scans))
        self._stage(path, scan_bytes(adapted.scan))
        self._stage(path.with_suffix(".classes"), classes.byte().numpy().tobytes())
        if is_on_road(self._mounts[-1]):
            ray_origin = np.zeros(3)  # the real sensor's height is unknown, so take the target's
        else:
            ray_origin = np.linalg.inv(adapted.sensor_from_model)[:3, 3]
        segment = self._scans[-1].segment if self._scans else -1
        if stamped.segment != self._drive_segment:
            segment += 1
        self._drive_segment = stamped.segment
        pose = stamped.pose @ adapted.sensor_from_model
        drive = len(self._mounts)
        self._scans.append(
            _StoredScan(stamped.time, pose, segment, drive, stamped.part, ray_origin)
        )

    def splits(self) -> tuple[dict[str, list[int]], bool]:
        """Choose the scans that get labels, as the numbers of the splits `train` and `val`.

        Training frames whose grids overlap a validation frame's are dropped, unless most do. The
        second result is True in that case: the two splits then show the same place.
        """
        train: list[int] = []
        val: list[int] = []
        apart: list[bool] = []  # for each training frame
        for drive in sorted({scan.drive for scan in self._scans}):
            numbers = [number for number, scan in enumerate(self._scans) if scan.drive == drive]
            if len(numbers) < 2:
                continue
            scans = [self._scans[number] for number in numbers]
            interval = max(float(np.median(np.diff([scan.time for scan in scans]))), 1e-3)
            step = max(min(round(_FRAME_PERIOD / interval), len(scans) // _MIN_FRAMES), 1)
            first_val = len(scans) - max(round(_VAL_FRACTION * len(scans)), 1)
            train += numbers[:first_val:step]
            val += numbers[first_val::step]
            places = np.array([scan.pose[:3, 3] for scan in scans])
            gaps = scipy.spatial.KDTree(places[first_val:]).query(places[:first_val:step])[0]
            gaps_are_known = len({scan.part for scan in scans}) == 1
            apart += ((gaps > 2 * self.target.reach) & gaps_are_known).tolist()
        if not train:
            raise DataError("Fewer than two scans have poses. Give a longer drive, or its --poses.")
        if 2 * sum(apart) < len(train):
            return {"train": train, "val": val}, True
        return {"train": np.compress(apart, train).tolist(), "val": val}, False

    def write(self, failed: int) -> Iterator[int]:
        """Make each frame's labels and yield its number of voxels; then put all files in place.

        No scan of the validation split adds to a training label. `failed` counts unread scans.
        """
        require_no_loss(self.out, self._earlier_facts, len(self._scans), failed)
        splits, same_place = self.splits()
        target = self.target
        times, poses, segments, drives, *_ = map(np.array, zip(*self._scans, strict=True))
        held_out = np.zeros(len(poses), bool)
        for number in splits["val"]:
            held_out[number:] |= drives[number:] == drives[number]

        # A scan is a source for other frames if it starts a new piece of path, time or segment.
        travelled = np.linalg.norm(np.diff(poses[:, :3, 3], axis=0, prepend=0), axis=1).cumsum()
        pieces = [travelled // _SOURCE_SPACING, times // MAX_SCAN_INTERVAL, segments]
        is_source = np.diff(np.column_stack(pieces), axis=0, prepend=np.nan).any(1)
        self._source_numbers = np.flatnonzero(is_source)
        self._range_image = lru_cache(_MAX_SOURCES)(self._read_range_image)
        source = lru_cache(4 * _MAX_SOURCES)(self._read_source)

        grid_from_lidar = np.array(target.label_space.grid_from_lidar or np.eye(4), float)
        total_voxels = 0
        for number in sorted([*splits["train"], *splits["val"]]):
            near = abs(travelled - travelled[number]) < _SOURCE_RANGE * target.reach
            near &= is_source & (segments == segments[number]) & (held_out[number] | ~held_out)
            others = np.setdiff1d(np.flatnonzero(near), number)
            window = [number, *others[:: len(others) // _MAX_SOURCES + 1].tolist()]
            moves = grid_from_lidar @ np.linalg.inv(poses[number]) @ poses[window]
            found, *_, seen = superimpose(target.grid, [*map(source, window)], moves, unsure=True)
            labels = found.masked(torch.from_numpy(seen)) if target.marks_unseen else found
            self._stage(voxels_path(self.out, number), npz_bytes(labels=labels.dense().numpy()))
            total_voxels += len(found.labels)
            yield len(found.labels)
        if not total_voxels:
            raise DataError("No point lies in the grid. Check --range, --units and the mount.")

        index = Index(
            target.label_space,
            target.sensor,
            self._mounts[-1],
            self.model_labelled,
            times.tolist(),
            poses[:, :3].reshape(-1, 12).tolist(),
            segments.tolist(),
            splits,
            same_place,
        )
        # The index comes last, so a folder that has one is complete.
        self._stage(self.out / INDEX, json.dumps(plain(index)).encode())
        self._manifest.commit(reversed(self._earlier), scans=len(self._scans), failed=failed)

    def _stage(self, path: Path, content: bytes) -> None:
        """Write a temporary file for `path`. Raise if a file of the user's is in its place."""
        self._manifest.claim(path, None, overwrite=True)
        self._manifest.stage(path, content, self._job)

    def _read_source(self, number: int) -> Source:
        """Read a stored scan back, without the vehicle's own points, and mark what may move."""
        target = self.target
        path = draft_of(scan_path(self.out, number).with_suffix(".classes"))
        classes = torch.from_numpy(np.fromfile(path, "u1")).long()
        xyz = self._read_xyz(number)
        if target.movable is None:
            moving = torch.from_numpy(self._seen_through(number, xyz.numpy()))
        else:
            moving = torch.tensor([n in target.movable for n in target.label_space.names])[classes]
        source = Source.of(xyz, classes, moving, beyond_vehicle(xyz, target.sensor.forward))
        return replace(source, sensor=tuple(self._scans[number].ray_origin))

    def _seen_through(self, number: int, xyz: NDArray) -> NDArray[np.bool_]:
        """Mark which of a scan's (N, 3) points lie in the free space of earlier or later scans."""
        scan, sources = self._scans[number], self._source_numbers
        places = (sources.searchsorted(number) + _WITNESS_OFFSETS).clip(0, len(sources) - 1)
        seen_through = np.zeros(len(xyz), bool)
        for other in sources[np.unique(places)]:
            witness = self._scans[other]
            if witness.segment == scan.segment:
                there = moved(np.linalg.inv(witness.pose) @ scan.pose, xyz)
                seen_through |= self._range_image(other).visible_and_free(
                    there - witness.ray_origin
                )[1]
        return seen_through

    def _read_range_image(self, number: int) -> RangeImage:
        return RangeImage(self._read_xyz(number).numpy() - self._scans[number].ray_origin)

    def _read_xyz(self, number: int) -> Tensor:
        rows = read_points(draft_of(scan_path(self.out, number)), 5)
        return torch.from_numpy(rows[:, :3].copy())
