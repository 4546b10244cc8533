"""All the Lightning code: the tasks, the data modules, and in `run/`, the commands."""

from ringvox.training.data import (
    BenchmarkData,
    DriveData,
    FolderData,
    LidarData,
    NuScenesData,
    Occ3DData,
    OpenOccupancyData,
    SemanticKittiData,
    SurroundOccData,
)
from ringvox.training.optimiser import Optimiser, ParameterGroup
from ringvox.training.tasks import JointTask, OccupancyTask, SegmentationTask, Task

__all__ = [
    "BenchmarkData",
    "DriveData",
    "FolderData",
    "JointTask",
    "LidarData",
    "NuScenesData",
    "Occ3DData",
    "OccupancyTask",
    "OpenOccupancyData",
    "Optimiser",
    "ParameterGroup",
    "SegmentationTask",
    "SemanticKittiData",
    "SurroundOccData",
    "Task",
]
