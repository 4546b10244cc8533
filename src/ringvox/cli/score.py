"""`ringvox score`."""

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path

from tqdm import tqdm

from ringvox.datasets import READERS
from ringvox.datasets.reader import existing_predictions
from ringvox.errors import ConfigError
from ringvox.metrics import BenchmarkConfusion
from ringvox.sample import resolve_root


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", description="Score saved predictions.")
    parser.add_argument("benchmark", choices=READERS)
    parser.add_argument("root", help="the dataset's folder; for openoccupancy, the nuScenes root")
    parser.add_argument("predictions", type=Path, help="a folder in the benchmark's format")
    parser.add_argument("--split", default="val", help="an official name, or a file of frame ids")
    parser.add_argument(
        "--occupancy_root", help="the occupancy labels, if not in their usual place"
    )
    parser.add_argument("--json", action="store_true", help="print fractions as JSON")
    options = parser.parse_args(args)
    extra = {"occupancy_root": options.occupancy_root} if options.occupancy_root else {}
    if extra and options.benchmark in ("semantickitti", "nuscenes"):
        raise ConfigError("--occupancy_root is only for occupancy benchmarks. Leave it out.")

    with redirect_stdout(sys.stderr):  # stdout may be read as JSON
        root = resolve_root(options.root, options.benchmark)
    reader = READERS[options.benchmark](root, options.split, **extra)
    folder = existing_predictions(reader, options.predictions)
    confusion = BenchmarkConfusion(reader.label_space)
    for frame_id in tqdm(reader.frame_ids, "Scoring", leave=False, disable=None):
        confusion.update(reader.read_prediction(folder, frame_id), reader.truth(frame_id))
    report = reader.report(confusion.scores())
    if options.json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        report.print()
