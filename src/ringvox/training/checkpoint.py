"""What ringvox adds to Lightning's checkpoint, as plain data under the key "ringvox"."""

import hashlib
import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from ringvox import __version__, models, training
from ringvox.errors import ConfigError, DataError
from ringvox.training.data import LidarData
from ringvox.training.options import differences
from ringvox.training.tasks import Task

FORMAT = 1

_SCHEDULE_OPTIONS = ("max_epochs", "max_steps", "limit_train_batches", "gradient_clip_val")
# These do not change what is learnt, as long as they lead to the same frames.
_FREE_ON_RESUME = ("root", "occupancy_root", "_split", "num_workers", "device_batch_size", "tta")
_CLASS_KEYS = ("class_path", "model", "data", "network", "label_space", "init_args")
_UNREADABLE = (RuntimeError, OSError, EOFError, ValueError, pickle.PickleError, zipfile.BadZipFile)


def describe(config: dict[str, Any], data: LidarData) -> dict[str, Any]:
    """All that it takes to rebuild the model, find its data, and know the run again."""
    return {
        "format": FORMAT,
        "version": __version__,
        "task": data.task,
        "classes": list(data.label_space.names),
        "sensor": asdict(data.sensor),
        "config": {"model": config["model"], "data": config["data"]},
        "length": {name: config["trainer"][name] for name in _SCHEDULE_OPTIONS},
        "seed": config["seed_everything"],
        "frames": {
            command: hashlib.sha256(" ".join(data.reader(command).frame_ids).encode()).hexdigest()
            for command in ("fit", "validate")
        },
    }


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
        expects_class = str(key).rpartition(".")[2] in _CLASS_KEYS
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, dict):
                yield from _classes_named(part)
            # Where a class is expected, a bare string is imported too; and any may be parsed again.
            elif expects_class or "class_path" in str(part):
                yield part


def require_match(path: Path, task: Task) -> None:
    """Refuse a checkpoint whose weights are not exactly those of `task`."""
    checkpoint = read_checkpoint(path)
    if (trained_for := checkpoint["ringvox"]["task"]) != task.task:
        raise DataError(
            f"{path} is for the task '{trained_for}', not '{task.task}'. "
            "Leave out the recipe; a checkpoint carries its own model."
        )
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


def require_same_run(path: Path, description: dict[str, Any]) -> None:
    """Refuse to resume with options that the restored optimiser and stages would not follow."""
    saved = read_checkpoint(path)["ringvox"]

    def options(run: dict[str, Any]) -> dict[str, Any]:
        seed = {"seed_everything": run["seed"]} if "seed" in run else {}
        return run["config"] | {"trainer": run["length"]} | seed

    changed = [
        f"{name} was {old} and is now {new}"
        for name, (old, new) in differences(options(saved), options(description)).items()
        if not name.endswith(_FREE_ON_RESUME)
    ]
    if saved.get("frames", description["frames"])["fit"] != description["frames"]["fit"]:
        was, now = (run["config"]["data"]["init_args"] for run in (saved, description))
        changed.append(
            f"the training frames of {now['train_split']} in {now['root']} are not those that "
            f"{was['train_split']} in {was['root']} had"
        )
    if changed:
        shown = changed if len(changed) < 6 else [*changed[:4], f"{len(changed) - 4} more differ"]
        raise ConfigError(
            f"{path} cannot resume with other options: {'; '.join(shown)}. "
            "Resume with the run's config.yaml, or choose another --run_dir."
        )
