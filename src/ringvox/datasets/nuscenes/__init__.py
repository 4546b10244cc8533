"""nuScenes, with the lidarseg, OpenOccupancy, Occ3D and SurroundOcc benchmarks."""

from ringvox.datasets.dataset import Dataset
from ringvox.datasets.nuscenes import check, densify, drive, sample
from ringvox.datasets.nuscenes.benchmarks import OCCUPANCY_READERS
from ringvox.datasets.nuscenes.lidarseg import ALL, SPLITS, NuScenesReader
from ringvox.datasets.nuscenes.occ3d import Occ3DReader
from ringvox.datasets.nuscenes.openoccupancy import OpenOccupancyReader
from ringvox.datasets.nuscenes.surroundocc import SurroundOccReader

__all__ = ["NuScenesReader", "Occ3DReader", "OpenOccupancyReader", "SurroundOccReader"]

DATASET = Dataset(
    "nuscenes",
    (NuScenesReader, *OCCUPANCY_READERS),
    (*SPLITS, ALL),
    drive.find_tables,
    check.check,
    densify.densify,
    sample.write,
)
