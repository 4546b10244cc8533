"""SurroundOcc: 0.5 m voxels around the LiDAR, as rows of (x, y, z, class)."""

from pathlib import Path

from ringvox.datasets.nuscenes.classes import SURROUNDOCC
from ringvox.datasets.nuscenes.index import KeyFrame
from ringvox.datasets.nuscenes.occupancy import NuScenesOccupancyReader


class SurroundOccReader(NuScenesOccupancyReader):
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
