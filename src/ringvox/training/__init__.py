"""All the Lightning code: two modules, three data modules, callbacks and the run directory."""

from ringvox.training.data import (
    LidarData,
    NuScenesData,
    OpenOccupancyData,
    SemanticKittiData,
)
from ringvox.training.tasks import OccupancyTask, SegmentationTask, Task

__all__ = [
    "LidarData",
    "NuScenesData",
    "OccupancyTask",
    "OpenOccupancyData",
    "SegmentationTask",
    "SemanticKittiData",
    "Task",
]
