"""What happens to the command line before and after LightningCLI parses it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml
from jsonargparse import Namespace
from lightning.pytorch.utilities import rank_zero_only

from ringvox.checkpoint.file import Checkpoint, read_checkpoint
from ringvox.checkpoint.published.downloads import is_published
from ringvox.checkpoint.upgrade import upgrade_config
from ringvox.cli.recipes import find_recipe
from ringvox.cli.trust import TRUST, take_trust
from ringvox.datasets import DATASETS, SAMPLE
from ringvox.errors import ConfigError
from ringvox.io.documents import parse_yaml, read_yaml
from ringvox.io.files import readable
from ringvox.option_rules import by_name
from ringvox.options import Config, flatten, option_types
from ringvox.task_names import tasks_of
from ringvox.training import OpenOccupancyData
from ringvox.training.run.directory import RunDirectory, is_unedited_config
from ringvox.training.run.starting import by_task, listed, only_one
from ringvox.training.run.stored_options import (
    as_trained,
    for_other_scans,
    inherited,
    inherited_parts,
    kept_on_resuming,
    overruled,
    task_asked,
    unchangeable,
)
from ringvox.training.run.vetting import GivenOptions


class Arguments(NamedTuple):
    """A command line, ready for the parser."""

    words: list[str]
    saved: Checkpoint | None  # that is evaluated, resumed or started from
    given: GivenOptions


def expand_arguments(command: str, args: list[str]) -> Arguments:
    """Order the sources so that later ones win: the checkpoint, recipes, then typed options. A
    recipe does not change the model that is being evaluated."""
    if not args:
        needed = "a recipe: -c seg/sample" if command == "fit" else "a checkpoint: --ckpt_path FILE"
        raise ConfigError(f"{command} needs {needed}.")
    trust, args = take_trust(args)
    names, typed = _take_options(args, "-c", "--config")
    if trust is not None:
        typed.append(f"{TRUST}={json.dumps(trust)}")
    for word in typed:
        _require_utf8(word.partition("=")[2] or word)
        with suppress(yaml.YAMLError):  # the parser then takes it as text
            if "[" in word or "{" in word:
                parse_yaml(word.partition("=")[2] if word[:2] == "--" else word, f"{word[:30]}...")
    recipes = [_read_recipe(name) for name in names]
    configs = [source for source, _ in recipes]
    asked = {name: value for _, recipe in recipes for name, value in flatten(recipe).items()}

    def given(option: str) -> str:
        """As typed, or in a recipe. A saved config needs nothing from the checkpoint it names."""
        written = [recipe.get(option) for _, recipe in recipes if "format" not in recipe]
        return str(["", *filter(None, written), *_take_options(typed, f"--{option}")[0]][-1])

    trusted, fitting = given("trust_checkpoint") in ("true", "True"), command == "fit"
    sources, typed = _take_options(typed, "--init_from")
    if not fitting and sources:
        raise ConfigError("--init_from is only for fit. Name the weights with --ckpt_path.")
    if sources:
        sources = [name for value in sources for name in _names_in(value)]
        typed.append(f"--init_from={json.dumps(sources) if sources[1:] else [*sources, 'null'][0]}")
    else:
        written = (recipe.get("init_from") for _, recipe in recipes if "format" not in recipe)
        sources = listed([None, *filter(None, written)][-1])
    saved, last = None, RunDirectory(Path(given("run_dir")).expanduser()).last
    resumes = fitting and bool(given("run_dir")) and last.exists()
    resumed_options: Config = {}
    if fitting and (resumed := given("ckpt_path") or (resumes and last)):
        so_far = read_checkpoint(resumed, trusted)
        typed = kept_on_resuming(so_far, asked) + typed
        resumed_options = by_name(so_far.config) | by_name({"model.network": so_far.spec.network})
    if checkpoint := given("ckpt_path"):
        if fitting and not recipes:
            raise ConfigError("To resume, give the run's config.yaml with -c as well.")
        saved = read_checkpoint(checkpoint, trusted)
        stored = as_trained(saved, fitting, trusted)
        roots = {str(Path(root).absolute()) for root in _take_options(typed, "--data.root")[0]}
        other_scans = not fitting and roots - {flatten(stored).get("data.root")}
        configs.insert(0, json.dumps(for_other_scans(stored) if other_scans else stored))
        if recipes and not fitting:
            configs.append(json.dumps(model := unchangeable(saved, stored, asked)))
            if kept := overruled(model, asked):
                rank_zero_only(print)(
                    f"The model stays as it was trained, whatever the recipe says of {kept}. "
                    "To change one of those, type it as an option."
                )
    elif sources:
        # Once the run has a checkpoint of its own, its sources are no longer needed.
        opened = [read_checkpoint(each, trusted) for each in ([last] if resumes else sources)]
        if (task := task_asked(asked)) == "joint":
            configs.append(json.dumps(parts := inherited_parts(by_task(opened), trusted, resumes)))
            if kept := overruled(parts, asked):
                rank_zero_only(print)(f"Unlike the recipe, this run has the checkpoint's {kept}.")
        else:
            saved = only_one(opened, tasks_of(task) if task else ())
            configs.insert(0, json.dumps(start := inherited(saved, trusted)))
            if changed := overruled(start, asked):
                rank_zero_only(print)(f"Unlike {saved.path}, this run has the recipe's {changed}.")
    words = [*(word for config in configs for word in ("--config", config)), *typed]
    chosen = [recipe for source, recipe in recipes if not _is_stored(source, recipe)]
    return Arguments(words, saved, GivenOptions(chosen, _option_names(typed), resumed_options))


def _is_stored(source: str, recipe: Config) -> bool:
    """Whether a run saved it, in an older format or without an edit since."""
    return "format" in recipe and (source.startswith("{") or is_unedited_config(Path(source)))


def _option_names(words: list[str]) -> set[str]:
    """The options that these words set, also inside a value like `{width: 2}`."""
    names: set[str] = set()
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, text = word[2:].partition("=")
            value = None
            with suppress(yaml.YAMLError):
                if (text := text or following).lstrip().startswith("{"):
                    value = parse_yaml(text, word)
            names.update(by_name({name.removesuffix("+"): value}))
    return names


def _names_in(value: str) -> list[str]:
    """One checkpoint, or several as `[A, B]`."""
    if value.startswith("[") and not Path(value).exists():
        return [name for part in value.strip("[]").split(",") if (name := part.strip(" '\""))]
    return [] if value in ("", "null") else [value]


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
    options = read_yaml(path)
    if not isinstance(options, dict):
        raise ConfigError(f"{path} holds no options. Start from a copy of a recipe.")
    upgraded = upgrade_config(options, path)
    return str(path) if upgraded is options else json.dumps(upgraded), upgraded


def pin_paths(options: Namespace) -> None:
    """Make paths absolute, so that a saved config or checkpoint works from any folder."""
    data = [name for name in option_types(OpenOccupancyData) if name.endswith(("root", "_split"))]
    for key in ("ckpt_path", "init_from", *(f"data.init_args.{name}" for name in data)):
        if isinstance(value := options.get(key), str):
            options[key] = _pinned(key, value)
        elif value:
            options[key] = [_pinned(key, each) for each in value]


def _pinned(key: str, value: str) -> str:
    not_paths = {"", SAMPLE, *(split for dataset in DATASETS for split in dataset.splits)}
    if value in not_paths or is_published(value):
        return value
    path = Path(value).expanduser()
    if key.endswith("_split") and not path.is_file():  # a folder, or a list, in the root
        return value
    _require_utf8(value := str(path.absolute()))
    return value


def _require_utf8(text: str) -> None:
    if readable(text) != text:
        raise ConfigError(
            f"{readable(text)} is not UTF-8, so a run's config cannot hold it. Rename it, or give "
            "a link to it that has a plain name."
        )
