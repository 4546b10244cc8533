"""Occupancy labels for a user's drives: each frame with the scans around it."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy  # which imports a part on its first use
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.own.densified import INDEX, Index, scan_bytes, scan_path, voxels_path
from ringvox.datasets.superimposing import Source, beyond_vehicle, superimpose
from ringvox.drives.timeline import LONGEST_INTERVAL, StampedPose
from ringvox.drives.view import View
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import Pose, moved
from ringvox.io.binary import read_points
from ringvox.io.files import draft_of, remove_drafts
from ringvox.io.manifest import Facts, Manifest, require_no_loss
from ringvox.io.voxel_arrays import npz_bytes
from ringvox.options import plain
from ringvox.scans.conventions import Adapted, is_on_road
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import LabelSpace

# A name's last word says what the thing is: a car park does not move.
_MOVABLE = re.compile(
    r"((?<![a-z])(car|truck|bus|van|tram|train|trailer|adult|child|worker|moving)|vehicle|cycle|cyclist"
    r"|bike|rider|person|people|pedestrian|human|animal|forklift)(e?s)?$",
    re.IGNORECASE,
)
_FRAME_PERIOD, _FEWEST_FRAMES = 0.5, 20  # seconds, as the benchmarks have; less on a short drive
_HELD_OUT = 0.2  # the end of each drive
_SOURCE_STEP, _MOST_SOURCES = 0.5, 40  # metres within which a scan adds little, and scans


def movable_classes(label_space: LabelSpace) -> list[str]:
    return list(filter(_MOVABLE.search, label_space.names[1:]))


@dataclass(frozen=True)
class Target:
    """The labels that are to be made."""

    label_space: LabelSpace  # with the grid
    sensor: Sensor  # in whose frame scans are stored
    movable: Collection[str] | None  # classes; None if the scans have no labels
    marks_unseen: bool  # or else voxels that no ray reaches are free

    def __str__(self) -> str:
        grid, names = self.label_space.grid, ", ".join(self.label_space.names[1:])
        assert grid is not None
        spans = (f"{a:g} to {b:g}" for a, b in zip(grid.origin, grid.far_corner, strict=True))
        told = f"The grid has voxels of {grid.voxel_size:g} m, from {', '.join(spans)} m."
        if self.movable is None:
            return f"{told} The scans have no labels, so each voxel is occupied or free."
        return (
            f"{told} The classes are {names}. These may move: {', '.join(self.movable) or 'none'}."
        )


class _Taken(NamedTuple):
    time: float
    pose: Pose
    stretch: int
    drive: int
    part: int
    rays_start: NDArray[np.float64]  # (3,)


class Densifier:
    """A maker of occupancy labels, which takes each drive's scans and then writes them all. Nothing
    in the `manifest`'s folder changes until then."""

    def __init__(self, manifest: Manifest, job: Facts, overwrite: bool, target: Target) -> None:
        self.out, self.target, self._manifest, self._job = manifest.folder, target, manifest, job
        self._earlier = [path for path, _ in manifest.files()]
        visible = (path for path in self.out.rglob("[!.]*") if not path.is_dir())
        if not self._earlier and any(path != manifest.path for path in visible):
            raise ConfigError(
                f"{self.out} holds files that densify did not write. Give a new --out."
            )
        claimed = [manifest.claim(path, job, overwrite) for path in self._earlier]
        if any(each and "scans" not in each for each in claimed):
            raise ConfigError(f"{self.out} holds what `label` wrote. Give a new --out.")
        self._facts = next(iter(claimed), None)
        for folder in (self.out, self.out / "scans", self.out / "voxels"):
            remove_drafts(folder)
        self.model_labelled, self._mounts = False, list[Conventions]()
        self._scans: list[_Taken] = []

    def start_drive(self, conventions: Conventions) -> None:
        self._mounts.append(conventions)
        self._stretch: int | None = None

    def add(self, adapted: Adapted, classes: Tensor, fix: StampedPose) -> None:
        """`classes` (N,) are those of its returns. A scan without a pose is of no use."""
        if fix.pose is None:
            return
        path = scan_path(self.out, len(self._scans))
        self._stage(path, scan_bytes(adapted.scan))
        self._stage(path.with_suffix(".classes"), classes.byte().numpy().tobytes())
        on_road = is_on_road(self._mounts[-1])  # then rays start at the training sensor's height
        start = np.zeros(3) if on_road else np.linalg.inv(adapted.sensor_from_model)[:3, 3]
        stretch = (self._scans[-1].stretch if self._scans else -1) + (fix.stretch != self._stretch)
        pose, self._stretch = fix.pose @ adapted.sensor_from_model, fix.stretch
        self._scans.append(_Taken(fix.time, pose, stretch, len(self._mounts), fix.part, start))

    def splits(self) -> tuple[dict[str, list[int]], bool]:
        """The numbers of the scans that get labels; and whether the two splits' grids overlap,
        because a gap between them would cost most of the training frames."""
        train, val, apart = list[int](), list[int](), list[bool]()
        for drive in sorted({scan.drive for scan in self._scans}):
            own = [number for number, scan in enumerate(self._scans) if scan.drive == drive]
            if len(own) > 1:
                interval = max(float(np.median(np.diff([self._scans[n].time for n in own]))), 1e-3)
                step = max(min(round(_FRAME_PERIOD / interval), len(own) // _FEWEST_FRAMES), 1)
                first = len(own) - max(round(_HELD_OUT * len(own)), 1)
                places = np.array([self._scans[n].pose[:3, 3] for n in own])
                gaps = scipy.spatial.KDTree(places[first:]).query(places[:first:step])[0]
                train, val = train + own[:first:step], val + own[first::step]
                joined = len({self._scans[n].part for n in own}) == 1  # or distances are unknown
                apart += ((gaps > 2 * self._reach) & joined).tolist()
        if not train:
            raise DataError("Fewer than two scans have poses. Give a longer drive, or its --poses.")
        if 2 * sum(apart) < len(train):
            return {"train": train, "val": val}, True
        return {"train": np.compress(apart, train).tolist(), "val": val}, False

    def written(self, failed: int) -> Iterator[int]:
        """Each frame's count of voxels. No scan of the validation split is in a training label."""
        require_no_loss(self.out, self._facts, len(self._scans), failed)
        (splits, same_place), space = self.splits(), self.target.label_space
        times, poses, stretches, drives, *_ = map(np.array, zip(*self._scans, strict=True))
        assert space.grid is not None
        held_out = np.zeros(len(poses), bool)
        for number in splits["val"]:
            held_out[number:] |= drives[number:] == drives[number]
        travelled = np.linalg.norm(np.diff(poses[:, :3, 3], axis=0, prepend=0), axis=1).cumsum()
        cells = np.column_stack([travelled // _SOURCE_STEP, times // LONGEST_INTERVAL, stretches])
        spaced = np.diff(cells, axis=0, prepend=np.nan).any(1)
        to_grid = np.array(space.grid_from_lidar or np.eye(4), float)
        self._spaced, self._view = np.flatnonzero(spaced), lru_cache(_MOST_SOURCES)(self._new_view)
        source, empty = lru_cache(4 * _MOST_SOURCES)(self._source), True
        for number in sorted([*splits["train"], *splits["val"]]):
            near = abs(travelled - travelled[number]) < 0.55 * self._reach
            near &= (stretches == stretches[number]) & spaced & (held_out[number] | ~held_out)
            others = np.setdiff1d(np.flatnonzero(near), number)
            window = [number, *others[:: len(others) // _MOST_SOURCES + 1].tolist()]
            moves = to_grid @ np.linalg.inv(poses[number]) @ poses[window]
            found, *_, seen = superimpose(space.grid, [*map(source, window)], moves, unsure=True)
            labels = found.masked(torch.from_numpy(seen)) if self.target.marks_unseen else found
            self._stage(voxels_path(self.out, number), npz_bytes(labels=labels.dense().numpy()))
            empty = empty and not len(found.labels)
            yield len(found.labels)
        if empty:
            raise DataError("No point lies in the grid. Check --range, --units and the mount.")
        facts = space, self.target.sensor, self._mounts[-1], self.model_labelled
        rows = poses[:, :3].reshape(-1, 12).tolist()
        index = Index(*facts, times.tolist(), rows, stretches.tolist(), splits, same_place)
        self._stage(self.out / INDEX, json.dumps(plain(index)).encode())  # last, so it is whole
        self._manifest.commit(reversed(self._earlier), scans=len(self._scans), failed=failed)

    @property
    def _reach(self) -> float:
        """Metres from the sensor to the grid's farthest corner."""
        grid = self.target.label_space.grid
        assert grid is not None
        return float(np.hypot(*np.abs([grid.origin, grid.far_corner]).max(0)[:2]))

    def _stage(self, path: Path, content: bytes) -> None:
        self._manifest.claim(path, None, overwrite=True)
        self._manifest.stage(path, content, self._job)

    def _source(self, number: int) -> Source:
        stored = np.fromfile(draft_of(scan_path(self.out, number).with_suffix(".classes")), "u1")
        xyz, classes, target = self._xyz(number), torch.from_numpy(stored).long(), self.target
        if target.movable is None:
            moving = torch.from_numpy(self._seen_through(number, xyz.numpy()))
        else:
            moving = torch.tensor([n in target.movable for n in target.label_space.names])[classes]
        source = Source.of(xyz, classes, moving, beyond_vehicle(xyz, target.sensor.forward))
        return replace(source, sensor=tuple(self._scans[number].rays_start))

    def _seen_through(self, number: int, xyz: NDArray) -> NDArray[np.bool_]:
        """Without labels, what may move is what scans before or after this one see through."""
        scan, place = self._scans[number], self._spaced.searchsorted(number)
        others = self._spaced[
            np.unique((place + np.array([-9, -3, 3, 9])).clip(0, len(self._spaced) - 1))
        ]
        crossed = np.zeros(len(xyz), bool)
        for other in (n for n in others if self._scans[n].stretch == scan.stretch):
            there = moved(np.linalg.inv(self._scans[other].pose) @ scan.pose, xyz)
            crossed |= self._view(other).looks_at(there - self._scans[other].rays_start)[1]
        return crossed

    def _new_view(self, number: int) -> View:
        return View(self._xyz(number).numpy() - self._scans[number].rays_start)

    def _xyz(self, number: int) -> Tensor:
        rows = read_points(draft_of(scan_path(self.out, number)), 5)
        return torch.from_numpy(rows[:, :3].copy())
