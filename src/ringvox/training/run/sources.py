"""Reads the sources of a run's options: its command line, recipes and checkpoints."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from ringvox.checkpoint.file import SavedModel, read_checkpoint
from ringvox.checkpoint.trust import TRUST, take_trust
from ringvox.checkpoint.upgrade import upgrade_config
from ringvox.errors import ConfigError
from ringvox.io.documents import parse_yaml, read_yaml
from ringvox.io.files import readable
from ringvox.option_rules import by_name
from ringvox.options import Config, as_list, plain, with_args
from ringvox.recipes import RECIPES, find_recipe
from ringvox.training.run.directory import RunDirectory, is_unedited_config

_SECTIONS = "model", "data", "trainer"  # each of which may be the name of a file
_CLASS_KEYS = "class_path", "init_args", "dict_kwargs"


@dataclass(frozen=True)
class CommandLine:
    """The recipes named with `-c`, and every other word, as LightningCLI's parser takes them."""

    recipes: list[str]
    words: list[str]

    def __post_init__(self) -> None:
        for word in self.words:
            value = word.partition("=")[2] if word.startswith("--") else word
            require_utf8(value or word)
            # Refuse YAML that would exhaust the parser. Invalid YAML is only text to it.
            with suppress(yaml.YAMLError):
                if "[" in value or "{" in value:
                    parse_yaml(value, f"{word[:30]}...")

    @classmethod
    def parse(cls, args: list[str]) -> Self:
        """Set the recipes apart, and rewrite two shorthands that LightningCLI's parser lacks.

        They are a bare `--trust_checkpoint`, and `--init_from` given twice.
        """
        trust, args = take_trust(args)
        recipes, args = take_options(args, "-c", "--config")
        starts, args = take_options(args, "--init_from")
        if trust is not None:
            args.append(f"{TRUST}={json.dumps(trust)}")
        names = [name for value in starts for name in _typed_names(value)]
        if len(names) == 1:
            args.append(f"--init_from={names[0]}")
        elif starts:
            args.append(f"--init_from={json.dumps(names or None)}")
        return cls(recipes, args)

    def values_of(self, option: str) -> list[str]:
        """List the text given to `--option` each time that it appears."""
        return take_options(self.words, f"--{option}")[0]

    def option_names(self) -> set[str]:
        """Name the options that the words set, also inside a value such as `{width: 2}`."""
        names: set[str] = set()
        for word, following in zip(self.words, [*self.words[1:], ""], strict=False):
            if not word.startswith("--"):
                continue
            name, _, text = word[2:].partition("=")
            text = text or following
            nested = None
            with suppress(yaml.YAMLError):
                if text.lstrip().startswith("{"):
                    nested = parse_yaml(text, word)
            names.update(by_name({name.removesuffix("+"): nested}))
        return names


@dataclass(frozen=True)
class Recipe:
    """One YAML file of options, upgraded to today's format."""

    path: Path
    options: Config  # without those of its `base`
    verbatim: bool  # whether the file holds exactly these options
    stored: bool  # whether a run saved it, in an older format or without an edit since

    @property
    def built_in(self) -> bool:
        return self.path.parent.parent == RECIPES

    @property
    def name(self) -> str:
        """The name by which `-c` finds a built-in recipe."""
        return f"{self.path.parent.name}/{self.path.stem}"

    def configs(self) -> list[str]:
        """Give the recipe as values of the parser's `--config`, to be applied in turn."""
        if self.verbatim:  # the parser then finds other files from the recipe's folder
            return [str(self.path)]
        configs = []
        for key, value in self.options.items():
            if key in _SECTIONS and isinstance(value, str) and (self.path.parent / value).is_file():
                value = str(self.path.parent / value)
            configs.append({key: _with_init_args(value)})
        if not any("." in str(key) for key in self.options):  # whose order would matter
            configs = [{key: value for config in configs for key, value in config.items()}]
        return [json.dumps(config, default=str) for config in configs]


