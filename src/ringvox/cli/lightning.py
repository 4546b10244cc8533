"""`fit`, `validate`, `test` and `predict`, on LightningCLI."""

import logging
import warnings
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any

import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from ringvox.checkpoint.upgrade import FORMAT
from ringvox.cli.arguments import Arguments, expand_arguments, pin_paths
from ringvox.cli.parser import Parser
from ringvox.errors import ConfigError, RingvoxError, explain_missing_module
from ringvox.option_rules import already_vetted
from ringvox.structures import LabelSpace
from ringvox.training import DriveData, FolderData, LidarData, Task
from ringvox.training.run.run import Run, RunOptions
from ringvox.training.run.stored_options import kept_for_own_drives, kept_for_own_scans
from ringvox.training.run.vetting import vet_options

TRAINER_DEFAULTS = {
    "devices": 1,
    "sync_batchnorm": True,
    "logger": False,  # W&B is added to whatever is set here
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
_NEEDLESS_NOTES = ("Tip:", "TPU available", "to estimate number of stepping batches")
_NEEDLESS_WARNINGS = (
    "does not have many workers",
    "smaller than the logging",
    "LeafSpec",
    "command is available on your system but is not used",  # srun, which one node can do without
    "in eval mode at the start of training",  # the image backbone's norms
    "Using `DistributedSampler` with",  # the repeats that it adds are not scored
    "dataloader is not resumable",  # its sampler is
    "used to create the checkpoint",  # which lists callbacks that only training has
)


class RingvoxCLI(LightningCLI):
    """Builds the task, the data module and their `run`."""

    model: Task
    datamodule: LidarData

    def __init__(self, command: str, arguments: Arguments) -> None:
        self.command, self.arguments, self.saved = command, arguments, arguments.saved
        super().__init__(
            Task,
            LidarData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=arguments.words,
            run=False,
            parser_class=Parser,
            parser_kwargs={"prog": f"ringvox {command}"},
            trainer_defaults=dict(TRAINER_DEFAULTS),
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunOptions, instantiate=False)
        parser.add_argument("--format", type=int, default=FORMAT, help="That of a saved config.")
        parser.link_arguments("model.class_path", "data.init_args.task", _task_of)
        parser.link_arguments(
            "data.label_space", "model.init_args.label_space", apply_on="instantiate"
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ConfigError as error:  # only here, since the parser changes to a recipe's folder
            raise ConfigError(explain_missing_module(error) or error) from None
        if self.command != "fit" and not self.config.ckpt_path:
            raise ConfigError(f"{self.command} needs weights. Name them with --ckpt_path.")
        pin_paths(self.config)
        data = self.config.data
        if self.saved and issubclass(resolve_name(data.class_path), FolderData):
            options = data.init_args.as_dict()
            split = options.get("train_split" if self.command == "fit" else f"{self.command}_split")
            kept = kept_for_own_scans(self.saved, options, split or options["val_split"])
            for name, value in kept.items():
                data.init_args[name] = Namespace(**value) if name == "sensor" else value
        if self.saved and issubclass(resolve_name(data.class_path), DriveData):
            for name, value in kept_for_own_drives(self.saved, data.init_args.as_dict()).items():
                data.init_args[name] = value

    def instantiate_classes(self) -> None:
        # As plain data that starts a new run, and not this one again.
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        for name in ("run_dir", "trust_checkpoint", *["ckpt_path"] * (self.command == "fit")):
            del config[name]
        self.plain_config = config
        task = _task_of(config["model"]["class_path"])
        for note in vet_options(self.command, task, config, self.arguments.given):
            rank_zero_only(print)(note)
        try:
            with already_vetted():
                super().instantiate_classes()
        except ValueError as error:  # the parser wraps what a constructor raises
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, RingvoxError):
                cause = cause.__cause__
            raise cause or error from None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        task, data, config = self.model, self.datamodule, self.plain_config
        # The parser has even those arguments as data that reached their classes as objects.
        task.recorded_config, data.recorded_config = config["model"], config["data"]
        task.network.recorded_config = config["model"]["init_args"]["network"]
        options = RunOptions(
            **{field.name: self.config[field.name] for field in fields(RunOptions)}
        )
        self.run = Run(self.command, task, data, options, config, dict(self.config_init.trainer))
        return self.run.trainer


def _task_of(class_path: str) -> str:
    return resolve_name(class_path).task


def run(command: str, args: list[str]) -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(
        lambda record: not any(text in record.getMessage() for text in _NEEDLESS_NOTES)
    )
    for advice in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", f".*{advice}")
    set_parsing_settings(subclasses_enabled=[LabelSpace])  # linked whole, not field by field
    RingvoxCLI(command, expand_arguments(command, args)).run.execute()
