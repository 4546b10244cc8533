"""The built-in datasets, one folder each. Downloads are read as they unpack, and never changed."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ringvox.datasets import nuscenes, semantickitti
from ringvox.datasets.check import Findings, check_through_readers
from ringvox.datasets.dataset import Dataset
from ringvox.datasets.nuscenes.occupancy import Occ3DReader, OpenOccupancyReader, SurroundOccReader
from ringvox.datasets.nuscenes.readers import NuScenesReader
from ringvox.datasets.predictions import score, write_submission
from ringvox.datasets.reader import Reader, existing_folder
from ringvox.datasets.semantickitti.readers import (
    SemanticKittiCompletionReader,
    SemanticKittiReader,
)
from ringvox.errors import ConfigError, DataError, explain_missing_module
from ringvox.io.files import cache_folder, writing_to
from ringvox.metrics import Report

DATASETS = [nuscenes.DATASET, semantickitti.DATASET]

READERS = {
    reader.label_space.benchmark: reader for dataset in DATASETS for reader in dataset.readers
}
"""The reader class of each benchmark, by the benchmark's name."""

SAMPLE = "@sample"
"""The root that stands for the generated sample."""

_SAMPLE_REVISION = 3  # raise it when the generator's output changes, so that caches are not reused

__all__ = [
    "Dataset",
    "NuScenesReader",
    "Occ3DReader",
    "OpenOccupancyReader",
    "Reader",
    "SemanticKittiCompletionReader",
    "SemanticKittiReader",
    "SurroundOccReader",
    "check_dataset",
    "score_predictions",
    "submit_predictions",
]


def recognise(root: str | Path) -> dict[Dataset, Path]:
    """Find the datasets at or near a folder (usually one), each with its own top folder."""
    folder = existing_folder(root)
    found = {dataset: top for dataset in DATASETS if (top := dataset.find(folder))}
    if not found:
        raise DataError(
            f"{folder} holds neither SemanticKITTI's sequences/ nor nuScenes' v1.0-* tables. "
            "Give the folder that the dataset unpacked into. For a reader of your own, `check` "
            "takes --benchmark."
        )
    return found


def check_dataset(
    root: str | Path,
    occupancy_root: str | None = None,
    benchmark: str | None = None,
    splits: Sequence[str] | None = None,
) -> list[Findings]:
    """Read every file of each dataset in `root`, and return the counts and faults of each.

    With a `benchmark`, its reader reads each frame of `splits`; by default `train` and `val`.
    """
    if occupancy_root:
        existing_folder(occupancy_root)
    if benchmark is None:
        if splits:
            raise ConfigError("--splits is only for a --benchmark. Leave it out.")
        return [dataset.check(top, occupancy_root) for dataset, top in recognise(root).items()]
    readers, splits = [reader_class_of(benchmark)], splits or ("train", "val")
    return [
        check_through_readers(benchmark, readers, splits, existing_folder(root), occupancy_root)
    ]


def score_predictions(
    benchmark: str,
    root: str | Path,
    predictions: str | Path,
    split: str = "val",
    occupancy_root: str | None = None,
    ray_iou: bool | None = None,
) -> Report:
    """Score a split's saved predictions, given their folder or the directory of their run."""
    return score(open_benchmark(benchmark, root, split, occupancy_root, ray_iou), Path(predictions))


def submit_predictions(
    benchmark: str, root: str | Path, predictions: str | Path, out: str | Path, split: str = "test"
) -> Reader:
    """Check a split's saved predictions, and zip them for a leaderboard. Returns the split."""
    reader = open_benchmark(benchmark, root, split)
    if not reader.has_leaderboard:
        raise ConfigError(f"{benchmark} has no leaderboard. Use `ringvox score`.")
    write_submission(reader, Path(predictions), Path(out).expanduser())
    return reader


def reader_class_of(benchmark: str) -> type[Reader]:
    """Return the reader of a built-in benchmark, or import one by a path like `module.MyReader`."""
    if benchmark in READERS:
        return READERS[benchmark]
    advice = f"Give a Reader's import path, or one of: {', '.join(READERS)}."
    try:
        found = resolve_name(benchmark) if "." in benchmark else None
    except (ImportError, AttributeError, ValueError) as error:
        found = None
        advice = explain_missing_module(error) or advice
    if not (isinstance(found, type) and issubclass(found, Reader)):
        raise ConfigError(f"{benchmark} is no benchmark. {advice}")
    return found


def open_benchmark(
    name: str,
    root: str | Path,
    split: str,
    occupancy_root: str | None = None,
    ray_iou: bool | None = None,
) -> Reader:
    """Open one split of the benchmark called `name`, and print what the split leaves out."""
    reader_class = reader_class_of(name)
    options: dict[str, Any] = {}
    if occupancy_root:
        if reader_class.label_space.task != "occ":
            raise ConfigError("--occupancy_root is only for occupancy benchmarks. Leave it out.")
        options["occupancy_root"] = occupancy_root
    if ray_iou is not None:
        if not reader_class.supports_ray_iou:
            raise ConfigError("--ray_iou is only for occupancy on nuScenes. Leave it out.")
        options["ray_iou"] = ray_iou
    reader = reader_class.open(resolve_root(root, reader_class), split, **options)
    if not len(reader):
        raise DataError(f"{root} has no frames in the split {split}. Check both.")
    reader.print_notes()
    return reader


def dataset_of(reader_class: type[Reader]) -> Dataset | None:
    """Return the built-in dataset that has this reader class, or one of its base classes."""
    return next((each for each in DATASETS if issubclass(reader_class, each.readers)), None)


def resolve_root(root: str | Path, reader_class: type[Reader]) -> Path:
    """Return `root` as a path. `@sample` is generated into the user's cache on its first use."""
    if root != SAMPLE:
        return Path(root)
    dataset = dataset_of(reader_class)
    if dataset is None or dataset.write_sample is None:
        raise ConfigError(
            f"There is no generated sample for {reader_class.__name__}. Give a folder."
        )
    folder = cache_folder() / f"sample-{_SAMPLE_REVISION}-{dataset.name}"
    if not folder.is_dir():
        print(f"Generating the synthetic sample in {folder}")
        with writing_to(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                temporary = Path(scratch, "sample")
                dataset.write_sample(temporary)
                try:
                    temporary.rename(folder)
                except OSError:
                    if not folder.is_dir():  # else another process finished first
                        raise
    return folder / dataset.name
