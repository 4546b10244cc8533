"""What a checkpoint records of its run, and whether it suits another."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ringvox import __version__
from ringvox.errors import ConfigError, DataError
from ringvox.inference.checkpoint_file import FORMAT, read_checkpoint, require_weights
from ringvox.training.data import LidarData
from ringvox.training.options import differences
from ringvox.training.tasks import Task

_SCHEDULE_OPTIONS = ("max_epochs", "max_steps", "limit_train_batches", "gradient_clip_val")
# These do not change what is learnt, as long as they lead to the same frames.
_FREE_ON_RESUME = ("root", "occupancy_root", "_split", "num_workers", "device_batch_size", "tta")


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


def require_match(path: Path, task: Task) -> None:
    """Refuse a checkpoint whose weights are not exactly those of `task`."""
    checkpoint = read_checkpoint(path)
    _require_task(path, task)
    if checkpoint["ringvox"]["classes"] != list(task.label_space.names):
        raise DataError(
            f"{path} was trained on other classes than {task.label_space.benchmark}'s. "
            "Use it with the task and dataset that it was trained for."
        )
    require_weights(path, checkpoint["state_dict"], task.state_dict())


def _require_task(path: Path, task: Task) -> None:
    if (trained_for := read_checkpoint(path)["ringvox"]["task"]) != task.task:
        raise DataError(
            f"{path} is for the task '{trained_for}', not '{task.task}'. "
            "Give a checkpoint and a recipe of one task."
        )


def start_from(path: Path, task: Task) -> None:
    """Take all of a checkpoint's weights but those of the layers that give the classes."""
    _require_task(path, task)
    modules, own = dict(task.named_modules()), task.state_dict()
    heads = tuple(f"{n}." for n, module in modules.items() if module in task.network.class_layers())
    saved = read_checkpoint(path)["state_dict"]
    weights = saved | {name: weight for name, weight in own.items() if name.startswith(heads)}
    require_weights(path, weights, own)
    task.load_state_dict(weights)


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
