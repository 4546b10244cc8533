"""Occupancy labels for a user's drives: each frame with the labelled scans around it."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.label_spaces import own_classes
from ringvox.datasets.own.conventions import Adapted, is_on_road
from ringvox.datasets.own.densified import (
    BENCHMARK,
    INDEX,
    Index,
    read_scan,
    scan_bytes,
    scan_path,
    voxels_path,
)
from ringvox.datasets.own.tracking import Fix
from ringvox.datasets.reader import DENSIFIED_MARKER, Reader, claim_for_densified
from ringvox.datasets.semantickitti import SemanticKittiCompletionReader
from ringvox.datasets.superimposing import Source, beyond_vehicle, superimpose
from ringvox.errors import ConfigError, DataError
from ringvox.io.files import write_file, writing_to
from ringvox.io.voxel_arrays import npz_bytes
from ringvox.options import plain
from ringvox.sensors import Conventions
from ringvox.structures import LabelSpace

_MOVABLE = re.compile(
    r"(?<![a-z])(car|truck|bus|van|tram|train|trailer)(?![a-z])"
    r"|vehicle|cycl|bike|rider|person|people|pedestrian|human|animal|forklift|moving",
    re.IGNORECASE,
)
_FOLDERS = "scans", "voxels"
_FRAME_PERIOD, _FEWEST_FRAMES = 0.5, 20  # seconds, as the benchmarks have; less on a short drive
_HELD_OUT = 0.2  # the end of each drive
_SOURCE_STEP, _SOURCE_PERIOD = 0.5, 2.0  # a scan adds little within these metres and seconds
_REACH, _MOST_SOURCES = 40.0, 40  # metres along the path each way, and scans


def movable_classes(label_space: LabelSpace) -> list[str]:
    return list(filter(_MOVABLE.search, label_space.names[1:]))


class Densifier:
    """It takes the scans of each drive in order, and then writes the labels of them all.

    The grid and the sensor's frame are the `benchmark`'s, and the classes are those of `points`.
    """

    def __init__(
        self, out: Path, benchmark: type[Reader], points: LabelSpace, movable: Collection[str]
    ) -> None:
        if unknown := set(movable).difference(points.names[1:]):
            classes = ", ".join(points.names[1:])
            raise ConfigError(
                f"There is no class {min(unknown)}. Give --movable some of: {classes}."
            )
        self.out, self.sensor, self.label_space = out, benchmark.sensor, _on_grid(points, benchmark)
        self._marks_unseen = benchmark is SemanticKittiCompletionReader
        self._movable = torch.tensor([name in movable for name in points.names])
        self.model_labelled, self._conventions = False, Conventions()
        self._times: list[float] = []
        self._poses: list[NDArray[np.float64]] = []
        self._stretches: list[int] = []
        self._sensors: list[tuple[float, ...]] = []
        self._drives: list[int] = []  # each one's first scan
        self._stretch: int | None = None

    def start_drive(self, conventions: Conventions) -> None:
        self._conventions, self._stretch = conventions, None
        self._drives.append(len(self._times))

    def add(self, adapted: Adapted, classes: Tensor, fix: Fix) -> None:
        """`classes` (N,) are those of its returns. A scan without a pose is of no use."""
        if fix.pose is None:
            return
        number = len(self._times)
        write_file(scan_path(self._draft, number), scan_bytes(adapted.scan))
        write_file(self._labels_path(number), classes.byte().numpy().tobytes())
        on_road = is_on_road(self._conventions)  # then rays start at the training sensor's height
        sensor = np.zeros(3) if on_road else np.linalg.inv(adapted.sensor_from_model)[:3, 3]
        self._stretches.append((self._stretches or [-1])[-1] + (fix.stretch != self._stretch))
        self._times.append(fix.time)
        self._poses.append(fix.pose @ adapted.sensor_from_model)
        self._sensors.append(tuple(sensor))
        self._stretch = fix.stretch

    def splits(self) -> dict[str, list[int]]:
        """The numbers of the scans that get labels."""
        splits: dict[str, list[int]] = {"train": [], "val": []}
        for first, end in zip(self._drives, [*self._drives[1:], len(self._times)], strict=True):
            if end - first > 1:
                interval = max(float(np.median(np.diff(self._times[first:end]))), 1e-3)
                step = max(min(round(_FRAME_PERIOD / interval), (end - first) // _FEWEST_FRAMES), 1)
                held_out = end - max(round(_HELD_OUT * (end - first)), 1)
                splits["train"] += range(first, held_out, step)
                splits["val"] += range(held_out, end, step)
        if not splits["train"]:
            raise DataError("Fewer than two scans have poses. Give a longer drive, or its --poses.")
        return splits

    def written(self) -> Iterator[int]:
        """Each frame's count of voxels. No scan of the validation split is in a training label."""
        splits, poses, grid = self.splits(), np.array(self._poses), self.label_space.grid
        assert grid is not None
        held_out, ends = np.zeros(len(poses), bool), np.array([*self._drives, len(poses)])
        for number in splits["val"]:
            held_out[number : ends[ends > number].min()] = True
        travelled = np.linalg.norm(np.diff(poses[:, :3, 3], axis=0, prepend=0), axis=1).cumsum()
        stretches, spaced = np.array(self._stretches), self._spaced(travelled)
        to_grid = np.array(self.label_space.grid_from_lidar or np.eye(4), float)
        source = lru_cache(4 * _MOST_SOURCES)(self._source)
        for number in sorted([*splits["train"], *splits["val"]]):
            near = (abs(travelled - travelled[number]) < _REACH) & (stretches == stretches[number])
            others = np.flatnonzero(near & spaced & (held_out[number] | ~held_out))
            others = others[others != number]
            window = [number, *others[:: len(others) // _MOST_SOURCES + 1].tolist()]
            moves = to_grid @ np.linalg.inv(poses[number]) @ poses[window]
            occupancy, *_, seen = superimpose(grid, [*map(source, window)], moves, unsure=True)
            labels = occupancy.masked(torch.from_numpy(seen)) if self._marks_unseen else occupancy
            write_file(voxels_path(self._draft, number), npz_bytes(labels=labels.dense().numpy()))
            yield len(occupancy.labels)
        facts = self.label_space, self.sensor, self._conventions, self.model_labelled
        rows = poses[:, :3].reshape(-1, 12).tolist()
        index = Index(*facts, self._times, rows, self._stretches, splits)
        self._replace_earlier()
        write_file(self.out / INDEX, json.dumps(plain(index)))  # last, so the folder is whole

    def _spaced(self, travelled: NDArray[np.float64]) -> NDArray[np.bool_]:
        cells = np.column_stack(
            [travelled // _SOURCE_STEP, np.array(self._times) // _SOURCE_PERIOD]
        )
        return np.diff(cells, axis=0, prepend=np.nan).any(1)

    def _source(self, number: int) -> Source:
        classes = torch.from_numpy(np.fromfile(self._labels_path(number), np.uint8)).long()
        xyz = read_scan(self._draft, number).xyz
        kept = beyond_vehicle(xyz, self.sensor.forward)
        source = Source.of(xyz, classes, self._movable[classes], kept)
        return replace(source, sensor=self._sensors[number])

    def _labels_path(self, number: int) -> Path:
        return scan_path(self._draft, number).with_suffix(".classes")

    @property
    def _draft(self) -> Path:
        return Path(self._temporary.name)

    @cached_property
    def _temporary(self) -> TemporaryDirectory[str]:
        """A hidden folder in `out`, so that an earlier run's labels outlast a failure."""
        if (self.out / DENSIFIED_MARKER).is_file() and not (self.out / "scans").is_dir():
            raise ConfigError(f"{self.out} holds a benchmark's labels. Give a new or empty --out.")
        claim_for_densified(self.out)
        with writing_to(self.out):
            for folder in _FOLDERS:
                (self.out / folder).mkdir(exist_ok=True)
            return TemporaryDirectory(".part", ".", self.out)

    def _replace_earlier(self) -> None:
        with writing_to(self.out), self._temporary:
            (self.out / INDEX).unlink(missing_ok=True)
            for folder in _FOLDERS:
                for path in (self.out / folder).glob("[0-9]" * 6 + ".*"):
                    path.unlink()
                for path in list((self._draft / folder).iterdir()):
                    path.replace(self.out / folder / path.name)


def _on_grid(points: LabelSpace, benchmark: type[Reader]) -> LabelSpace:
    """With the benchmark's own classes if they are these, so that its models keep their heads."""
    space = benchmark.label_space
    if points.names[1:] != space.names[1 : len(points.names)]:
        own = own_classes(points.names[1:], space.grid)
        space = replace(own, colours=points.colours, grid_from_lidar=space.grid_from_lidar)
    return replace(space, benchmark=BENCHMARK, absent_scores_zero=False)
