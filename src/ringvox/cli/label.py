"""`ringvox label`."""

import sys
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

from tqdm import tqdm

from ringvox.checkpoint.published.downloads import MODELS
from ringvox.errors import DataError, RingvoxError
from ringvox.hardware import keep_freed_memory
from ringvox.inference.labelling import Labeller, list_inputs
from ringvox.inference.predictor import load
from ringvox.io.clouds import is_bag, left_out_notes, open_clouds
from ringvox.sensors import UNITS, Axis, Conventions

_FAULTS_SHOWN = 3  # of one bag's messages


def run(command: str, args: list[str]) -> None:
    options = _parser(command).parse_args(_with_axes_joined(args))
    keep_freed_memory()
    out = options.out.expanduser()
    inputs, left_out = list_inputs([path.expanduser() for path in options.inputs], out)
    predictor = load(options.checkpoint, options.device, options.trust_checkpoint)
    predictor.require_inputs(options.sweeps)
    typed = {field.name: getattr(options, field.name) for field in fields(Conventions)}
    conventions = replace(
        predictor.conventions, **{k: v for k, v in typed.items() if v is not None}
    )
    labeller = Labeller(predictor, conventions, list(inputs), out, options.overwrite)

    done, faults, said = 0, Counter[Path](), set()

    @contextmanager
    def carrying_on(path: Path) -> Iterator[None]:
        try:
            yield
        except (RingvoxError, OSError) as error:
            faults[path] += 1
            if faults[path] <= _FAULTS_SHOWN:
                bar.write(f"error: {error}", sys.stderr)

    total = None if any(map(is_bag, inputs)) else len(inputs)
    with tqdm(desc="Labelling", total=total, unit=" scans", leave=False, disable=None) as bar:
        for path, folder in inputs.items():
            with carrying_on(path):
                for read in open_clouds(path, options.topic, conventions.columns):
                    with carrying_on(path):
                        cloud = read()
                        notes, done = "; ".join(labeller.label(cloud, folder)), done + 1
                        if notes not in said:
                            said.add(notes)
                            bar.write(f"{cloud.source}, and those like it: {notes}.")
                    bar.update()
            if faults[path] > _FAULTS_SHOWN:
                bar.write(f"{path}: {faults[path]:,} messages failed in all.", sys.stderr)
    for note in left_out_notes(left_out):
        print(note)
    places = f" into {' and '.join(map(str, labeller.folders.values()))}" if done else ""
    print(f"Labelled {done:,} scan{'s' * (done != 1)}{places}.")
    if faults:
        raise DataError(f"{len(faults):,} of the {len(inputs):,} inputs failed, as said above.")


def _parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(f"ringvox {command}", description="Label your own scans.")
    add = parser.add_argument
    add("checkpoint", help=f"a file, or one of: {', '.join(MODELS)}")
    add("inputs", nargs="+", type=Path, help="files, folders and bags")
    add("--out", type=Path, required=True, help="the folder for the labelled copies")
    add("--overwrite", action="store_true", help="replace earlier copies, but never an input")
    add("--topic", help="of a bag; by default every topic of point clouds")
    add("--sweeps", type=int, help="0 gives one bare scan to a model trained on sweeps or images")
    add("--device", help="by default the GPU, if there is one")
    add("--trust_checkpoint", action="store_true", help="import a network that is not ringvox's")
    add = parser.add_argument_group(
        "the sensor's conventions; by default, the checkpoint's"
    ).add_argument
    add("--height", type=float, help="of the origin above the road, in metres")
    add("--forward", choices=get_args(Axis), help="the axis that points ahead")
    add("--up", choices=get_args(Axis), help="the axis that points up")
    add("--units", choices=UNITS)
    add("--origin", type=float, nargs=3, metavar=("X", "Y", "Z"), help="where the sensor is")
    add("--intensity_max", type=float, help="the value that is full reflectivity")
    add("--intensity_field", help="its name, or `none`")
    add("--ring_field", help="its name, or `none` to recover the rings")
    add("--columns", help="of a bare array, in order, such as x,y,z,_,intensity")
    return parser


def _with_axes_joined(args: list[str]) -> list[str]:
    """argparse would take the -z of `--up -z` for an option."""
    words: list[str] = []
    for word in args:
        joined = words[-1:] in (["--up"], ["--forward"]) and word in get_args(Axis)
        words.append(f"{words.pop()}={word}" if joined else word)
    return words
