"""`ringvox score`."""

import json
import sys
from argparse import ArgumentParser, BooleanOptionalAction
from contextlib import redirect_stdout
from pathlib import Path

from ringvox.datasets import READERS, open_benchmark
from ringvox.datasets.predictions import score


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", description="Score saved predictions.")
    parser.add_argument("benchmark", choices=READERS)
    parser.add_argument(
        "root", help="the dataset's folder; for occupancy on nuScenes, the nuScenes root"
    )
    parser.add_argument("predictions", type=Path, help="a folder in the benchmark's format")
    parser.add_argument("--split", default="val", help="an official name, or a file of frame ids")
    parser.add_argument(
        "--occupancy_root", help="the occupancy labels, if not in their usual place"
    )
    parser.add_argument(
        "--ray_iou", action=BooleanOptionalAction, help="score RayIoU too; by default, for occ3d"
    )
    parser.add_argument("--json", action="store_true", help="print fractions as JSON")
    options = parser.parse_args(args)

    with redirect_stdout(sys.stderr):  # stdout may be read as JSON
        reader = open_benchmark(
            options.benchmark, options.root, options.split, options.occupancy_root, options.ray_iou
        )
    report = score(reader, options.predictions)
    if options.json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        report.print()
