"""Tables of runs' scores in Markdown, LaTeX and CSV, with the mean over each row's seeds."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from ringvox.io.documents import as_cell
from ringvox.io.files import write_file
from ringvox.metrics.report import SUMMARY_KEYS, TITLES, Metrics, caveats, class_name

Rows = Mapping[str, Sequence[Metrics]]
"""The metrics of each row's runs, by the row's name. A row's runs are seeds of one experiment."""

_TEXT_COLUMNS = ("run", "split", "frames", "marks")
_COSTS = {"parameters": ("parameters (M)", 1e-6, 2), "latency_ms": ("latency (ms)", 1, 1)}
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
    **{special: f"\\{special}" for special in "&%$#_{}"},
}  # fmt: skip


class _Figure(NamedTuple):
    """One number of a table, rounded, over a row's seeds. Its texts are empty if it is unknown."""

    mean: str
    deviation: str  # the sample standard deviation, if there are several seeds

    @classmethod
    def of(cls, values: Sequence[float | None], scale: float = 100, digits: int = 1) -> "_Figure":
        known = [scale * value for value in values if value is not None]
        deviation = f"{stdev(known):.{digits}f}" if len(known) > 1 else ""
        return cls(f"{mean(known):.{digits}f}" if known else "", deviation)


class _Table(NamedTuple):
    """A table's contents. Each list but the titles has an entry for each row."""

    texts: list[list[str]]  # the name, the split and the number of frames
    marks: list[list[str]]
    score_titles: list[str]
    scores: list[list[_Figure]]  # in percent
    cost_titles: list[str]
    costs: list[list[str]]

    @classmethod
    def of(cls, rows: Rows, keys: Sequence[str], classes: Sequence[str]) -> "_Table":
        """Tabulate those of the summary scores `keys` that any run has, and these classes' IoUs."""
        runs = [run for seeds in rows.values() for run in seeds]
        keys = [key for key in keys if any(key in run for run in runs)]
        costs = {key: _COSTS[key] for key in _COSTS if any(key in run for run in runs)}
        titles = [*(TITLES.get(key, key) for key in keys), *classes]
        table = cls([], [], titles, [], [title for title, _, _ in costs.values()], [])
        for name, seeds in rows.items():
            facts = ([str(run.get(key, "")) for run in seeds] for key in ("split", "frames"))
            table.texts.append([name, *(", ".join(dict.fromkeys(each)) for each in facts)])
            table.marks.append(_marks(seeds))
            columns = [[run.get(key) for run in seeds] for key in keys]
            columns += [[run["per_class"][each] for run in seeds] for each in classes]
            table.scores.append([_Figure.of(column) for column in columns])
            table.costs.append(
                [_Figure.of([run.get(key) for run in seeds], *costs[key][1:]).mean for key in costs]
            )
        return table

    def cells(self, escape: Callable[[str], str], bold: str, deviation: str) -> list[list[str]]:
        """Format the rows, without the `common_marks`. Each column's best mean gets `bold`."""
        columns = zip(*self.scores, strict=True)
        best = [max(float(figure.mean or 0) for figure in column) for column in columns]

        def cell(figure: _Figure, top: float) -> str:
            is_best = len(self.scores) > 1 and float(figure.mean or 0) == top > 0
            text = bold % figure.mean if is_best else figure.mean or "-"
            return text + deviation % figure.deviation if figure.deviation else text

        lines = []
        for row, texts in enumerate(self.texts):
            own = "; ".join(mark for mark in self.marks[row] if mark not in self.common_marks)
            costs = [cost or "-" for cost in self.costs[row]]
            lines.append([*map(escape, [*texts, own]), *map(cell, self.scores[row], best), *costs])
        return lines

    @property
    def common_marks(self) -> list[str]:
        """The marks that every row has, which are said once under the table."""
        return [mark for mark in self.marks[0] if all(mark in marks for marks in self.marks)]


def write_tables(rows: Rows, folder: Path) -> list[Path]:
    """Write table.md, table.tex and table.csv, with every score and each class's IoU."""
    table = _Table.of(rows, SUMMARY_KEYS, list(next(iter(rows.values()))[0]["per_class"]))
    formats = {"md": _markdown, "tex": _latex, "csv": _csv}
    for suffix, format_table in formats.items():
        write_file(folder / f"table.{suffix}", format_table(table))
    return [folder / f"table.{suffix}" for suffix in formats]


