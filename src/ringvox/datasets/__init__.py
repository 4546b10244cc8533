"""One reader for each benchmark. They read the downloads as they unpack, and never write there."""

from pathlib import Path
from typing import Any, Literal

from ringvox.datasets.nuscenes import NuScenesReader, find_tables
from ringvox.datasets.openoccupancy import OpenOccupancyReader
from ringvox.datasets.reader import Reader, existing_folder
from ringvox.datasets.semantickitti import SemanticKittiReader, find_sequences
from ringvox.datasets.semantickitti_completion import SemanticKittiCompletionReader
from ringvox.errors import DataError

READERS: dict[str, Any] = {
    "semantickitti": SemanticKittiReader,
    "nuscenes": NuScenesReader,
    "openoccupancy": OpenOccupancyReader,
    "semantickitti-completion": SemanticKittiCompletionReader,
}
"""By benchmark. Each takes the root and the split."""

__all__ = [
    "READERS",
    "NuScenesReader",
    "OpenOccupancyReader",
    "Reader",
    "SemanticKittiCompletionReader",
    "SemanticKittiReader",
    "recognise",
]


def recognise(root: str | Path) -> Literal["nuscenes", "semantickitti"]:
    """Which dataset a folder holds."""
    folder = existing_folder(root)
    if find_tables(folder):
        return "nuscenes"
    if find_sequences(folder):
        return "semantickitti"
    raise DataError(
        f"{folder} holds neither SemanticKITTI's sequences/ nor nuScenes' v1.0-* tables. "
        "Give the folder that the dataset unpacked into."
    )
