"""The occupancy benchmarks on nuScenes: OpenOccupancy, Occ3D and SurroundOcc."""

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

from ringvox.datasets.nuscenes.classes import OCC3D, OPENOCCUPANCY, SURROUNDOCC
from ringvox.datasets.nuscenes.drive import CAMERAS, KeyFrame
from ringvox.datasets.nuscenes.readers import KeyFrameReader
from ringvox.datasets.reader import DENSIFIED_MARKER, PREDICT_AGAIN, existing_folder
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import apply_pose
from ringvox.io.files import write_file
from ringvox.io.images import require_image
from ringvox.io.voxels import npz_bytes, read_grids, read_occupancy, write_occupancy
from ringvox.scans.plausibility import heuristic
from ringvox.sensors import Inputs
from ringvox.structures import NOISE, Cameras, Grid, Labels, LabelSpace, Occupancy, RayTruth, Scan

_DEFAULT_SWEEPS = 10  # as in the benchmarks' baselines
_MOST_RAY_ORIGINS = 8
_RAY_ORIGIN_MARGIN = 1.0  # metres that an origin must lie inside the grid, seen from above

_OCC3D_PREDICTION = "arr_0 or pred"  # the challenge's array is unnamed, and SparseOcc's is `pred`
_OCC3D_MOST_OTHERS = 0.25  # fraction of a grid; a real one is about 94% free, and under 1% others
# Occ3D's file id for each class. Noise is a thing of no listed class, so it becomes 0, "others".
_OCC3D_IDS = np.zeros(NOISE + 1, np.uint8)
_OCC3D_IDS[: len(OCC3D.raw_ids)] = [ids[0] for ids in OCC3D.raw_ids]


