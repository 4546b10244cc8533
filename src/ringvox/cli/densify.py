"""`ringvox densify`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from ringvox.cli.label import add_scan_options, with_axes_joined
from ringvox.errors import DataError
from ringvox.inference.densify import GRID_BENCHMARKS, RAW_ID_READERS, densify


def run(command: str, args: list[str]) -> None:
    """Parse the command's arguments, make the labels, and print how to train on them."""
    result = densify(**vars(_parser(command).parse_args(with_axes_joined(args))))
    average = sum(result.voxels) // result.frames
    print(f"Wrote {result.frames:,} frames, of {average:,} voxels on average.")
    print(f"To train on them: {result.recipe} {shlex.quote(str(result.out))}")
    if result.failed_scans:
        raise DataError(f"Left out {result.failed_scans:,} of the scans, as said above.")


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        f"ringvox {command}", description="Make occupancy labels from scans and their poses."
    )
    add = parser.add_argument
    add("root", help="nuScenes with lidarseg, SemanticKITTI, or your own drives: a bag or a folder")
    add("--out", type=Path, required=True, help="a new folder for the labels")
    add("--split", help="of a dataset: an official name, or a file of ids")
    add(
        "--benchmark",
        choices=GRID_BENCHMARKS,
        help="whose grid to fill; for your own drives, by default one that sees all round",
    )

    add = parser.add_argument_group("the labels of your own drives").add_argument
    add("--range", type=float, nargs="+", help="metres each way; or the lowest and highest x y z")
    add("--voxel_size", type=float, help="in metres")
    add("--label_field", help="by default a .label file, `label`, or what `ringvox label` added")
    add(
        "--classes",
        help='names for the ids 1, 2, ...; or with ids: "{road: [40], car: [10]}"; or '
        + " or ".join(RAW_ID_READERS),
    )
    add("--ignored", help='ids that have no class, such as "[0, 99]"; by default 0')
    add("--movable", nargs="*", help="the classes that may move; by default told by their names")
    add("--overwrite", action="store_true", help="replace another run's labels")
    add_scan_options(parser, "as the drive shows them")
    return parser
