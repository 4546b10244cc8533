"""Errors that the user can mend. The command line prints them without a traceback."""

import re
from pathlib import Path


class RingvoxError(Exception):
    """The base class of errors that a user can mend. A message names the cause and the remedy."""


class DataError(RingvoxError):
    """A dataset, split, prediction or checkpoint is missing or damaged."""


class ConfigError(RingvoxError, ValueError):
    """An option has a value that cannot work."""


class WriteError(RingvoxError):
    """An output file cannot be written. Any earlier file at its path is intact."""


def explain_missing_module(message: object) -> str | None:
    """Turn a "No module named ..." message into advice. Return None for any other message."""
    found = re.search(r"No module named '([\w.]+)'", str(message))
    if not found:
        return None
    name = found[1]
    if "." not in name and (Path(f"{name}.py").is_file() or Path(name).is_dir()):
        return (
            f"The module {name} is in the current folder, where Python does not look for it. "
            "Put PYTHONPATH=. before the command."
        )
    return (
        f"There is no module {name}. Check its name; then install it, or put PYTHONPATH=FOLDER "
        "before the command, with the folder that holds it."
    )
