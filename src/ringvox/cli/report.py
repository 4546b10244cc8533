"""`ringvox report`."""

import os
from argparse import ArgumentParser
from pathlib import Path

from ringvox.errors import ConfigError
from ringvox.io.files import readable
from ringvox.metrics.report import read_metrics
from ringvox.metrics.tables import write_tables
from ringvox.training.run import tracking
from ringvox.viz.charts import write_charts


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", description="Compare several runs' scores.")
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, or files of scores")
    parser.add_argument("--out", type=Path, required=True, help="the folder for tables and charts")
    options = parser.parse_args(args)

    paths = [path.expanduser().absolute() for path in options.runs]
    shared = os.path.commonpath([path.parent for path in paths])
    runs = {readable(str(path.relative_to(shared))): read_metrics(path) for path in paths}
    if len(benchmarks := {run["benchmark"] for run in runs.values()}) > 1:
        raise ConfigError(f"The runs are on {' and '.join(sorted(benchmarks))}. Give those of one.")
    (first, classes), *others = ((name, run["per_class"].keys()) for name, run in runs.items())
    for name, own in others:
        if own != classes:
            raise ConfigError(
                f"{first} and {name} have different classes, such as {min(own ^ classes)}. "
                "Give runs that have the same ones."
            )
    out = options.out.expanduser()
    charts = write_charts(runs, out, pdf=True)
    tables = write_tables(runs, out)
    marks = [mark for mark in tracking.MARKS if any(run.get(mark) for run in runs.values())]
    with tracking.wandb_run(out, command, {"runs": list(runs)}, marks) as tracker:
        if tracker is not None:
            tracker.log_charts("report", charts)
    for path in (
        *tables,
        *charts.values(),
        *(each.with_suffix(".pdf") for each in charts.values()),
    ):
        print(f"Wrote {path}")
