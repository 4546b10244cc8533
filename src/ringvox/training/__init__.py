"""All the Lightning code: two modules, the data modules, callbacks and the run directory."""

from ringvox.training.data import (
    FolderData,
    LidarData,
    NuScenesData,
    OpenOccupancyData,
    SemanticKittiData,
)
from ringvox.training.tasks import OccupancyTask, SegmentationTask, Task

__all__ = [
    "FolderData",
    "LidarData",
    "NuScenesData",
    "OccupancyTask",
    "OpenOccupancyData",
    "SegmentationTask",
    "SemanticKittiData",
    "Task",
]
