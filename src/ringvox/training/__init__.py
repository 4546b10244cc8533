"""All the Lightning code: the tasks, the data modules, and a run's life."""

from ringvox.training.data import (
    FolderData,
    LidarData,
    NuScenesData,
    OpenOccupancyData,
    SemanticKittiData,
)
from ringvox.training.optimiser import Optimiser, ParameterGroup
from ringvox.training.tasks import OccupancyTask, SegmentationTask, Task

__all__ = [
    "FolderData",
    "LidarData",
    "NuScenesData",
    "OccupancyTask",
    "OpenOccupancyData",
    "Optimiser",
    "ParameterGroup",
    "SegmentationTask",
    "SemanticKittiData",
    "Task",
]
