"""Scores for people and for metrics.json."""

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
"""A `Report` as plain data."""

TITLES = {"miou": "mIoU", "iou": "IoU", "fwiou": "fwIoU", "rayiou": "RayIoU"} | {
    f"rayiou_{metres}m": f"RayIoU at {metres} m" for metres in (1, 2, 4)
}


@dataclass(frozen=True)
class Scores:
    """Fractions; None where there is nothing to divide by."""

    summary: dict[str, float | None]  # "miou", and the benchmark's other figures
    per_class: dict[str, float | None]
    frames: int
    by_range: dict[str, dict[str, float | None]]  # occupancy only: each band's "iou" and "miou"
    absent: list[str]  # the classes that the labels lack

    def by_key(self) -> dict[str, float]:
        """Each figure that there is, by its key in a logger."""
        values = self.summary | {f"class_iou/{name}": iou for name, iou in self.per_class.items()}
        for band, figures in self.by_range.items():
            values |= {f"range_{key}/{band}": value for key, value in figures.items()}
        return {key: value for key, value in values.items() if value is not None}


@dataclass(frozen=True)
class Report:
    """Scores, with what a reader must know before comparing them."""

    scores: Scores
    benchmark: str
    split: str
    expected_frames: int
    synthetic: bool
    densified: bool = False  # the labels are `ringvox densify`'s
    subset: bool = False  # the frames were picked from all over the split, to save time
    model_labelled: bool = False  # the labels come from a model's predictions
    same_place: bool = False  # the labels overlap those of the training split
    stage: str | None = None  # whose weights were scored, if the network has several
    tta: int | None = None  # views averaged; None where that is unknown or does not apply
    inputs: str | None = None  # the same, for what the model was given
    seen_in_training: bool | None = None  # the model was trained on some of these frames
    absent_scores_zero: bool = False  # the benchmark's rule, as in its `LabelSpace`
    data: dict[str, Any] | None = None  # the data module's `class_path` and `init_args`

    def as_dict(self) -> dict[str, Any]:
        facts = asdict(self)
        scores = facts.pop("scores")
        facts = {name: value for name, value in facts.items() if value is not None}
        facts["seen_in_training"] = self.seen_in_training  # null says that it is not known
        if not scores["by_range"]:
            del scores["by_range"]
        return {**scores.pop("summary"), **scores, **facts}

    def notes(self) -> list[str]:
        frames = self.scores.frames
        notes = [f"{self.benchmark}, split {self.split}: {frames:,} frame{'s' * (frames != 1)}."]
        if frames != self.expected_frames:
            part = "a SUBSET from all over it" if self.subset else "INCOMPLETE"
            counts = f"{frames:,} of {self.expected_frames:,} frames"
            notes = [f"{self.benchmark}, split {self.split}: {part}, {counts}."]
        if self.stage is not None:
            notes.append(f"Scored with the weights of the stage `{self.stage}`.")
        rule = "scores 0.0 in the mean"
        if not self.absent_scores_zero:
            rule = "is left out of the mean, unless it is predicted: then it scores 0.0"
        notes.append(f"A class that is absent from these frames' labels {rule}.")
        if self.data is not None:
            notes.append(f"Data module: {data_module_name(self.data)}.")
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
        def percent(value: float | None) -> str:
            return "-" if value is None else f"{100 * value:.1f}"

        table = Table("class")
        table.add_column("IoU %", justify="right")
        for name, value in self.scores.per_class.items():
            table.add_row(name, "(absent) " * (name in self.scores.absent) + percent(value))
        table.add_section()
        for key, value in self.scores.summary.items():
            table.add_row(TITLES.get(key, key), percent(value), style="bold")
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(table)
        if bands := self.scores.by_range:
            table = Table("range", *(Column(name, justify="right") for name in bands))
            for key in ("iou", "miou"):
                table.add_row(TITLES[key], *(percent(band[key]) for band in bands.values()))
            console.print(table)
        console.print("\n".join(self.notes()), soft_wrap=True)


def data_module_name(data: Mapping[str, Any]) -> str:
    return str(data["class_path"]).rpartition(".")[2]


def caveats(metrics: Mapping[str, Any]) -> list[str]:
    """What sets the scores of a metrics.json apart from a benchmark's plain ones."""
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
    return [mark for mark, holds in marks.items() if holds]


def metrics_document(by_task: Mapping[TaskName, Metrics]) -> Mapping[Any, Any]:
    """What metrics.json holds: one task's as they are, or several by name."""
    return by_task if len(by_task) > 1 else next(iter(by_task.values()))


def read_metrics(path: Path) -> dict[TaskName, Metrics]:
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
    try:
        bands = [
            band[key] for band in metrics.get("by_range", {}).values() for key in ("iou", "miou")
        ]
        scores = [*metrics["per_class"].values(), *bands, metrics["frames"]]
        scores += map(metrics.get, [*TITLES, "accuracy", "precision", "recall"])
        data_module_name(metrics.get("data", {"class_path": ""}))
        named = isinstance(metrics["benchmark"], str) and bool(metrics["per_class"])
    except (LookupError, TypeError, AttributeError):
        return False
    return named and all(isinstance(score, float | int | None) for score in scores)
