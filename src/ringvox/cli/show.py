"""`ringvox show`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import get_args

from ringvox.cli.drives import with_axes_joined
from ringvox.datasets import READERS, open_benchmark
from ringvox.errors import ConfigError
from ringvox.inference.scenes import Colouring, Showing, first_recording, frame_scene
from ringvox.io.files import replacing
from ringvox.sensors import UNITS
from ringvox.viz import page, picture
from ringvox.viz.camera import View
from ringvox.viz.scene import Scene

_USAGE = """
  ringvox show FILE|FOLDER|BAG --out PICTURE [--truth FIELD] [--colour confidence] [--frame N]
  ringvox show BENCHMARK ROOT [PREDICTIONS] --out PICTURE [--split S] [--frame ID]"""
_ONLY_FOR = {
    "files": ("truth", "colour", "topic", "forward", "units"),
    "a benchmark": ("split", "occupancy_root"),
}


def run(command: str, args: list[str]) -> None:
    parser = _parser(command)
    options = parser.parse_args(with_axes_joined(args))
    if unknown := [out for out in options.out if out.suffix.lower() not in (".png", ".html")]:
        raise ConfigError(f"--out is {unknown[0]}. Give a name that ends in .png or .html.")
    what, *others = options.what
    if others and (what not in READERS or len(others) > 2):
        parser.error("give one file, or a benchmark, its root and perhaps predictions")
    form = "files" if others else "a benchmark"
    if unused := [name for name in _ONLY_FOR[form] if getattr(options, name)]:
        raise ConfigError(f"--{unused[0]} is only for {form}. Leave it out.")
    if options.truth and options.colour == "confidence":
        raise ConfigError("--truth is for classes. Leave it out, or --colour.")
    if others:
        reader = open_benchmark(what, others[0], options.split or "val", options.occupancy_root)
        scene = frame_scene(reader, options.frame, *map(Path, others[1:]))
        _write(lambda: iter([(0.0, scene)]), options)
        return
    with first_recording(Path(what).expanduser(), options.topic) as recording:
        first = options.frame or "0"
        if not first.isdecimal() or int(first) >= len(recording):
            raise ConfigError(
                f"--frame is {first}. For {recording}, give 0 to {len(recording) - 1}."
            )
        showing = Showing(
            recording, options.truth, options.colour or "class", options.forward, options.units
        )
        _write(partial(showing.frames, int(first)), options)


def _write(frames: Callable[[], Iterator[tuple[float, Scene]]], options: Namespace) -> None:
    for out in options.out:
        with replacing(out.expanduser()) as file:
            if out.suffix.lower() == ".png":
                picture.write(next(frames())[1], file, options.view)
            else:
                page.write(frames(), file, options.view)
        print(f"Wrote {out}")


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        f"ringvox {command}", _USAGE, "Draw a scan, a grid or a map; or play a drive."
    )
    add = parser.add_argument
    add("what", nargs="+", help=f"BENCHMARK is one of {', '.join(READERS)}")
    add("--out", type=Path, nargs="+", required=True, help=".png or .html files")
    add("--view", choices=get_args(View), default="behind", help="where to look from")
    add("--colour", "--color", choices=get_args(Colouring), help="by default the class")
    add("--truth", help="the field with true ids, as the model's training files had them")
    add("--frame", help="a benchmark's id, or a drive's scan from 0; by default the first")
    add("--topic", help="of a bag; by default its first")
    add("--forward", choices=["x", "y", "-x", "-y"], help="by default the direction of travel")
    add("--units", choices=UNITS, help="by default m, or for labelled files as their size shows")
    add("--split", help="an official name, or a file of frame ids; by default val")
    add("--occupancy_root", help="the occupancy labels, if not in their usual place")
    return parser
