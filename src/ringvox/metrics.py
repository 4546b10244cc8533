"""One confusion matrix over a split, reduced by the benchmark's own rule."""

from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from ringvox.devices import tally
from ringvox.geometry import planar_range
from ringvox.structures import FREE, Grid, Labels, LabelSpace, Occupancy

_TITLES = {"miou": "mIoU", "iou": "IoU", "fwiou": "fwIoU"}
_BAND = 10  # metres of range, seen from above
_BANDS = ("0-10m", "10-20m", "20-30m", "30-40m", "40-50m", "50m+")


@dataclass(frozen=True)
class Scores:
    """Fractions; None where there is nothing to divide by."""

    summary: dict[str, float | None]  # "miou", and the benchmark's other figures
    per_class: dict[str, float | None]
    frames: int
    by_range: dict[str, dict[str, float | None]]  # occupancy only: each band's "iou" and "miou"


class BenchmarkConfusion(MulticlassConfusionMatrix):
    """Rows are the truth and columns the prediction; noise is in neither."""

    frames: Tensor
    banded: Tensor  # the same for each range band, without the voxels that are free in both

    def __init__(self, label_space: LabelSpace) -> None:
        super().__init__(len(label_space.names), validate_args=False)
        self.label_space = label_space
        self.add_state("frames", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("banded", self.confmat.repeat(len(_BANDS), 1, 1), dist_reduce_fx="sum")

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
        grid, classes = truth.grid, self.num_classes
        scratch = truth.labels.new_zeros(grid.size, dtype=torch.uint8)
        # Noise gets a row of its own, which is then dropped.
        counts = truth.labels.new_zeros(len(_BANDS), classes + 1, classes)
        cells = counts.view(-1)

        def locate(voxels: Tensor) -> tuple[Tensor, Tensor]:
            """Each one's offset in the grid, and its band's in `cells`."""
            columns = voxels[:, 1].add(voxels[:, 0], alpha=grid.shape[1])
            bands = _column_bands(grid, voxels.device).index_select(0, columns)
            return voxels[:, 2].add(columns, alpha=grid.shape[2]), bands.mul_(counts[0].numel())

        (at_truth, truth_cells), (at_guess, guess_cells) = map(
            locate, (truth.voxels, prediction.voxels)
        )
        scratch.scatter_(0, at_guess, prediction.labels.byte())
        truth_cells.add_(truth.labels.int().clamp_(max=classes), alpha=classes)
        cells += tally(truth_cells.add_(scratch.index_select(0, at_truth)), len(cells))
        scratch.scatter_(0, at_truth, FREE)  # which leaves the predictions that truly are free
        cells += tally(guess_cells.add_(scratch.index_select(0, at_guess)), len(cells))
        counts[:, FREE, FREE] = 0
        self.banded += counts[:, :classes]
        self.confmat += counts[:, :classes].sum(0)
        self.confmat[FREE, FREE] += grid.size - counts.sum()

    def scores(self) -> Scores:
        """The scores of all ranks together. Every rank must call this."""
        space = self.label_space
        with self.sync_context():
            whole, banded, frames = self.confmat.cpu(), self.banded.cpu(), int(self.frames)
        figures = _figures(whole, space)
        return Scores(
            {key: figures[key] for key in ("miou", *space.also_reported)},
            dict(zip(space.names[1:], map(_plain, _class_iou(whole, space)), strict=True)),
            frames,
            {
                name: {key: _figures(band, space)[key] for key in ("iou", "miou")}
                for name, band in zip(_BANDS, banded, strict=True)
                if space.grid is not None
            },
        )


@cache
def _column_bands(grid: Grid, device: torch.device) -> Tensor:
    """(X * Y,) the range band of each column's centre."""
    lowest = grid.unflatten(torch.arange(0, grid.size, grid.shape[2], device=device))
    return (planar_range(grid.centres(lowest)) / _BAND).int().clamp(max=len(_BANDS) - 1)


def _class_iou(confusion: Tensor, label_space: LabelSpace) -> Tensor:
    hits = confusion.diag().double()
    iou = (hits / (confusion.sum(0) + confusion.sum(1) - hits))[1:]
    return iou.nan_to_num(0) if label_space.absent_scores_zero else iou


def _figures(confusion: Tensor, label_space: LabelSpace) -> dict[str, float | None]:
    iou, confusion = _class_iou(confusion, label_space), confusion.double()
    actual, predicted, both = confusion.sum(1)[1:], confusion.sum(0)[1:], confusion[1:, 1:].sum()
    figures = {
        "miou": iou.nanmean(),
        "accuracy": confusion.diag()[1:].sum() / predicted.sum(),
        "fwiou": (actual * iou).nansum() / actual.sum(),
        "iou": both / (actual.sum() + predicted.sum() - both),
        "precision": both / predicted.sum(),
        "recall": both / actual.sum(),
    }
    return {name: _plain(value) for name, value in figures.items()}


def _plain(value: Tensor) -> float | None:
    return None if value.isnan() else float(value)


@dataclass(frozen=True)
class Report:
    """Scores, with what a reader must know before comparing them."""

    scores: Scores
    benchmark: str
    split: str
    expected_frames: int
    synthetic: bool
    densified: bool = False  # the labels are `ringvox densify`'s
    tta: int | None = None  # views averaged; None where that is unknown or does not apply
    inputs: str | None = None  # the same, for what the model was given

    def as_dict(self) -> dict[str, Any]:
        facts = asdict(self)
        scores = facts.pop("scores")
        facts = {name: value for name, value in facts.items() if value is not None}
        if not scores["by_range"]:
            del scores["by_range"]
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
        if self.inputs is not None:
            notes.append(f"Input: {self.inputs}.")
        if self.synthetic:
            notes.append("SYNTHETIC: scored on the generated sample, not on real data.")
        if self.densified:
            notes.append("NOT THE BENCHMARK'S LABELS: these were made by `ringvox densify`.")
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
            table.add_row(_TITLES.get(key, key), percent(value), style="bold")
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(table)
        if bands := self.scores.by_range:
            table = Table("range", *(Column(name, justify="right") for name in bands))
            for key in ("iou", "miou"):
                table.add_row(_TITLES[key], *(percent(band[key]) for band in bands.values()))
            console.print(table)
        console.print("\n".join(self.notes()), soft_wrap=True)
