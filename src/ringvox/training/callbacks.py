"""Callbacks that report progress, throughput and odd frames. Any Trainer can use them."""

import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

from ringvox.io.files import readable, write_file
from ringvox.models import Network
from ringvox.models.network import TwoPhases
from ringvox.structures import Batch, Oddity
from ringvox.training.loading import LookAheadLoader

_PRINTED_ODDITIES = 10  # of each kind, by each rank
_BATCH_HOOKS = (
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *("on_train_batch_start", "training_step", "losses"),
)


class Throughput(Callback):
    """Logs the frames trained on each second, over all devices and with loading included."""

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


class IndexAhead(Callback):
    """Indexes the next batch while the GPU computes this one.

    It must come before any callback that waits for the loss, and none may change a batch.
    """

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        loader, network = trainer.train_dataloader, pl_module.network
        if not isinstance(loader, LookAheadLoader) or not isinstance(network, TwoPhases):
            return
        if isinstance(loader.upcoming, Batch):
            loader.upcoming = loader.upcoming.to(pl_module.device)
            network.index_ahead(loader.upcoming)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module.network, TwoPhases):
            pl_module.network.index_ahead(None)


def may_change_batches(part: object) -> bool:
    """Tell whether a task, data module or callback has a user's hook that sees a batch first."""
    methods = (getattr(part, name, None) for name in _BATCH_HOOKS)
    return any(
        not each.__module__.startswith(("ringvox.", "lightning.")) for each in methods if each
    )


class _StageAndScores(ProgressBar):
    """A progress display that shows the network's stage, and IoUs as percentages."""

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        network = cast(Network, pl_module.network)
        shown = {
            name: f"{value:.1%}" if name.endswith("iou") else f"{value:.3g}"
            for name, value in trainer.progress_bar_metrics.items()
        }
        return ({"stage": network.stage} if len(network.stages) > 1 else {}) | shown


class StageProgressBar(_StageAndScores, TQDMProgressBar):
    """The progress bar for a terminal."""


class ProgressLines(_StageAndScores):
    """Prints progress to a log file: at the start, after each validation, and every `seconds`."""

    def __init__(self, seconds: float = 60) -> None:
        super().__init__()
        self.seconds = seconds
        self.next_line_at = 0.0
        self.enabled = True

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
        if due := self.enabled and time.monotonic() >= self.next_line_at:
            self.next_line_at = time.monotonic() + self.seconds
        return due

    def _print_step(self, trainer: Trainer) -> None:
        shown = self.get_metrics(trainer, trainer.lightning_module)
        place = f"Step {trainer.global_step:,} of {trainer.estimated_stepping_batches:,}"
        print(f"{place}: {', '.join(f'{name} {shown[name]}' for name in shown)}", flush=True)


class OddFrames(Callback):
    """Prints each odd frame when it is first met, and lists them all in the file `path`, if given.

    Every task has one, under any Trainer. The ranks pool their lists at each checkpoint, and when
    training or an evaluation ends.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.known: set[Oddity] = set()
        self._unshared: list[Oddity] = []
        self._printed: Counter[str] = Counter()

    def note(self, oddities: Iterable[Oddity]) -> None:
        """Record oddities, and print the first few of each kind."""
        for oddity in oddities:
            if oddity not in self.known:
                self.known.add(oddity)
                self._unshared.append(oddity)
                self._printed[oddity.kind] += 1
                if self._printed[oddity.kind] <= _PRINTED_ODDITIES:
                    print(f"Odd frame, used all the same: {oddity.description}", flush=True)

    def summary(self) -> list[str]:
        """Give a line that counts the odd frames by kind, or no line if there were none."""
        counts = sorted(Counter(oddity.kind for oddity in self.known).items())
        kinds = ", ".join(f"{kind}: {count:,}" for kind, count in counts)
        listed = f" They are listed in {self.path}" if self.path else ""
        return [f"Odd frames ({kinds}).{listed}"] if counts else []

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if isinstance(batch, Batch):
            self.note(batch.oddities)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks = range(trainer.world_size)
        new = [each for rank in ranks for each in trainer.strategy.broadcast(self._unshared, rank)]
        self.known.update(new)
        self._unshared = []
        if new and trainer.is_global_zero:
            self._write(new)
            counts = Counter(f"odd_frames/{each.kind.replace(' ', '_')}" for each in self.known)
            for logger in trainer.loggers:
                logger.log_metrics(dict(counts), getattr(pl_module, "trained_steps", 0))

    on_validation_end = on_test_end = on_predict_end = on_train_end

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.on_train_end(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.path is None and self.known:  # a run with a directory counts them after its table
            trainer.print(*self.summary())

    def _write(self, oddities: list[Oddity]) -> None:
        """Add oddities to the file, keeping those that an earlier part of the run listed."""
        if self.path is not None:
            lines = {readable(f"{kind}: {description}") for kind, description in oddities}
            if self.path.is_file():
                lines.update(self.path.read_text(encoding="utf-8", errors="replace").splitlines())
            write_file(self.path, "".join(f"{line}\n" for line in sorted(lines)))
