"""`ringvox report`: groups runs that differ only in their seeds, and tabulates and charts them."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ringvox.checkpoint.upgrade import upgrade_config
from ringvox.errors import ConfigError
from ringvox.io.files import readable
from ringvox.metrics.report import Metrics, read_metrics
from ringvox.metrics.tables import Rows, mean_metrics, write_tables
from ringvox.options import Config, differences
from ringvox.task_names import TaskName, tasks_of
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.tracking import MARKS, wandb_run
from ringvox.viz.charts import write_charts

RunMetrics = Mapping[TaskName, Metrics]

# Seeds of one experiment agree in these facts of their metrics, besides their training's options.
_SCORING_FACTS = "benchmark", "split", "frames", "step", "stage", "tta", "data", "model"
_MACHINE_OPTIONS = re.compile(
    r"(^|\.)(format|save_minutes|sparse_backend|num_workers|device_batch_size"
    r"|trainer\.(devices|num_nodes|accelerator|strategy))$"
)


def compare_runs(
    runs: Iterable[str | Path], out: str | Path, names: Sequence[str] | None = None
) -> list[Path]:
    """Write tables and charts that compare runs on one benchmark, and log the charts to W&B.

    Runs that differ only in their seeds make one row, of means and standard deviations.

    Args:
        runs: Run directories, or files of scores such as metrics.json.
        out: The folder to write to. With any joint run, each task gets a subfolder.
        names: The name of each run's row, in place of its path. Runs of one name make one row.

    Returns:
        The files that were written.
    """
    out = Path(out).expanduser()
    paths = [Path(run).expanduser().absolute() for run in runs]
    if names is not None and len(names) != len(paths):
        raise ConfigError(
            f"There are {len(names)} --names. Give one for each of {len(paths)} runs."
        )
    scores = {path: read_run(path) for path in paths}
    rows: dict[str, list[RunMetrics]] = {}
    for path, name in (
        dict(zip(paths, names, strict=True)) if names else _row_names(scores)
    ).items():
        rows.setdefault(readable(name), []).append(scores[path])

    tables, charts = write_comparison(rows, out)
    all_metrics = [metrics for run in scores.values() for metrics in run.values()]
    marks = [mark for mark in MARKS if any(metrics.get(mark) for metrics in all_metrics)]
    with wandb_run(out, "report", {"runs": list(rows)}, marks) as tracker:
        if tracker is not None:
            for task, task_charts in charts.items():
                tracker.log_charts(f"report/{task}".rstrip("/"), task_charts)
    pictures = [path for task_charts in charts.values() for path in task_charts.values()]
    return [*tables, *pictures, *(path.with_suffix(".pdf") for path in pictures)]


def read_run(path: Path) -> RunMetrics:
    """Read the metrics of a run directory or a file by task, with the run's timing.json added."""
    timing = RunDirectory(path).timing()
    return {task: metrics | timing for task, metrics in read_metrics(path).items()}


def write_comparison(
    rows: Mapping[str, Sequence[RunMetrics]], out: Path
) -> tuple[list[Path], dict[str, dict[str, Path]]]:
    """Write the tables and charts of each row's runs. Returns the tables, and charts by folder."""
    groups = by_subfolder(rows)
    for group in groups.values():
        _require_same_classes(group)
    charts = {}
    for task, group in groups.items():
        means = {name: mean_metrics(seeds) for name, seeds in group.items()}
        charts[task] = write_charts(means, out / task, pdf=True)
    tables = [path for task, group in groups.items() for path in write_tables(group, out / task)]
    return tables, charts


def by_subfolder(rows: Mapping[str, Sequence[RunMetrics]]) -> dict[str, Rows]:
    """Split the rows by task if any run is joint; otherwise make one unnamed group."""
    if all(len(run) == 1 for runs in rows.values() for run in runs):
        return {
            "": {name: [m for run in runs for m in run.values()] for name, runs in rows.items()}
        }
    groups: dict[str, Rows] = {}
    for task in tasks_of("joint"):
        own = {name: [run[task] for run in runs if task in run] for name, runs in rows.items()}
        groups[task] = {name: seeds for name, seeds in own.items() if seeds}
    return groups


def _row_names(scores: Mapping[Path, RunMetrics]) -> dict[Path, str]:
    """Name each run by its path. The seeds of one experiment get the start that they share."""
    top = os.path.commonpath([path.parent for path in scores])
    names = {path: str(path.relative_to(top)) for path in scores}
    for seeds in group_seeds(scores):
        if len(seeds) > 1:
            own = [names[path] for path in seeds]
            start = os.path.commonprefix(own)  # noqa: RUF071
            name = re.sub(r"[\W_]*(seed)?[\W_]*$", "", start)
            if not name or name in {names[path] for path in names.keys() - seeds}:
                name = ", ".join(own)
            names |= dict.fromkeys(seeds, name)
    return names


def group_seeds(scores: Mapping[Path, RunMetrics]) -> list[list[Path]]:
    """Group the runs that were trained and scored alike, by the same code, but for their seeds."""
    groups: list[dict[Path, _Experiment]] = []
    for path, run in scores.items():
        experiment = _Experiment.of(path, run)
        fitting = (each for each in groups if all(map(experiment.is_other_seed_of, each.values())))
        if (group := next(fitting, None)) is None:
            groups.append(group := {})
        group[path] = experiment
    return [list(group) for group in groups]


def changed_options(before: Config, now: Config) -> list[str]:
    """Name the options that differ, except those that only suit a run to its machine."""
    return [name for name in differences(before, now) if not _MACHINE_OPTIONS.search(name)]


class _Experiment(NamedTuple):
    """How a run was trained and scored. Both are empty if its training cannot be found."""

    options: Config
    code: Mapping[str, str]  # the digests of the user's files

    @classmethod
    def of(cls, path: Path, run: RunMetrics) -> "_Experiment":
        training = RunDirectory.trained_for(path)
        if training is None or (config := training.saved_config()) is None:
            return cls({}, {})
        scored = {task: {key: own.get(key) for key in _SCORING_FACTS} for task, own in run.items()}
        options = upgrade_config(config, training.path) | {"scored": scored}
        return cls(options, training.code_digests())

    def is_other_seed_of(self, other: "_Experiment") -> bool:
        same_code = all(other.code.get(name, own) == own for name, own in self.code.items())
        return same_code and changed_options(self.options, other.options) == ["seed_everything"]


def _require_same_classes(rows: Rows) -> None:
    """Raise unless all runs were scored on the same benchmark and classes."""
    runs = [(name, run) for name, seeds in rows.items() for run in seeds]
    benchmarks = {run["benchmark"] for _, run in runs}
    if len(benchmarks) > 1:
        raise ConfigError(f"The runs are on {' and '.join(sorted(benchmarks))}. Give those of one.")
    first_name, first = runs[0]
    for name, run in runs:
        if different := run["per_class"].keys() ^ first["per_class"].keys():
            raise ConfigError(
                f"{first_name} and {name} have different classes, such as {min(different)}. "
                "Give runs that have the same ones."
            )
