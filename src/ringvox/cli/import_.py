"""The command line of `ringvox import`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from ringvox.checkpoint.published import import_checkpoint


def run(command: str, args: list[str]) -> None:
    """Parse the arguments, convert the checkpoint, and print what was read and assumed."""
    parser = ArgumentParser(
        f"ringvox {command}",
        description="Convert a MinkUNet of mmdetection3d or OpenPCSeg, or LitePT.",
    )
    parser.add_argument("file", type=Path, help="the toolbox's checkpoint")
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint to write")
    parser.add_argument("--voxel_size", type=float, help="by default its config's, or else 0.05")
    parser.add_argument(
        "--benchmark_classes",
        action="store_true",
        help="take the classes to be the benchmark's, whatever the file calls them",
    )
    options = parser.parse_args(args)

    out = options.out.expanduser()
    notes = import_checkpoint(options.file, out, options.voxel_size, options.benchmark_classes)
    print(*notes, sep="\n")
    print(f"Next, to label your scans: ringvox label {shlex.quote(str(out))} SCANS --out labelled")
