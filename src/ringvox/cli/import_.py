"""`ringvox import`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from ringvox.checkpoint.published import import_checkpoint
from ringvox.errors import ConfigError


def run(command: str, args: list[str]) -> None:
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

    if (out := options.out.expanduser()).exists():
        raise ConfigError(f"{out} already exists. Delete it, or give another --out.")
    file, usual = options.file.expanduser(), options.benchmark_classes
    print(*import_checkpoint(file, out, options.voxel_size, benchmark_classes=usual), sep="\n")
    print(f"Next, to label your scans: ringvox label {shlex.quote(str(out))} SCANS --out labelled")
