"""Progress and throughput. Any Trainer can use these."""

import time
from typing import Any, cast

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

from ringvox.structures import Batch
from ringvox.training.tasks import Task


class Throughput(Callback):
    """Logs frames a second over all devices, loading included."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.since = time.perf_counter()

    on_train_start = on_validation_end = on_train_epoch_start

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
    ) -> None:
        now = time.perf_counter()
        speed = len(batch) * trainer.world_size / (now - self.since)
        pl_module.log("train/frames_per_second", speed, batch_size=len(batch))
        self.since = now


class _StageAndPercent(ProgressBar):
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        network = cast(Task, pl_module).network
        shown = {
            name: f"{value:.1%}" if name.endswith("iou") else f"{value:.3g}"
            for name, value in trainer.progress_bar_metrics.items()
        }
        return ({"stage": network.stage} if len(network.stages) > 1 else {}) | shown


class StageProgressBar(_StageAndPercent, TQDMProgressBar):
    """For a terminal."""


class ProgressLines(_StageAndPercent):
    """For a log file: a line at the start, after each validation, and every so many seconds."""

    def __init__(self, seconds: float = 60) -> None:
        super().__init__()
        self.seconds, self.due, self.enabled = seconds, 0.0, True

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._is_due():
            self._print_step(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.enabled and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._print_step(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, _: object, __: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._is_due():
            counts = {"test": trainer.num_test_batches, "predict": trainer.num_predict_batches}
            total = counts.get(trainer.state.fn or "") or trainer.num_val_batches
            print(f"Evaluating batch {batch_idx + 1:,} of {np.sum(total):,}", flush=True)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start  # type: ignore[assignment]

    def _is_due(self) -> bool:
        if due := self.enabled and time.monotonic() >= self.due:
            self.due = time.monotonic() + self.seconds
        return due

    def _print_step(self, trainer: Trainer) -> None:
        shown = self.get_metrics(trainer, trainer.lightning_module)
        place = f"Step {trainer.global_step:,} of {trainer.estimated_stepping_batches:,}"
        print(f"{place}: {', '.join(f'{name} {shown[name]}' for name in shown)}", flush=True)
