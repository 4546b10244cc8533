"""`ringvox densify`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from tqdm import tqdm

from ringvox.datasets import recognise


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(
        f"ringvox {command}", description="Make occupancy labels from labelled scans and poses."
    )
    parser.add_argument("root", help="the folder of nuScenes with lidarseg, or of SemanticKITTI")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the labels")
    parser.add_argument("--split", default="trainval", help="an official name, or a file of ids")
    options = parser.parse_args(args)

    out, (dataset, *_) = options.out.expanduser(), recognise(options.root)
    frames, written = dataset.densify(options.root, options.split, out)
    voxels = list(tqdm(written, "Densifying", frames, False, disable=None))
    print(f"Wrote {len(voxels):,} frames, of {sum(voxels) // len(voxels):,} voxels on average.")
    print(f"To train on them: --data.occupancy_root {shlex.quote(str(out))}")
