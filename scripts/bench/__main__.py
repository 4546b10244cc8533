"""`make bench`: time ringvox beside the floor and each peer that is installed.

    make bench [DATA=dir] [ARGS="--only layers maps"]

DATA holds `semantickitti/`, and `nuscenes/` with its occupancy labels; a few frames will do.
By default it is the generated sample. Outputs are seen to agree before they are timed.
"""

import os
import platform
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path

import torch

import calls
import convolutions
import drive
import parts
import tables
import twins
import whole
from measure import Bench
from ringvox.errors import RingvoxError

SECTIONS = {
    "calls": calls.calls,
    "drive": drive.drive,
    "layers": convolutions.layers,
    "convolutions": convolutions.together,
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
    parser.add_argument("--threads", type=int, default=1, help="spconv is only right on one")
    parser.add_argument("--seconds", type=float, default=3, help="the least to spend on a figure")
    parser.add_argument("--models", nargs="+", default=list(calls.MODELS), help="or checkpoints")
    options = parser.parse_args(argv)
    bench = Bench(options.data, options.device, options.threads, options.seconds, options.models)
    if unknown := [n for n in bench.models if n not in calls.MODELS and not Path(n).is_file()]:
        parser.error(f"{unknown[0]} is neither a checkpoint nor one of {', '.join(calls.MODELS)}.")
    bench.prepare()
    machine = torch.cuda.get_device_name() if bench.on_gpu else f"{platform.machine()} CPU"
    print(f"{machine}; threads: {bench.threads}; torch {torch.__version__}.")
    print(f"Frames: {'those in ' + bench.data if bench.data else 'the SYNTHETIC sample'}.")
    for name in options.only:
        section = SECTIONS[name]
        print(f"\n## {name}: {section.__doc__}\n", flush=True)
        columns: list[str] = []
        for row in section(bench):
            heading = [] if list(row) == columns else [row, ["---"] * len(row)]
            for cells in (*heading, row.values()):
                print(f"| {' | '.join(cells)} |", flush=True)
            columns = list(row)


if __name__ == "__main__":
    try:
        main(sys.argv[1:] + shlex.split(os.environ.get("RINGVOX_ARGS", "")))
    except RingvoxError as error:
        sys.exit(f"error: {error}")
