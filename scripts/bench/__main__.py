"""`make bench`: time ringvox, and compare it with the hardware's limit and with other libraries.

    make bench [DATA=dir] [ARGS="--only layers maps"]

DATA holds `semantickitti/`, and `nuscenes/` with its occupancy labels; a few frames will do.
By default it is the generated sample. Outputs are checked to agree before they are timed.
"""

import os
import platform
import shlex
import sys
from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path

import torch

import calls
import convolutions
import drive
import exported
import parts
import tables
import twins
import whole
from measure import Bench, Row
from ringvox.errors import RingvoxError

SECTIONS = {
    "calls": calls.calls,
    "drive": drive.drive,
    "onnx": exported.onnx,
    "layers": convolutions.layers,
    "convolutions": convolutions.unet_convolutions,
    "unet": convolutions.unet_step,
    "maps": parts.maps,
    "descriptor": parts.descriptor,
    "scoring": parts.scoring,
    "loader": parts.loader,
    "twins": twins.twins,
    "sizes": whole.sizes,
    "scaling": whole.scaling,
    "tables": tables.reopening,
}


def main(argv: list[str]) -> None:
    parser = ArgumentParser(usage=__doc__)
    parser.add_argument("--data", default=os.environ.get("RINGVOX_DATA") or None)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="spconv is only correct with 1")
    parser.add_argument("--seconds", type=float, default=3, help="the least time for each figure")
    parser.add_argument(
        "--models",
        nargs="+",
        default=[m for m in calls.MODELS if m != "R-at-2"],
        help="or checkpoints",
    )
    options = parser.parse_args(argv)
    bench = Bench(options.data, options.device, options.threads, options.seconds, options.models)
    for model in bench.models:
        if model not in calls.MODELS and not Path(model).is_file():
            parser.error(f"{model} is neither a checkpoint nor one of {', '.join(calls.MODELS)}.")
    bench.prepare()
    machine = torch.cuda.get_device_name() if bench.on_gpu else f"{platform.machine()} CPU"
    print(f"{machine}; threads: {bench.threads}; torch {torch.__version__}.")
    print(f"Frames: {'those in ' + bench.data if bench.data else 'the SYNTHETIC sample'}.")
    for name in options.only:
        section = SECTIONS[name]
        print(f"\n## {name}: {section.__doc__}\n", flush=True)
        _print_table(section(bench))


def _print_table(rows: Iterable[Row]) -> None:
    """Print rows as Markdown as they arrive, with a new heading whenever the columns change."""
    columns: list[str] = []
    for row in rows:
        if list(row) != columns:
            columns = list(row)
            _print_cells(columns)
            _print_cells(["---"] * len(columns))
        _print_cells(row.values())


def _print_cells(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:] + shlex.split(os.environ.get("RINGVOX_ARGS", "")))
    except RingvoxError as error:
        sys.exit(f"error: {error}")
