"""`ringvox submit`."""

from argparse import ArgumentParser
from pathlib import Path

from ringvox.datasets import READERS
from ringvox.datasets.submission import write_submission
from ringvox.errors import ConfigError
from ringvox.sample import resolve_root


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", description="Check predictions and zip them.")
    parser.add_argument(
        "benchmark", choices=["semantickitti", "nuscenes", "semantickitti-completion"]
    )
    parser.add_argument("root", help="the dataset's folder")
    parser.add_argument("predictions", type=Path, help="the folder that `ringvox predict` wrote")
    parser.add_argument("--out", type=Path, required=True, help="the zip to write")
    parser.add_argument("--split", default="test", help="an official name, or a file of frame ids")
    options = parser.parse_args(args)

    reader = READERS[options.benchmark](
        resolve_root(options.root, options.benchmark), options.split
    )
    out = options.out.expanduser()
    try:
        write_submission(reader, options.predictions, out)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}. Give another --out.") from None
    print(f"Wrote {out}: {len(reader.frame_ids):,} frames of the split {reader.split}.")
    if reader.split != "test":
        print("This is not the test split, so the leaderboard will not take it.")