class NuScenesOccupancyReader(KeyFrameReader):
    """The base of the occupancy benchmarks on nuScenes: sweeps, cameras and a folder of labels.

    Args:
        root: The nuScenes root.
        split: An official split's name, or a text file of sample tokens.
        occupancy_root: The labels' folder. By default it is looked for beside and in the root.
        ray_iou: Give the truth what RayIoU needs. By default only Occ3D does.
        inputs: The fields of `Inputs`. There are 10 sweeps by default.
    """

    title: ClassVar[str]  # the benchmark's name in messages
    folder_names: ClassVar[tuple[str, ...]]  # the names that its labels unpack under
    file_space: ClassVar[LabelSpace]  # of its files; a subclass's `label_space` may differ
    inputs: Inputs
    supports_ray_iou = True
    ray_iou = False
    whole_key_frame = False
    masks_training = True  # a visibility mask applies in training too, and not only in scoring
    _applies_mask = True
    _later_until: set[int] | None = None  # if set, sweeps are later scans that stop before these

    def __init__(
        self,
        root: str | Path,
        split: str = "val",
        occupancy_root: str | Path | None = None,
        ray_iou: bool | None = None,
        **inputs: Any,
    ) -> None:
        super().__init__(root, split, **{"sweeps": _DEFAULT_SWEEPS, **inputs})
        if ray_iou is not None:
            self.ray_iou = ray_iou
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
        """Find the labels' folder in or at `given`, or else near the root. It may not exist."""
        if given is None:
            places = [root.parent, root.resolve().parent, root]
            default = root.parent / cls.folder_names[0]
        else:
            default = existing_folder(given)
            places = [default]
        candidates = (place / name for place in places for name in cls.folder_names)
        return next(filter(Path.is_dir, candidates), default)

    @property
    def grid(self) -> Grid:
        """The grid of the benchmark's label files."""
        assert self.file_space.grid is not None
        return self.file_space.grid

    @staticmethod
    @abstractmethod
    def label_file(frame: KeyFrame) -> Path:
        """Return a key frame's label file, relative to the labels' folder."""

    def read_labels(self, path: Path) -> tuple[Occupancy, Tensor | None]:
        """Read a label file, with its (X, Y, Z) mask of the voxels that are scored, if any."""
        return read_occupancy(path, self.remedy, self.file_space, self.voxel_axes), None

    @classmethod
    def write_labels(cls, folder: Path, frame: KeyFrame, occupancy: Occupancy) -> None:
        """Write a key frame's label file under a labels folder."""
        write_occupancy(folder / cls.label_file(frame), occupancy, cls.voxel_axes)

    def grid_from_lidar(self, frame: KeyFrame) -> NDArray[np.float64]:
        """Return the (4, 4) pose from a key frame's LiDAR to its grid."""
        in_ego_frame = self.label_space.grid_from_lidar is not None
        return self.drive.index.ego_from_lidar[frame.number] if in_ego_frame else np.eye(4)

    def grid_from_world(self, frame: KeyFrame) -> NDArray[np.float64]:
        """Return the (4, 4) pose from the world to a key frame's grid."""
        world_from_lidar = self.drive.index.world_from_lidar[frame.row]
        return self.grid_from_lidar(frame) @ np.linalg.inv(world_from_lidar)

    def sweep_keys(self, frame_id: str) -> list[int]:
        return self.drive.sweep_keys(self.scan_key(frame_id), self.inputs.sweeps, self._later_until)

    def scan(self, frame_id: str) -> Scan:
        scan = super().scan(frame_id)
        if self.label_space.grid_from_lidar is None:
            return scan
        return scan.moved(partial(apply_pose, self.grid_from_lidar(self.key_frame(frame_id))))

    def cameras(self, frame_id: str) -> Cameras | None:
        if not self.inputs.cameras:
            return None
        frame = self.key_frame(frame_id)
        return self.drive.cameras(frame, self.inputs, self.grid_from_lidar(frame))

    def truth_path(self, frame_id: str) -> Path:
        return self.occupancy_root / self.label_file(self.key_frame(frame_id))

    def truth(self, frame_id: str) -> Occupancy:
        unmasked, mask = self.read_labels(self.truth_path(frame_id))
        labels = unmasked.masked(mask) if self._applies_mask and mask is not None else unmasked
        if not self.ray_iou:
            return labels
        return replace(labels, rays=RayTruth(unmasked, self.ray_origins(frame_id)))

    def ray_origins(self, frame_id: str) -> Tensor:
        """Return the (K, 3) positions in the frame's grid from which RayIoU casts its rays."""
        frame = self.key_frame(frame_id)
        poses = self.drive.poses([each.row for each in self.drive.index.scenes[frame.scene_token]])
        positions = apply_pose(self.grid_from_world(frame), torch.from_numpy(poses[:, :3, 3]))
        return choose_ray_origins(positions, self.grid)

    def for_training(self, rng: Generator, backwards: bool) -> Self:
        reader = copy.copy(super().for_training(rng, backwards))
        reader.ray_iou = False
        reader._applies_mask = self.masks_training
        reader._later_until = self._keys_of_other_splits if backwards else None
        return reader

    def check_input_files(self, frame_id: str) -> list[Path]:
        paths = super().check_input_files(frame_id)
        for row in self.drive.image_rows(self.key_frame(frame_id), self.inputs.cameras):
            paths.append(self.drive.image_path(row))
            require_image(paths[-1])
        return paths

    def prediction_path(self, frame_id: str) -> Path:
        return self.label_file(self.key_frame(frame_id))

    @cached_property
    def _keys_of_other_splits(self) -> set[int]:
        others = self.drive.index.key_frames.keys() - set(self.frame_ids)
        return set(map(self.scan_key, others))


class OpenOccupancyReader(NuScenesOccupancyReader):
    """One split of OpenOccupancy: 0.2 m voxels around the LiDAR, as rows of (z, y, x, class)."""

    title = "OpenOccupancy"
    label_space = file_space = OPENOCCUPANCY
    folder_names = "nuScenes-Occupancy", "nuScenes-Occupancy-v0.1"

    @staticmethod
    def label_file(frame: KeyFrame) -> Path:
        return Path(f"scene_{frame.scene_token}", "occupancy", f"{frame.lidar_token}.npy")


class SurroundOccReader(NuScenesOccupancyReader):
    """One split of SurroundOcc: 0.5 m voxels around the LiDAR, as rows of (x, y, z, class)."""

    title = "SurroundOcc"
    label_space = file_space = SURROUNDOCC
    folder_names = ("nuscenes_occ",)
    voxel_axes = "xyz"

    @classmethod
    def find_labels(cls, root: Path, given: str | Path | None = None) -> Path:
        folder = super().find_labels(root, given)
        return folder.parent if folder.name == "samples" else folder

    @staticmethod
    def label_file(frame: KeyFrame) -> Path:
        return Path("samples", f"{frame.scan_name}.npy")


