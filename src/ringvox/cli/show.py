"""`ringvox show`."""

from argparse import ArgumentParser
from pathlib import Path

from ringvox.datasets import READERS, open_benchmark
from ringvox.errors import ConfigError
from ringvox.inference.scenes import file_scene, frame_scene
from ringvox.io.files import replacing
from ringvox.viz import page, picture

_USAGE = """
  ringvox show FILE --out PICTURE [--truth FIELD]
  ringvox show BENCHMARK ROOT [PREDICTIONS] --out PICTURE [--split S] [--frame ID]"""
_WRITERS = {".png": picture.write, ".html": page.write}


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", _USAGE, "Draw a scan, its labels, or a grid.")
    parser.add_argument("what", nargs="+", help=f"BENCHMARK is one of {', '.join(READERS)}")
    parser.add_argument("--out", type=Path, nargs="+", required=True, help=".png or .html files")
    parser.add_argument(
        "--truth", help="the field with true ids, as the model's training files had them"
    )
    parser.add_argument("--split", default="val", help="an official name, or a file of frame ids")
    parser.add_argument("--frame", help="its id; by default the split's first")
    parser.add_argument(
        "--occupancy_root", help="the occupancy labels, if not in their usual place"
    )
    options = parser.parse_args(args)
    if unknown := [out for out in options.out if out.suffix.lower() not in _WRITERS]:
        raise ConfigError(f"--out is {unknown[0]}. Give a name that ends in .png or .html.")
    if len(options.what) == 1:
        scene = file_scene(Path(options.what[0]).expanduser(), options.truth)
    elif options.what[0] in READERS and len(options.what) <= 3:
        benchmark, root, *predictions = options.what
        reader = open_benchmark(benchmark, root, options.split, options.occupancy_root)
        scene = frame_scene(reader, options.frame, *map(Path, predictions))
    else:
        parser.error("give one file, or a benchmark, its root and perhaps predictions")
    for out in options.out:
        with replacing(out.expanduser()) as file:
            _WRITERS[out.suffix.lower()](scene, file)
        print(f"Wrote {out}")
