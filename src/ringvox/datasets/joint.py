"""`JointReader`: a segmentation and an occupancy benchmark on the same scans, read together."""

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from numpy.random import Generator

from ringvox.datasets.reader import Reader, at_even_steps
from ringvox.geometry import Pose
from ringvox.structures import Cameras, Frame, Labels, Scan
from ringvox.task_names import TaskName


class JointReader(Reader):
    """The frames of a segmentation reader and an occupancy reader, with the labels of both.

    A frame may lack one kind of label. `voxels` reads the scans, sweeps and images.
    """

    def __init__(self, points: Reader, voxels: Reader) -> None:
        frame_ids = list(dict.fromkeys([*points.frame_ids, *voxels.frame_ids]))
        super().__init__(points.split, frame_ids, points.expected_frames, Path())
        voxels.whole_key_frame = True
        self.points = points
        self.voxels = voxels
        self.label_space = points.label_space
        self.synthetic = points.synthetic
        self.sensor = voxels.sensor
        self.inputs = voxels.inputs
        self.densified = voxels.densified
        self.notes = list(dict.fromkeys([*points.notes, *voxels.notes]))
        self._listed = {task: set(reader.frame_ids) for task, reader in self.benchmarks.items()}
        self._tasks_to_read: list[TaskName] = ["seg", "occ"]

    @property
    def benchmarks(self) -> dict[TaskName, Reader]:
        return {"seg": self.points, "occ": self.voxels}

    @property
    def scan_reader(self) -> Reader:
        return self.voxels

    def scan(self, frame_id: str) -> Scan:
        return self.voxels.scan(frame_id)

    def sweep_period(self) -> float | None:
        return self.voxels.sweep_period()

    def cameras(self, frame_id: str) -> Cameras | None:
        return self.voxels.cameras(frame_id)

    def truth(self, frame_id: str) -> Labels:
        return self.points.truth(frame_id)

    def frame(self, frame_id: str, labelled: bool = True) -> Frame:
        frame = super().frame(frame_id, labelled=False)
        if labelled:
            tasks = self._labelled_tasks(frame_id)
            for task in tasks:
                frame = frame.with_labels(self.benchmarks[task].truth(frame_id))
        else:
            tasks = [task for task, frame_ids in self._listed.items() if frame_id in frame_ids]
        return replace(frame, skipped=frozenset(self.benchmarks).difference(tasks))

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        tasks = self._labelled_tasks(frame_id) if labelled else []
        paths: list[Path] = []
        for task, reader in self.benchmarks.items():
            paths += reader.check_files(frame_id, task in tasks) or ()
        return list(dict.fromkeys(paths))

    def require_held_out(self, training: Reader) -> None:
        self.points.require_held_out(training)

    def count_labels(self) -> str:
        """Say how many frames have each task's labels. Raises if no frame has one task's."""
        counts = {task: len(self._labelled_for(task)) for task in self.benchmarks}
        for task, reader in self.benchmarks.items():
            if not counts[task]:
                reader.check_files(self.frame_ids[0], labelled=True)  # names a missing file
        return (
            f"The split {self.split} has {len(self):,} frames: {counts['seg']:,} with point "
            f"labels, and {counts['occ']:,} with voxels."
        )

    def frame_kinds(self) -> list[bool]:
        return [frame_id in self._labelled["occ"] for frame_id in self.frame_ids]

    def with_voxels(self) -> Self:
        return self._voxel_frames

    def for_mixing(
        self, frame_id: str, rng: Generator, points_only: float
    ) -> tuple[Self, Pose | None]:
        """Mix a frame with others of its kind. Points alone are augmented in the LiDAR's frame."""
        has_points = frame_id in self._labelled["seg"]
        has_voxels = frame_id in self._labelled["occ"]
        if has_points and (not has_voxels or rng.random() < points_only):
            return self._point_frames, self.voxels.label_space.lidar_from_grid
        return self._voxel_frames, None

    def for_training(self, rng: Generator, backwards: bool) -> Self:
        reader = copy.copy(self)
        reader.voxels = self.voxels.for_training(rng, backwards)
        return reader

    def spread(self, count: int | None) -> Self:
        """Return a reader of at most `count` frames, preferring those with both kinds of label."""
        if not count or count >= len(self):
            return self
        both = self._labelled["seg"] & self._labelled["occ"]
        chosen = at_even_steps([each for each in self.frame_ids if each in both], count)
        others = [each for each in self.frame_ids if each not in both]
        part = copy.copy(self)
        part.frame_ids = chosen + at_even_steps(others, count - len(chosen))
        part.subset = True
        part.points, part.voxels = copy.copy(self.points), copy.copy(self.voxels)
        for task, reader in part.benchmarks.items():
            reader.subset = not self._labelled[task].issubset(part.frame_ids)
        return part

    @cached_property
    def _labelled(self) -> dict[TaskName, set[str]]:
        """The ids of the frames that have each task's labels."""
        return {
            task: set(filter(reader.has_truth, self._listed[task]))
            for task, reader in self.benchmarks.items()
        }

    @cached_property
    def _voxel_frames(self) -> Self:
        return self._labelled_for("occ")

    @cached_property
    def _point_frames(self) -> Self:
        """A reader of the frames that have point labels, which leaves out their voxels."""
        part = self._labelled_for("seg")
        part._tasks_to_read = ["seg"]
        return part

    def _labelled_for(self, task: TaskName) -> Self:
        """Return a copy with only the frames that have this task's labels."""
        labelled = self._labelled[task]
        part = copy.copy(self)
        part.frame_ids = [frame_id for frame_id in self.frame_ids if frame_id in labelled]
        return part

    def _labelled_tasks(self, frame_id: str) -> list[TaskName]:
        """List the tasks that have labels for a frame; if none has, all, so that one raises."""
        tasks = [task for task in self._tasks_to_read if frame_id in self._labelled[task]]
        return tasks or self._tasks_to_read
