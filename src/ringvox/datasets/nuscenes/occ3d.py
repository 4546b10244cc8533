"""Occ3D-nuScenes: 0.4 m voxels in the vehicle's frame, scored where its cameras see."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.nuscenes.classes import OCC3D
from ringvox.datasets.nuscenes.index import KeyFrame
from ringvox.datasets.nuscenes.occupancy import NuScenesOccupancyReader
from ringvox.datasets.reader import PREDICT_AGAIN
from ringvox.errors import DataError
from ringvox.io.files import write_file
from ringvox.io.voxel_arrays import npz_bytes, read_grids
from ringvox.scans.plausibility import heuristic
from ringvox.structures import NOISE, Labels, Occupancy

_PREDICTED = "arr_0 or pred"  # the challenge's array is unnamed, and SparseOcc's is `pred`
_MOST_OTHERS = 0.25  # of a grid; a real one is about 94% free, and under 1% others
# By class. Noise is a thing of no listed class, which is what "others" holds.
_FILE_IDS = np.zeros(NOISE + 1, np.uint8)
_FILE_IDS[: len(OCC3D.raw_ids)] = [own[0] for own in OCC3D.raw_ids]


class Occ3DReader(NuScenesOccupancyReader):
    """Scans and cameras are given in the vehicle's frame. Without `camera_mask`, training uses
    every voxel; the scores always use the mask."""

    title = "Occ3D"
    label_space = file_space = OCC3D
    folder_names = (
        "gts",
        *(f"{name}/gts" for name in ("Occ3D-nuScenes", "Occupancy3D-nuScenes-trainval")),
        "Occupancy3D-nuScenes-mini/gts",
    )
    has_leaderboard = ray_iou = True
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
        return self._occupancy(ids), torch.from_numpy(mask != 0)

    @classmethod
    def write_labels(cls, path: Path, occupancy: Occupancy) -> None:
        """Every voxel counts as seen."""
        seen = np.ones(occupancy.grid.shape, np.uint8)
        write_file(path, npz_bytes(semantics=_ids(occupancy), mask_lidar=seen, mask_camera=seen))

    def prediction_path(self, frame_id: str) -> Path:
        return Path(f"{frame_id}.npz")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Occupancy)
        write_file(folder / self.prediction_path(frame_id), npz_bytes(_ids(prediction)))

    def read_prediction(self, folder: Path, frame_id: str) -> Occupancy:
        path, limits = folder / self.prediction_path(frame_id), {_PREDICTED: OCC3D.num_classes}
        (ids,) = read_grids(path, limits, self.grid, PREDICT_AGAIN)
        with heuristic():
            if (others := (ids == 0).mean()) > _MOST_OTHERS:
                raise DataError(
                    f"{path} has 0 in {others:.0%} of its voxels, so that seems to mean free. "
                    "Write free as 17, since Occ3D's 0 is others."
                )
        return self._occupancy(ids)

    def submitted(self, folder: Path, frame_id: str) -> bytes:
        """As one unnamed uint8 array, whatever wrote it."""
        return npz_bytes(_ids(self.read_prediction(folder, frame_id)))

    def _occupancy(self, ids: NDArray[np.uint8]) -> Occupancy:
        return Occupancy.from_dense(self.grid, OCC3D.classes_of(ids.ravel()))


def _ids(occupancy: Occupancy) -> NDArray[np.uint8]:
    return _FILE_IDS[occupancy.dense().cpu().numpy()]
