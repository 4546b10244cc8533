"""Opening a checkpoint safely. What ringvox adds to Lightning's is plain data under "ringvox"."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ringvox.errors import DataError

FORMAT = 1
OWN_CLASSES = [
    f"ringvox.{package}{spelling}.{name}"
    for package, module, names in [
        ("models", ".rapid_seg.network", ["RapidSeg"]),
        ("models", ".pvp.network", ["PVP"]),
        ("training", ".tasks", ["SegmentationTask", "OccupancyTask"]),
        (
            "training",
            ".data",
            ["SemanticKittiData", "NuScenesData", "OpenOccupancyData", "FolderData"],
        ),
    ]
    for name in names
    for spelling in ("", module)
]

_CLASS_KEYS = ("class_path", "model", "data", "network", "label_space", "init_args")
_UNREADABLE = (RuntimeError, OSError, EOFError, ValueError, pickle.PickleError, zipfile.BadZipFile)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Open a checkpoint without running code from it. Its tensors are mapped, not read."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Give a run's checkpoints/last.ckpt or best.ckpt.")
    state = path.stat()
    return _read(path, (state.st_dev, state.st_ino, state.st_size, state.st_ctime_ns))


@lru_cache(maxsize=1)
def _read(path: Path, stamp: tuple[int, ...]) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch reads past a wrong checksum
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except _UNREADABLE:
        raise DataError(f"{path} is damaged or is not a checkpoint. Copy it again.") from None
    match checkpoint:
        case {"ringvox": {"format": int(number)}} if number > FORMAT:
            raise DataError(f"{path} has a newer format than this ringvox reads. Upgrade ringvox.")
        case {"state_dict": {}, "ringvox": {"classes": _, "config": {"model": {}, "data": {}}}}:
            return checkpoint
    raise DataError(f"{path} is not a ringvox checkpoint. Give one that `ringvox fit` wrote.")


def saved_config(path: Path, trusted: bool) -> dict[str, Any]:
    """The checkpoint's model and data options. Parsing them imports each class that they name."""
    config = read_checkpoint(path)["ringvox"]["config"]
    config = {"model": config["model"], "data": config["data"]}
    foreign = [name for name in _classes_named(config) if name not in OWN_CLASSES]
    if foreign and not trusted:
        raise DataError(
            f"{path} names {foreign[0]}, which is not one of ringvox's classes. "
            "If you trust the file, add --trust_checkpoint true."
        )
    return config


def _classes_named(options: dict[str, Any]) -> Iterator[object]:
    for key, value in options.items():
        expects_class = str(key).rpartition(".")[2] in _CLASS_KEYS
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, dict):
                yield from _classes_named(part)
            # Where a class is expected, a bare string is imported too; and any may be parsed again.
            elif expects_class or "class_path" in str(part):
                yield part


def require_weights(path: Path, saved: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> None:
    """Refuse a partial load."""
    ours, theirs = ({name: w.shape for name, w in each.items()} for each in (wanted, saved))
    if different := sorted(name for name, _ in ours.items() ^ theirs.items()):
        raise DataError(
            f"{path} does not fit this model: {different[0]} differs. "
            "Leave the network's sizes as they were in training."
        )
