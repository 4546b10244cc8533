"""Readers of JSON, YAML and .npy that no file can make exhaust memory; and safe CSV cells."""

import json
import re
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from ringvox.errors import ConfigError, DataError

_MOST_YAML_LEVELS = 32
_MOST_YAML_VALUES = 100_000  # on one level
_FORMULA = r"(?='*[\s=+\-@])"  # looks ahead for text that a spreadsheet may run


def read_json(path: Path) -> Any:
    """Read a JSON file. Invalid or too deeply nested contents raise `ValueError`."""
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_yaml(path: Path, unique_keys: bool = False) -> Any:
    """Read a YAML file of options. Any fault in it raises `ConfigError`.

    With `unique_keys`, so does a repeated top-level key, whose first value YAML would drop.
    """
    try:
        text = path.read_text(encoding="utf-8")
        document = parse_yaml(text, path)
        if unique_keys and isinstance(document, dict):
            node: Any = yaml.compose(text, yaml.SafeLoader)
            keys = [key.value for key, _ in node.value]
            if repeated := [key for key in keys if keys.count(key) > 1]:
                raise ConfigError(f"{path} has {repeated[0]} twice. Merge or rename those lines.")
        return document
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None


def parse_yaml(text: str, source: object) -> Any:
    """Parse YAML, and refuse a document that is too deep or too large to be options.

    An alias is counted each time it is used, since a few can expand to billions of values.
    """
    nested = ConfigError(f"{source} is nested too deeply to be options. Write them as recipes do.")
    try:
        document = yaml.safe_load(text)
    except RecursionError:
        raise nested from None
    except ValueError as error:  # such as a date that no calendar has
        raise ConfigError(
            f"{source} is not valid YAML: {error}. Put that value in quotes."
        ) from None
    level = [document]
    for _ in range(_MOST_YAML_LEVELS):
        parents = [each for each in level if isinstance(each, dict | list | tuple)]
        if not parents:
            return document
        if sum(map(len, parents)) > _MOST_YAML_VALUES:
            break
        level = [v for each in parents for v in (each.values() if isinstance(each, dict) else each)]
    raise nested


def map_npy(path: Path, remedy: str) -> NDArray:
    """Memory-map a .npy file, so that a header that declares too much allocates nothing."""
    try:
        with np.errstate(over="ignore"):
            array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError, OverflowError, TokenError, RecursionError) as error:
        cause = "is not a .npy file of numbers"
        if "mmap" in str(error) or "too big" in str(error) or isinstance(error, OverflowError):
            cause = "is truncated: it holds fewer values than its header declares"
        raise DataError(f"{path} {cause}. {remedy}") from None
    if not isinstance(array, np.ndarray):
        raise DataError(f"{path} is an .npz archive, as Occ3D's are, and not a .npy. {remedy}")
    return array


def as_cell(text: str) -> str:
    """Escape text for a CSV cell: a leading apostrophe stops it from running as a formula."""
    return re.sub(f"^{_FORMULA}", "'", text)


def from_cell(cell: str) -> str:
    """Remove the apostrophe that `as_cell` may have put before a CSV cell's text."""
    return re.sub(f"^'{_FORMULA}", "", cell)
