"""OpenOccupancy: 0.2 m voxels around the LiDAR, as rows of (z, y, x, class)."""

from pathlib import Path

from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY
from ringvox.datasets.nuscenes.index import KeyFrame
from ringvox.datasets.nuscenes.occupancy import NuScenesOccupancyReader


class OpenOccupancyReader(NuScenesOccupancyReader):
    title = "OpenOccupancy"
    label_space = file_space = OPENOCCUPANCY
    folder_names = "nuScenes-Occupancy", "nuScenes-Occupancy-v0.1"

    @staticmethod
    def label_file(frame: KeyFrame) -> Path:
        return Path(f"scene_{frame.scene_token}", "occupancy", f"{frame.lidar_token}.npy")
