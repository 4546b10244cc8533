"""What happens to the command line before and after LightningCLI parses it."""

import json
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from ringvox.cli.recipes import find_recipe
from ringvox.datasets import SAMPLE, nuscenes, semantickitti
from ringvox.errors import ConfigError
from ringvox.inference.checkpoint_file import saved_config
from ringvox.training.run_directory import RunDirectory


def expand_arguments(command: str, args: list[str]) -> list[str]:
    """Order the sources so that later ones win: the checkpoint, recipes, then typed options."""
    if not args:
        needed = "a recipe: -c seg/sample" if command == "fit" else "a checkpoint: --ckpt_path FILE"
        raise ConfigError(f"{command} needs {needed}.")
    recipes, typed = _take_options(args, "-c", "--config")
    configs = [_readable_recipe(recipe) for recipe in recipes]
    trusted = _take_options(typed, "--trust_checkpoint")[0][-1:] in (["true"], ["True"])
    if checkpoints := _take_options(typed, "--ckpt_path")[0]:
        if command == "fit" and not recipes:
            raise ConfigError("To resume, give the run's config.yaml with -c as well.")
        configs.insert(0, json.dumps(saved_config(Path(checkpoints[-1]).expanduser(), trusted)))
    elif sources := _take_options(typed, "--init_from")[0]:
        # Once the run has a checkpoint of its own, its source is no longer needed.
        runs = [
            RunDirectory(Path(run).expanduser()) for run in _take_options(typed, "--run_dir")[0]
        ]
        source = runs[-1].last if runs and runs[-1].last.exists() else Path(sources[-1])
        configs.insert(0, json.dumps(_inherited(saved_config(source.expanduser(), trusted))))
    return [*(word for config in configs for word in ("--config", config)), *typed]


def _inherited(config: dict[str, Any]) -> dict[str, Any]:
    """What fine-tuning keeps of a checkpoint's options: the network, and a sensor's conventions."""
    kept = {"model": "network", "data": "conventions"}
    return {
        part: config[part] | {"init_args": {name: config[part]["init_args"][name]}}
        for part, name in kept.items()
        if name in config[part]["init_args"]
    }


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


def _readable_recipe(name: str) -> str:
    path = find_recipe(name)
    try:
        options = yaml.safe_load(path.read_text(encoding="utf-8"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(options, dict):
        raise ConfigError(f"{path} holds no options. Start from a copy of a recipe.")
    return str(path)


def pin_paths(options: Namespace) -> None:
    """Make paths absolute, so that a saved config or checkpoint works from any folder."""
    not_paths = {SAMPLE, *semantickitti.points.SPLITS, *nuscenes.lidarseg.SPLITS}
    data = ("root", "occupancy_root", "train_split", "val_split", "test_split", "predict_split")
    for key in ("ckpt_path", "init_from", *(f"data.init_args.{name}" for name in data)):
        value = options.get(key)
        if value and value not in not_paths and (path := Path(value).expanduser()).exists():
            if key.endswith("_split") and path.is_dir():
                continue  # the name of a folder in the root
            options[key] = str(path.absolute())
