"""The callback that reports odd frames. Every task has one, under any Trainer."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ringvox.io.files import readable, write_file
from ringvox.structures import Batch, Oddity

_PRINTED = 10  # of each kind, by each rank


class OddFrames(Callback):
    """Prints each oddity when it is first met, and lists them all in the file `path`, if given.

    The ranks pool theirs at each checkpoint, and when training or an evaluation ends.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.known: set[Oddity] = set()
        self._unshared: list[Oddity] = []
        self._printed: Counter[str] = Counter()

    def note(self, oddities: Iterable[Oddity]) -> None:
        for oddity in oddities:
            if oddity not in self.known:
                self.known.add(oddity)
                self._unshared.append(oddity)
                self._printed[oddity.kind] += 1
                if self._printed[oddity.kind] <= _PRINTED:
                    print(f"Odd frame, used all the same: {oddity.description}", flush=True)

    def summary(self) -> list[str]:
        """A line that counts them by kind; none if there were none."""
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
        """With those that an earlier part of the run listed."""
        if self.path is not None:
            lines = {readable(f"{kind}: {description}") for kind, description in oddities}
            if self.path.is_file():
                lines.update(self.path.read_text(encoding="utf-8", errors="replace").splitlines())
            write_file(self.path, "".join(f"{line}\n" for line in sorted(lines)))
