"""Constructors' arguments as plain data, in the form that recipes and checkpoints hold."""

import inspect
import sys
from collections.abc import Collection, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np

Config = dict[str, Any]
"""Options by name; for a class, `class_path` and `init_args`."""

_Value = TypeVar("_Value")
Free = Annotated[_Value, "free"]
"""Marks an option that does not change what is learnt, so that it may change on resuming."""

UNSTORED = "<not storable>"  # stands for an argument that is no plain data, such as a lambda


class Configurable:
    """Records the call that built it, so that a checkpoint can build it again."""

    recorded_config: Config
    leading_arguments: ClassVar[int] = 0  # are handed to it, and are not options

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        call = inspect.signature(cls.__init__).bind_partial(self, *args, **kwargs)
        call.apply_defaults()
        parameters = list(call.signature.parameters.values())[1 + cls.leading_arguments :]
        names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        options = {name: call.arguments[name] for name in names if name in call.arguments}
        options |= {name: kwargs[name] for name in kwargs if name not in call.arguments}
        vars(self)["recorded_config"] = plain(partial(cls, **options))
        return self


def class_path(owner: type) -> str:
    """The import path that a checkpoint stores for a class.

    For a class of ringvox it is the public one, such as `ringvox.models.PVP`, so that the class
    may move to another file.
    """
    package = ".".join(owner.__module__.split(".")[:2])
    exported = getattr(sys.modules.get(package), owner.__qualname__, None) is owner
    module = package if package.startswith("ringvox.") and exported else owner.__module__
    return f"{module}.{owner.__qualname__}"


def plain(value: Any) -> Any:
    """As lists, dicts, strings and numbers."""
    if isinstance(value, Configurable):
        return value.recorded_config
    if isinstance(value, type):
        value = partial(value)
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return {"class_path": class_path(value.func), "init_args": plain(value.keywords)}
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, PurePath):
        return str(value)
    return value if type(value) in (str, int, float, bool, type(None)) else UNSTORED


def option_types(owner: type) -> dict[str, Any]:
    """The annotation of each argument of the class's constructor, and of its bases'."""
    types: dict[str, Any] = {}
    for base in reversed(owner.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *parameters = inspect.signature(constructor).parameters.values()
            types |= {p.name: p.annotation for p in parameters if p.kind < p.VAR_KEYWORD}
    return types


def free_options(owner: type) -> set[str]:
    hints = option_types(owner).items()
    return {name for name, hint in hints if getattr(hint, "__metadata__", ()) == ("free",)}


def with_args(config: Config, without: Collection[str] = (), **changes: Any) -> Config:
    """A class's config, with some of its arguments left out or replaced."""
    kept = {name: v for name, v in config.get("init_args", {}).items() if name not in without}
    return config | {"init_args": kept | changes}


def differences(before: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    """Each option that differs, by its dotted name, with both values. A missing one is None."""
    old, new = flatten(before), flatten(now)
    pairs = {name: (old.get(name), new.get(name)) for name in old | new}
    return {name: (was, value) for name, (was, value) in pairs.items() if was != value}


def flatten(options: Config, prefix: str = "") -> Config:
    """By the dotted names that the command line takes."""
    flat: Config = {}
    for key, value in options.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def with_tuples(value: Any) -> Any:
    """`plain` makes lists of them."""
    if isinstance(value, dict):
        return {key: with_tuples(part) for key, part in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value
