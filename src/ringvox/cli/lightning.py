"""Splits the command line of `fit`, `validate`, `test` and `predict`."""

import json
from pathlib import Path

from ringvox.cli.trust import TRUST, take_trust
from ringvox.training.run.command import execute
from ringvox.training.run.sources import CommandLine, take_options


def run(command: str, args: list[str]) -> None:
    execute(command, parse(args))


def parse(args: list[str]) -> CommandLine:
    """Set the recipes apart, and rewrite two shorthands that LightningCLI's parser lacks.

    They are a bare `--trust_checkpoint`, and `--init_from` given twice.
    """
    trust, args = take_trust(args)
    recipes, args = take_options(args, "-c", "--config")
    starts, args = take_options(args, "--init_from")
    if trust is not None:
        args.append(f"{TRUST}={json.dumps(trust)}")
    names = [name for value in starts for name in _checkpoint_names(value)]
    if len(names) == 1:
        args.append(f"--init_from={names[0]}")
    elif starts:
        args.append(f"--init_from={json.dumps(names or None)}")
    return CommandLine(recipes, args)


def _checkpoint_names(value: str) -> list[str]:
    """List the checkpoints in one value of `--init_from`: none, one, or several as `[A, B]`."""
    if value.startswith("[") and not Path(value).exists():
        names = (part.strip(" '\"") for part in value.strip("[]").split(","))
        return [name for name in names if name]
    return [] if value in ("", "null") else [value]
