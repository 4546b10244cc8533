"""`ringvox report`: charts of several runs' scores, and tables in Markdown, LaTeX and CSV."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ringvox.errors import ConfigError
from ringvox.io.documents import as_cell
from ringvox.io.files import readable, write_file
from ringvox.metrics.report import (
    SUMMARY_KEYS,
    TITLES,
    Metrics,
    Runs,
    caveats,
    data_module_name,
    read_metrics,
)
from ringvox.task_names import TaskName, tasks_of
from ringvox.training.run.tracking import MARKS, wandb_run
from ringvox.viz.charts import write_charts

_TEXT_COLUMNS = ("run", "split", "frames", "marks")
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
    **{special: f"\\{special}" for special in "&%$#_{}"},
}  # fmt: skip


def compare_runs(runs: Iterable[str | Path], out: str | Path) -> list[Path]:
    """Write tables and charts that compare runs on one benchmark, and log the charts to W&B.

    Args:
        runs: Run directories, or files of scores such as metrics.json.
        out: The folder to write to. With any joint run, each task gets a subfolder.

    Returns:
        The files that were written.
    """
    out = Path(out).expanduser()
    paths = [Path(run).expanduser().absolute() for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    by_name = {readable(str(path.relative_to(common))): read_metrics(path) for path in paths}
    groups = _by_subfolder(by_name)
    for group in groups.values():
        _require_same_classes(group)

    charts = {task: write_charts(group, out / task, pdf=True) for task, group in groups.items()}
    tables = [path for task, group in groups.items() for path in _write_tables(group, out / task)]
    all_metrics = [metrics for group in groups.values() for metrics in group.values()]
    marks = [mark for mark in MARKS if any(metrics.get(mark) for metrics in all_metrics)]
    with wandb_run(out, "report", {"runs": list(by_name)}, marks) as tracker:
        if tracker is not None:
            for task, task_charts in charts.items():
                tracker.log_charts(f"report/{task}".rstrip("/"), task_charts)
    pictures = [path for task_charts in charts.values() for path in task_charts.values()]
    return [*tables, *pictures, *(path.with_suffix(".pdf") for path in pictures)]


def _by_subfolder(runs: Mapping[str, Mapping[TaskName, Metrics]]) -> dict[str, Runs]:
    """Group the runs' metrics by task if any run is joint; otherwise make one unnamed group."""
    if all(len(run) == 1 for run in runs.values()):
        return {"": {name: metrics for name, run in runs.items() for metrics in run.values()}}
    return {
        task: {name: run[task] for name, run in runs.items() if task in run}
        for task in tasks_of("joint")
    }


def _require_same_classes(runs: Runs) -> None:
    """Raise unless all runs were scored on the same benchmark and classes."""
    benchmarks = {run["benchmark"] for run in runs.values()}
    if len(benchmarks) > 1:
        raise ConfigError(f"The runs are on {' and '.join(sorted(benchmarks))}. Give those of one.")
    first = next(iter(runs))
    for name, run in runs.items():
        if different := run["per_class"].keys() ^ runs[first]["per_class"].keys():
            raise ConfigError(
                f"{first} and {name} have different classes, such as {min(different)}. "
                "Give runs that have the same ones."
            )


class _Row(NamedTuple):
    """One run's row of a table."""

    texts: list[str]  # one for each of `_TEXT_COLUMNS`
    scores: list[str]  # in percent; empty where there is none


def _write_tables(runs: Runs, folder: Path) -> list[Path]:
    """Write table.md, table.tex and table.csv, with a row for each run."""
    summary = [key for key in SUMMARY_KEYS if any(key in run for run in runs.values())]
    classes = list(next(iter(runs.values()))["per_class"])
    rows = []
    for name, run in runs.items():
        texts = [name, str(run.get("split", "")), str(run["frames"]), "; ".join(_marks(run))]
        scores = [*map(run.get, summary), *map(run["per_class"].get, classes)]
        rows.append(_Row(texts, ["" if each is None else f"{100 * each:.1f}" for each in scores]))
    titles = [*_TEXT_COLUMNS, *(TITLES.get(key, key) for key in summary), *classes]
    formats = {"md": _markdown, "tex": _latex, "csv": _csv}
    for suffix, format_table in formats.items():
        write_file(folder / f"table.{suffix}", format_table(titles, rows))
    return [folder / f"table.{suffix}" for suffix in formats]


def _marks(run: Mapping[str, Any]) -> list[str]:
    """List the notes for a run's `marks` column: its caveats, stage, inputs and scoring rule."""
    marks = caveats(run) + [f"{key}: {run[key]}" for key in ("stage", "inputs") if key in run]
    if run.get("seen_in_training", False) is None:
        marks.append("not known to be held out")
    if "data" in run:
        marks.append(f"data: {data_module_name(run['data'])}")
    if run.get("absent") and "absent_scores_zero" in run:
        rule = "score 0" if run["absent_scores_zero"] else "are left out unless predicted"
        marks.append(f"absent classes {rule}")
    return marks


def _cells(rows: list[_Row], escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Format the rows' cells. With several runs, each column's best gets the `bold` format."""
    columns = zip(*(row.scores for row in rows), strict=True)
    best = [max(column, key=lambda score: float(score or 0)) for column in columns]

    def cell(score: str, top: str) -> str:
        if len(rows) > 1 and score == top and float(score or 0):
            return bold % score
        return score or "-"

    return [[*map(escape, row.texts), *map(cell, row.scores, best)] for row in rows]


def _markdown(titles: list[str], rows: list[_Row]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|~$&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    rule = ["---"] * len(_TEXT_COLUMNS) + ["---:"] * len(rows[0].scores)
    lines = [list(map(escape, titles)), rule, *_cells(rows, escape, "**%s**")]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _latex(titles: list[str], rows: list[_Row]) -> str:
    def escape(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))

    texts, scores = titles[: len(_TEXT_COLUMNS)], titles[len(_TEXT_COLUMNS) :]
    head = [*texts, *(rf"\rotatebox{{90}}{{{escape(title)}}}" for title in scores)]
    head_line, *lines = (
        " & ".join(line) + r" \\" for line in [head, *_cells(rows, escape, r"\textbf{%s}")]
    )
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}. Scores are in percent.",
            rf"\begin{{tabular}}{{llrl{'r' * len(scores)}}}",
            *(r"\toprule", head_line, r"\midrule", *lines, r"\bottomrule"),
            "\\end{tabular}\n",
        ]
    )


def _csv(titles: list[str], rows: list[_Row]) -> str:
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(map(as_cell, titles))
    table.writerows([*map(as_cell, row.texts), *row.scores] for row in rows)
    return text.getvalue()
