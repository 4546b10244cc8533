"""Runs by classes, for a paper: Markdown, LaTeX and CSV."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ringvox.io.documents import as_cell
from ringvox.io.files import write_file
from ringvox.metrics.report import TITLES, caveats, data_module_name

Runs = Mapping[str, Mapping[str, Any]]
"""By name, the contents of each one's metrics.json."""

_SUMMARY = (*TITLES, "accuracy", "precision", "recall")
_WORDS = ("run", "split", "frames", "marks")
_IN_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
    **{special: f"\\{special}" for special in "&%$#_{}"},
}  # fmt: skip


class Row(NamedTuple):
    words: list[str]
    scores: list[str]  # in percent; empty where there is none


def write_tables(runs: Runs, folder: Path) -> list[Path]:
    summary = [key for key in _SUMMARY if any(key in run for run in runs.values())]
    classes = list(next(iter(runs.values()))["per_class"])
    rows = []
    for name, run in runs.items():
        words = [name, str(run.get("split", "")), str(run["frames"]), "; ".join(_marks(run))]
        scores = [*map(run.get, summary), *map(run["per_class"].get, classes)]
        rows.append(Row(words, ["" if each is None else f"{100 * each:.1f}" for each in scores]))
    titles = [*_WORDS, *(TITLES.get(key, key) for key in summary), *classes]
    forms = {"md": _markdown, "tex": _latex, "csv": _csv}
    for suffix, form in forms.items():
        write_file(folder / f"table.{suffix}", form(titles, rows))
    return [folder / f"table.{suffix}" for suffix in forms]


def _marks(run: Mapping[str, Any]) -> list[str]:
    marks = caveats(run) + [f"{key}: {run[key]}" for key in ("stage", "inputs") if key in run]
    if run.get("seen_in_training", False) is None:
        marks.append("not known to be held out")
    if "data" in run:
        marks.append(f"data: {data_module_name(run['data'])}")
    if run.get("absent") and "absent_scores_zero" in run:
        rule = "score 0" if run["absent_scores_zero"] else "are left out unless predicted"
        marks.append(f"absent classes {rule}")
    return marks


def _cells(rows: list[Row], escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Of several runs, each column's best score as it is printed goes into `bold`."""
    columns = zip(*(row.scores for row in rows), strict=True)
    best = [max(column, key=lambda score: float(score or 0)) for column in columns]
    return [
        [
            *map(escape, row.words),
            *(
                bold % score
                if len(rows) > 1 and score == top and float(score or 0)
                else score or "-"
                for score, top in zip(row.scores, best, strict=True)
            ),
        ]
        for row in rows
    ]


def _markdown(titles: list[str], rows: list[Row]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|~$&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    rule = ["---"] * len(_WORDS) + ["---:"] * len(rows[0].scores)
    lines = [list(map(escape, titles)), rule, *_cells(rows, escape, "**%s**")]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _latex(titles: list[str], rows: list[Row]) -> str:
    def escape(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_IN_LATEX))

    words, scores = titles[: len(_WORDS)], titles[len(_WORDS) :]
    head = [*words, *(rf"\rotatebox{{90}}{{{escape(title)}}}" for title in scores)]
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


def _csv(titles: list[str], rows: list[Row]) -> str:
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(map(as_cell, titles))
    table.writerows([*map(as_cell, row.words), *row.scores] for row in rows)
    return text.getvalue()
