"""`ringvox ablate` and `ringvox report`."""

from argparse import ArgumentParser
from pathlib import Path

from ringvox.training.run.ablation import ablate
from ringvox.training.run.compare import compare_runs


def run(command: str, args: list[str]) -> None:
    """Run one of this module's commands with its command-line arguments."""
    {"ablate": _ablate, "report": _report}[command](args)


def _ablate(args: list[str]) -> None:
    parser = ArgumentParser(
        "ringvox ablate",
        "ringvox ablate VARIANTS --out DIR [--seeds N...] -- FIT OPTIONS",
        "Train variants over several seeds. Everything after -- goes to `ringvox fit`.",
    )
    add = parser.add_argument
    add("variants", help="a YAML file that maps names to options; or rapid_seg, pvp or joint")
    add("--out", type=Path, required=True, help="the folder for all the runs and the tables")
    add("--only", nargs="+", help="the variants to train; by default, all")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="by default 0 1 2")
    add("--jobs", type=int, help="runs at once; by default one for each GPU, or one on a CPU")
    add("--slurm", action="store_true", help="write a Slurm array, and train nothing here")
    separator = args.index("--") if "--" in args else len(args)
    options = parser.parse_args(args[:separator])

    if summary := ablate(fit_options=args[separator + 1 :], **vars(options)):
        print(summary)
        print(f"The tables by class and the charts are in {options.out}")


def _report(args: list[str]) -> None:
    parser = ArgumentParser("ringvox report", description="Compare several runs' scores.")
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, or files of scores")
    parser.add_argument("--out", type=Path, required=True, help="the folder for tables and charts")
    parser.add_argument("--names", nargs="+", help="each run's row; runs of one name are averaged")
    options = parser.parse_args(args)

    for path in compare_runs(options.runs, options.out, options.names):
        print(f"Wrote {path}")
