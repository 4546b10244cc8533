"""`fit`, `validate`, `test` and `predict`, on LightningCLI."""

import logging
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from ringvox.cli.arguments import expand_arguments, pin_paths
from ringvox.cli.parser import Parser
from ringvox.errors import ConfigError, RingvoxError
from ringvox.inference.checkpoint_file import read_checkpoint
from ringvox.sparse import Backend, use_backend
from ringvox.structures import LabelSpace
from ringvox.training import LidarData, Task, callbacks, checkpoint, tracking
from ringvox.training.guard import Diverged, Guard, Terminated
from ringvox.training.run_directory import RunDirectory
from ringvox.training.saving import Checkpoints, WholeFiles
from ringvox.training.trainer import suit_machine

TRAINER_DEFAULTS = {
    "devices": 1,
    "sync_batchnorm": True,
    "logger": False,  # W&B is added to whatever is set here
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
_NEEDLESS_WARNINGS = (
    "does not have many workers",
    "smaller than the logging",
    "LeafSpec",
    "in eval mode at the start of training",  # the image backbone's norms
    "Using `DistributedSampler` with",  # the repeats that it adds are not scored
    "dataloader is not resumable",  # its sampler is
    "used to create the checkpoint",  # which lists callbacks that only training has
)


class RingvoxCLI(LightningCLI):
    model: Task
    datamodule: LidarData
    subcommand: str

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--run_dir", type=str | None, help="Where the run's files go.")
        parser.add_argument(
            "--trust_checkpoint",
            type=bool,
            default=False,
            help="Let the checkpoint name classes that are not ringvox's, which imports them.",
        )
        parser.add_argument(
            "--sparse_backend",
            type=Backend,
            default="auto",
            help="The kernels for sparse convolution. A checkpoint works with any of them.",
        )
        parser.add_argument(
            "--save_minutes",
            type=float,
            default=15.0,
            help="Also write last.ckpt this often within an epoch.",
        )
        parser.add_argument(
            "--init_from",
            type=str | None,
            help="Start training from this checkpoint's network, with a new head.",
        )
        parser.link_arguments("model.class_path", "data.init_args.task", _task_of)
        parser.link_arguments(
            "data.label_space", "model.init_args.label_space", apply_on="instantiate"
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)

    def _parse_ckpt_path(self) -> None:
        """Lightning would let a checkpoint's options beat typed ones; see `expand_arguments`."""

    def before_instantiate_classes(self) -> None:
        self.options: Namespace = self.config[self.subcommand]
        if "data" not in self.options or self.options.data is None:
            raise ConfigError("No data module was given. Start from a recipe with -c.")
        if self.subcommand != "fit" and not self.options.ckpt_path:
            raise ConfigError(f"{self.subcommand} needs weights. Name them with --ckpt_path.")
        pin_paths(self.options)
        use_backend(self.options.sparse_backend)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # the parser wraps what a constructor raises
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, RingvoxError):
                cause = cause.__cause__
            raise cause or error from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        options, command, data = self.options, self.subcommand, self.datamodule
        machine = suit_machine(dict(self.config_init[command].trainer))
        self.run = RunDirectory.choose(options.run_dir, command, data.task, options.ckpt_path)
        if command == "fit" and not options.ckpt_path and self.run.last.exists():
            options.ckpt_path = str(self.run.last)
        self.description = checkpoint.describe(self.rerun_config, data) if command == "fit" else {}
        if options.ckpt_path:
            if command == "fit":
                checkpoint.require_same_run(Path(options.ckpt_path), self.description)
            checkpoint.require_match(Path(options.ckpt_path), self.model)
        elif options.init_from:
            checkpoint.start_from(Path(options.init_from), self.model)

        self.trainer_defaults["callbacks"] = self._callbacks()
        machine["enable_checkpointing"] = command == "fit" and self._saves
        try:
            trainer = super().instantiate_trainer(**machine)
        except (MisconfigurationException, ValueError) as error:
            raise ConfigError(str(error)) from None
        trainer.strategy.checkpoint_io = WholeFiles()
        return trainer

    @property
    def _saves(self) -> bool:
        return self.options.trainer.enable_checkpointing is not False

    def _callbacks(self) -> list[Callback]:
        options, data, fitting = self.options, self.datamodule, self.subcommand == "fit"
        self.reporter = callbacks.Reporter(self.run, data, None if fitting else options.ckpt_path)
        saving = Checkpoints(self.run, data, self.description) if fitting and self._saves else None
        own = [
            callbacks.PredictionWriter(self.run, data),
            Guard(saving, options.save_minutes),
            self.reporter,
            callbacks.Throughput(),
            saving,
            callbacks.ProgressBar() if options.trainer.enable_progress_bar is not False else None,
        ]
        return [callback for callback in own if callback is not None]

    @cached_property
    def rerun_config(self) -> dict[str, Any]:
        """The resolved options, as plain data that starts a new run and not this one again."""
        config = yaml.safe_load(self._parser(self.subcommand).dump(self.options, skip_unset=False))
        del config["run_dir"], config["trust_checkpoint"]
        if self.subcommand == "fit":
            del config["ckpt_path"]
        return config

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            with self._recorded() if self.trainer.is_global_zero else nullcontext():
                super()._run_subcommand(subcommand)
                if subcommand == "fit":
                    self._score_last()
        except (Terminated, SIGTERMException, Diverged) as stop:
            # Lightning kills the first rank if another fails, and the first has the run to close.
            if self.trainer.local_rank:
                return
            if isinstance(stop, Diverged):
                raise
            print(f"Stopped by SIGTERM. The run so far is in {self.run.path}")
            raise SystemExit(128 + signal.SIGTERM) from None

    @contextmanager
    def _recorded(self) -> Iterator[None]:
        """What the first rank alone does: check the data, and keep the directory and W&B run."""
        command, run, given = self.subcommand, self.run, self.options.ckpt_path
        self.datamodule.check(command, self.trainer.world_size)
        reader, resumed_id = self.datamodule.reader(command), None
        if command == "fit" and run.holds(given):
            resumed_id = read_checkpoint(Path(given))["ringvox"].get("wandb_id")
        config = self.rerun_config | {"task": self.datamodule.task}
        marks = [mark for mark in tracking.MARKS if getattr(reader, mark)]
        with (
            run.claimed(command, given, self.rerun_config),
            tracking.wandb_run(run.path, command, config, marks, resumed_id) as logger,
        ):
            print(f"Run directory: {run.path}")
            if command == "fit" and given:
                print(f"Resuming from {given}")
            if logger is not None:
                self.trainer.loggers = [logger, *self.trainer.loggers]
            self.description["wandb_id"] = logger.version if logger else resumed_id
            yield
            if command == "predict":
                print(f"Predictions for the split {reader.split} are in {run.predictions}")
            elif self.reporter.report is not None:
                self.reporter.report.print()
            else:
                print("Nothing was validated: the run had already finished, or validation is off.")

    def _score_last(self) -> None:
        """For a run that was stopped between its last step and the end of its last validation."""
        trainer = self.trainer
        pending = self.model.scores is None and not self.run.last_is_scored()
        if trainer.strategy.broadcast(pending) and trainer.limit_val_batches:
            trainer.validate(self.model, self.datamodule, verbose=False)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        kwargs = super()._prepare_subcommand_kwargs(subcommand)
        kwargs |= {"weights_only": True, "ckpt_path": self.options.ckpt_path}
        # The callbacks print the scores and write the predictions.
        return kwargs | dict.fromkeys({"verbose", "return_predictions"} & kwargs.keys(), False)


def _task_of(class_path: str) -> str:
    module, _, name = class_path.rpartition(".")
    return getattr(import_module(module), name).task


def run(command: str, args: list[str]) -> None:
    args = expand_arguments(command, args)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: "Tip:" not in record.getMessage()
    )
    for advice in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", f".*{advice}")
    set_parsing_settings(subclasses_enabled=[LabelSpace])  # linked whole, not field by field
    RingvoxCLI(
        Task,
        LidarData,
        subclass_mode_model=True,
        subclass_mode_data=True,
        args=[command, *args],
        parser_class=Parser,
        parser_kwargs={"prog": "ringvox"},
        trainer_defaults=dict(TRAINER_DEFAULTS),
        seed_everything_default=0,
        save_config_callback=None,
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
    )
