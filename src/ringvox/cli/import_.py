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
    options = parser.parse_args(args)

    if (out := options.out.expanduser()).exists():
        raise ConfigError(f"{out} already exists. Delete it, or give another --out.")
    print(*import_checkpoint(options.file.expanduser(), out, options.voxel_size), sep="\n")
    print(f"Next, to label your scans: ringvox label {shlex.quote(str(out))} SCANS --out labelled")
