"""`ringvox show`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import get_args

from ringvox.cli.label import with_axes_joined
from ringvox.datasets import READERS
from ringvox.inference.show import Colouring, LevelAxis, show
from ringvox.sensors import UNITS
from ringvox.viz.camera import View

_USAGE = """
  ringvox show FILE|FOLDER|BAG --out PICTURE [--truth FIELD] [--colour confidence] [--frame N]
  ringvox show BENCHMARK ROOT [PREDICTIONS...] --out PICTURE [--split S] [--frame ID]"""


def run(command: str, args: list[str]) -> None:
    """Parse the command's arguments, draw the pictures, and name them."""
    parser = _parser(command)
    options = vars(parser.parse_args(with_axes_joined(args)))
    source, *folders = options.pop("what")
    if folders and Path(source).is_file():
        parser.error("give one file, or a benchmark, its root and perhaps predictions")
    if folders:
        options |= {"root": folders[0], "predictions": folders[1:]}
    show(source, **options)
    for path in options["out"]:
        print(f"Wrote {path}")


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        f"ringvox {command}", _USAGE, "Draw a scan, a grid or a map; or play a drive."
    )
    add = parser.add_argument
    add(
        "what",
        nargs="+",
        help=f"BENCHMARK is one of {', '.join(READERS)}; or your Reader's import path",
    )
    add("--out", type=Path, nargs="+", required=True, help=".png, .pdf or .html files")
    add("--view", choices=get_args(View), default="behind", help="where to look from")
    add("--colour", "--color", choices=get_args(Colouring), help="by default the class")
    add("--truth", help="the field with true ids, as the model's training files had them")
    add("--frame", help="a benchmark's id, or a drive's scan from 0; by default the first")
    add("--topic", help="of a bag; by default its first")
    add("--forward", choices=get_args(LevelAxis), help="by default the direction of travel")
    add("--units", choices=UNITS, help="by default m, or for labelled files as their size shows")
    add("--split", help="an official name, or a file of frame ids; by default val")
    add("--occupancy_root", help="the occupancy labels, if not in their usual place")
    return parser
