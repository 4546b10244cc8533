"""A segmentation and an occupancy benchmark on one drive, read together."""

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from numpy.random import Generator

from ringvox.datasets.reader import Reader, at_even_steps
from ringvox.structures import Cameras, Frame, Labels, Scan, TaskName

_KINDS: dict[TaskName, str] = {"seg": "point labels", "occ": "voxels"}


class JointReader(Reader):
    """The frames that either has. `voxels` reads the inputs; a frame may lack one kind of label."""

    def __init__(self, points: Reader, voxels: Reader) -> None:
        self.points, self.voxels = points, voxels
        voxels.labels_points = True
        frame_ids = list(dict.fromkeys([*points.frame_ids, *voxels.frame_ids]))
        super().__init__(points.split, frame_ids, points.expected_frames, Path())
        self.label_space, self.sensor = points.label_space, voxels.sensor
        self.inputs = voxels.inputs
        self.synthetic, self.densified = points.synthetic, voxels.densified
        self.notes = list(dict.fromkeys([*points.notes, *voxels.notes]))
        self._listed = {task: set(reader.frame_ids) for task, reader in self.benchmarks.items()}
        self._tasks: tuple[TaskName, ...] = ("seg", "occ")  # whose labels are read

    @property
    def benchmarks(self) -> dict[TaskName, Reader]:
        return {"seg": self.points, "occ": self.voxels}

    @cached_property
    def labelled(self) -> dict[TaskName, set[str]]:
        """The frames that have each task's labels."""
        readers = self.benchmarks.items()
        return {task: set(filter(each.has_truth, self._listed[task])) for task, each in readers}

    @cached_property
    def with_voxels(self) -> Self:
        return self._having("occ")

    @cached_property
    def points_alone(self) -> Self:
        """The frames that have point labels, without their voxels."""
        part = self._having("seg")
        part._tasks = ("seg",)
        return part

    def census(self) -> str:
        """How many frames have each kind of label. It raises if none has one of them."""
        counts = {task: len(self._having(task)) for task in _KINDS}
        for task, reader in self.benchmarks.items():
            if not counts[task]:
                reader.check_files(self.frame_ids[0], labelled=True)
        kinds = (f"{counts[task]:,} with {kind}" for task, kind in _KINDS.items())
        return f"The split {self.split} has {len(self):,} frames: {', and '.join(kinds)}."

    def scan(self, frame_id: str) -> Scan:
        return self.voxels.scan(frame_id)

    def sweep_period(self) -> float | None:
        return self.voxels.sweep_period()

    def cameras(self, frame_id: str) -> Cameras | None:
        return self.voxels.cameras(frame_id)

    def truth(self, frame_id: str) -> Labels:
        return self.points.truth(frame_id)

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        tasks = self._labels_of(frame_id) if labelled else []
        readers = self.benchmarks.items()
        paths = (reader.check_files(frame_id, task in tasks) or () for task, reader in readers)
        return list(dict.fromkeys(path for own in paths for path in own))

    def frame(self, frame_id: str, labelled: bool = True) -> Frame:
        frame = super().frame(frame_id, labelled=False)
        if labelled:
            for task in (tasks := self._labels_of(frame_id)):
                frame = frame.with_labels(self.benchmarks[task].truth(frame_id))
        else:
            tasks = [task for task, frame_ids in self._listed.items() if frame_id in frame_ids]
        return replace(frame, skipped=frozenset(_KINDS).difference(tasks))

    @property
    def scan_reader(self) -> Reader:
        return self.voxels

    def for_training(self, rng: Generator, backwards: bool) -> Self:
        reader = copy.copy(self)
        reader.voxels = self.voxels.for_training(rng, backwards)
        return reader

    def spread(self, count: int | None) -> Self:
        """Frames that have both kinds of label come first."""
        if not count or count >= len(self):
            return self
        both, part = set.intersection(*self.labelled.values()), copy.copy(self)
        chosen = at_even_steps([each for each in self.frame_ids if each in both], count)
        others = [each for each in self.frame_ids if each not in both]
        part.frame_ids, part.subset = chosen + at_even_steps(others, count - len(chosen)), True
        part.points, part.voxels = copy.copy(self.points), copy.copy(self.voxels)
        for task, reader in part.benchmarks.items():
            reader.subset = not self.labelled[task] <= {*part.frame_ids}
        return part

    def _labels_of(self, frame_id: str) -> list[TaskName]:
        """For a frame that has neither, both; so that a reader names the file."""
        return [task for task in self._tasks if frame_id in self.labelled[task]] or [*self._tasks]

    def _having(self, task: TaskName) -> Self:
        labelled, part = self.labelled[task], copy.copy(self)
        part.frame_ids = [each for each in self.frame_ids if each in labelled]
        return part
