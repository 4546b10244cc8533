"""nuScenes, with the lidarseg and OpenOccupancy benchmarks."""

from ringvox.datasets.dataset import Dataset
from ringvox.datasets.nuscenes import check, densify, drive, sample
from ringvox.datasets.nuscenes.lidarseg import ALL, SPLITS, NuScenesReader
from ringvox.datasets.nuscenes.openoccupancy import OpenOccupancyReader

_READERS = NuScenesReader, OpenOccupancyReader
DATASET = Dataset(
    "nuscenes",
    _READERS,
    (*SPLITS, ALL),
    drive.find_tables,
    check.check,
    densify.densify,
    sample.write,
)
