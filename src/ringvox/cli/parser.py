"""LightningCLI's parser, with short errors."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from difflib import get_close_matches
from typing import Any, NoReturn

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ringvox import models, training
from ringvox.errors import ConfigError

_CHATTER = (
    "Does not validate against",
    "Subtypes:",
    "Errors:",
    "Given value",
    "Expected a <class 'NoneType'>",
)
_UNKNOWN = re.compile(r"unrecognized arguments: --([\w.-]+)|[Oo]ption '([\w.-]+)'")
_OWN_OPTIONS = (
    "run_dir",
    "ckpt_path",
    "init_from",
    "trust_checkpoint",
    "sparse_backend",
    "save_minutes",
)
_GROUPS = ("config", "seed_everything", "model", "data", "trainer", "init_args", "class_path")


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviated --ckpt_path or --config would slip past `expand_arguments`.
        super().__init__(*args, allow_abbrev=False, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """The cause alone, without the pages of usage and of types that were tried."""
        lines = (line.strip(" -") for line in message.splitlines())
        cause = " ".join(line for line in lines if not line.startswith(_CHATTER))
        if (unknown := _UNKNOWN.search(cause)) and "Did you mean" not in cause:
            cause += _suggestion(unknown[1] or unknown[2])
        raise ConfigError(cause)


def _suggestion(option: str) -> str:
    classes = [getattr(package, name) for package in (models, training) for name in package.__all__]
    known = {*_OWN_OPTIONS, *_GROUPS, *(name for c in [Trainer, *classes] for name in _options(c))}
    for word in option.split("."):
        if word not in known and (near := get_close_matches(word, sorted(known), n=1)):
            return f". Did you mean {near[0]}?"
    return ". Add --print_config to a command that works, to see every option."


def _options(owner: type) -> Iterator[str]:
    for name, parameter in inspect.signature(owner).parameters.items():
        yield name
        if is_dataclass(parameter.default):
            yield from _options(type(parameter.default))
