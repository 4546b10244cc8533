"""What makes all ranks stop or save together: a signal, a loss that is not finite, the clock."""

import signal
import threading
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from ringvox.errors import RingvoxError
from ringvox.structures import Batch
from ringvox.training.lightning_internals import is_accumulating
from ringvox.training.loading import STOP_SIGNALS
from ringvox.training.run.checkpoints import Checkpoints


class Terminated(Exception):
    """All ranks have stopped for a signal that one of them got."""


class Diverged(RingvoxError):
    """All ranks have stopped for the loss of one."""


class Guard(Callback):
    """It is the one place where a step waits for a value that is not a size."""

    def __init__(self, checkpoints: Checkpoints | None, save_minutes: float) -> None:
        self.checkpoints, self.save_minutes = checkpoints, save_minutes
        self.signalled, self.saved_at = False, time.monotonic()
        self.signal_name = "SIGTERM"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's handler would not save, and starts a collective wherever the signal falls.
        if threading.current_thread() is threading.main_thread():
            for each in STOP_SIGNALS:
                signal.signal(each, self._note)

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def _note(self, number: int, _: object) -> None:
        self.signalled, self.signal_name = True, signal.Signals(number).name

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
    ) -> None:
        loss = (outputs or {}).get("loss")  # `training_step` may skip a batch by returning None
        finite = loss is None or bool(loss.isfinite())
        due = time.monotonic() - self.saved_at >= 60 * self.save_minutes
        diverged, stop, due = _on_any_rank(trainer, not finite, self.signalled, due)
        if diverged:
            frames = _gathered(trainer, () if finite else batch.frame_ids)
            overflow = " float16 may have overflowed, which --trainer.precision 32 avoids."
            raise Diverged(
                f"The loss is not finite at step {trainer.global_step}, on the frames "
                f"{', '.join(frames)}. Check them, or lower the learning rate."
                + (overflow if trainer.precision == "16-mixed" else "")
            )
        if (stop or due) and not is_accumulating(trainer):
            if self.checkpoints is not None:
                self.checkpoints.save_last(trainer)
            self.saved_at = time.monotonic()
            if stop:
                raise Terminated

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if _on_any_rank(trainer, self.signalled)[0]:
            raise Terminated

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end


def _on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    if trainer.world_size == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32, device=trainer.strategy.root_device)
    return [bool(count) for count in trainer.strategy.reduce(votes, reduce_op="sum").tolist()]


def _gathered(trainer: Trainer, names: tuple[str, ...]) -> list[str]:
    ranks = range(trainer.world_size)
    return [name for rank in ranks for name in trainer.strategy.broadcast(names, src=rank)]
