"""`ringvox fit`, `validate`, `test` and `predict`."""

from ringvox.training.run.command import execute
from ringvox.training.run.sources import CommandLine


def run(command: str, args: list[str]) -> None:
    """Run one of those commands with its command-line arguments."""
    execute(command, CommandLine.parse(args))
