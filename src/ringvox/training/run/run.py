"""Carries out one `fit`, `validate`, `test` or `predict`, from its checks to its closing advice."""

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

from ringvox.checkpoint.file import SavedModel, read_checkpoint
from ringvox.datasets.predictions import split_key
from ringvox.errors import ConfigError
from ringvox.io.files import file_digest
from ringvox.options import Config, as_list, class_paths, plain, with_args
from ringvox.sparse import Backend, use_backend
from ringvox.training.callbacks import (
    IndexAhead,
    OddFrames,
    ProgressLines,
    StageProgressBar,
    Throughput,
    may_change_batches,
)
from ringvox.training.data import LidarData
from ringvox.training.run import held_out, reporting, resuming, tracking
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.failure import Diverged, Guard, RankWatchdog, Terminated
from ringvox.training.run.machine import suit_machine
from ringvox.training.run.saving import AtomicCheckpointIO, CheckpointSaver
from ringvox.training.run.sources import Sources
from ringvox.training.run.user_code import CodeRecorder, describe_changes
from ringvox.training.run.warm_start import warm_start
from ringvox.training.tasks import Task


@dataclass(frozen=True)
class RunOptions:
    """The options that belong to the run, and not to the model, the data or the Trainer.

    Args:
        ckpt_path: The checkpoint to evaluate, or to resume.
        run_dir: The folder for the run's files.
        trust_checkpoint: Let the checkpoint name classes that are not ringvox's, which imports
            them.
        sparse_backend: The kernels for sparse convolution. A checkpoint works with any of them.
        save_minutes: Also write last.ckpt this often within an epoch.
        init_from: Start training from this checkpoint's network, with a new head if the classes
            differ. A joint network takes one checkpoint for either task, or one for each.
    """

    ckpt_path: str | None = None
    run_dir: str | None = None
    trust_checkpoint: bool = False
    sparse_backend: Backend = "auto"
    save_minutes: float = 15.0
    init_from: str | list[str] | None = None


