"""`ringvox report`."""

import json
import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from ringvox.errors import ConfigError, DataError
from ringvox.training import tracking
from ringvox.viz.charts import write_charts


def run(command: str, args: list[str]) -> None:
    parser = ArgumentParser(f"ringvox {command}", description="Chart several runs' scores as one.")
    parser.add_argument("runs", nargs="+", type=Path, help="run directories, or files of scores")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the charts")
    options = parser.parse_args(args)

    paths = [path.expanduser().absolute() for path in options.runs]
    shared = os.path.commonpath([path.parent for path in paths])
    runs = {str(path.relative_to(shared)): _read_metrics(path) for path in paths}
    if len(benchmarks := {run["benchmark"] for run in runs.values()}) > 1:
        raise ConfigError(f"The runs are on {' and '.join(sorted(benchmarks))}. Give those of one.")
    out = options.out.expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        charts = write_charts(runs, out)
    except OSError as error:
        raise ConfigError(f"Cannot write to {out}: {error.strerror}. Give another --out.") from None
    marks = [mark for mark in tracking.MARKS if any(run.get(mark) for run in runs.values())]
    with tracking.wandb_run(out, command, {"runs": list(runs)}, marks) as logger:
        for name, path in charts.items():
            if logger is not None:
                logger.log_image(f"report/{name}", [str(path)])
            print(f"Wrote {path}")


def _read_metrics(path: Path) -> dict[str, Any]:
    path = path / "metrics.json" if path.is_dir() else path
    try:
        metrics = json.loads(path.read_bytes())
    except (OSError, ValueError):
        metrics = None
    if not isinstance(metrics, dict) or not {"per_class", "benchmark", "frames"} <= metrics.keys():
        raise DataError(
            f"{path} is missing or holds no scores. Give the directory of a run that has been "
            "validated, or the output of `ringvox score --json`."
        )
    return metrics
