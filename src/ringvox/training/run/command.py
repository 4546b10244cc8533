"""Builds and executes a run with LightningCLI, for the command line and for `ringvox.run`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn, get_args

from jsonargparse import set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from ringvox.checkpoint.file import read_checkpoint
from ringvox.checkpoint.upgrade import FORMAT
from ringvox.errors import ConfigError, RingvoxError
from ringvox.option_rules import already_vetted
from ringvox.options import option_types
from ringvox.structures import LabelSpace
from ringvox.training import LidarData, Task
from ringvox.training import lightning_internals as internals
from ringvox.training.run.config import OWN_CLASSES, resolve
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.run import Run, RunOptions
from ringvox.training.run.sources import CommandLine, Sources, option_words

Command = Literal["fit", "validate", "test", "predict"]

TRAINER_DEFAULTS = {
    "devices": 1,
    "sync_batchnorm": True,
    "logger": False,  # W&B is added to whatever is set here
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 10,
    "enable_model_summary": False,
}
# The lines of a parser's error that list the types that it tried.
_TYPE_REPORTS = (
    "Does not validate against",
    "Subtypes:",
    "Errors:",
    "Given value",
    "Expected a <class 'NoneType'>",
)
_UNKNOWN_OPTION = re.compile(r"unrecognized arguments: --([\w.-]+)|[Oo]ption '([\w.-]+)'")
_GROUPS = ("config", "seed_everything", "model", "data", "trainer", "init_args", "class_path")


def run(
    command: Command, *recipes: str | Path, options: Mapping[str, Any] | None = None
) -> RunDirectory:
    """Train, score or predict, as `ringvox COMMAND -c RECIPE --OPTION VALUE` does.

    Args:
        command: `fit`, `validate`, `test` or `predict`.
        recipes: Names of recipes, or YAML files. A later one overrides an earlier one.
        options: Values by their names on the command line, such as `{"data.root": "kitti"}`.
            They are plain data or paths, and they override the recipes.

    Returns:
        The run's directory, with its `path`, its checkpoints `last` and `best`, and `metrics()`.
    """
    if command not in get_args(Command):
        raise ConfigError(f"There is no command '{command}'. Give {', '.join(get_args(Command))}.")
    words = option_words(options or {})
    return execute(command, CommandLine([str(recipe) for recipe in recipes], words))


def execute(command: str, command_line: CommandLine) -> RunDirectory:
    """Resolve the options, build the run, and carry it out."""
    internals.silence_needless_advice()
    cli = RingvoxCLI(Sources.read(command, command_line))
    for note in cli.resolved.notes:
        rank_zero_only(print)(note)
    built = cli.build_run()
    built.execute()
    return built.directory


class RingvoxCLI(LightningCLI):
    """LightningCLI in two steps: the constructor resolves the options, and `build_run` builds."""

    model: Task
    datamodule: LidarData

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        set_parsing_settings(subclasses_enabled=[LabelSpace])  # linked whole, not field by field
        internals.parse_batch_limits_as_counts()
        super().__init__(
            Task,
            LidarData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            run=False,
            parser_class=_Parser,
            # An abbreviated --ckpt_path or --config would slip past `Sources.read`.
            parser_kwargs={"prog": f"ringvox {sources.command}", "allow_abbrev": False},
            trainer_defaults=dict(TRAINER_DEFAULTS),
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(RunOptions, instantiate=False)
        parser.add_argument("--format", type=int, default=FORMAT, help="A saved config's format.")
        parser.link_arguments("model.class_path", "data.init_args.task", _task_of)
        parser.link_arguments(
            "data.label_space", "model.init_args.label_space", self._network_classes, "instantiate"
        )

    def _network_classes(self, of_data: Any) -> Any:
        """Give the network the data's classes; or with a class map, those that it learnt."""
        config = self.resolved.config
        if config["data"]["init_args"].get("class_map") and config.get("ckpt_path"):
            saved = read_checkpoint(config["ckpt_path"], self.sources.trusted)
            saved.require_tasks(["seg"])
            return saved.spec.label_spaces["seg"]
        return of_data

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.resolved = resolve(self.sources, parser)
        self.config = self.resolved.namespace

    def instantiate_classes(self) -> None:
        """Leave the building to `build_run`."""

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """Leave the Trainer to the run, which adds its callbacks."""

    def build_run(self) -> Run:
        """Build the data module, the task and their Trainer."""
        try:
            with already_vetted():
                super().instantiate_classes()
        except ValueError as error:  # the parser wraps what a constructor raises
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, RingvoxError):
                cause = cause.__cause__
            raise cause or error from None
        task, data, config = self.model, self.datamodule, self.resolved.config
        # Some arguments reached their constructors as objects, which only the parser can store.
        task.recorded_config = config["model"]
        task.network.recorded_config = config["model"]["init_args"]["network"]
        data.recorded_config = config["data"]
        options = RunOptions(**{each.name: self.config[each.name] for each in fields(RunOptions)})
        trainer_options = dict(self.config_init.trainer)
        return Run(self.sources, task, data, options, config, trainer_options)


def _task_of(model_class: str) -> str:
    return resolve_name(model_class).task


class _Parser(LightningArgumentParser):
    """LightningCLI's parser, with errors of a sentence or two."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise the cause alone, without the pages of usage and of types that were tried."""
        lines = (line.strip(" -") for line in message.splitlines())
        cause = " ".join(line for line in lines if not line.startswith(_TYPE_REPORTS))
        unknown = _UNKNOWN_OPTION.search(cause)
        if unknown and not any(advice in cause for advice in ("Did you mean", "--print_config")):
            cause += _suggest_spelling(unknown[1] or unknown[2])
        raise ConfigError(cause)


def _suggest_spelling(option: str) -> str:
    """Suggest the known name nearest to an unknown option's, or the one with those initials."""
    classes = (Trainer, RunOptions, *OWN_CLASSES)
    known = sorted({*_GROUPS, *(name for owner in classes for name in _option_names(owner))})
    for word in option.split("."):
        if word in known:
            continue
        by_initials = [name for name in known if word == "".join(w[0] for w in name.split("_"))]
        if near := by_initials or get_close_matches(word, known, n=1):
            return f". Did you mean {near[0]}?"
    return ". Add --print_config to a command that works, to see every option."


def _option_names(owner: type) -> Iterator[str]:
    for name, hint in option_types(owner).items():
        yield name
        if isinstance(hint, type) and is_dataclass(hint):
            yield from _option_names(hint)
