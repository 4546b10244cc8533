"""`fit`, `validate`, `test` and `predict`, on LightningCLI."""

import logging
import signal
import warnings
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from ringvox.cli.arguments import expand_arguments, pin_paths
from ringvox.errors import ConfigError, RingvoxError
from ringvox.sparse import Backend, use_backend
from ringvox.structures import LabelSpace
from ringvox.training import LidarData, Task, callbacks, checkpoint, tracking
from ringvox.training.run_directory import RunDirectory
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
)
_PARSER_CHATTER = (
    "Does not validate against",
    "Subtypes:",
    "Errors:",
    "Given value",
    "Expected a <class 'NoneType'>",
)


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviated --ckpt_path or --config would slip past `expand_arguments`.
        super().__init__(*args, allow_abbrev=False, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """The cause alone, without the pages of usage and of types that were tried."""
        lines = (line.strip(" -") for line in message.splitlines())
        causes = [line for line in lines if not line.startswith(_PARSER_CHATTER)]
        raise ConfigError(" ".join(causes))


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
        if options.ckpt_path:
            checkpoint.require_match(Path(options.ckpt_path), self.model)
            if command == "fit":
                checkpoint.require_same_run(Path(options.ckpt_path), self.rerun_config)
        data.check(command)

        self.run = RunDirectory.choose(options.run_dir, command, data.task, options.ckpt_path)
        self.reporter = callbacks.Reporter(
            self.run, data, None if command == "fit" else options.ckpt_path
        )
        own = [self.reporter, callbacks.Throughput(), callbacks.PredictionWriter(self.run, data)]
        if options.trainer.enable_checkpointing is not False:
            description = checkpoint.describe(self.rerun_config, data)
            own.append(callbacks.Checkpoints(self.run, description))
        if options.trainer.enable_progress_bar is not False:
            own.append(callbacks.ProgressBar())
        self.trainer_defaults["callbacks"] = own
        try:
            return super().instantiate_trainer(**machine)
        except MisconfigurationException as error:
            raise ConfigError(str(error)) from None

    @cached_property
    def rerun_config(self) -> dict[str, Any]:
        """The resolved options, as plain data that starts a new run and not this one again."""
        config = yaml.safe_load(self._parser(self.subcommand).dump(self.options, skip_unset=False))
        del config["run_dir"], config["trust_checkpoint"]
        if self.subcommand == "fit":
            del config["ckpt_path"]
        return config

    def _run_subcommand(self, subcommand: str) -> None:
        if not self.trainer.is_global_zero:
            return super()._run_subcommand(subcommand)
        config, run = self.rerun_config, self.run
        run.claim(subcommand, self.options.ckpt_path, config)
        run.write_config(subcommand, config)
        print(f"Run directory: {run.path}")
        reader = self.datamodule.reader(subcommand)
        marks = [mark for mark in tracking.MARKS if getattr(reader, mark)]
        with tracking.wandb_run(run.path, subcommand, config, marks) as logger:
            self.trainer.loggers = [logger, *self.trainer.loggers]
            try:
                super()._run_subcommand(subcommand)
            except SIGTERMException:  # which would exit as if all had gone well
                print(f"Stopped by SIGTERM before the end. The run so far is in {run.path}")
                raise SystemExit(128 + signal.SIGTERM) from None
            if subcommand == "predict":
                print(f"Predictions for the split {reader.split} are in {run.predictions}")
            if self.reporter.report is not None:
                self.reporter.report.print()
            elif subcommand == "fit":
                print("Nothing was validated: the run had already finished, or validation is off.")

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        kwargs = super()._prepare_subcommand_kwargs(subcommand) | {"weights_only": True}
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
