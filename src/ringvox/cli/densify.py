"""`ringvox densify`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from tqdm import tqdm

from ringvox.datasets import READERS, recognise
from ringvox.errors import ConfigError


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(
        f"ringvox {command}", description="Make occupancy labels from labelled scans and poses."
    )
    parser.add_argument("root", help="the folder of nuScenes with lidarseg, or of SemanticKITTI")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the labels")
    parser.add_argument("--split", default="trainval", help="an official name, or a file of ids")
    parser.add_argument(
        "--benchmark",
        choices=[name for name, reader in READERS.items() if reader.label_space.grid],
        help="whose grid and layout to write; on nuScenes, by default openoccupancy",
    )
    options = parser.parse_args(args)

    out, (dataset, *_) = options.out.expanduser(), recognise(options.root)
    own = {each.label_space.benchmark: each for each in dataset.readers if each.label_space.grid}
    benchmark = own.get(options.benchmark or next(iter(own)))
    if benchmark is None:
        raise ConfigError(f"{options.root} is {dataset.name}. Give --benchmark {' or '.join(own)}.")
    frames, written = dataset.densify(benchmark, options.root, options.split, out)
    voxels = list(tqdm(written, "Densifying", frames, False, disable=None))
    print(f"Wrote {len(voxels):,} frames, of {sum(voxels) // len(voxels):,} voxels on average.")
    recipe = f"occ/{benchmark.label_space.benchmark.removesuffix('-completion')}"
    print(f"To train on them: -c {recipe} --data.occupancy_root {shlex.quote(str(out))}")
