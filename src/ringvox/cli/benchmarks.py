"""`ringvox check`, `ringvox score` and `ringvox submit`."""

import json
import sys
from argparse import ArgumentParser, BooleanOptionalAction
from contextlib import redirect_stdout
from pathlib import Path

from ringvox.datasets import READERS, check_dataset, score_predictions, submit_predictions
from ringvox.errors import DataError

_SPLIT_HELP = "an official name, or a file of frame ids"
_OCCUPANCY_ROOT_HELP = "the occupancy labels, if not in their usual place"


def run(command: str, args: list[str]) -> None:
    """Run one of this module's commands with its command-line arguments."""
    {"check": _check, "score": _score, "submit": _submit}[command](args)


def _check(args: list[str]) -> None:
    parser = ArgumentParser("ringvox check", description="Read a dataset; list its faults.")
    parser.add_argument("root", type=Path, help="the dataset's folder")
    parser.add_argument("--occupancy_root", help=_OCCUPANCY_ROOT_HELP)
    parser.add_argument("--benchmark", help="your own Reader, by its import path")
    parser.add_argument("--splits", nargs="+", help="that reader's; by default train and val")
    options = parser.parse_args(args)

    faults = 0
    for findings in check_dataset(**vars(options)):
        findings.print()
        faults += len(findings.faults)
    if faults:
        root = options.root.expanduser().absolute()
        noun = "fault" if faults == 1 else "faults"
        raise DataError(f"{root} has {faults:,} {noun}, listed above.")
    print("No faults.")


def _score(args: list[str]) -> None:
    parser = ArgumentParser("ringvox score", description="Score saved predictions.")
    parser.add_argument("benchmark", help=f"{', '.join(READERS)}; or your Reader's import path")
    parser.add_argument(
        "root", help="the dataset's folder; for occupancy on nuScenes, the nuScenes root"
    )
    parser.add_argument("predictions", help="a folder in the benchmark's format")
    parser.add_argument("--split", default="val", help=_SPLIT_HELP)
    parser.add_argument("--occupancy_root", help=_OCCUPANCY_ROOT_HELP)
    parser.add_argument(
        "--ray_iou", action=BooleanOptionalAction, help="score RayIoU too; by default, for occ3d"
    )
    parser.add_argument("--json", action="store_true", help="print fractions as JSON")
    options = parser.parse_args(args)

    with redirect_stdout(sys.stderr):  # stdout may be read as JSON
        report = score_predictions(
            options.benchmark,
            options.root,
            options.predictions,
            options.split,
            options.occupancy_root,
            options.ray_iou,
        )
    if options.json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        report.print()


def _submit(args: list[str]) -> None:
    parser = ArgumentParser("ringvox submit", description="Check predictions and zip them.")
    with_leaderboard = [name for name, reader in READERS.items() if reader.has_leaderboard]
    parser.add_argument("benchmark", choices=with_leaderboard)
    parser.add_argument("root", help="the dataset's folder")
    parser.add_argument("predictions", help="the folder that `ringvox predict` wrote")
    parser.add_argument("--out", type=Path, required=True, help="the zip to write")
    parser.add_argument("--split", default="test", help=_SPLIT_HELP)
    options = parser.parse_args(args)

    reader = submit_predictions(
        options.benchmark, options.root, options.predictions, options.out, options.split
    )
    print(f"Wrote {options.out.expanduser()}: {len(reader):,} frames of the split {reader.split}.")
    if reader.leaderboard_caveat:
        print(reader.leaderboard_caveat)
    elif reader.split != "test":
        print("This is not the test split, so the leaderboard will not take it.")
