"""LightningCLI's parser, with short errors."""

import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from difflib import get_close_matches
from typing import Any, NoReturn

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ringvox.errors import ConfigError
from ringvox.options import option_types
from ringvox.training.run.run import RunOptions
from ringvox.training.run.stored_options import OWN_CLASSES

_CHATTER = (
    "Does not validate against",
    "Subtypes:",
    "Errors:",
    "Given value",
    "Expected a <class 'NoneType'>",
)
_UNKNOWN = re.compile(r"unrecognized arguments: --([\w.-]+)|[Oo]ption '([\w.-]+)'")
_GROUPS = ("config", "seed_everything", "model", "data", "trainer", "init_args", "class_path")

# Python 3.11 to 3.13 keep one Optional[Union[int, float]], in whichever order a module wrote first.
# With the float first, `--trainer.limit_val_batches 1` would be read as 1.0, which means all.
for _name in ("train", "val", "test", "predict"):
    Trainer.__init__.__annotations__[f"limit_{_name}_batches"] = int | float | None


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
    classes = (Trainer, RunOptions, *OWN_CLASSES)
    known = sorted({*_GROUPS, *(name for owner in classes for name in _options(owner))})
    for word in option.split("."):
        initials = [name for name in known if word == "".join(w[0] for w in name.split("_"))]
        if word not in known and (near := initials or get_close_matches(word, known, n=1)):
            return f". Did you mean {near[0]}?"
    return ". Add --print_config to a command that works, to see every option."


def _options(owner: type) -> Iterator[str]:
    for name, hint in option_types(owner).items():
        yield name
        if isinstance(hint, type) and is_dataclass(hint):
            yield from _options(hint)
