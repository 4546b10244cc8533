"""The occupancy benchmarks on nuScenes. The first is the default."""

from ringvox.datasets.nuscenes.occ3d import Occ3DReader
from ringvox.datasets.nuscenes.openoccupancy import OpenOccupancyReader
from ringvox.datasets.nuscenes.surroundocc import SurroundOccReader

OCCUPANCY_READERS = OpenOccupancyReader, Occ3DReader, SurroundOccReader