def summary_table(rows: Rows) -> str:
    """Tabulate only the mIoU and the IoU in Markdown, with each seed's mIoU."""
    table = _Table.of(rows, ("miou", "iou"), ())
    table.cost_titles.append("mIoU by seed")
    for costs, seeds in zip(table.costs, rows.values(), strict=True):
        costs.append(", ".join(_Figure.of([run["miou"]]).mean for run in seeds))
    return _markdown(table)


def mean_metrics(seeds: Sequence[Any]) -> Any:
    """Merge several seeds' metrics: scores are averaged, and the rest comes from the first seed."""
    if all(isinstance(each, dict) for each in seeds):
        return {key: mean_metrics([each.get(key) for each in seeds]) for key in seeds[0]}
    scores = [value for value in seeds if isinstance(value, float)]
    return mean(scores) if scores else seeds[0]


def _marks(seeds: Sequence[Metrics]) -> list[str]:
    """List the notes for a row: its model, caveats, stage, inputs, scoring rule and device."""
    marks = [f"mean and deviation of {len(seeds)} seeds"] if len(seeds) > 1 else []
    for run in seeds:
        marks += [run["model"]] if "model" in run else []
        marks += [f"from the recipe {run['recipe']}"] if "recipe" in run else []
        marks += caveats(run)
        marks += [f"{key}: {run[key]}" for key in ("stage", "inputs") if key in run]
        if run.get("seen_in_training", False) is None:
            marks.append("not known to be held out")
        if "data" in run:
            marks.append(f"data: {class_name(run['data'])}")
        if run.get("absent") and "absent_scores_zero" in run:
            rule = "score 0" if run["absent_scores_zero"] else "are left out unless predicted"
            marks.append(f"absent classes {rule}")
        if "device" in run:
            marks.append(f"latency on {run['device']}")
    return list(dict.fromkeys(map(str, marks)))


def _markdown(table: _Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|~$&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))

    numbers = [*table.score_titles, *table.cost_titles]
    rule = ["---"] * len(_TEXT_COLUMNS) + ["---:"] * len(numbers)
    lines = [[*_TEXT_COLUMNS, *map(escape, numbers)], rule, *table.cells(escape, "**%s**", " ± %s")]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    if table.common_marks:
        text += f"\nAll rows: {escape('; '.join(table.common_marks))}.\n"
    return text


def _latex(table: _Table) -> str:
    def escape(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))

    numbers = [*table.score_titles, *table.cost_titles]
    cells = table.cells(escape, r"\textbf{%s}", r"{\scriptsize$\pm$%s}")
    head = [*_TEXT_COLUMNS, *(rf"\rotatebox{{90}}{{{escape(title)}}}" for title in numbers)]
    # A paper's table is narrow, so a fact that is the same in every row goes under it.
    same = [n for n in range(1, len(_TEXT_COLUMNS)) if len({row[n] for row in cells}) == 1]
    notes = [f"{head[n]}: {cells[0][n]}" for n in same if cells[0][n]]
    notes += map(escape, table.common_marks)
    shown = [n for n in range(len(head)) if n not in same]
    head_line, *lines = (" & ".join(row[n] for n in shown) + r" \\" for row in [head, *cells])
    alignment = "l" * (len(shown) - len(numbers)) + "r" * len(numbers)
    footer = rf"\parbox{{\linewidth}}{{\footnotesize All rows: {'; '.join(notes)}.}}"
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}. Scores are in percent.",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", head_line, r"\midrule", *lines, r"\bottomrule"),
            rf"\multicolumn{{{len(shown)}}}{{l}}{{{footer}}} \\" if notes else "%",
            "\\end{tabular}\n",
        ]
    )


def _csv(table: _Table) -> str:
    """Write the means under the scores' titles, and any deviations in columns after the costs."""
    has_seeds = any(figure.deviation for figures in table.scores for figure in figures)
    deviation_titles = [f"{title} std" for title in table.score_titles if has_seeds]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    titles = [*_TEXT_COLUMNS, *table.score_titles, *table.cost_titles, *deviation_titles]
    writer.writerow(map(as_cell, titles))
    for row, figures in enumerate(table.scores):
        texts = map(as_cell, [*table.texts[row], "; ".join(table.marks[row])])
        deviations = [figure.deviation for figure in figures if has_seeds]
        writer.writerow([*texts, *(each.mean for each in figures), *table.costs[row], *deviations])
    return text.getvalue()
