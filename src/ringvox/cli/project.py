"""`ringvox example` and `ringvox dashboard`, which set up a research project."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from ringvox.errors import ConfigError
from ringvox.recipes import copy_example


def run(command: str, args: list[str]) -> None:
    """Run one of this module's commands with its command-line arguments."""
    {"example": _example, "dashboard": _dashboard}[command](args)


def _example(args: list[str]) -> None:
    parser = ArgumentParser("ringvox example", description="Copy a small project to start from.")
    parser.add_argument("folder", type=Path, help="where to put it")
    folder = parser.parse_args(args).folder.expanduser()

    copy_example(folder)
    print(f"Next: cd {shlex.quote(str(folder))}, and follow its README.md")


def _dashboard(args: list[str]) -> None:
    parser = ArgumentParser("ringvox dashboard", description="Make W&B workspaces for ringvox.")
    parser.add_argument("entity", help="your W&B user or team")
    parser.add_argument("--project", default="ringvox")
    options = parser.parse_args(args)

    try:
        from ringvox.training.run.dashboard import save_dashboard
    except ModuleNotFoundError as error:
        raise ConfigError(
            f'{error}. Install the extra: pip install "ringvox[dashboard]".'
        ) from None
    print(*save_dashboard(options.entity, options.project), sep="\n")
