"""What happens to the command line before and after LightningCLI parses it."""

import json
from pathlib import Path

import yaml
from jsonargparse import Namespace
from lightning.pytorch.utilities import rank_zero_only

from ringvox.checkpoint.file import Checkpoint, read_checkpoint
from ringvox.checkpoint.upgrade import upgrade_config
from ringvox.cli.recipes import find_recipe
from ringvox.datasets import DATASETS, SAMPLE
from ringvox.errors import ConfigError
from ringvox.options import Config, flatten, plain
from ringvox.sensors import Inputs
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.stored_options import TASKS, as_trained, inherited


def expand_arguments(command: str, args: list[str]) -> list[str]:
    """Order the sources so that later ones win: the checkpoint, recipes, then typed options. A
    recipe does not change the model that is being evaluated."""
    if not args:
        needed = "a recipe: -c seg/sample" if command == "fit" else "a checkpoint: --ckpt_path FILE"
        raise ConfigError(f"{command} needs {needed}.")
    names, typed = _take_options(args, "-c", "--config")
    recipes = [_read_recipe(name) for name in names]
    configs = [source for source, _ in recipes]
    asked = {name: value for _, recipe in recipes for name, value in flatten(recipe).items()}
    trusted = _take_options(typed, "--trust_checkpoint")[0][-1:] in (["true"], ["True"])
    if checkpoints := _take_options(typed, "--ckpt_path")[0]:
        if command == "fit" and not recipes:
            raise ConfigError("To resume, give the run's config.yaml with -c as well.")
        saved = read_checkpoint(checkpoints[-1], trusted)
        configs.insert(0, json.dumps(as_trained(saved, command == "fit", trusted)))
        if command != "fit" and recipes:
            configs.append(json.dumps(_restored(saved, asked)))
    elif sources := _take_options(typed, "--init_from")[0]:
        # Once the run has a checkpoint of its own, its source is no longer needed.
        runs = [
            RunDirectory(Path(run).expanduser()) for run in _take_options(typed, "--run_dir")[0]
        ]
        source = runs[-1].last if runs and runs[-1].last.exists() else sources[-1]
        configs.insert(0, json.dumps(start := inherited(read_checkpoint(source, trusted), trusted)))
        if changed := _overruled(start, asked):
            rank_zero_only(print)(f"Unlike {source}, this run has the recipe's {changed}.")
    return [*(word for config in configs for word in ("--config", config)), *typed]


def _restored(saved: Checkpoint, asked: Config) -> Config:
    """The options that put the network and its inputs back as they were trained."""
    for task, case in TASKS.items():
        if str(asked.get("model.class_path")).endswith(f".{case.__name__}"):
            saved.require_tasks([task])
    inputs, usual = plain(saved.spec.inputs), plain(Inputs())
    inputs = {n: v for n, v in inputs.items() if v != usual[n] or f"data.{n}" in asked}
    trained = {"model": {"init_args": {"network": saved.spec.network}}}
    trained |= {"data": {"init_args": inputs}} if inputs else {}
    if kept := _overruled(trained, asked):
        rank_zero_only(print)(
            f"The model stays as it was trained, whatever the recipe says of {kept}. "
            "To change one of those, type it as an option."
        )
    return trained


def _overruled(stored: Config, asked: Config) -> str:
    """The names of the stored options for which the recipes have another value."""
    names = (name for name, value in flatten(stored).items() if asked.get(name, value) != value)
    return ", ".join(name for name in names if not name.endswith("class_path"))


def _take_options(args: list[str], *names: str) -> tuple[list[str], list[str]]:
    """The values given to the named options, and the other words."""
    values, others, words = [], [], iter(args)
    for word in words:
        name, equals, value = word.partition("=")
        if name in names:
            values.append(value if equals else next(words, ""))
        else:
            others.append(word)
    return values, others


def _read_recipe(name: str) -> tuple[str, Config]:
    """What to give the parser, and the options in it."""
    path = find_recipe(name)
    try:
        options = yaml.safe_load(path.read_text(encoding="utf-8"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(options, dict):
        raise ConfigError(f"{path} holds no options. Start from a copy of a recipe.")
    upgraded = upgrade_config(options, path)
    return str(path) if upgraded is options else json.dumps(upgraded), upgraded


def pin_paths(options: Namespace) -> None:
    """Make paths absolute, so that a saved config or checkpoint works from any folder."""
    not_paths = {SAMPLE, *(split for dataset in DATASETS for split in dataset.splits)}
    data = ("root", "occupancy_root", "train_split", "val_split", "test_split", "predict_split")
    for key in ("ckpt_path", "init_from", *(f"data.init_args.{name}" for name in data)):
        if (value := options.get(key)) and value not in not_paths:
            path = Path(value).expanduser()
            # Any other split is the name of a folder, or of a list, in the root.
            if path.is_file() or not key.endswith("_split"):
                options[key] = str(path.absolute())
