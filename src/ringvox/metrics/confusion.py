"""One confusion matrix over a split, reduced by the benchmark's own rule."""

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from ringvox.devices import uncompiled
from ringvox.metrics.ray_iou import add_rays, no_rays, ray_figures
from ringvox.metrics.report import Scores
from ringvox.metrics.voxel_counts import BANDS, count_listed
from ringvox.structures import FREE, Labels, LabelSpace, Occupancy


class BenchmarkConfusion(MulticlassConfusionMatrix):
    """Rows are the truth and columns the prediction; noise is in neither.

    A truth that has its `rays` is also scored by RayIoU.
    """

    frames: Tensor
    rays: Tensor
    banded: Tensor  # the same for each range band, without the voxels that are free in both

    def __init__(self, label_space: LabelSpace) -> None:
        super().__init__(len(label_space.names), validate_args=False)
        self.label_space = label_space
        self.add_state("frames", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("banded", self.confmat.repeat(len(BANDS), 1, 1), dist_reduce_fx="sum")
        self.add_state("rays", no_rays(label_space), dist_reduce_fx="sum")

    @uncompiled
    def update(self, preds: Labels, target: Labels) -> None:
        """Add one frame."""
        if isinstance(preds, Occupancy) and isinstance(target, Occupancy):
            self._add_voxels(preds, target)
            if target.rays is not None:
                add_rays(self.rays, preds, target.rays)
        else:
            assert isinstance(preds, Tensor) and isinstance(target, Tensor)
            super().update(preds[target > 0], target[target > 0])
        self.frames += 1

    def _add_voxels(self, prediction: Occupancy, truth: Occupancy) -> None:
        counts, classes = count_listed(prediction, truth, self.num_classes), self.num_classes
        counts[:, FREE, FREE] = 0
        self.banded += counts[:, :classes]
        self.confmat += counts[:, :classes].sum(0)
        self.confmat[FREE, FREE] += truth.grid.size - counts.sum()

    def scores(self) -> Scores:
        """The scores of all ranks together. Every rank must call this."""
        space = self.label_space
        with self.sync_context():
            whole, banded, frames = self.confmat.cpu(), self.banded.cpu(), int(self.frames)
            rays = ray_figures(self.rays) if self.rays.cpu().any() else {}
        figures = _figures(whole, space)
        return Scores(
            {key: figures[key] for key in ("miou", *space.also_reported)}
            | {key: _plain(value) for key, value in rays.items()},
            dict(zip(space.names[1:], map(_plain, _class_iou(whole, space)), strict=True)),
            frames,
            {
                name: {key: _figures(band, space)[key] for key in ("iou", "miou")}
                for name, band in zip(BANDS, banded, strict=True)
                if space.grid is not None
            },
            [name for name, row in zip(space.names[1:], whole[1:], strict=True) if not row.any()],
        )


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
