"""`ringvox densify`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tqdm import tqdm

from ringvox.cli.densify_drives import Densifying, add_label_options, densify_drives
from ringvox.cli.drives import add_drive_options, with_axes_joined
from ringvox.datasets import DATASETS, READERS, recognise
from ringvox.errors import ConfigError, DataError
from ringvox.io.manifest import Manifest

_FOR_DATASETS = ("root", "out", "split", "benchmark")


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(
        f"ringvox {command}", description="Make occupancy labels from scans and their poses."
    )
    parser.add_argument(
        "root",
        help="nuScenes with lidarseg, SemanticKITTI, or your own drives: a bag or a folder",
    )
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the labels")
    parser.add_argument("--split", help="of a dataset: an official name, or a file of ids")
    parser.add_argument(
        "--benchmark",
        choices=[name for name, reader in READERS.items() if reader.label_space.grid],
        help="whose grid to fill; for your own drives, by default one that sees all round",
    )
    add_label_options(parser)
    add_drive_options(parser, "as the drive shows them")
    options = parser.parse_args(with_axes_joined(args))

    out, root = options.out.expanduser(), Path(options.root).expanduser()
    for_drives = [
        n for n, value in vars(options).items() if n not in _FOR_DATASETS and value is not None
    ]
    is_dataset = root.is_dir() and any(dataset.find(root) for dataset in DATASETS)
    if options.split and (for_drives or not is_dataset):
        raise ConfigError("--split is only for a dataset, with no option for drives. Leave it out.")
    own = bool(for_drives) or not is_dataset
    with Manifest(out) as manifest:
        frames, written, recipe, unread = (
            densify_drives(root, manifest, options) if own else _densify_dataset(root, out, options)
        )
        voxels = list(tqdm(written, "Densifying", frames, False, disable=None))
    print(f"Wrote {len(voxels):,} frames, of {sum(voxels) // len(voxels):,} voxels on average.")
    print(f"To train on them: {recipe} {shlex.quote(str(out))}")
    if unread:
        raise DataError(f"Left out {unread:,} of the scans, as said above.")


def _densify_dataset(root: Path, out: Path, options: Namespace) -> Densifying:
    dataset, *_ = recognise(root)
    own = {each.label_space.benchmark: each for each in dataset.readers if each.label_space.grid}
    benchmark = own.get(options.benchmark or next(iter(own)))
    if benchmark is None:
        raise ConfigError(f"{root} is {dataset.name}. Give --benchmark {' or '.join(own)}.")
    frames, written = dataset.densify(benchmark, str(root), options.split or "trainval", out)
    recipe = f"occ/{benchmark.label_space.benchmark.removesuffix('-completion')}"
    return Densifying(frames, written, f"-c {recipe} --data.occupancy_root")
