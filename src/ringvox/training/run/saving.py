"""Decides when a run's checkpoints are written, and writes them safely."""

import math
from pathlib import Path
from typing import Any, cast

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ringvox.checkpoint.file import read_checkpoint
from ringvox.errors import RingvoxError
from ringvox.io.files import replacing
from ringvox.options import Config
from ringvox.training.lightning_internals import is_accumulating
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.resuming import same_frames
from ringvox.training.tasks import Task


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint whole or not at all, and never one whose weights are not finite.

    Lightning's own writer may copy across file systems, which a kill can leave half done.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        if not all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()):
            raise RingvoxError(
                f"The weights are not finite after step {checkpoint['global_step']}, so {path} "
                "was left as it is. Lower the learning rate."
            )
        with replacing(Path(path), durable=True) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # which torch raises while handling an OSError
                raise error.__context__ or error from None


class CheckpointSaver(Checkpoint):
    """Saves `last.ckpt` before each validation and after each epoch, and also `best.ckpt`.

    The best is the one with the highest mIoU in the latest stage. Each holds the run's `record`.
    """

    state_key = "Checkpoints"  # under which every stored run has its best score

    def __init__(self, run: RunDirectory, record: Config) -> None:
        self.run, self.record = run, record
        self.best = (0, -math.inf)  # the stage's index, and its best mIoU
        self.saved_step = 0
        # A best.ckpt that was scored on other frames is not comparable, so it moves to this name.
        self.outdated: Path | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = trainer.strategy.broadcast(self.run)  # rank 0 named it

    def save_last(self, trainer: Trainer) -> None:
        """Save last.ckpt, unless it is up to date or gradients are being accumulated."""
        if trainer.global_step > self.saved_step and not is_accumulating(trainer):
            trainer.save_checkpoint(self.run.last, weights_only=False)
            self.saved_step = trainer.global_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.save_last(trainer)  # a bad validation file must not cost the epoch

    on_train_epoch_end = on_validation_start

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Such a scheduler steps after the epoch's last hook.
        plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if plateau and cast(Task, pl_module).scores and trainer.global_step:
            trainer.save_checkpoint(self.run.last, weights_only=False)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = cast(Task, pl_module)
        score = task.network.stage_index, task.miou
        if trainer.sanity_checking or (score <= self.best and self.outdated is None):
            return
        if self.outdated is not None and trainer.is_global_zero:
            self.run.best.replace(self.outdated)
        self.best = score
        self.outdated = None
        trainer.save_checkpoint(self.run.best, weights_only=False)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["ringvox"] = {"run": self.record}

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best[1]}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.saved_step = checkpoint["global_step"]
        if self.run.best.exists():
            best = read_checkpoint(self.run.best)
            stage = int(best.weights["network.stage_index"])
            self.best = stage, best.callbacks[self.state_key]["best"]
            if not same_frames(best.run, self.record, "validate"):
                self.outdated = self.run.best.with_stem(f"best-step{best.step}")
