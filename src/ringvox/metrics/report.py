"""Scores and their caveats: printing them, and writing and reading metrics.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from ringvox.errors import DataError
from ringvox.io.documents import read_json
from ringvox.task_names import TaskName, tasks_of

Metrics = dict[str, Any]
"""A `Report` as plain data, as metrics.json holds it."""

Runs = Mapping[str, Mapping[str, Any]]
"""The `Metrics` of several runs, by each run's name."""

TITLES = {"miou": "mIoU", "iou": "IoU", "fwiou": "fwIoU", "rayiou": "RayIoU"} | {
    f"rayiou_{metres}m": f"RayIoU at {metres} m" for metres in (1, 2, 4)
}
SUMMARY_KEYS = (*TITLES, "accuracy", "precision", "recall")  # in the order of a table's columns


@dataclass(frozen=True)
class Scores:
    """One evaluation's scores, as fractions from 0 to 1. An undefined score is None."""

    summary: dict[str, float | None]  # "miou", and the benchmark's other figures
    per_class: dict[str, float | None]  # IoU by class name
    frames: int  # how many were scored
    by_range: dict[str, dict[str, float | None]]  # each band's "miou", and "iou" or "accuracy"
    absent: list[str]  # the classes that the labels lack

    def by_key(self) -> dict[str, float]:
        """Flatten the defined scores for a logger, with keys like `miou` and `class_iou/car`."""
        values = self.summary | {f"class_iou/{name}": iou for name, iou in self.per_class.items()}
        for band, figures in self.by_range.items():
            values |= {f"range_{key}/{band}": value for key, value in figures.items()}
        return {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class Report:
    """An evaluation's scores, with the facts that a reader needs before comparing them."""

    scores: Scores
    benchmark: str
    split: str
    expected_frames: int  # the size of the whole split
    synthetic: bool  # the frames are the generated sample
    densified: bool = False  # the labels were made by `ringvox densify`
    subset: bool = False  # the frames were picked from all over the split, to save time
    model_labelled: bool = False  # the labels come from a model's predictions
    same_place: bool = False  # the labels overlap those of the training split
    stage: str | None = None  # whose weights were scored, if the network has several
    tta: int | None = None  # views averaged; None where that is unknown or does not apply
    inputs: str | None = None  # the sweeps and cameras that the model was given, if any
    seen_in_training: bool | None = None  # the model was trained on some of these frames
    absent_scores_zero: bool = False  # the benchmark's rule, as in its `LabelSpace`
    data: dict[str, Any] | None = None  # the data module's `class_path` and `init_args`
    model: str | None = None  # the network's title
    recipe: str | None = None  # the built-in one that the training began from
    parameters: int | None = None

    def as_dict(self) -> dict[str, Any]:
        """Convert the report to the flat plain data of metrics.json."""
        facts = asdict(self)
        scores = facts.pop("scores")
        facts = {name: value for name, value in facts.items() if value is not None}
        facts["seen_in_training"] = self.seen_in_training  # null says that it is not known
        if not scores["by_range"]:
            del scores["by_range"]
        return {**scores.pop("summary"), **scores, **facts}

    def notes(self) -> list[str]:
        """Describe what was scored, and any caveats, in one sentence each."""
        frames = self.scores.frames
        extent = "1 frame" if frames == 1 else f"{frames:,} frames"
        if frames != self.expected_frames:
            part = "a SUBSET from all over it" if self.subset else "INCOMPLETE"
            extent = f"{part}, {frames:,} of {self.expected_frames:,} frames"
        notes = [f"{self.benchmark}, split {self.split}: {extent}."]
        if self.model is not None:
            source = f"; from the recipe {self.recipe}" if self.recipe else ""
            notes.append(f"Model: {self.model}{source}.")
        if self.stage is not None:
            notes.append(f"Scored with the weights of the stage `{self.stage}`.")
        rule = "scores 0.0 in the mean"
        if not self.absent_scores_zero:
            rule = "is left out of the mean, unless it is predicted: then it scores 0.0"
        notes.append(f"A class that is absent from these frames' labels {rule}.")
        if self.data is not None:
            notes.append(f"Data module: {class_name(self.data)}.")
        notes += [f"{change[0].upper()}{change[1:]}." for change in data_changes(self.data)]
        if self.tta is not None:
            views = f"{self.tta} views" if self.tta > 1 else "none"
            notes.append(f"Test-time augmentation: {views}.")
        if self.inputs is not None:
            notes.append(f"Input: {self.inputs}.")
        if self.synthetic:
            notes.append("SYNTHETIC: scored on the generated sample, not on real data.")
        if self.densified:
            notes.append("NOT THE BENCHMARK'S LABELS: these were made by `ringvox densify`.")
        if self.model_labelled:
            notes.append("MODEL-LABELLED: this is agreement with a model, and not with the truth.")
        if self.same_place:
            notes.append("SAME PLACE: these labels overlap the training ones, so this is too high.")
        if self.seen_in_training:
            notes.append("SEEN IN TRAINING: the model was trained on some or all of these frames.")
        elif self.seen_in_training is None:
            notes.append("It is not known whether the model was trained on these frames.")
        return notes

    def print(self) -> None:
        """Print the scores as tables in percent, followed by the notes."""

        def percent(value: float | None) -> str:
            return "-" if value is None else f"{100 * value:.1f}"

        table = Table("class")
        table.add_column("IoU %", justify="right")
        for name, value in self.scores.per_class.items():
            mark = "(absent) " if name in self.scores.absent else ""
            table.add_row(name, mark + percent(value))
        table.add_section()
        for key, value in self.scores.summary.items():
            table.add_row(TITLES.get(key, key), percent(value), style="bold")
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(table)
        if bands := self.scores.by_range:
            table = Table("range", *(Column(name, justify="right") for name in bands))
            for key in next(iter(bands.values())):
                table.add_row(
                    TITLES.get(key, key), *(percent(band[key]) for band in bands.values())
                )
            console.print(table)
        console.print("\n".join(self.notes()), soft_wrap=True)


def class_name(config: Mapping[str, Any]) -> str:
    """Return a class's name, given its stored `class_path` and `init_args`."""
    return str(config["class_path"]).rpartition(".")[2]


def data_changes(data: Mapping[str, Any] | None) -> list[str]:
    """Describe the transforms and the class map among a data module's stored options."""
    options = (data or {}).get("init_args", {})
    changes = []
    for transform in options.get("transforms") or ():
        given = ", ".join(
            f"{name} {value}" for name, value in transform.get("init_args", {}).items()
        )
        changes.append(f"transformed by {class_name(transform)}({given})")
    if options.get("class_map"):
        changes.append(f"on the shared classes of {Path(options['class_map']).name}")
    return changes


def caveats(metrics: Mapping[str, Any]) -> list[str]:
    """List short reasons, such as `synthetic`, why a run's scores are not a benchmark's own."""
    incomplete = metrics["frames"] != metrics.get("expected_frames", metrics["frames"])
    marks = {
        "seen in training": metrics.get("seen_in_training"),
        "synthetic": metrics.get("synthetic"),
        "not the benchmark's labels": metrics.get("densified"),
        "model-labelled": metrics.get("model_labelled"),
        "same place": metrics.get("same_place"),
        "a subset": metrics.get("subset"),
        "incomplete": incomplete and not metrics.get("subset"),
        f"TTA x{metrics.get('tta')}": metrics.get("tta") not in (None, 1),
    }
    found = [mark for mark, holds in marks.items() if holds]
    return [*found, *data_changes(metrics.get("data")), *metrics.get("marks", ())]


def metrics_document(by_task: Mapping[TaskName, Metrics]) -> Mapping[Any, Any]:
    """Arrange the contents of metrics.json: one task's metrics alone, or several by task."""
    return by_task if len(by_task) > 1 else next(iter(by_task.values()))


def read_metrics(path: Path) -> dict[TaskName, Metrics]:
    """Read a metrics.json, or the one in a run directory, and return its metrics by task."""
    path = path / "metrics.json" if path.is_dir() else path
    try:
        metrics = read_json(path)
    except (OSError, ValueError):
        metrics = {}
    if _are_metrics(metrics):
        return {"occ" if "iou" in metrics else "seg": metrics}
    if isinstance(metrics, dict) and all(_are_metrics(metrics.get(t)) for t in tasks_of("joint")):
        return {task: metrics[task] for task in tasks_of("joint")}
    raise DataError(
        f"{path} is missing or holds no scores. Give the directory of a run that has been "
        "validated, or the output of `ringvox score --json`."
    )


def _are_metrics(metrics: Any) -> bool:
    """Check that parsed JSON has the keys and types of one task's metrics."""
    try:
        by_range = metrics.get("by_range", {}).values()
        bands = [band[key] for band in by_range for key in {"miou"}.union(*by_range)]
        scores = [*metrics["per_class"].values(), *bands, metrics["frames"]]
        scores.append(metrics.get("parameters"))
        data_changes(metrics.get("data"))
        scores += map(metrics.get, SUMMARY_KEYS)
        class_name(metrics.get("data", {"class_path": ""}))
        named = isinstance(metrics["benchmark"], str) and bool(metrics["per_class"])
    except (LookupError, TypeError, AttributeError):
        return False
    return named and all(isinstance(score, float | int | None) for score in scores)
