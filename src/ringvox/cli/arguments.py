"""What happens to the command line before and after LightningCLI parses it."""

import json
from pathlib import Path

import yaml
from jsonargparse import Namespace

from ringvox.cli.recipes import find_recipe
from ringvox.datasets import nuscenes, semantickitti
from ringvox.errors import ConfigError
from ringvox.sample import SAMPLE
from ringvox.training.checkpoint import saved_config


def expand_arguments(command: str, args: list[str]) -> list[str]:
    """Turn recipe names into paths, and put a checkpoint's options first so that typed ones win."""
    words = [
        word
        for arg in args
        for word in (arg.split("=", 1) if arg.startswith(_OWN_OPTIONS_WITH_VALUE) else [arg])
    ]
    given: dict[str, str] = {}
    for position, option in enumerate(words[:-1]):
        if option in ("-c", "--config"):
            option, words[position + 1] = "-c", _readable_recipe(words[position + 1])
        given[option] = words[position + 1]

    if "--ckpt_path" in given:
        if command == "fit" and "-c" not in given:
            raise ConfigError("To resume, give the run's config.yaml with -c as well.")
        trusted = given.get("--trust_checkpoint", "").lower() == "true"
        saved = saved_config(Path(given["--ckpt_path"]).expanduser(), trusted)
        return ["--config", json.dumps(saved), *words]
    if not words:
        needed = "a recipe: -c seg/sample" if command == "fit" else "a checkpoint: --ckpt_path FILE"
        raise ConfigError(f"{command} needs {needed}.")
    return words


_OWN_OPTIONS_WITH_VALUE = ("-c=", "--config=", "--ckpt_path=", "--trust_checkpoint=")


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
    for key in ("ckpt_path", *(f"data.init_args.{name}" for name in data)):
        value = options.get(key)
        if value and value not in not_paths and (path := Path(value).expanduser()).exists():
            options[key] = str(path.absolute())
