"""Vets the classes that a checkpoint names, since parsing its options would import them."""

from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ringvox.errors import DataError
from ringvox.options import option_types

TRUST = "--trust_checkpoint"

_ANSWERS = {"true": True, "yes": True, "false": False, "no": False}
_PLAIN = (str, int, float, bool, Path, type(None), Ellipsis)


def take_trust(args: list[str]) -> tuple[bool | None, list[str]]:
    """Split a command line into the value of `TRUST`, bare or not, and the other words."""
    trusted, others = None, []
    for previous, word in zip(["", *args], args, strict=False):
        name, _, value = word.partition("=")
        if word == TRUST:
            trusted = True
        elif previous == TRUST and word.lower() in _ANSWERS:
            trusted = _ANSWERS[word.lower()]
        elif name == TRUST and value.lower() in _ANSWERS:
            trusted = _ANSWERS[value.lower()]
        else:
            others.append(word)
    return trusted, others


def require_known(path: Path, config: Any, known: Iterable[type]) -> None:
    """Refuse a class's `config` unless every class that it could name is `known`."""
    names = {
        f"{package}.{owner.__qualname__}": owner
        for owner in known
        for package in accumulate(owner.__module__.split("."), "{}.{}".format)
    }
    for name in _unknown(config, object, names):
        raise DataError(
            f"{path} names {name}, which is not one of ringvox's classes. If you trust the file, "
            "add --trust_checkpoint, or trust=True to `ringvox.load`."
        )


def _unknown(value: Any, hint: Any, known: dict[str, type]) -> Iterator[Any]:
    """Yield each class path in `value` that is not `known`.

    A value can name a class only where its annotation `hint` admits one; elsewhere it is data.
    """
    kinds = list(_leaves(hint))
    is_plain = all(kind in _PLAIN or isinstance(kind, str) for kind in kinds)
    if is_plain or value in kinds or not isinstance(value, str | list | tuple | dict):
        return
    if isinstance(value, list | tuple):
        yield from (name for part in value for name in _unknown(part, hint, known))
    elif not isinstance(value, dict):
        yield from [] if value in known else [value]
    elif owner := known.get(str(value.get("class_path"))):
        dotted = {key: value[key] for key in value.keys() - {"class_path", "init_args"}}
        yield from _unknown_arguments(dotted, owner, known)
        yield from _unknown_arguments(value.get("init_args", {}), owner, known)
    elif "class_path" not in value and (groups := [k for k in kinds if is_dataclass(k)]):
        yield from _unknown_arguments(value, groups[0], known)
    else:
        yield value.get("class_path", value)


def _unknown_arguments(arguments: Any, owner: Any, known: dict[str, type]) -> Iterator[Any]:
    """Yield each unknown class path among the constructor arguments of the class `owner`."""
    if not isinstance(arguments, dict):
        yield arguments
    elif not owner.__module__.startswith("ringvox."):  # a torch optimiser's are only handed on
        for value in arguments.values():
            yield from _unknown(value, object, known) if "class_path" in str(value) else []
    else:
        for name, value in arguments.items():
            yield from _unknown(value, option_types(owner).get(name, object), known)


def _leaves(hint: Any) -> Iterator[Any]:
    """Yield the types and the literal strings that an annotation is made of."""
    parts = get_args(hint)
    if get_origin(hint) is Literal or not parts:
        yield from parts or [hint]
    else:
        yield from (leaf for part in parts for leaf in _leaves(part))
