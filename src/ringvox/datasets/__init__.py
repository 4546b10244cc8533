"""One reader for each benchmark. They read the downloads as they unpack, and never write there."""

from collections.abc import Callable

from ringvox.datasets.nuscenes import NuScenesReader
from ringvox.datasets.openoccupancy import OpenOccupancyReader
from ringvox.datasets.reader import Reader
from ringvox.datasets.semantickitti import SemanticKittiReader

READERS: dict[str, Callable[..., Reader]] = {
    "semantickitti": SemanticKittiReader,
    "nuscenes": NuScenesReader,
    "openoccupancy": OpenOccupancyReader,
}
"""By benchmark. Each takes the root and the split."""

__all__ = ["READERS", "NuScenesReader", "OpenOccupancyReader", "Reader", "SemanticKittiReader"]
