"""OpenOccupancy's voxel labels, over nuScenes. A frame id is a sample token."""

from functools import cached_property
from pathlib import Path
from typing import Any

from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY
from ringvox.datasets.nuscenes.index import CAMERAS, KeyFrame
from ringvox.datasets.nuscenes.lidarseg import NuScenesReader
from ringvox.datasets.reader import DENSIFIED_MARKER, Reader, existing_folder
from ringvox.errors import ConfigError
from ringvox.io.binary import require_file
from ringvox.io.images import require_image
from ringvox.io.voxel_rows import read_occupancy
from ringvox.sensors import Inputs
from ringvox.structures import Cameras, Occupancy, Scan

SWEEPS = 10  # as the benchmark's baselines have
FOLDER_NAMES = ("nuScenes-Occupancy", "nuScenes-Occupancy-v0.1")
_REMEDY = (
    "Unpack OpenOccupancy's labels beside the root, or make labels with `ringvox densify`; "
    "occupancy_root names their folder."
)


class OpenOccupancyReader(NuScenesReader):
    """`root` is the nuScenes root. The labels are beside or in it, unless `occupancy_root` says.

    The other options are the fields of `Inputs`.
    """

    label_space = OPENOCCUPANCY
    has_leaderboard = False
    inputs: Inputs

    def __init__(
        self,
        root: str | Path,
        split: str = "val",
        occupancy_root: str | Path | None = None,
        **inputs: Any,
    ) -> None:
        super().__init__(root, split)
        self.inputs = Inputs(**{"sweeps": SWEEPS, **inputs})
        if unknown := [name for name in self.inputs.cameras if name not in CAMERAS]:
            raise ConfigError(f"There is no camera {unknown[0]}. Choose from {', '.join(CAMERAS)}.")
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
        return self.drive.with_sweeps(self.key_frame(frame_id).row, self.inputs)

    def scan_backwards(self, frame_id: str) -> Scan:
        row = self.key_frame(frame_id).row
        return self.drive.with_sweeps(row, self.inputs, until=self._rows_of_other_splits)

    @cached_property
    def _rows_of_other_splits(self) -> set[int]:
        others = self.drive.index.key_frames.keys() - set(self.frame_ids)
        return {self.key_frame(token).row for token in others}

    def cameras(self, frame_id: str) -> Cameras | None:
        frame = self.key_frame(frame_id)
        return self.drive.cameras(frame, self.inputs) if self.inputs.cameras else None

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        drive, frame = self.drive, self.key_frame(frame_id)
        paths = super().check_files(frame_id, labelled=False)
        paths += map(drive.scan_path, drive.sweep_rows(frame.row, self.inputs.sweeps)[1:])
        for path in drive.images(frame, self.inputs.cameras).values():
            require_image(path)
            paths.append(path)
        if labelled:
            require_file(self.truth_path(frame_id), _REMEDY)
            paths.append(self.truth_path(frame_id))
        return paths

    def truth_path(self, frame_id: str) -> Path:
        return self.occupancy_root / self.prediction_path(frame_id)

    def truth(self, frame_id: str) -> Occupancy:
        return read_occupancy(self.truth_path(frame_id), _REMEDY, OPENOCCUPANCY)

    def prediction_path(self, frame_id: str) -> Path:
        return occupancy_path(self.key_frame(frame_id))

    # Rows of voxels, and not lidarseg's bytes.
    write_prediction, read_prediction = Reader.write_prediction, Reader.read_prediction


def occupancy_path(frame: KeyFrame) -> Path:
    return Path(f"scene_{frame.scene_token}", "occupancy", f"{frame.lidar_token}.npy")