class Run:
    """One command's task, data module and Trainer, with the directory that they write to.

    `config` has every option as plain data, and `trainer_options` has the Trainer's as objects.
    """

    def __init__(
        self,
        sources: Sources,
        task: Task,
        data: LidarData,
        options: RunOptions,
        config: Config,
        trainer_options: dict[str, Any],
    ) -> None:
        use_backend(options.sparse_backend)
        trainer_options = trainer_options | suit_machine(trainer_options)
        self.command = command = sources.command
        self.task, self.data, self.options, self.config = task, data, options, config
        self.fitting = command == "fit"
        self.dry_run = bool(trainer_options["fast_dev_run"])  # which neither resumes nor saves
        self.directory = RunDirectory.choose(options.run_dir, command, data.task, options.ckpt_path)
        self.record = resuming.run_record(config, data, sources) if self.fitting else {}

        self.checkpoint = options.ckpt_path  # to resume or to evaluate
        if self.fitting and self.dry_run:
            self.checkpoint = None
        elif self.fitting and not self.checkpoint and self.directory.last.exists():
            self.checkpoint = str(self.directory.last)
        self.evaluated: SavedModel | None = None
        self.new_classes = False  # whether the network has yet to be trained on these classes
        self.notes: list[str] = []  # for the user: where the weights came from
        self.checked_splits: list[str] = []  # whose files an earlier part of the run checked
        self.code_step = 0  # from which the present code trains
        if self.checkpoint:
            self._load_checkpoint(read_checkpoint(self.checkpoint, options.trust_checkpoint))
        else:
            self._load_initial_weights()
        self.record["code_step"] = self.code_step
        self.record["earlier_splits"] = plain(self.earlier_splits)

        self.reader = data.reader("monitor" if self.fitting else command)
        self._build_trainer(trainer_options)

    def execute(self) -> None:
        """Run the Trainer. After a stop signal, save and exit with status 143."""
        trainer = self.trainer
        arguments = {"datamodule": self.data, "ckpt_path": self.checkpoint, "weights_only": True}
        if self.command == "predict":
            arguments["return_predictions"] = False  # a callback writes them
        elif not self.fitting:
            arguments["verbose"] = False  # a callback prints the scores
        frames = self.data.frames_at_once(trainer.world_size) if self.fitting else 1
        duties = self._first_rank_duties() if trainer.is_global_zero else nullcontext()
        try:
            with self.watchdog.watch(frames), duties:
                getattr(trainer, self.command)(self.task, **arguments)
                if self.fitting and not self.dry_run:
                    self._validate_if_unscored()
        except MisconfigurationException as error:
            raise ConfigError(str(error)) from None
        except (Terminated, SIGTERMException, Diverged) as stop:
            # Lightning kills the first rank if another fails, and the first has the run to close.
            if trainer.local_rank:
                return
            if isinstance(stop, Diverged):
                raise
            name = self.guard.signal_name
            print(f"Stopped by {name}. The run so far is in {self.directory.path}")
            raise SystemExit(128 + signal.SIGTERM) from None

    def _load_checkpoint(self, saved: SavedModel) -> None:
        """Load the checkpoint to resume or evaluate, and refuse one that does not suit the run."""
        self.earlier_splits = held_out.earlier_splits(saved)
        self.record["recipe"] = saved.run.get("recipe")
        if changes := describe_changes(saved.run.get("code", {})):
            self.notes.append(f"THE CODE HAS CHANGED since {saved.path} was trained: {changes}.")
        if self.fitting:
            self.code_step = saved.step if changes else saved.run.get("code_step", saved.step)
            home = RunDirectory.of(self.checkpoint)
            saved_config = home.saved_config() if home else None
            resuming.require_same_run(saved, saved_config, self.record, self.task, self.data)
            self.checked_splits.append("fit")
            if resuming.same_frames(saved.run, self.record, "validate"):
                self.checked_splits.append("monitor")
            self.record["init_digest"] = saved.run.get("init_digest")
            self.record["stated"] = saved.run.get("stated", [])
            if self.directory.holds(self.checkpoint):
                self.record["wandb_id"] = saved.run.get("wandb_id")
        else:
            self.evaluated = saved
            self.checkpoint = str(saved.path)  # in place of a published model's name
        saved.require_classes(self.task.network.label_spaces)
        saved.load_into(self.task)
        self.task.strict_loading = False  # the command line may change an option on purpose

    def _load_initial_weights(self) -> None:
        """Load the weights of `--init_from`, if it is given."""
        names = filter(None, as_list(self.options.init_from))
        initial = [read_checkpoint(name, self.options.trust_checkpoint) for name in names]
        inputs = self.data.reader("fit").provenance.inputs
        self.new_classes, self.notes = warm_start(self.task.network, initial, inputs)
        self.earlier_splits = [split for each in initial for split in held_out.all_splits(each)]

    def _build_trainer(self, options: dict[str, Any]) -> None:
        """Build the Trainer, with the run's callbacks after the user's."""
        callbacks: list[Callback] = as_list(options["callbacks"])
        if _has_instance(callbacks, StochasticWeightAveraging):
            raise ConfigError(
                "StochasticWeightAveraging changes the weights after the last checkpoint. "
                "Use WeightAveraging or EMAWeightAveraging."
            )
        if self.fitting:  # before the saver, so that a checkpoint has the step's average
            callbacks += self.task.optimiser.averaging_callbacks(callbacks)

        parts = self.task, self.task.network, self.data, *callbacks
        if not any(map(may_change_batches, parts)):
            callbacks.insert(0, IndexAhead())

        directory = None if self.dry_run else self.directory
        self.saver = None
        if directory and self.fitting and options["enable_checkpointing"] is not False:
            self.saver = CheckpointSaver(directory, self.record)
            callbacks.append(self.saver)
        if directory and self.fitting:
            recorder = CodeRecorder(self.config, directory.code_folder(self.code_step))
            self.record["code"] = recorder.digests
            callbacks.append(recorder)
        if directory and self.command == "predict":
            callbacks.append(reporting.PredictionWriter(directory, self.reader))
        scored = str(self.directory.last.absolute() if self.fitting else self.checkpoint)
        self.guard = Guard(self.saver, self.options.save_minutes)
        self.reporter = reporting.Reporter(directory, self.reader, scored, self.config["data"])
        self.reporter.recipe = self.record.get("recipe")
        self.odd_frames = OddFrames(directory.odd_frames if directory else None)
        self.watchdog = RankWatchdog()
        callbacks += [self.guard, self.reporter, self.odd_frames, Throughput(), self.watchdog]
        wants_progress = options["enable_progress_bar"] is not False
        if wants_progress and not _has_instance(callbacks, ProgressBar):
            callbacks.append(StageProgressBar() if sys.stdout.isatty() else ProgressLines())

        options["callbacks"] = callbacks
        options["enable_checkpointing"] = _has_instance(callbacks, Checkpoint)
        try:
            self.trainer = Trainer(**options)
        except (MisconfigurationException, ValueError) as error:
            raise ConfigError(str(error)) from None
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if self.dry_run:
            self.trainer.loggers = [DummyLogger()]  # for callbacks that need one

    @contextmanager
    def _first_rank_duties(self) -> Iterator[None]:
        """Check the data before the Trainer runs, keep the run's files, and print the results."""
        ranks = self.trainer.world_size
        oddities = self.data.check(self.command, ranks, self.new_classes, self.checked_splits)
        self.reporter.seen_in_training = held_out.seen_in_training(
            self.reader, self.data, self.evaluated, self.earlier_splits
        )
        print(reporting.describe_model(self.task.network), *self.notes, sep="\n")
        self.odd_frames.note(oddities)
        with nullcontext() if self.dry_run else self._directory_and_wandb():
            yield
            for report in self.reporter.reports.values():
                report.print()
            if self.fitting and not self.reporter.reports:
                print("Nothing was validated: the run had already finished, or validation is off.")
        if self.dry_run:
            print("This was a fast_dev_run, so nothing was saved.")
        else:
            print(*self.odd_frames.summary(), *self._closing_lines(), sep="\n")

    @contextmanager
    def _directory_and_wandb(self) -> Iterator[None]:
        """Hold the run's directory, write its config there, and keep a W&B run open."""
        command, directory = self.command, self.directory
        seen = self.reporter.seen_in_training
        marks = [mark for mark in tracking.MARKS if getattr(self.reader, mark, False)]
        if seen:
            marks.append("seen_in_training")
        loggers = self.trainer.loggers
        users_wandb = next((each for each in loggers if isinstance(each, WandbLogger)), None)
        config = self.config | {"task": self.data.task, "title": self.task.network.title}
        with directory.claimed(command, self.checkpoint):
            if command == "predict":
                splits = {split_key(each): seen for each in self.reader.benchmarks.values()}
                directory.claim_predictions(self._prediction_source(), splits)
            directory.write_config(command, self.config)
            with tracking.wandb_run(
                directory.path, command, config, marks, self.record.get("wandb_id"), users_wandb
            ) as tracker:
                print(f"Run directory: {directory.path}")
                if self.fitting and self.checkpoint:
                    print(f"Resuming from {self.checkpoint}")
                self.trainer.loggers = [each for each in loggers if each is not users_wandb]
                if tracker is not None:
                    self.trainer.loggers.insert(0, tracker.logger)
                    self.reporter.tracker = tracker
                    self.record["wandb_id"] = tracker.run.id
                try:
                    yield
                except (Terminated, SIGTERMException):
                    if tracker is not None:
                        tracker.mark_preempted()
                    raise

    def _prediction_source(self) -> Config:
        """Describe the weights and options that decide the predictions, for predictions.json."""
        return {
            "sha256": file_digest(Path(str(self.checkpoint))),
            "model": with_args(self.config["model"], without=["optimiser"]),
            "data": plain(self.reader.provenance.inputs) | {"root": self.data.root},
        }

    def _validate_if_unscored(self) -> None:
        """Validate a run that was stopped after its last step, before its scores or best.ckpt."""
        trainer = self.trainer
        mious = [each.get("miou") or 0.0 for each in self.directory.metrics().values()]
        score = (self.task.network.stage_index, mean(mious or [0.0]))
        unscored = not self.directory.has_scores_of(trainer.global_step)
        unsaved = self.saver is not None and score > self.saver.best
        if trainer.strategy.broadcast(unscored or unsaved) and trainer.limit_val_batches:
            trainer.validate(self.task, self.data.evaluation_loader("monitor"), verbose=False)

    def _closing_lines(self) -> list[str]:
        """Say where the results are, and which command to run next."""
        if self.command == "predict":
            labels = self.data.reader_options.get("occupancy_root")
            return reporting.after_predict(self.directory, self.reader, str(self.data.root), labels)
        if not self.fitting:
            return [f"The scores are in {self.directory.path / 'metrics.json'}"]
        named = class_paths([self.config["model"], self.config["data"]])
        needs_trust = not all(path.startswith(("ringvox.", "torch.optim.")) for path in named)
        return reporting.after_fit(self.directory, self.task.network, self.reader, needs_trust)


def _has_instance(callbacks: list[Callback], kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)
