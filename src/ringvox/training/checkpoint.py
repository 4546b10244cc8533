"""What ringvox adds to Lightning's checkpoint, as plain data under the key "ringvox"."""

import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ringvox import __version__, models, training
from ringvox.errors import ConfigError, DataError
from ringvox.training.data import LidarData
from ringvox.training.options import differences
from ringvox.training.tasks import Task

FORMAT = 1

_LENGTH_OPTIONS = ("max_epochs", "max_steps", "limit_train_batches")
# These do not change what is learnt, as long as they lead to the same frames.
_FREE_ON_RESUME = ("root", "occupancy_root", "_split", "num_workers", "device_batch_size", "tta")


def describe(config: dict[str, Any], data: LidarData) -> dict[str, Any]:
    """All that it takes to rebuild the model and find its data."""
    return {
        "format": FORMAT,
        "version": __version__,
        "task": data.task,
        "classes": list(data.label_space.names),
        "sensor": asdict(data.sensor),
        "config": {"model": config["model"], "data": config["data"]},
        "length": {name: config["trainer"][name] for name in _LENGTH_OPTIONS},
    }


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Open a checkpoint without running code from it. Its tensors are mapped, not read."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Give a run's checkpoints/last.ckpt or best.ckpt.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile):
        raise DataError(f"{path} is damaged or is not a checkpoint. Copy it again.") from None
    if not isinstance(checkpoint, dict) or "ringvox" not in checkpoint:
        raise DataError(f"{path} is not a ringvox checkpoint. Give one that `ringvox fit` wrote.")
    if checkpoint["ringvox"]["format"] > FORMAT:
        raise DataError(f"{path} has a newer format than this ringvox reads. Upgrade ringvox.")
    return checkpoint


def saved_config(path: Path, trusted: bool) -> dict[str, Any]:
    """The checkpoint's model and data options. Parsing them imports each class that they name."""
    config = read_checkpoint(path)["ringvox"]["config"]
    config = {"model": config["model"], "data": config["data"]}
    own = [
        f"{module}.{name}"
        for package in (models, training)
        for name in package.__all__
        for module in (package.__name__, getattr(package, name).__module__)
    ]
    foreign = [name for name in _classes_named(config) if name not in own]
    if foreign and not trusted:
        raise DataError(
            f"{path} names {foreign[0]}, which is not one of ringvox's classes. "
            "If you trust the file, add --trust_checkpoint true."
        )
    return config


def _classes_named(options: dict[str, Any]) -> Iterator[object]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _classes_named(value)
        elif str(key).rpartition(".")[2] in ("class_path", "model", "data", "network", "init_args"):
            yield value  # where a class is expected, a bare string is imported too


def require_match(path: Path, task: Task) -> None:
    """Refuse a checkpoint whose weights are not exactly those of `task`."""
    checkpoint = read_checkpoint(path)
    if checkpoint["ringvox"]["classes"] != list(task.label_space.names):
        raise DataError(
            f"{path} was trained on other classes than {task.label_space.benchmark}'s. "
            "Use it with the task and dataset that it was trained for."
        )
    saved = {name: weight.shape for name, weight in checkpoint["state_dict"].items()}
    wanted = {name: weight.shape for name, weight in task.state_dict().items()}
    if different := sorted(name for name, _ in saved.items() ^ wanted.items()):
        raise DataError(
            f"{path} does not fit this model: {different[0]} differs. "
            "Leave the network's sizes as they were in training."
        )


def require_same_run(path: Path, config: dict[str, Any]) -> None:
    """Refuse to resume with options that the restored optimiser and stages would not follow."""
    saved = read_checkpoint(path)["ringvox"]
    before = saved["config"] | {"trainer": saved["length"]}
    changed = [
        f"{name} was {old} and is now {new}"
        for name, (old, new) in differences(before, config).items()
        if not name.endswith(_FREE_ON_RESUME)
    ]
    if changed:
        raise ConfigError(
            f"{path} cannot resume with other options: {'; '.join(changed)}. "
            "Resume with the run's config.yaml, or start a new run."
        )
