"""One confusion matrix over a split, reduced by the benchmark's own rule."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from ringvox.structures import FREE, NOISE, Labels, LabelSpace, Occupancy

_TITLES = {"miou": "mIoU", "iou": "IoU", "fwiou": "fwIoU", "accuracy": "accuracy"}


@dataclass(frozen=True)
class Scores:
    """Fractions; None where there is nothing to divide by."""

    summary: dict[str, float | None]  # "miou", and the benchmark's second figure
    per_class: dict[str, float | None]
    frames: int


class BenchmarkConfusion(MulticlassConfusionMatrix):
    """Rows are the truth and columns the prediction; noise is in neither."""

    frames: Tensor

    def __init__(self, label_space: LabelSpace) -> None:
        super().__init__(len(label_space.names), validate_args=False)
        self.label_space = label_space
        self.add_state("frames", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Labels, target: Labels) -> None:
        """Add one frame."""
        if isinstance(preds, Occupancy) and isinstance(target, Occupancy):
            self._add_voxels(preds, target)
        else:
            assert isinstance(preds, Tensor) and isinstance(target, Tensor)
            super().update(preds[target > 0], target[target > 0])
        self.frames += 1

    def _add_voxels(self, prediction: Occupancy, truth: Occupancy) -> None:
        # Only listed voxels are visited: all the rest are free in both.
        predicted_at_truth = prediction.dense()[truth.voxels.unbind(1)].long()
        scored = truth.labels != NOISE
        super().update(predicted_at_truth[scored], truth.labels[scored])
        spurious = prediction.labels[truth.dense()[prediction.voxels.unbind(1)] == FREE]
        super().update(spurious, torch.full_like(spurious, FREE))
        self.confmat[FREE, FREE] += truth.grid.size - len(truth.labels) - len(spurious)

    def scores(self) -> Scores:
        """The scores of all ranks together. Every rank must call this."""
        with self.sync_context():
            return _reduce(self.confmat.cpu().double(), self.label_space, int(self.frames))


def _reduce(confusion: Tensor, label_space: LabelSpace, frames: int) -> Scores:
    hits, actual, predicted = confusion.diag()[1:], confusion.sum(1)[1:], confusion.sum(0)[1:]
    iou = hits / (actual + predicted - hits)
    if label_space.absent_scores_zero:
        iou = iou.nan_to_num(0)
    second = {
        "accuracy": hits.sum() / predicted.sum(),
        "fwiou": (actual * iou).nansum() / actual.sum(),
        "iou": confusion[1:, 1:].sum() / (confusion.sum() - confusion[FREE, FREE]),
    }[label_space.also_reported]

    def plain(value: Tensor) -> float | None:
        return None if value.isnan() else float(value)

    return Scores(
        {"miou": plain(iou.nanmean()), label_space.also_reported: plain(second)},
        {name: plain(value) for name, value in zip(label_space.names[1:], iou, strict=True)},
        frames,
    )


@dataclass(frozen=True)
class Report:
    """Scores, with what a reader must know before comparing them."""

    scores: Scores
    benchmark: str
    split: str
    expected_frames: int
    synthetic: bool
    tta: int | None = None  # views averaged; None where that is unknown or does not apply

    def as_dict(self) -> dict[str, Any]:
        facts = asdict(self)
        scores = facts.pop("scores")
        if self.tta is None:
            del facts["tta"]
        return {**scores.pop("summary"), **scores, **facts}

    def notes(self) -> list[str]:
        frames = self.scores.frames
        notes = [f"{self.benchmark}, split {self.split}: {frames:,} frame{'s' * (frames != 1)}."]
        if frames != self.expected_frames:
            notes = [
                f"{self.benchmark}, split {self.split}: INCOMPLETE, "
                f"{frames:,} of {self.expected_frames:,} frames."
            ]
        if self.tta is not None:
            views = f"{self.tta} views" if self.tta > 1 else "none"
            notes.append(f"Test-time augmentation: {views}.")
        if self.synthetic:
            notes.append("SYNTHETIC: scored on the generated sample, not on real data.")
        return notes

    def print(self) -> None:
        def percent(value: float | None) -> str:
            return "-" if value is None else f"{100 * value:.1f}"

        table = Table("class")
        table.add_column("IoU %", justify="right")
        for name, value in self.scores.per_class.items():
            table.add_row(name, percent(value))
        table.add_section()
        for key, value in self.scores.summary.items():
            table.add_row(_TITLES[key], percent(value), style="bold")
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(table)
        console.print("\n".join(self.notes()), soft_wrap=True)
