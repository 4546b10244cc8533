"""Every use of Lightning's private state. pyproject.toml bounds its version for this file."""

import sys
from collections.abc import Iterable
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loggers import WandbLogger


def is_accumulating(trainer: Trainer) -> bool:
    """Whether some gradients still await their optimiser step."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def steps_in_epoch(trainer: Trainer) -> int:
    """Before training starts, when Lightning has not yet opened the loader."""
    trainer.fit_loop.setup_data()
    batches = min(trainer.num_training_batches, sys.maxsize)  # a stream has no end
    return -(-int(batches) // trainer.accumulate_grad_batches)


def log_at_step(trainer: Trainer, step: int) -> None:
    """The loggers' step is a counter of its own, which slips by one on some resumes and is 0 in
    an evaluation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def stop_logging(trainer: Trainer, keys: Iterable[str]) -> None:
    """Lightning logs the last value of each key of `training_step` again at every later step."""
    for key in keys:
        trainer.fit_loop._results.pop(f"training_step.{key}", None)
        trainer.callback_metrics.pop(key, None)
        trainer.logged_metrics.pop(key, None)


def averaged_copies(trainer: Trainer) -> list[Any]:
    """The copies of the LightningModule that hold its averaged weights."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    averages = (each._average_model for each in callbacks if isinstance(each, WeightAveraging))
    return [average.module for average in averages if average is not None]


def wandb_arguments(logger: WandbLogger) -> dict[str, Any]:
    """Those of `wandb.init` that the user gave the logger, without Lightning's defaults."""
    defaults = {"project": "lightning_logs", "dir": ".", "resume": "allow"}
    given = logger._wandb_init | ({"mode": "offline"} if logger._offline else {})
    return {name: value for name, value in given.items() if value not in (None, defaults.get(name))}


def restate_progress(checkpoint: dict[str, Any], accumulated: int) -> tuple[int, int]:
    """Rewrite Lightning's counters as at the start of the next step, and give its epoch and its
    place in that. They count batches, of which a step accumulates so many on today's devices."""
    loop = checkpoint["loops"]["fit_loop"]
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    epoch, place = max(epochs["current"]["started"] - 1, 0), steps["current"]["completed"]
    if batches["is_last_batch"]:
        epoch, place = epoch + 1, 0

    def count(progress: dict[str, Any], total: int, current: int) -> None:
        for name, value in (("total", total), ("current", current)):
            progress[name] = dict.fromkeys(progress[name], value)

    step, validation = checkpoint["global_step"], loop["epoch_loop.val_loop.batch_progress"]
    count(epochs, epoch, epoch)
    for counters in epochs.values() if place else ():
        counters["ready"] = counters["started"] = epoch + 1
    count(batches, step * accumulated, place * accumulated)
    count(steps, step, place)
    count(validation, 0, 0)
    batches["is_last_batch"] = validation["is_last_batch"] = False
    return epoch, place
