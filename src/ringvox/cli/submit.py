"""`ringvox submit`."""

from argparse import ArgumentParser
from pathlib import Path

from ringvox.datasets import READERS, open_benchmark
from ringvox.datasets.predictions import write_submission


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", description="Check predictions and zip them.")
    parser.add_argument("benchmark", choices=[n for n in READERS if READERS[n].has_leaderboard])
    parser.add_argument("root", help="the dataset's folder")
    parser.add_argument("predictions", type=Path, help="the folder that `ringvox predict` wrote")
    parser.add_argument("--out", type=Path, required=True, help="the zip to write")
    parser.add_argument("--split", default="test", help="an official name, or a file of frame ids")
    options = parser.parse_args(args)

    reader = open_benchmark(options.benchmark, options.root, options.split)
    write_submission(reader, options.predictions, out := options.out.expanduser())
    print(f"Wrote {out}: {len(reader.frame_ids):,} frames of the split {reader.split}.")
    if reader.leaderboard_caveat:
        print(reader.leaderboard_caveat)
    elif reader.split != "test":
        print("This is not the test split, so the leaderboard will not take it.")
