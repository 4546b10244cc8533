"""What happens to the command line before and after LightningCLI parses it."""

import json
from pathlib import Path

import yaml
from jsonargparse import Namespace

from ringvox.cli.recipes import find_recipe
from ringvox.datasets import nuscenes, semantickitti
from ringvox.errors import ConfigError
from ringvox.inference.checkpoint_file import saved_config
from ringvox.sample import SAMPLE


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
        model = saved_config(Path(sources[-1]).expanduser(), trusted)["model"]
        network = {"network": model["init_args"]["network"]}
        configs.insert(0, json.dumps({"model": model | {"init_args": network}}))
    return [*(word for config in configs for word in ("--config", config)), *typed]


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
    not_paths = {SAMPLE, *semantickitti.SPLITS, *nuscenes.SPLITS}
    data = ("root", "occupancy_root", "train_split", "val_split", "test_split", "predict_split")
    for key in ("ckpt_path", "init_from", *(f"data.init_args.{name}" for name in data)):
        value = options.get(key)
        if value and value not in not_paths and (path := Path(value).expanduser()).exists():
            if key.endswith("_split") and path.is_dir():
                continue  # the name of a folder in the root
            options[key] = str(path.absolute())
