"""When checkpoints are written, and how a run goes on from one."""

import math
from pathlib import Path
from typing import Any, cast

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ringvox.errors import RingvoxError
from ringvox.inference.checkpoint_file import read_checkpoint
from ringvox.io.files import replacing
from ringvox.training.data import LidarData
from ringvox.training.run_directory import RunDirectory
from ringvox.training.tasks import Task


class WholeFiles(TorchCheckpointIO):
    """Lightning's own writer may copy across file systems, which a kill can leave half done."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        if not all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()):
            raise RingvoxError(
                f"The weights are not finite after step {checkpoint['global_step']}, so {path} "
                "was left as it is. Lower the learning rate."
            )
        try:
            with replacing(Path(path), durable=True) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch raises the second while handling the first
            cause = getattr(error, "strerror", None) or getattr(
                error.__context__, "strerror", error
            )
            raise RingvoxError(
                f"Cannot write {path}: {cause}. The previous checkpoint is intact; make room, and "
                "resume the run."
            ) from None


class Checkpoints(Checkpoint):
    """`last.ckpt` before each validation and after each epoch; `best.ckpt` at the final stage's
    highest mIoU."""

    def __init__(self, run: RunDirectory, data: LidarData, description: dict[str, Any]) -> None:
        self.run, self.data, self.description = run, data, description
        self.best, self.saved_step = -math.inf, 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = trainer.strategy.broadcast(self.run)  # rank 0 named it

    def save_last(self, trainer: Trainer) -> None:
        between_steps = trainer.fit_loop.epoch_loop._should_accumulate()
        if trainer.global_step > self.saved_step and not between_steps:
            trainer.save_checkpoint(self.run.last, weights_only=False)
            self.saved_step = trainer.global_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_last(trainer)  # a bad validation file must not cost the epoch

    on_train_epoch_end = on_validation_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = cast(Task, pl_module)
        if trainer.sanity_checking or task.scores is None:
            return
        miou = task.scores.summary["miou"] or 0.0
        if task.network.stage == list(task.network.stages)[-1] and miou > self.best:
            self.best = miou
            trainer.save_checkpoint(self.run.best, weights_only=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["ringvox"] = self.description

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.saved_step = checkpoint["global_step"]
        self.data.resume_at = restate_progress(checkpoint, trainer.accumulate_grad_batches)
        if self.run.best.exists():
            best, frames = read_checkpoint(self.run.best), self.description["frames"]
            # A score on other frames is not one to beat.
            if best["ringvox"].get("frames", frames)["validate"] == frames["validate"]:
                self.best = best["callbacks"][self.state_key]["best"]


def restate_progress(checkpoint: dict[str, Any], passes: int) -> tuple[int, int]:
    """Rewrite Lightning's counters as at the start of the next step, and give its epoch and its
    place in that. They count passes, of which a step takes `passes` on today's devices."""
    loop = checkpoint["loops"]["fit_loop"]
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    epoch, place = epochs["current"]["started"] - 1, steps["current"]["completed"]
    if batches["is_last_batch"]:
        epoch, place = epoch + 1, 0

    def count(progress: dict[str, Any], total: int, current: int) -> None:
        for name, value in (("total", total), ("current", current)):
            progress[name] = dict.fromkeys(progress[name], value)

    step, validation = checkpoint["global_step"], loop["epoch_loop.val_loop.batch_progress"]
    count(epochs, epoch, epoch)
    for counters in epochs.values() if place else ():
        counters["ready"] = counters["started"] = epoch + 1
    count(batches, step * passes, place * passes)
    count(steps, step, place)
    count(validation, 0, 0)
    batches["is_last_batch"] = validation["is_last_batch"] = False
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    return epoch, place
