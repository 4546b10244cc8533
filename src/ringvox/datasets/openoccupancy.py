"""OpenOccupancy's voxel labels, over nuScenes. A frame id is a sample token."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets.label_spaces import OPENOCCUPANCY
from ringvox.datasets.nuscenes import NuScenesReader
from ringvox.datasets.nuscenes_index import CAMERAS, KeyFrame
from ringvox.datasets.reader import DENSIFIED_MARKER, Reader, existing_folder
from ringvox.errors import ConfigError, DataError
from ringvox.io.binary import require_file
from ringvox.io.images import read_image, require_image
from ringvox.io.voxel_rows import read_occupancy
from ringvox.structures import Cameras, Occupancy, Scan

FOLDER_NAMES = ("nuScenes-Occupancy", "nuScenes-Occupancy-v0.1")
_REMEDY = (
    "Unpack OpenOccupancy's labels beside the root, or make labels with `ringvox densify`; "
    "occupancy_root names their folder."
)
_TO_PIXEL_CORNERS = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # from whole-number centres


class OpenOccupancyReader(NuScenesReader):
    """`root` is the nuScenes root. The labels are beside or in it, unless `occupancy_root` says."""

    label_space = OPENOCCUPANCY

    def __init__(
        self,
        root: str | Path,
        split: str = "val",
        occupancy_root: str | Path | None = None,
        sweeps: int = 10,
        min_distance: float = 0.0,
        cameras: Sequence[str] = (),
        image_size: tuple[int, int] = (896, 1600),
        blank_images: bool = False,
    ) -> None:
        super().__init__(root, split)
        self.sweeps, self.min_distance = sweeps, min_distance
        if unknown := [name for name in cameras if name not in CAMERAS]:
            raise ConfigError(f"There is no camera {unknown[0]}. Choose from {', '.join(CAMERAS)}.")
        if any(pixels < 1 or pixels % 32 for pixels in image_size):
            raise ConfigError(f"image_size is {list(image_size)}. Give two multiples of 32.")
        self.camera_names = [name for name in CAMERAS if name in cameras]
        self.inputs = (
            f"{sweeps} sweeps, {len(self.camera_names)} cameras" + ", blank" * blank_images
        )
        self.image_size, self.blank_images = image_size, blank_images
        if occupancy_root is None:
            places = [self.root.parent, self.root.resolve().parent, self.root]
            default = self.root.parent / FOLDER_NAMES[0]
        else:
            default = existing_folder(occupancy_root)
            places = [default]
        candidates = (place / name for place in places for name in FOLDER_NAMES)
        self.occupancy_root = next((path for path in candidates if path.is_dir()), default)
        self.densified = (self.occupancy_root / DENSIFIED_MARKER).is_file()

    def scan(self, frame_id: str) -> Scan:
        return self.scan_with_sweeps(frame_id, self.sweeps, self.min_distance)

    def scan_backwards(self, frame_id: str) -> Scan:
        return self.scan_with_sweeps(frame_id, self.sweeps, self.min_distance, backwards=True)

    def cameras(self, frame_id: str) -> Cameras | None:
        if not self.camera_names:
            return None
        index, frame = self.index, self.index.key_frames[frame_id]
        rows, paths = self._images(frame_id)
        read = map(partial(read_image, size=self.image_size), paths, index.image_sizes[rows])
        images, resized_from_file = map(np.stack, zip(*read, strict=True))
        poses = np.linalg.inv(index.world_from_lidar[frame.row]) @ index.world_from_camera[rows]
        return Cameras(
            torch.from_numpy(np.zeros_like(images) if self.blank_images else images),
            torch.from_numpy(
                resized_from_file @ _TO_PIXEL_CORNERS @ index.intrinsics[rows]
            ).float(),
            torch.from_numpy(poses[:, :3]).float(),
        )

    def _images(self, frame_id: str) -> tuple[NDArray[np.int64], list[Path]]:
        """Their rows in the index, and their files."""
        index, columns = self.index, [CAMERAS.index(name) for name in self.camera_names]
        rows = index.image_rows[index.key_frames[frame_id].number, columns]
        if (rows < 0).any():
            raise DataError(
                f"The tables in {self.root / index.version} list no image of {frame_id} by "
                f"{self.camera_names[rows.argmin()]}. Leave that camera out of --data.cameras."
            )
        return rows, [self.root / name.decode() for name in index.image_filenames[rows]]

    def check_files(self, frame_id: str, labelled: bool) -> None:
        super().check_files(frame_id, labelled=False)
        for row in self.sweep_rows(frame_id, self.sweeps)[1:]:
            self.require_sweep(row)
        for path in self._images(frame_id)[1]:
            require_image(path)
        if labelled:
            require_file(self.truth_path(frame_id), _REMEDY)

    def truth_path(self, frame_id: str) -> Path:
        return self.occupancy_root / self.prediction_path(frame_id)

    def truth(self, frame_id: str) -> Occupancy:
        return read_occupancy(self.truth_path(frame_id), _REMEDY, OPENOCCUPANCY)

    def prediction_path(self, frame_id: str) -> Path:
        return occupancy_path(self.index.key_frames[frame_id])

    # Rows of voxels, and not lidarseg's bytes.
    write_prediction, read_prediction = Reader.write_prediction, Reader.read_prediction


def occupancy_path(frame: KeyFrame) -> Path:
    return Path(f"scene_{frame.scene_token}", "occupancy", f"{frame.lidar_token}.npy")
