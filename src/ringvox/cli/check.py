"""`ringvox check`."""

from argparse import ArgumentParser

from ringvox.datasets import recognise
from ringvox.datasets.reader import existing_folder
from ringvox.errors import DataError


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", description="Read a dataset; list its faults.")
    parser.add_argument("root", help="the folder of SemanticKITTI or nuScenes")
    parser.add_argument(
        "--occupancy_root", help="the occupancy labels, if not in their usual place"
    )
    options = parser.parse_args(args)

    root, faults = existing_folder(options.root), 0
    if options.occupancy_root:
        existing_folder(options.occupancy_root)
    for dataset, level in recognise(root).items():
        findings = dataset.check(level, options.occupancy_root)
        findings.print()
        faults += len(findings.faults)
    if faults:
        raise DataError(f"{root} has {faults:,} fault{'s' * (faults > 1)}, listed above.")
    print("No faults.")
