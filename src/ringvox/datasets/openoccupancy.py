"""OpenOccupancy's voxel labels, over nuScenes. A frame id is a sample token."""

from pathlib import Path

import numpy as np
import torch

from ringvox.datasets.label_spaces import OPENOCCUPANCY
from ringvox.datasets.nuscenes import NuScenesReader
from ringvox.datasets.reader import PREDICT_AGAIN, existing_folder
from ringvox.errors import DataError
from ringvox.structures import NOISE, Labels, Occupancy, Scan

FOLDER_NAMES = ("nuScenes-Occupancy", "nuScenes-Occupancy-v0.1")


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
    ) -> None:
        super().__init__(root, split)
        self.sweeps, self.min_distance = sweeps, min_distance
        if occupancy_root is None:
            places = [self.root.parent, self.root.resolve().parent, self.root]
            default = self.root.parent / FOLDER_NAMES[0]
        else:
            default = existing_folder(occupancy_root)
            places = [default]
        candidates = (place / name for place in places for name in FOLDER_NAMES)
        self.occupancy_root = next((path for path in candidates if path.is_dir()), default)

    def scan(self, frame_id: str) -> Scan:
        return self.scan_with_sweeps(frame_id, self.sweeps, self.min_distance)

    def scan_backwards(self, frame_id: str) -> Scan:
        return self.scan_with_sweeps(frame_id, self.sweeps, self.min_distance, backwards=True)

    def truth(self, frame_id: str) -> Occupancy:
        remedy = "Unpack OpenOccupancy's labels beside the root, or name their occupancy_root."
        return read_occupancy(self.occupancy_root / self.prediction_path(frame_id), remedy)

    def prediction_path(self, frame_id: str) -> Path:
        frame = self.index.key_frames[frame_id]
        return Path(f"scene_{frame.scene_token}", "occupancy", f"{frame.lidar_token}.npy")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        assert isinstance(prediction, Occupancy)
        write_occupancy(self._new_prediction_file(folder, frame_id), prediction)

    def read_prediction(self, folder: Path, frame_id: str) -> Occupancy:
        path = folder / self.prediction_path(frame_id)
        prediction = read_occupancy(path, PREDICT_AGAIN)
        if (prediction.labels == NOISE).any():
            raise DataError(f"{path} predicts class 0, which is noise. Leave free voxels unlisted.")
        return prediction


def read_occupancy(path: Path, remedy: str) -> Occupancy:
    """Read rows of (z, y, x, class) or (z, y, x, vx, vy, vz, class), where class 0 is noise."""
    grid = OPENOCCUPANCY.grid
    assert grid is not None
    if not path.is_file():
        raise DataError(f"{path} is missing. {remedy}")
    try:
        rows = np.load(path)
    except (ValueError, EOFError):
        raise DataError(f"{path} is truncated or is not a numeric .npy file. {remedy}") from None
    if not rows.size:
        rows = np.zeros((0, 4))
    if rows.ndim != 2 or rows.shape[1] not in (4, 7) or rows.dtype.kind not in "iuf":
        raise DataError(f"{path} holds {rows.dtype} {rows.shape}, not 4 or 7 columns. {remedy}")
    rows = rows[:, [2, 1, 0, -1]]
    if not ((rows >= 0) & (rows < np.array([*grid.shape, len(OPENOCCUPANCY.names)]))).all():
        raise DataError(
            f"{path} does not hold (z, y, x, class) rows with z below 40, x and y below 512 and "
            f"classes up to 16; it may be another benchmark's, such as SurroundOcc's. {remedy}"
        )
    columns = torch.from_numpy(rows.astype(np.int64))
    labels = columns[:, 3].masked_fill(columns[:, 3] == 0, NOISE)
    return Occupancy.by_majority(grid, columns[:, :3], labels)


def write_occupancy(path: Path, occupancy: Occupancy) -> None:
    classes = occupancy.labels.masked_fill(occupancy.labels == NOISE, 0)
    np.save(path, torch.column_stack([occupancy.voxels.flip(1), classes]).short().cpu().numpy())
