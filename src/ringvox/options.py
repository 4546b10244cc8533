"""Converts constructors' arguments to the plain data that recipes and checkpoints hold."""

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np

Config = dict[str, Any]
"""Options by name. A class is given as its `class_path` and its `init_args`."""

_Value = TypeVar("_Value")
Free = Annotated[_Value, "free"]
"""Marks an option that does not change what is learnt, so that it may change on resuming."""

UNSTORED = "<not storable>"  # stands for an argument that is not plain data, such as a lambda


class Configurable:
    """A base class that records its constructor's arguments, so a checkpoint can rebuild it."""

    recorded_config: Config
    leading_arguments: ClassVar[int] = 0  # such as the label space, which are not options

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
    """Convert a value to lists, dicts, strings and numbers. Anything else becomes `UNSTORED`."""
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


def constructor_parameters(owner: type) -> Iterator[inspect.Parameter]:
    """Yield the parameters of a class's constructor, after those of its bases'."""
    for base in reversed(owner.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *parameters = inspect.signature(constructor).parameters.values()
            yield from (each for each in parameters if each.kind != each.VAR_KEYWORD)


def option_types(owner: type) -> dict[str, Any]:
    """Map each argument of a class's constructor, and of its bases', to its annotation."""
    return {each.name: each.annotation for each in constructor_parameters(owner)}


def free_options(owner: type) -> set[str]:
    """Name the options of a class that are annotated `Free`."""
    hints = option_types(owner).items()
    return {name for name, hint in hints if getattr(hint, "__metadata__", ()) == ("free",)}


def with_args(config: Config, without: Collection[str] = (), **changes: Any) -> Config:
    """Copy a class's config, with some of its `init_args` left out or replaced."""
    kept = {name: v for name, v in config.get("init_args", {}).items() if name not in without}
    return config | {"init_args": kept | changes}


def differences(before: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    """Map each option that differs to its old and new values. A missing option counts as None."""
    old, new = flatten(before), flatten(now)
    pairs = {name: (old.get(name), new.get(name)) for name in old | new}
    return {name: (was, value) for name, (was, value) in pairs.items() if was != value}


def flatten(options: Config, prefix: str = "") -> Config:
    """Key nested options by the dotted names that the command line takes."""
    flat: Config = {}
    for key, value in options.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def with_tuples(value: Any) -> Any:
    """Turn every nested list back into a tuple, which undoes that step of `plain`."""
    if isinstance(value, dict):
        return {key: with_tuples(part) for key, part in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


def as_list(value: Any) -> list[Any]:
    """List the values of an option that takes None, one value or a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]


def class_paths(config: Any) -> Iterator[str]:
    """Yield each `class_path` in nested options, also inside lists."""
    if isinstance(config, dict):
        if isinstance(config.get("class_path"), str):
            yield config["class_path"]
        config = list(config.values())
    for part in config if isinstance(config, list) else ():
        yield from class_paths(part)
