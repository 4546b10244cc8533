"""The command line of `ringvox report`."""

from argparse import ArgumentParser
from pathlib import Path

from ringvox.training.run.compare import compare_runs


def run(command: str, args: list[str]) -> None:
    """Parse the arguments, compare the runs, and print the files that were written."""
    parser = ArgumentParser(f"ringvox {command}", description="Compare several runs' scores.")
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, or files of scores")
    parser.add_argument("--out", type=Path, required=True, help="the folder for tables and charts")
    options = parser.parse_args(args)

    for path in compare_runs(options.runs, options.out):
        print(f"Wrote {path}")
