"""Charts that compare the scores of one or more runs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ringvox.io.files import replacing
from ringvox.metrics.report import TITLES, Runs, caveats

# A $ in a name is not LaTeX. Font type 42 is TrueType, since publishers refuse Type 3.
STYLE: Any = {"text.parse_math": False, "pdf.fonttype": 42}


def write_charts(runs: Runs, folder: Path, pdf: bool = False) -> dict[str, Path]:
    """Write each chart that the scores allow as a PNG, and a `pdf` if asked. Return the PNGs."""
    formats = ["png", "pdf"] if pdf else ["png"]
    with matplotlib.rc_context(STYLE):
        figures = {"class_radar": class_radar(runs)}
        if banded := {name: run for name, run in runs.items() if run.get("by_range")}:
            figures["range_bands"] = range_bands(banded)
        for name, figure in figures.items():
            for suffix in formats:
                with replacing(folder / f"{name}.{suffix}") as file:
                    figure.savefig(file, format=suffix)
    return {name: folder / f"{name}.png" for name in figures}


def class_radar(runs: Runs) -> Figure:
    """Draw IoU by class as a radar chart: a spoke for each scored class, a line for each run."""
    every = list(next(iter(runs.values()))["per_class"])
    scored = [c for c in every if any(run["per_class"][c] is not None for run in runs.values())]
    classes = scored or every
    angles = np.linspace(0, math.tau, len(classes) + 1)
    figure = Figure(figsize=(8, 8), layout="constrained")
    axes = figure.add_subplot(polar=True, theta_offset=math.pi / 2, theta_direction=-1)
    for run in runs.values():
        ious = [run["per_class"][name] or 0 for name in [*classes, classes[0]]]
        (line,) = axes.plot(angles, ious, marker=".")
        axes.fill(angles, ious, color=line.get_color(), alpha=0.08)
    absent = {c for c in classes if all(c in run.get("absent", ()) for run in runs.values())}
    axes.set_xticks(angles[:-1], [f"{c}\n(absent)" if c in absent else c for c in classes])
    axes.tick_params(axis="x", pad=14)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _captioned(figure, "IoU by class", runs)


def range_bands(runs: Runs) -> Figure:
    """Plot each run's scores against the distance from the sensor."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    first_band = next(iter(next(iter(runs.values()))["by_range"].values()))
    (row,) = figure.subplots(1, len(first_band), squeeze=False)
    for axes, key in zip(row, first_band, strict=True):
        for run in runs.values():
            scores = np.array([band.get(key) for band in run["by_range"].values()], float)
            axes.plot(list(run["by_range"]), scores, marker="o")
        axes.set(ylabel=TITLES.get(key, key), xlabel="range", ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    return _captioned(figure, "Scores by range", runs)


def _captioned(figure: Figure, title: str, runs: Runs) -> Figure:
    """Add a title to a figure, and a legend with each run's frame count and caveats."""

    def caption(name: str, run: Mapping[str, Any]) -> str:
        return f"{name} (frames: {'; '.join([str(run['frames']), *caveats(run)])})"

    figure.suptitle(f"{title}: {next(iter(runs.values()))['benchmark']}")
    captions = [caption(name, run) for name, run in runs.items()]
    figure.legend(figure.axes[0].lines, captions, loc="outside lower center", frameon=False)
    return figure
