"""`ringvox report`."""

import os
from argparse import ArgumentParser
from pathlib import Path

from ringvox.errors import ConfigError
from ringvox.io.files import readable
from ringvox.metrics.report import read_metrics
from ringvox.metrics.tables import Runs, write_tables
from ringvox.task_names import tasks_of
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
    if any(len(run) > 1 for run in runs.values()):  # a joint run is compared task by task
        groups: dict[str, Runs] = {
            task: {name: run[task] for name, run in runs.items() if task in run}
            for task in tasks_of("joint")
        }
    else:
        groups = {"": {name: own for name, run in runs.items() for own in run.values()}}
    for group in groups.values():
        _require_alike(group)

    out = options.out.expanduser()
    charts = {task: write_charts(group, out / task, pdf=True) for task, group in groups.items()}
    tables = [path for task, group in groups.items() for path in write_tables(group, out / task)]
    every = [own for run in runs.values() for own in run.values()]
    marks = [mark for mark in tracking.MARKS if any(own.get(mark) for own in every)]
    with tracking.wandb_run(out, command, {"runs": list(runs)}, marks) as tracker:
        for task, own_charts in charts.items():
            if tracker is not None:
                tracker.log_charts(f"report/{task}".rstrip("/"), own_charts)
    pictures = [path for own_charts in charts.values() for path in own_charts.values()]
    for path in (*tables, *pictures, *(each.with_suffix(".pdf") for each in pictures)):
        print(f"Wrote {path}")


def _require_alike(runs: Runs) -> None:
    if len(benchmarks := {run["benchmark"] for run in runs.values()}) > 1:
        raise ConfigError(f"The runs are on {' and '.join(sorted(benchmarks))}. Give those of one.")
    (first, classes), *others = ((name, run["per_class"].keys()) for name, run in runs.items())
    for name, own in others:
        if own != classes:
            raise ConfigError(
                f"{first} and {name} have different classes, such as {min(own ^ classes)}. "
                "Give runs that have the same ones."
            )
