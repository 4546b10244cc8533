"""`ringvox densify`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from tqdm import tqdm

from ringvox.datasets import NuScenesReader, SemanticKittiReader, recognise
from ringvox.datasets.semantickitti import SPLITS
from ringvox.densify import nuscenes, semantickitti
from ringvox.errors import ConfigError, DataError


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(
        f"ringvox {command}", description="Make occupancy labels from labelled scans and poses."
    )
    parser.add_argument("root", help="the folder of nuScenes with lidarseg, or of SemanticKITTI")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the labels")
    parser.add_argument("--split", default="trainval", help="an official name, or a file of ids")
    options = parser.parse_args(args)

    out = options.out.expanduser()
    reader: NuScenesReader | SemanticKittiReader
    if recognise(options.root) == "nuscenes":
        reader = NuScenesReader(options.root, options.split)
        written = nuscenes.densify(reader, out)
    else:
        reader = SemanticKittiReader(options.root, options.split)
        if options.split in SPLITS:
            every = semantickitti.EVERY
            reader.frame_ids = [name for name in reader.frame_ids if int(name[3:]) % every == 0]
        if not reader.frame_ids:
            raise DataError(f"{options.root} has no fifth scan. List the frames in a --split file.")
        written = semantickitti.densify(reader, out)
    try:
        voxels = list(tqdm(written, "Densifying", len(reader.frame_ids), False, disable=None))
    except OSError as error:
        raise ConfigError(f"Cannot use {error.filename or out}: {error.strerror}.") from None
    print(f"Wrote {len(voxels):,} frames, of {sum(voxels) // len(voxels):,} voxels on average.")
    print(f"To train on them: --data.occupancy_root {shlex.quote(str(out))}")
