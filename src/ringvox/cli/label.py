"""`ringvox label`, and the options for a user's scans that `densify` takes too."""

import signal
import sys
from argparse import ArgumentParser
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import get_args

from ringvox.checkpoint.published.downloads import MODELS
from ringvox.checkpoint.trust import TRUST, take_trust
from ringvox.devices import keep_freed_memory
from ringvox.errors import DataError
from ringvox.inference.inputs import counted
from ringvox.inference.label import LabelResult, label
from ringvox.inference.outputs.folder import GridFormat
from ringvox.io.clouds import left_out_notes
from ringvox.sensors import UNITS, Axis

_INTERRUPTED = 130  # the shell's exit code for Ctrl-C


def run(command: str, args: list[str]) -> None:
    """Parse the command's arguments, label the inputs, and print the result."""
    trusted, args = take_trust(args)
    options = _parser(command).parse_args(with_axes_joined([TRUST, *args] if trusted else args))
    keep_freed_memory()
    with ExitStack() as stack:
        # SIGTERM acts as Ctrl-C, so that temporary files are removed. Only the main thread may ask.
        with suppress(ValueError):
            earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier_handler)
        try:
            result = label(**vars(options))
        except KeyboardInterrupt:
            print("Stopped. The same command finishes the run.", file=sys.stderr)
            sys.exit(_INTERRUPTED)
    _print_result(result)
    if result.failed:
        failed, inputs = len(result.failed), len(result.inputs)
        raise DataError(f"{failed:,} of the {inputs:,} inputs failed, as said above.")
    if options.map and not result.maps:
        path = options.map.expanduser()
        raise DataError(f"No scan has a pose, so there is no {path}. Give --poses.")


def _print_result(result: LabelResult) -> None:
    for line in [*left_out_notes(result.left_out), *result.notes]:
        print(line)
    summary = f"Labelled {counted(result.labelled, 'scan')}"
    if result.labelled:
        summary += f" into {' and '.join(map(str, result.outputs))}"
    if result.already_labelled:
        summary += f". An earlier run had labelled {result.already_labelled:,}"
    print(f"{summary}.")


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"ringvox {command}", description="Label your own scans and drives.")
    add = parser.add_argument
    add("checkpoint", help=f"a file, or one of: {', '.join(MODELS)}")
    add("inputs", nargs="+", type=Path, help="files, folders and bags")
    add("--out", type=Path, required=True, help="a folder for the labelled copies, or a FILE.mcap")
    add("--map", type=Path, help="also gather the drive into this .ply or .pcd of voxels")
    add("--overwrite", action="store_true", help="replace what another run wrote, if unedited")
    add("--colour", "--color", action="store_true", help="give the copies the classes' colours")
    add("--grid_format", choices=get_args(GridFormat), help="by default npy")
    add(
        "--sweeps", type=int, help="how many of the latest scans to add; by default, as in training"
    )
    add("--device", help="by default all the GPUs, if there are any")
    add(TRUST, action="store_true", help="import a network that is not ringvox's")
    add_scan_options(parser, "as a drive shows them, or else the checkpoint's")
    return parser


def add_scan_options(parser: ArgumentParser, defaults: str) -> None:
    """Add the `ScanOptions`. `defaults` tells the user where unstated conventions come from."""
    add = parser.add_argument_group("a drive").add_argument
    add("--topic", help="of a bag; by default every topic of point clouds")
    add(
        "--poses",
        metavar="FILE|TOPIC|estimate|none",
        help="by default /tf, odometry or poses.txt if they fit the scans, or else estimated",
    )
    add(
        "--extrinsic",
        type=float,
        nargs=6,
        metavar=("X", "Y", "Z", "ROLL", "PITCH", "YAW"),
        help="the LiDAR in the IMU or vehicle whose poses those are, in metres and degrees",
    )
    add("--start", type=float, help="seconds from the first scan")
    add("--end", type=float, help="seconds from the first scan")
    add("--every", type=int, metavar="N", help="take every Nth scan")

    group = parser.add_argument_group(f"the sensor's conventions; by default, {defaults}")
    add = group.add_argument
    add("--height", type=float, help="of the origin above the road, in metres")
    add("--forward", choices=get_args(Axis), help="the axis that points ahead")
    add("--up", choices=get_args(Axis), help="the axis that points up")
    angles = "ROLL", "PITCH", "YAW"
    add("--tilt", type=float, nargs=3, metavar=angles, help="of those axes from level, in degrees")
    add("--units", choices=UNITS)
    add("--origin", type=float, nargs=3, metavar=("X", "Y", "Z"), help="where the sensor is")
    add("--intensity_max", type=float, help="the value that is full reflectivity")
    add("--intensity_field", help="its name, or `none`")
    add("--ring_field", help="its name, or `none` to recover the rings")
    add("--columns", help="of a bare array, in order, such as x,y,z,_,intensity")


def with_axes_joined(args: list[str]) -> list[str]:
    """Rewrite `--up -z` as `--up=-z`, since argparse would take the -z for an option."""
    words: list[str] = []
    for word in args:
        if words and words[-1] in ("--up", "--forward") and word in get_args(Axis):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words
