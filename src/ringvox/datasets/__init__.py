"""One folder for each dataset. They read the downloads as they unpack, and never write there."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from ringvox.datasets import nuscenes, semantickitti
from ringvox.datasets.dataset import Dataset
from ringvox.datasets.nuscenes import (
    NuScenesReader,
    Occ3DReader,
    OpenOccupancyReader,
    SurroundOccReader,
)
from ringvox.datasets.nuscenes.occupancy import NuScenesOccupancyReader
from ringvox.datasets.reader import Reader, existing_folder
from ringvox.datasets.semantickitti import SemanticKittiCompletionReader, SemanticKittiReader
from ringvox.errors import ConfigError, DataError
from ringvox.io.files import cache_folder, writing_to

DATASETS = (nuscenes.DATASET, semantickitti.DATASET)
READERS = {reader.label_space.benchmark: reader for each in DATASETS for reader in each.readers}

SAMPLE = "@sample"
"""The root that stands for the generated sample."""

_SAMPLE_REVISION = 3  # raise it when the generator's output changes, so that caches are not reused

__all__ = [
    "NuScenesReader",
    "Occ3DReader",
    "OpenOccupancyReader",
    "Reader",
    "SemanticKittiCompletionReader",
    "SemanticKittiReader",
    "SurroundOccReader",
]


def recognise(root: str | Path) -> dict[Dataset, Path]:
    """The datasets that a folder holds, which is usually one, each with its own level."""
    folder = existing_folder(root)
    if found := {each: level for each in DATASETS if (level := each.find(folder))}:
        return found
    raise DataError(
        f"{folder} holds neither SemanticKITTI's sequences/ nor nuScenes' v1.0-* tables. "
        "Give the folder that the dataset unpacked into."
    )


def open_benchmark(
    name: str, root: str, split: str, occupancy_root: str | None = None, ray_iou: bool | None = None
) -> Reader:
    reader: Callable[..., Reader] = READERS[name]
    if occupancy_root and READERS[name].label_space.task != "occ":
        raise ConfigError("--occupancy_root is only for occupancy benchmarks. Leave it out.")
    if ray_iou is not None and not issubclass(READERS[name], NuScenesOccupancyReader):
        raise ConfigError("--ray_iou is only for occupancy on nuScenes. Leave it out.")
    given = {"occupancy_root": occupancy_root or None, "ray_iou": ray_iou}
    labels = {option: value for option, value in given.items() if value is not None}
    return reader(resolve_root(root, READERS[name]), split, **labels).announced()


def resolve_root(root: str | Path, reader: type[Reader]) -> Path:
    """`root` as a path. The sample is generated into the user's cache the first time."""
    if root != SAMPLE:
        return Path(root)
    dataset = next((each for each in DATASETS if issubclass(reader, each.readers)), None)
    if dataset is None:
        raise ConfigError(f"There is no generated sample for {reader.__name__}. Give a folder.")
    folder = cache_folder() / f"sample-{_SAMPLE_REVISION}-{dataset.name}"
    if not folder.is_dir():
        print(f"Generating the synthetic sample in {folder}")
        with writing_to(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                dataset.write_sample(draft := Path(scratch, "sample"))
                try:
                    draft.rename(folder)
                except OSError:
                    if not folder.is_dir():  # else another process finished first
                        raise
    return folder / dataset.name
