"""The `ringvox` command. Heavy imports wait until a command runs."""

import gc
import os
import sys
from importlib import import_module
from io import TextIOWrapper
from types import ModuleType

from ringvox import __version__
from ringvox.errors import RingvoxError
from ringvox.recipes import recipe_names

# Each command's module and summary.
COMMANDS = {
    "fit": ("lightning", "train a recipe: ringvox fit -c RECIPE [--data.root DIR]"),
    "validate": ("lightning", "score a checkpoint on the validation split"),
    "test": ("lightning", "score a checkpoint on --data.test_split"),
    "predict": ("lightning", "write a checkpoint's predictions in the benchmark's format"),
    "score": ("benchmarks", "score saved predictions"),
    "submit": ("benchmarks", "check saved predictions and zip them for a leaderboard"),
    "label": ("label", "label your scans and drives: ringvox label CKPT INPUT... --out DIR"),
    "import": ("import_", "convert another toolbox's checkpoint: ringvox import FILE --out CKPT"),
    "export": ("export", "write a model as one ONNX file: ringvox export CKPT --out MODEL.onnx"),
    "show": ("show", "draw a scan, a prediction or a grid, as PNG or HTML"),
    "check": ("benchmarks", "read a dataset, and list its faults"),
    "report": ("research", "tabulate and chart several runs' scores"),
    "ablate": ("research", "train variants over several seeds, and tabulate them"),
    "example": ("project", "copy a small project with a block, a head and a dataset of its own"),
    "dashboard": ("project", "add a workspace for each task to your W&B project"),
    "densify": ("densify", "make occupancy labels from labelled scans and poses"),
}


def usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    recipes = "\n".join(f"  {name}" for name in recipe_names())
    return f"usage: ringvox COMMAND [--help]\n\ncommands:\n{commands}\n\nrecipes:\n{recipes}"


def _imported(name: str) -> ModuleType:
    """Importing torch makes many lasting objects, which the collector would scan many times."""
    if "torch" in sys.modules:
        return import_module(f"ringvox.cli.{name}")
    gc.disable()
    try:
        return import_module(f"ringvox.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


def main(argv: list[str] | None = None) -> None:
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else usage())
        return
    if command not in COMMANDS:
        sys.exit(f"error: there is no command '{command}'.\n\n{usage()}")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be UTF-8
    try:
        _imported(COMMANDS[command][0]).run(command, args)
    except RingvoxError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # as after `| head`; the last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit("Stopped, since a pipe was closed.")
