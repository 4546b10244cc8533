"""All the Lightning code: the tasks, the data modules, and a run's life."""

from ringvox.training.data import (
    LidarData,
    NuScenesData,
    OpenOccupancyData,
    SemanticKittiData,
)
from ringvox.training.folder_data import FolderData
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