@dataclass(frozen=True)
class Sources:
    """Everything from which a command's options are resolved, already read from disk."""

    command: str  # fit, validate, test or predict
    command_line: CommandLine
    recipes: list[Recipe]
    trusted: bool  # whether a checkpoint may name classes that are not ringvox's
    checkpoint: SavedModel | None  # that --ckpt_path names
    resumed: SavedModel | None  # that a training continues: --ckpt_path, or --run_dir's last
    initial: list[SavedModel]  # that --init_from names; once the run has begun, its own last

    @classmethod
    def read(cls, command: str, command_line: CommandLine) -> Self:
        """Open the recipes and checkpoints that the command line names."""
        fitting = command == "fit"
        if not command_line.recipes and not command_line.words:
            needed = "a recipe: -c seg/sample" if fitting else "a checkpoint: --ckpt_path FILE"
            raise ConfigError(f"{command} needs {needed}.")
        if command_line.values_of("init_from") and not fitting:
            raise ConfigError("--init_from is only for fit. Name the weights with --ckpt_path.")
        recipes = [each for name in command_line.recipes for each in read_recipes(name)]

        def last_given(option: str) -> Any:
            # A saved config has every option, so it needs nothing from a checkpoint that it names.
            written = [r.options.get(option) for r in recipes if "format" not in r.options]
            return ["", *filter(None, written), *command_line.values_of(option)][-1]

        trusted = str(last_given("trust_checkpoint")) in ("true", "True")
        last = RunDirectory(Path(str(last_given("run_dir"))).expanduser()).last
        checkpoint = resumed = None
        initial = []
        if (path := last_given("ckpt_path")) not in ("", "null"):
            checkpoint = read_checkpoint(str(path), trusted)
            if fitting and not recipes:
                raise ConfigError("To resume, give the run's config.yaml with -c as well.")
            resumed = checkpoint if fitting else None
        elif fitting and last_given("run_dir") and last.exists():
            resumed = read_checkpoint(last, trusted)
        if checkpoint is None and (names := _checkpoint_names(last_given("init_from"))):
            initial = [resumed] if resumed else [read_checkpoint(name, trusted) for name in names]
        return cls(command, command_line, recipes, trusted, checkpoint, resumed, initial)

    def stated_options(self) -> set[str]:
        """Name the options that any recipe or the command line sets."""
        written = {name for recipe in self.recipes for name in by_name(recipe.options)}
        return written | self.command_line.option_names()


def read_recipes(name: str, heirs: tuple[Path, ...] = ()) -> list[Recipe]:
    """Read a recipe by its name or path, after the chain of those that it names as its `base`.

    `heirs` are the recipes that inherit from this one. A base's path starts from its heir's folder.
    """
    try:
        path = find_recipe(name, heirs[-1].parent if heirs else Path())
    except ConfigError as error:
        raise ConfigError(f"In {heirs[-1]}, the base {error}" if heirs else error) from None
    if any(path.samefile(heir) for heir in heirs):
        raise ConfigError(f"{path} inherits from itself. Change the base of {heirs[-1]}.")
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise ConfigError(f"{path} holds no options. Start from a copy of a recipe.")
    base = document.get("base")
    if not isinstance(base, str | None):
        raise ConfigError(f"The base of {path} is {base}. Give one recipe's name or path.")
    options = upgrade_config({key: document[key] for key in document if key != "base"}, path)
    verbatim = options == document
    # Before format 4 a config had no checksum, so an edit does not show.
    stored = "format" in options and (document.get("format", 1) < 4 or is_unedited_config(path))
    bases = read_recipes(base, (*heirs, path)) if base else []
    return [*bases, Recipe(path, options, verbatim, stored)]


def _with_init_args(value: Any) -> Any:
    """Move the arguments that stand beside any `class_path` into its `init_args`."""
    if not isinstance(value, dict):
        return value
    value = {key: _with_init_args(part) for key, part in value.items()}
    if "class_path" not in value:
        return value
    loose = {key: value.pop(key) for key in list(value) if key not in _CLASS_KEYS}
    return with_args(value, **loose) if loose else value


def take_options(args: list[str], *names: str) -> tuple[list[str], list[str]]:
    """Split a command line into the values given to the named options, and the other words."""
    values, others = [], []
    words = iter(args)
    for word in words:
        name, equals, value = word.partition("=")
        if name in names:
            values.append(value if equals else next(words, ""))
        else:
            others.append(word)
    return values, others


def require_utf8(text: str) -> None:
    """Refuse a path or value that YAML cannot store."""
    if readable(text) != text:
        raise ConfigError(
            f"{readable(text)} is not UTF-8, so a run's config cannot hold it. Rename it, or give "
            "a link to it that has a plain name."
        )


def _checkpoint_names(init_from: str | list[str]) -> list[str]:
    """List the checkpoints in `init_from`, which is one name, a list, or a list as JSON text."""
    if isinstance(init_from, str) and init_from.startswith(('["', "null")):
        with suppress(ValueError):
            init_from = json.loads(init_from)
    return [name for name in as_list(init_from) if name]


def _typed_names(value: str) -> list[str]:
    """List the checkpoints in one value of `--init_from`: none, one, or several as `[A, B]`."""
    if value.startswith("[") and not Path(value).exists():
        names = (part.strip(" '\"") for part in value.strip("[]").split(","))
        return [name for name in names if name]
    return [] if value in ("", "null") else [value]


def option_words(options: Mapping[str, Any]) -> list[str]:
    """Write options, which are plain data or paths, as the words of a command line."""
    words = []
    for name, value in options.items():
        is_text = isinstance(value, str | Path)
        words.append(f"--{name}={value if is_text else json.dumps(plain(value))}")
    return words
