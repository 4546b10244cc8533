"""How a failure ends the whole job soon. NCCL would wait half an hour for a rank that has gone."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from lightning import Callback, LightningModule, Trainer
from torch import distributed

from ringvox.errors import RingvoxError
from ringvox.training.run.guard import Diverged, Terminated

_POLL = 0.5  # seconds
_PATIENCE = 20  # seconds in which a rank that has failed may close its files
# A store may outlive the workers that torchrun restarts.
_FAILED, _DONE = (
    f"ringvox/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{key}" for key in ("failed", "done")
)
_GONE = "The first rank has gone without a word. The system may have killed it for lack of memory."
_NO_MEMORY = ("out of memory", "allocate memory", "ALLOC_FAILED")


class RankWatchdog(Callback):
    """A thread on each rank watches the store through which they met, under any launcher.

    The ranks also end together, since `srun --wait` counts from the first that ends.
    """

    def __init__(self) -> None:
        self.store: distributed.Store | None = None
        self.failed = self.done = False
        self.frames = 1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.store is None and trainer.world_size > 1 and distributed.is_initialized():
            self.store, self.rank = distributed.group.WORLD.get_group_store(), trainer.global_rank  # type: ignore[union-attr]
            # Lightning kills a node's first rank, before it can speak, if another there fails.
            watched = self.store, trainer.world_size, 0 if trainer.local_rank else 1
            self.watcher = threading.Thread(target=self._watch, args=watched, daemon=True)
            self.watcher.start()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not isinstance(exception, Terminated | Diverged):  # for which all ranks stop anyway
            self._fail(exception)

    @contextmanager
    def held(self, frames: int) -> Iterator[None]:
        """Around all of a rank's work, in which so many `frames` are on its device at once."""
        self.frames = frames
        try:
            yield
        except (Terminated, Diverged):
            self._wait_for_all()
            raise
        except BaseException as error:
            self._fail(error)
            if (explained := _explained(error, self.frames)) is not error:
                raise explained from None
            raise
        self._wait_for_all()

    def _fail(self, error: BaseException) -> None:
        if self.store is None or self.failed:
            return
        error = _explained(error, self.frames)
        self.failed, cause = True, str(error) if isinstance(error, RingvoxError) else repr(error)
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

    def _watch(self, store: distributed.Store, ranks: int, status: int) -> None:
        try:
            while not (self.failed or store.check([_FAILED])):
                if store.add(_DONE, 0) == ranks:
                    return
                time.sleep(_POLL / 10 if self.done else _POLL)
            message = "" if self.failed else store.get(_FAILED).decode()
        except RuntimeError:
            message = "" if self.done else _GONE
        if message and not self.failed:
            _exit(message, status)


def _exit(message: str, status: int) -> NoReturn:
    """At once, since the main thread may be waiting for a GPU."""
    with suppress(OSError):
        sys.stdout.flush()
        if status or message == _GONE:  # otherwise the node's first rank says it
            print(f"error: {message}", file=sys.stderr, flush=True)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)


def _explained(error: BaseException, frames: int) -> BaseException:
    """With a remedy, if it is a lack of memory with so many `frames` on a device at once."""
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
    count = f"{frames} frame{'s' * (frames > 1)}"
    return RingvoxError(f"Out of memory with {count} at once ({cause}). {remedy}")