class Occ3DReader(NuScenesOccupancyReader):
    """One split of Occ3D-nuScenes: 0.4 m voxels that are scored only where the cameras see.

    The grid, scans and cameras are all in the vehicle's frame. If `camera_mask` is false, training
    uses every voxel; the scores still use the mask.
    """

    title = "Occ3D"
    label_space = file_space = OCC3D
    folder_names = (
        "gts",
        "Occ3D-nuScenes/gts",
        "Occupancy3D-nuScenes-trainval/gts",
        "Occupancy3D-nuScenes-mini/gts",
    )
    ray_iou = True
    has_leaderboard = True
    submission_folder = "results_folder"
    leaderboard_caveat = (
        "Occ3D's challenge ended in June 2023 and took only camera methods, so do not enter a "
        "model that uses LiDAR."
    )

    def __init__(self, *args: Any, camera_mask: bool = True, **options: Any) -> None:
        super().__init__(*args, **options)
        self.masks_training = camera_mask

    @staticmethod
    def label_file(frame: KeyFrame) -> Path:
        return Path(frame.scene_name, frame.token, "labels.npz")

    def read_labels(self, path: Path) -> tuple[Occupancy, Tensor]:
        limits = {"semantics": OCC3D.num_classes, "mask_camera": 1}
        ids, mask = read_grids(path, limits, self.grid, self.remedy)
        return self._from_file_ids(ids), torch.from_numpy(mask != 0)

    @classmethod
    def write_labels(cls, folder: Path, frame: KeyFrame, occupancy: Occupancy) -> None:
        """Write a key frame's label file, with masks that mark every voxel as seen."""
        seen = np.ones(occupancy.grid.shape, np.uint8)
        ids = cls._to_file_ids(occupancy)
        content = npz_bytes(semantics=ids, mask_lidar=seen, mask_camera=seen)
        write_file(folder / cls.label_file(frame), content)

    def prediction_path(self, frame_id: str) -> Path:
        return Path(f"{frame_id}.npz")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Occupancy)
        content = npz_bytes(self._to_file_ids(prediction))
        write_file(folder / self.prediction_path(frame_id), content)

    def read_prediction(self, folder: Path, frame_id: str) -> Occupancy:
        path = folder / self.prediction_path(frame_id)
        (ids,) = read_grids(path, {_OCC3D_PREDICTION: OCC3D.num_classes}, self.grid, PREDICT_AGAIN)
        with heuristic():
            if (others := (ids == 0).mean()) > _OCC3D_MOST_OTHERS:
                raise DataError(
                    f"{path} has 0 in {others:.0%} of its voxels, so that seems to mean free. "
                    "Write free as 17, since Occ3D's 0 is others."
                )
        return self._from_file_ids(ids)

    def submission_bytes(self, folder: Path, frame_id: str) -> bytes:
        """Rewrite the frame's prediction as one unnamed uint8 array, whichever tool saved it."""
        return npz_bytes(self._to_file_ids(self.read_prediction(folder, frame_id)))

    def _from_file_ids(self, ids: NDArray[np.uint8]) -> Occupancy:
        return Occupancy.from_dense(self.grid, OCC3D.classes_of(ids.ravel()))

    @staticmethod
    def _to_file_ids(occupancy: Occupancy) -> NDArray[np.uint8]:
        return _OCC3D_IDS[occupancy.dense().cpu().numpy()]


OCCUPANCY_READERS = OpenOccupancyReader, Occ3DReader, SurroundOccReader  # the first is the default


def choose_ray_origins(positions: Tensor, grid: Grid) -> Tensor:
    """Choose RayIoU's origins from the LiDAR's (N, 3) positions at the key frames of a scene.

    They are up to eight of the positions inside the grid, at even steps.
    """
    low, high = torch.tensor([grid.origin[:2], grid.far_corner[:2]])
    xy = positions[:, :2]
    inside = positions[((xy > low + _RAY_ORIGIN_MARGIN) & (xy < high - _RAY_ORIGIN_MARGIN)).all(1)]
    count = min(len(inside), _MOST_RAY_ORIGINS)
    return inside[np.linspace(0, len(inside) - 1, count).round().tolist()]
