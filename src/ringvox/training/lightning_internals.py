"""Every use of Lightning's private or undocumented state. pyproject.toml pins it for this file."""

import gc
import logging
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

_NEEDLESS_NOTES = ("Tip:", "TPU available", "to estimate number of stepping batches")
_NEEDLESS_WARNINGS = (
    "does not have many workers",
    "smaller than the logging",
    "LeafSpec",
    "command is available on your system but is not used",  # srun, which one node can do without
    "in eval mode at the start of training",  # the image backbone's norms
    "Using `DistributedSampler` with",  # the repeats that it adds are not scored
    "dataloader is not resumable",  # its sampler is
    "used to create the checkpoint",  # which lists callbacks that only training has
)


def silence_needless_advice() -> None:
    """Hide the notes and warnings of Lightning's that do not apply to ringvox's commands."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: not any(text in record.getMessage() for text in _NEEDLESS_NOTES)
    )
    for advice in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", f".*{advice}")


def parse_batch_limits_as_counts() -> None:
    """Make `--trainer.limit_val_batches 1` mean one batch, and not the fraction 1.0.

    Python 3.11 to 3.13 cache one `Optional[Union[int, float]]`, in whichever order some module
    wrote it first, and the parser takes the first type that fits.
    """
    for name in ("train", "val", "test", "predict"):
        Trainer.__init__.__annotations__[f"limit_{name}_batches"] = int | float | None


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """List the Trainer's callbacks, which it does not declare as an attribute."""
    return trainer.callbacks  # type: ignore[attr-defined]


def validate_and_stop(trainer: Trainer) -> None:
    """End training after this step with a validation, wherever in an epoch the step falls."""
    trainer.check_val_every_n_epoch = 1
    trainer.should_stop = True


def is_accumulating(trainer: Trainer) -> bool:
    """Tell whether some gradients still await their optimiser step."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def steps_in_epoch(trainer: Trainer) -> int:
    """Count an epoch's optimiser steps, even before Lightning has opened the loader."""
    trainer.fit_loop.setup_data()
    batches = min(trainer.num_training_batches, sys.maxsize)  # a stream has no end
    return -(-int(batches) // trainer.accumulate_grad_batches)


def log_at_step(trainer: Trainer, step: int) -> None:
    """Set the loggers' step, which slips by one on some resumes and is 0 in an evaluation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def stop_logging(trainer: Trainer, keys: Iterable[str]) -> None:
    """Drop logged `keys`, whose last values Lightning would log again at every later step."""
    for key in keys:
        trainer.fit_loop._results.pop(f"training_step.{key}", None)
        trainer.callback_metrics.pop(key, None)
        trainer.logged_metrics.pop(key, None)


def averaged_copies(trainer: Trainer) -> list[Any]:
    """List the copies of the LightningModule that hold its averaged weights."""
    callbacks = callbacks_of(trainer)
    averages = (each._average_model for each in callbacks if isinstance(each, WeightAveraging))
    return [average.module for average in averages if average is not None]


def wandb_arguments(logger: WandbLogger) -> dict[str, Any]:
    """Give the arguments of `wandb.init` that the user set on a logger, without the defaults."""
    defaults = {"project": "lightning_logs", "dir": ".", "resume": "allow"}
    given = logger._wandb_init | ({"mode": "offline"} if logger._offline else {})
    return {name: value for name, value in given.items() if value not in (None, defaults.get(name))}


def restate_progress(checkpoint: dict[str, Any], accumulated: int) -> tuple[int, int]:
    """Rewrite a checkpoint's loop counters as they would stand at the start of the next step.

    The counters count batches, and on today's devices a step accumulates `accumulated` of them.
    It returns the next step's epoch, and its index in that epoch.
    """
    loop = checkpoint["loops"]["fit_loop"]
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    epoch = max(epochs["current"]["started"] - 1, 0)
    place = steps["current"]["completed"]
    if batches["is_last_batch"]:
        epoch, place = epoch + 1, 0

    def count(progress: dict[str, Any], total: int, current: int) -> None:
        for name, value in (("total", total), ("current", current)):
            progress[name] = dict.fromkeys(progress[name], value)

    step = checkpoint["global_step"]
    validation = loop["epoch_loop.val_loop.batch_progress"]
    count(epochs, epoch, epoch)
    if place:  # the epoch has begun
        for counters in epochs.values():
            counters["ready"] = counters["started"] = epoch + 1
    count(batches, step * accumulated, place * accumulated)
    count(steps, step, place)
    count(validation, 0, 0)
    batches["is_last_batch"] = validation["is_last_batch"] = False
    return epoch, place


class IdleWeights:
    """Keeps the weights that the current stage does not train out of DDP's all-reduce.

    DDP chooses its weights when it is built, so each stage builds it again.
    """

    def __init__(self) -> None:
        self.parts: Sequence[nn.Module] = []
        self.frozen: list[Tensor] = []

    def leave_out(self, parts: Sequence[nn.Module], trainer: Trainer) -> None:
        """Freeze `parts` and rebuild DDP. Every rank must call this, between optimiser steps."""
        strategy = trainer.strategy
        if list(parts) == self.parts or type(strategy) is not DDPStrategy:
            return
        self.restore()
        # They are frozen, since a gradient that is not reduced would make the ranks diverge.
        self.parts = list(parts)
        self.frozen = [
            w.requires_grad_(False) for part in parts for w in part.parameters() if w.requires_grad
        ]
        strategy.model = trainer.lightning_module
        gc.collect()  # frees the previous wrapper, with its buckets and its hooks
        strategy.configure_ddp()

    def restore(self) -> None:
        """Unfreeze the weights that `leave_out` froze."""
        for weight in self.frozen:
            weight.requires_grad_()
        self.parts, self.frozen = [], []
