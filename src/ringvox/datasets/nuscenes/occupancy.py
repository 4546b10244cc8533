"""What the occupancy benchmarks on nuScenes share: sweeps, cameras and a folder of labels."""

import copy
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.nuscenes.index import CAMERAS, KeyFrame
from ringvox.datasets.nuscenes.lidarseg import NuScenesReader
from ringvox.datasets.reader import DENSIFIED_MARKER, Reader, existing_folder
from ringvox.errors import ConfigError
from ringvox.geometry import apply_pose
from ringvox.io.binary import require_file
from ringvox.io.images import require_image
from ringvox.io.voxel_rows import read_occupancy, write_occupancy
from ringvox.metrics.rays import choose_origins
from ringvox.sensors import Inputs
from ringvox.structures import Cameras, Grid, LabelSpace, Occupancy, RayTruth, Scan

SWEEPS = 10  # as the benchmarks' baselines have


class NuScenesOccupancyReader(NuScenesReader):
    """`root` is the nuScenes root. The labels are beside or in it, unless `occupancy_root` says.

    A frame id is a sample token. With `ray_iou`, the truth has what RayIoU needs. The other
    options are the fields of `Inputs`.
    """

    file_space: ClassVar[LabelSpace]  # that of its files, from which a subclass may make its own
    title: ClassVar[str]  # the benchmark's, for messages
    folder_names: ClassVar[tuple[str, ...]]  # that its labels unpack into
    has_leaderboard = ray_iou = False
    masks_training = True  # whether a visibility mask applies in training too
    _masks = True
    _later_until: set[int] | None = None  # if set, sweeps are later scans, up to these rows
    inputs: Inputs

    def __init__(
        self,
        root: str | Path,
        split: str = "val",
        occupancy_root: str | Path | None = None,
        ray_iou: bool | None = None,
        **inputs: Any,
    ) -> None:
        super().__init__(root, split)
        self.inputs = Inputs(**{"sweeps": SWEEPS, **inputs})
        self.ray_iou = self.ray_iou if ray_iou is None else ray_iou
        if unknown := [name for name in self.inputs.cameras if name not in CAMERAS]:
            raise ConfigError(f"There is no camera {unknown[0]}. Choose from {', '.join(CAMERAS)}.")
        self.occupancy_root = self.find_labels(self.root, occupancy_root)
        self.densified = (self.occupancy_root / DENSIFIED_MARKER).is_file()
        self.remedy = (
            f"Unpack {self.title}'s labels beside the root, or make labels with `ringvox densify "
            f"--benchmark {self.label_space.benchmark}`; occupancy_root names their folder."
        )

    @classmethod
    def find_labels(cls, root: Path, given: str | Path | None = None) -> Path:
        """Their folder, in or at the one `given`, or else near the root. It may not exist."""
        if given is None:
            places, default = (
                [root.parent, root.resolve().parent, root],
                root.parent / cls.folder_names[0],
            )
        else:
            places = [default := existing_folder(given)]
        candidates = (place / name for place in places for name in cls.folder_names)
        return next(filter(Path.is_dir, candidates), default)

    @property
    def grid(self) -> Grid:
        assert self.file_space.grid is not None
        return self.file_space.grid

    @staticmethod
    @abstractmethod
    def label_file(frame: KeyFrame) -> Path:
        """Relative to the labels' folder."""

    def read_labels(self, path: Path) -> tuple[Occupancy, Tensor | None]:
        """With the (X, Y, Z) mask of the voxels that count, if the benchmark has one."""
        return read_occupancy(path, self.remedy, self.file_space, self.voxel_axes), None

    @classmethod
    def write_labels(cls, path: Path, occupancy: Occupancy) -> None:
        write_occupancy(path, occupancy, cls.voxel_axes)

    def grid_from_lidar(self, frame: KeyFrame) -> NDArray[np.float64]:
        in_ego_frame = self.label_space.grid_from_lidar is not None
        return self.drive.index.ego_from_lidar[frame.number] if in_ego_frame else np.eye(4)

    def grid_from_world(self, frame: KeyFrame) -> NDArray[np.float64]:
        world_from_lidar = self.drive.index.world_from_lidar[frame.row]
        return self.grid_from_lidar(frame) @ np.linalg.inv(world_from_lidar)

    def scan(self, frame_id: str) -> Scan:
        frame = self.key_frame(frame_id)
        scan = self.drive.with_sweeps(frame.row, self.inputs, self.labels_points, self._later_until)
        if self.label_space.grid_from_lidar is None:
            return scan
        return scan.moved(partial(apply_pose, self.grid_from_lidar(frame)))

    def cameras(self, frame_id: str) -> Cameras | None:
        if not self.inputs.cameras:
            return None
        frame = self.key_frame(frame_id)
        return self.drive.cameras(frame, self.inputs, self.grid_from_lidar(frame))

    def truth(self, frame_id: str) -> Occupancy:
        labels, mask = self.read_labels(self.truth_path(frame_id))
        rays = RayTruth(labels, self.ray_origins(frame_id)) if self.ray_iou else None
        labels = labels.masked(mask) if self._masks and mask is not None else labels
        return labels if rays is None else replace(labels, rays=rays)

    def for_training(self, rng: Generator, backwards: bool) -> Self:
        reader = copy.copy(super().for_training(rng, backwards))
        reader.ray_iou, reader._masks = False, self.masks_training
        reader._later_until = self._rows_of_other_splits if backwards else None
        return reader

    def ray_origins(self, frame_id: str) -> Tensor:
        """(K, 3) RayIoU's choice of the LiDAR's positions at the scene's key frames."""
        index, frame = self.drive.index, self.key_frame(frame_id)
        poses = self.drive.poses([each.row for each in index.scenes[frame.scene_token]])
        positions = apply_pose(self.grid_from_world(frame), torch.from_numpy(poses[:, :3, 3]))
        return choose_origins(positions, self.grid)

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        drive, frame = self.drive, self.key_frame(frame_id)
        paths = super().check_files(frame_id, labelled=False)
        for path in drive.images(frame, self.inputs.cameras).values():
            require_image(path)
            paths.append(path)
        if labelled:
            require_file(self.truth_path(frame_id), self.remedy)
            paths.append(self.truth_path(frame_id))
        return paths

    def truth_path(self, frame_id: str) -> Path:
        return self.occupancy_root / self.label_file(self.key_frame(frame_id))

    def prediction_path(self, frame_id: str) -> Path:
        return self.label_file(self.key_frame(frame_id))

    # Rows of voxels, and not lidarseg's bytes.
    write_prediction, read_prediction = Reader.write_prediction, Reader.read_prediction
    submission_files = Reader.submission_files

    @cached_property
    def _rows_of_other_splits(self) -> set[int]:
        others = self.drive.index.key_frames.keys() - set(self.frame_ids)
        return {self.key_frame(token).row for token in others}
