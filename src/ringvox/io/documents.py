"""JSON, YAML and .npy files, read so that none exhausts the stack or memory; and CSV cells."""

import json
import re
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from ringvox.errors import ConfigError, DataError

_DEEPEST, _MOST_VALUES = 32, 100_000
_FORMULA = r"(?='*[\s=+\-@])"


def read_json(path: Path) -> Any:
    """Anything that is not JSON raises ValueError."""
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(path.read_text(encoding="utf-8"), path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None


def parse_yaml(text: str, source: object) -> Any:
    """Aliases count as often as they are used, since a few can stand for billions of values."""
    excess = ConfigError(f"{source} is nested too deeply to be options. Write them as recipes do.")
    try:
        document = yaml.safe_load(text)
    except RecursionError:
        raise excess from None
    except ValueError as error:  # such as a date that no calendar has
        raise ConfigError(
            f"{source} is not valid YAML: {error}. Put that value in quotes."
        ) from None
    level = [document]
    for _ in range(_DEEPEST):
        nests = [each for each in level if isinstance(each, dict | list | tuple)]
        if not nests:
            return document
        if sum(map(len, nests)) > _MOST_VALUES:
            break
        level = [v for each in nests for v in (each.values() if isinstance(each, dict) else each)]
    raise excess


def map_npy(path: Path, remedy: str) -> NDArray:
    """Mapped and not read, so a header that promises too much allocates nothing."""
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
    """An apostrophe keeps a spreadsheet from running it as a formula."""
    return re.sub(f"^{_FORMULA}", "'", text)


def from_cell(cell: str) -> str:
    return re.sub(f"^'{_FORMULA}", "", cell)
