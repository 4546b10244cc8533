"""Makes all ranks stop together: for a signal, a loss that is not finite, or a rank's failure."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from lightning import Callback, LightningModule, Trainer
from torch import distributed

from ringvox.errors import RingvoxError
from ringvox.structures import Batch
from ringvox.training.lightning_internals import is_accumulating
from ringvox.training.loading import STOP_SIGNALS
from ringvox.training.run.saving import CheckpointSaver

_POLL = 0.5  # seconds
_PATIENCE = 20  # seconds in which a rank that has failed may close its files
# A store may outlive the workers that torchrun restarts.
_FAILED, _DONE = (
    f"ringvox/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{key}" for key in ("failed", "done")
)
_FIRST_RANK_GONE = (
    "The first rank has gone without a word. The system may have killed it for lack of memory."
)
_NO_MEMORY = ("out of memory", "allocate memory", "ALLOC_FAILED")


class Terminated(Exception):
    """Raised on every rank when one of them has received a stop signal."""


class Diverged(RingvoxError):
    """Raised on every rank when the loss of one of them is not finite."""


class Guard(Callback):
    """Stops for a signal or a loss that is not finite, and saves every `save_minutes`.

    The ranks agree on these after each step. That is the only time that a step waits for a value
    from the device, other than a tensor's size.
    """

    def __init__(self, saver: CheckpointSaver | None, save_minutes: float) -> None:
        self.saver, self.save_minutes = saver, save_minutes
        self.saved_at = time.monotonic()
        self.signalled = False
        self.signal_name = "SIGTERM"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning's handler would not save, and starts a collective wherever the signal falls.
        if threading.current_thread() is threading.main_thread():
            for each in STOP_SIGNALS:
                signal.signal(each, self._note)

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def _note(self, number: int, _: object) -> None:
        self.signalled = True
        self.signal_name = signal.Signals(number).name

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
            if self.saver is not None:
                self.saver.save_last(trainer)
            self.saved_at = time.monotonic()
            if stop:
                raise Terminated

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if _on_any_rank(trainer, self.signalled)[0]:
            raise Terminated

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end


def _on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    """Tell for each flag whether it is set on any rank."""
    if trainer.world_size == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32, device=trainer.strategy.root_device)
    return [bool(count) for count in trainer.strategy.reduce(votes, reduce_op="sum").tolist()]


def _gathered(trainer: Trainer, names: tuple[str, ...]) -> list[str]:
    """Collect the `names` of every rank."""
    ranks = range(trainer.world_size)
    return [name for rank in ranks for name in trainer.strategy.broadcast(names, src=rank)]


class RankWatchdog(Callback):
    """Ends every rank soon after one fails, where NCCL would wait for half an hour.

    A thread on each rank polls the process group's store, under any launcher. After a success the
    ranks also end together, since `srun --wait` counts from the first one that ends.
    """

    def __init__(self) -> None:
        self.store: distributed.Store | None = None
        self.failed = self.done = False
        self.frames = 1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.store is None and trainer.world_size > 1 and distributed.is_initialized():
            self.store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
            self.rank = trainer.global_rank
            # Lightning kills a node's first rank, before it can speak, if another there fails.
            exit_status = 0 if trainer.local_rank else 1
            watched = (self.store, trainer.world_size, exit_status)
            self.watcher = threading.Thread(target=self._poll, args=watched, daemon=True)
            self.watcher.start()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not isinstance(exception, Terminated | Diverged):  # for which all ranks stop anyway
            self._fail(exception)

    @contextmanager
    def watch(self, frames: int) -> Iterator[None]:
        """Watch all of this rank's work. `frames` is its batch size, for out-of-memory advice."""
        self.frames = frames
        try:
            yield
        except (Terminated, Diverged):
            self._wait_for_all()
            raise
        except BaseException as error:
            self._fail(error)
            if (explained := _explain_out_of_memory(error, self.frames)) is not error:
                raise explained from None
            raise
        self._wait_for_all()

    def _fail(self, error: BaseException) -> None:
        """Tell the other ranks of the error, and set a deadline for this one to exit."""
        if self.store is None or self.failed:
            return
        error = _explain_out_of_memory(error, self.frames)
        self.failed = True
        cause = str(error) if isinstance(error, RingvoxError) else repr(error)
        message = f"Rank {self.rank} failed: {cause[:2000]}"
        deadline = threading.Timer(_PATIENCE, _exit, (message, 1))
        deadline.daemon = True
        deadline.start()
        with suppress(RuntimeError):  # the first rank has gone, and the store with it
            self.store.compare_set(_FAILED, "", message.encode(errors="backslashreplace"))  # type: ignore[arg-type]

    def _wait_for_all(self) -> None:
        if self.store is not None:
            self.done = True
            self.store.add(_DONE, 1)
            self.watcher.join()

    def _poll(self, store: distributed.Store, ranks: int, status: int) -> None:
        """Wait until all `ranks` are done, or exit with `status` when another one fails."""
        try:
            while not (self.failed or store.check([_FAILED])):
                if store.add(_DONE, 0) == ranks:
                    return
                time.sleep(_POLL / 10 if self.done else _POLL)
            message = "" if self.failed else store.get(_FAILED).decode()
        except RuntimeError:
            message = "" if self.done else _FIRST_RANK_GONE
        if message and not self.failed:
            _exit(message, status)


def _exit(message: str, status: int) -> NoReturn:
    """End the process at once, since its main thread may be waiting for a GPU."""
    with suppress(OSError):
        sys.stdout.flush()
        if status or message == _FIRST_RANK_GONE:  # otherwise the node's first rank says it
            print(f"error: {message}", file=sys.stderr, flush=True)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)


def _explain_out_of_memory(error: BaseException, frames: int) -> BaseException:
    """Replace an out-of-memory error by one with a remedy. Any other is returned as it is."""
    lacking = isinstance(error, RuntimeError) and any(text in str(error) for text in _NO_MEMORY)
    if not (lacking or isinstance(error, MemoryError)):
        return error
    remedy = f"Give --data.device_batch_size {frames // 2}, which keeps the total batch."
    if frames == 1:
        remedy = (
            "--data.device_batch_size cannot help, since that is one frame. Stop other programs "
            "on the device, or make the network or its inputs smaller."
        )
    cause = ". ".join(str(error).partition("\n")[0].split(". ")[:3]) or "MemoryError"
    count = "1 frame" if frames == 1 else f"{frames} frames"
    return RingvoxError(f"Out of memory with {count} at once ({cause}). {remedy}")
