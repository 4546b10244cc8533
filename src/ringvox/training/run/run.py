"""One `fit`, `validate`, `test` or `predict`, from its checks to its last words."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, StochasticWeightAveraging
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from ringvox.checkpoint.file import read_checkpoint
from ringvox.datasets.predictions import split_key
from ringvox.errors import ConfigError
from ringvox.io.files import file_digest
from ringvox.options import Config, plain, with_args
from ringvox.sparse import Backend, use_backend
from ringvox.training.callbacks import ProgressLines, StageProgressBar, Throughput
from ringvox.training.data import LidarData
from ringvox.training.odd_frames import OddFrames
from ringvox.training.run import held_out, messages, resuming, starting, tracking
from ringvox.training.run.checkpoints import Checkpoints, WholeFiles
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.failure import RankWatchdog
from ringvox.training.run.guard import Diverged, Guard, Terminated
from ringvox.training.run.machine import suit_machine
from ringvox.training.run.reporting import PredictionWriter, Reporter
from ringvox.training.tasks import Task


@dataclass(frozen=True)
class RunOptions:
    """The run.

    Args:
        ckpt_path: The checkpoint to evaluate, or to resume.
        run_dir: Where the run's files go.
        trust_checkpoint: Let the checkpoint name classes that are not ringvox's, which imports
            them.
        sparse_backend: The kernels for sparse convolution. A checkpoint works with any of them.
        save_minutes: Also write last.ckpt this often within an epoch.
        init_from: Start training from this checkpoint's network; with a new head if the classes
            are other ones. A joint network takes one for either task or, given twice, for both.
    """

    ckpt_path: str | None = None
    run_dir: str | None = None
    trust_checkpoint: bool = False
    sparse_backend: Backend = "auto"
    save_minutes: float = 15.0
    init_from: str | list[str] | None = None


class Run:
    """`config` has every option as plain data, and `trainer_options` the Trainer's as objects."""

    def __init__(
        self,
        command: str,
        task: Task,
        data: LidarData,
        options: RunOptions,
        config: Config,
        trainer_options: dict[str, Any],
    ) -> None:
        use_backend(options.sparse_backend)
        trainer_options = trainer_options | suit_machine(trainer_options)
        self.command, self.task, self.data, self.options = command, task, data, options
        self.config, self.fitting = config, command == "fit"
        self.trial = bool(trainer_options["fast_dev_run"])  # which neither resumes nor saves
        self.directory = RunDirectory.choose(options.run_dir, command, data.task, options.ckpt_path)
        self.record = resuming.run_record(config, data) if self.fitting else {}
        self._take_weights()
        self.reader = data.reader("monitor" if self.fitting else command)
        self._build_trainer(trainer_options)

    def execute(self) -> None:
        trainer, arguments = self.trainer, {"datamodule": self.data, "weights_only": True}
        quiet = {"predict": {"return_predictions": False}, "fit": {}}
        arguments |= quiet.get(self.command, {"verbose": False})  # the callbacks do the rest
        frames = self.data.frames_at_once(trainer.world_size) if self.fitting else 1
        recorded = self._recorded() if trainer.is_global_zero else nullcontext()
        try:
            with self.lifeline.held(frames), recorded:
                getattr(trainer, self.command)(self.task, ckpt_path=self.checkpoint, **arguments)
                if self.fitting and not self.trial:
                    self._score_last()
        except MisconfigurationException as error:
            raise ConfigError(str(error)) from None
        except (Terminated, SIGTERMException, Diverged) as stop:
            # Lightning kills the first rank if another fails, and the first has the run to close.
            if trainer.local_rank:
                return
            if isinstance(stop, Diverged):
                raise
            print(
                f"Stopped by {self.guard.signal_name}. The run so far is in {self.directory.path}"
            )
            raise SystemExit(128 + signal.SIGTERM) from None

    def _take_weights(self) -> None:
        """Choose the checkpoint, and refuse one that does not suit."""
        options, task, last = self.options, self.task, self.directory.last
        self.checkpoint = options.ckpt_path
        self.scored_checkpoint = str(last.absolute() if self.fitting else self.checkpoint)
        self.evaluated = None  # the checkpoint, unless this is a training
        if self.fitting and self.trial:
            self.checkpoint = None
        elif self.fitting and not self.checkpoint and last.exists():
            self.checkpoint = str(last)
        self.new_classes = not self.checkpoint
        self.beginnings: list[str] = []  # where the weights came from, for the user
        self.checked: list[str] = []  # the splits whose files an earlier part of the run looked at
        if self.checkpoint:
            saved = read_checkpoint(self.checkpoint, options.trust_checkpoint)
            self.earlier_splits = held_out.earlier_splits(saved)
            if not self.fitting:
                self.evaluated = saved
                self.checkpoint = str(saved.path)  # for a published model's name
            else:
                home = RunDirectory.of(self.checkpoint)
                before = home.saved_config() if home else None
                resuming.require_same_run(saved, before, self.record, task, self.data)
                same = resuming.same_frames(saved.run or {}, self.record, "validate")
                self.checked = ["fit", *["monitor"] * same]
                kept = ["init_digest", *["wandb_id"] * self.directory.holds(self.checkpoint)]
                self.record |= {name: (saved.run or {}).get(name) for name in kept}
            saved.require_classes(task.network.label_spaces)
            saved.load_into(task)
            task.strict_loading = False  # typed options may change it on purpose
        else:
            names = starting.listed(options.init_from)
            sources = [read_checkpoint(name, options.trust_checkpoint) for name in names]
            inputs = self.data.reader("fit").provenance.inputs
            self.new_classes, self.beginnings = starting.start_from(sources, task.network, inputs)
            self.earlier_splits = [
                split
                for source in sources
                for split in filter(
                    None, [held_out.own_split(source), *held_out.earlier_splits(source)]
                )
            ]
        self.record["earlier_splits"] = plain(self.earlier_splits)

    def _build_trainer(self, options: dict[str, Any]) -> None:
        given = options["callbacks"] or []
        callbacks: list[Callback] = list(given) if isinstance(given, list) else [given]
        if _any(callbacks, StochasticWeightAveraging):
            raise ConfigError(
                "StochasticWeightAveraging changes the weights after the last checkpoint. "
                "Use WeightAveraging or EMAWeightAveraging."
            )
        if self.fitting:  # before ours, so that a checkpoint has the step's average
            callbacks += self.task.optimiser.averaging(callbacks)
        directory = None if self.trial else self.directory
        data = self.data.recorded_config
        self.reporter = Reporter(directory, self.reader, self.scored_checkpoint, data)
        self.odd_frames = OddFrames(directory.odd_frames if directory else None)
        self.saving = None
        if directory and self.fitting and options["enable_checkpointing"] is not False:
            self.saving = Checkpoints(directory, self.record)
            callbacks.append(self.saving)
        if directory and self.command == "predict":
            callbacks.append(PredictionWriter(directory, self.reader))
        self.guard = Guard(self.saving, self.options.save_minutes)
        callbacks += [self.guard, self.reporter, self.odd_frames]
        self.lifeline = RankWatchdog()
        callbacks += [Throughput(), messages.StagePlan(), self.lifeline]
        if options["enable_progress_bar"] is not False and not _any(callbacks, ProgressBar):
            callbacks.append(StageProgressBar() if sys.stdout.isatty() else ProgressLines())
        own: Config = {"callbacks": callbacks, "enable_checkpointing": _any(callbacks, Checkpoint)}
        try:
            self.trainer = Trainer(**options | own)
        except (MisconfigurationException, ValueError) as error:
            raise ConfigError(str(error)) from None
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = WholeFiles()
        if self.trial:
            self.trainer.loggers = [DummyLogger()]  # for callbacks that need one

    @contextmanager
    def _recorded(self) -> Iterator[None]:
        """What the first rank alone does: check the data, keep the files, and speak."""
        ranks = self.trainer.world_size
        oddities = self.data.check(self.command, ranks, self.new_classes, self.checked)
        self.reporter.seen_in_training = held_out.seen_in_training(
            self.reader, self.data, self.evaluated, self.earlier_splits
        )
        print(messages.describe_model(self.task.network), *self.beginnings, sep="\n")
        self.odd_frames.note(oddities)
        with nullcontext() if self.trial else self._kept():
            yield
            for report in self.reporter.reports.values():
                report.print()
            if self.fitting and not self.reporter.reports:
                print("Nothing was validated: the run had already finished, or validation is off.")
        odd = [] if self.trial else self.odd_frames.summary()
        print(*odd, *self._last_words(), sep="\n")

    @contextmanager
    def _kept(self) -> Iterator[None]:
        """In the directory, and in W&B."""
        command, directory, loggers = self.command, self.directory, self.trainer.loggers
        own = next((logger for logger in loggers if isinstance(logger, WandbLogger)), None)
        seen = self.reporter.seen_in_training
        marks = [mark for mark in tracking.MARKS if getattr(self.reader, mark, False)]
        if seen:
            marks.append("seen_in_training")
        config, resumed = self.config | {"task": self.data.task}, self.record.get("wandb_id")
        with directory.claimed(command, self.checkpoint):
            if command == "predict":
                splits = {split_key(each): seen for each in self.reader.benchmarks.values()}
                directory.claim_predictions(self._prediction_source(), splits)
            directory.write_config(command, self.config)
            with tracking.wandb_run(
                directory.path, command, config, marks, resumed, own
            ) as tracker:
                print(f"Run directory: {directory.path}")
                if self.fitting and self.checkpoint:
                    print(f"Resuming from {self.checkpoint}")
                self.trainer.loggers = [logger for logger in loggers if logger is not own]
                if tracker is not None:
                    self.trainer.loggers.insert(0, tracker.logger)
                    self.reporter.tracker, self.record["wandb_id"] = tracker, tracker.run.id
                try:
                    yield
                except (Terminated, SIGTERMException):
                    if tracker is not None:
                        tracker.mark_preempted()
                    raise

    def _prediction_source(self) -> Config:
        return {
            "sha256": file_digest(Path(str(self.checkpoint))),
            "model": with_args(self.config["model"], without=["optimiser"]),
            "data": plain(self.reader.provenance.inputs) | {"root": self.data.root},
        }

    def _score_last(self) -> None:
        """For a run that was stopped after its last step, but before its scores or best.ckpt."""
        trainer, metrics = self.trainer, self.directory.metrics().values()
        mious = [each.get("miou") or 0.0 for each in metrics]
        score = self.task.network.stage_index, mean(mious or [0.0])
        pending = not self.directory.has_scores_of(trainer.global_step)
        pending |= self.saving is not None and score > self.saving.best
        if trainer.strategy.broadcast(pending) and trainer.limit_val_batches:
            trainer.validate(self.task, self.data.evaluation_loader("monitor"), verbose=False)

    def _last_words(self) -> list[str]:
        run, data = self.directory, self.data
        if self.trial:
            return ["This was a fast_dev_run, so nothing was saved."]
        if self.command == "predict":
            labels = data.reader_options.get("occupancy_root")
            return messages.after_predict(run, self.reader, str(data.root), labels)
        if not self.fitting:
            return [f"The scores are in {run.path / 'metrics.json'}"]
        parts = self.task, self.task.network, data
        foreign = not all(type(part).__module__.startswith("ringvox.") for part in parts)
        return messages.after_fit(run, self.task.network, self.reader, foreign)


def _any(callbacks: list[Callback], kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)
