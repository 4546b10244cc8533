"""The confusion matrix of a whole split, and the benchmark's scores that follow from it."""

from functools import cache

import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from ringvox.devices import on_host, tally, uncompiled
from ringvox.geometry import planar_range
from ringvox.jit import cached_jit
from ringvox.metrics.ray_iou import add_rays, no_rays, ray_figures
from ringvox.metrics.report import Scores
from ringvox.structures import FREE, Grid, Labels, LabelSpace, Occupancy

_BAND_WIDTH = 10  # metres: in 3D for points, as SemanticKITTI measures it, and level for voxels
_BANDS = ("0-10m", "10-20m", "20-30m", "30-40m", "40-50m", "50m+")


class BenchmarkConfusion(MulticlassConfusionMatrix):
    """A torchmetrics metric that scores point labels or occupancy by a benchmark's own rule.

    The matrix's rows are the truth and its columns the prediction. Ignored points and noise voxels
    are not counted. An occupancy whose truth has `rays` is also scored by RayIoU.
    """

    frames: Tensor
    rays: Tensor  # RayIoU's counts
    banded: Tensor  # a confusion matrix for each range band, without voxels that are free in both

    def __init__(self, label_space: LabelSpace) -> None:
        super().__init__(len(label_space.names), validate_args=False)
        self.label_space = label_space
        self.add_state("frames", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("banded", self.confmat.repeat(len(_BANDS), 1, 1), dist_reduce_fx="sum")
        self.add_state("rays", no_rays(label_space), dist_reduce_fx="sum")

    @uncompiled
    def update(self, preds: Labels, target: Labels, xyz: Tensor | None = None) -> None:
        """Add one frame: (N,) predicted and true classes, or a predicted and true occupancy.

        Points are also scored by range if their (N, 3) `xyz` from the sensor are given.
        """
        if isinstance(preds, Occupancy) and isinstance(target, Occupancy):
            self._add_voxels(preds, target)
            if target.rays is not None:
                add_rays(self.rays, preds, target.rays)
        else:
            assert isinstance(preds, Tensor) and isinstance(target, Tensor)
            self._add_points(preds, target, xyz)
        self.frames += 1

    def _add_points(self, prediction: Tensor, truth: Tensor, xyz: Tensor | None) -> None:
        classes = self.num_classes
        pairs = truth.long() * classes + prediction
        if xyz is not None:
            bands = xyz.square().sum(1).sqrt().nan_to_num() / _BAND_WIDTH
            pairs += bands.clamp(max=len(_BANDS) - 1).long() * classes**2
        counts = tally(pairs, self.banded.numel()).view_as(self.banded)
        counts[:, 0] = 0  # ignored points
        self.confmat += counts.sum(0)
        if xyz is not None:
            self.banded += counts

    def _add_voxels(self, prediction: Occupancy, truth: Occupancy) -> None:
        classes = self.num_classes
        counts = _count_voxels(prediction, truth, classes)
        counts[:, FREE, FREE] = 0
        self.banded += counts[:, :classes]
        self.confmat += counts[:, :classes].sum(0)
        self.confmat[FREE, FREE] += truth.grid.size - counts.sum()

    def scores(self) -> Scores:
        """Compute the scores over all ranks. In distributed runs, every rank must call this."""
        space = self.label_space
        with self.sync_context():
            whole = self.confmat.cpu()
            banded = self.banded.cpu()
            frames = int(self.frames)
            rays = ray_figures(self.rays) if self.rays.cpu().any() else {}
        figures = _summary(whole, space)
        summary = {key: figures[key] for key in ("miou", *space.also_reported)}
        summary |= {key: _float_or_none(value) for key, value in rays.items()}
        names = space.names[1:]
        per_class = dict(zip(names, map(_float_or_none, _class_iou(whole, space)), strict=True))
        by_range = {}
        if space.grid is not None or banded.any():
            keys = ("iou", "miou") if space.grid else ("miou", "accuracy")
            for band, confusion in zip(_BANDS, banded, strict=True):
                figures = _summary(confusion, space)
                by_range[band] = {key: figures[key] for key in keys}
                if space.grid is None and not confusion.any():
                    by_range[band] = dict.fromkeys(keys)
        absent = [name for name, row in zip(names, whole[1:], strict=True) if not row.any()]
        return Scores(summary, per_class, frames, by_range, absent)


def _class_iou(confusion: Tensor, label_space: LabelSpace) -> Tensor:
    """Return each real class's IoU. One in neither truth nor prediction gets 0 or NaN."""
    hits = confusion.diag().double()
    iou = (hits / (confusion.sum(0) + confusion.sum(1) - hits))[1:]
    return iou.nan_to_num(0) if label_space.absent_scores_zero else iou


def _summary(confusion: Tensor, label_space: LabelSpace) -> dict[str, float | None]:
    """Compute every summary score from a confusion matrix; None where one is undefined."""
    iou = _class_iou(confusion, label_space)
    confusion = confusion.double()
    actual, predicted = confusion.sum(1)[1:], confusion.sum(0)[1:]
    both = confusion[1:, 1:].sum()  # occupied in the truth and in the prediction, by any class
    figures = {
        "miou": iou.nanmean(),
        "accuracy": confusion.diag()[1:].sum() / predicted.sum(),
        "fwiou": (actual * iou).nansum() / actual.sum(),
        "iou": both / (actual.sum() + predicted.sum() - both),
        "precision": both / predicted.sum(),
        "recall": both / actual.sum(),
    }
    return {name: _float_or_none(value) for name, value in figures.items()}


def _float_or_none(value: Tensor) -> float | None:
    return None if value.isnan() else float(value)


def _count_voxels(prediction: Occupancy, truth: Occupancy, classes: int) -> Tensor:
    """Count one frame's voxels by range band, true class and predicted class.

    Returns (bands, classes + 1, classes), where the extra true class is noise. Only voxels that
    either side lists are visited, so the count of free against free is meaningless.
    """
    grid = truth.grid
    bands = _column_bands(grid, truth.labels.device)
    counts = truth.labels.new_zeros(len(_BANDS), classes + 1, classes)
    scratch = truth.labels.new_zeros(grid.shape, dtype=torch.uint8)
    if on_host(counts):
        arrays = prediction.voxels, prediction.labels, truth.voxels, truth.labels, bands, scratch
        _count_in_loop(*(array.contiguous().numpy() for array in arrays), counts.numpy())
        return counts
    at_truth, at_guess = grid.flatten(truth.voxels), grid.flatten(prediction.voxels)
    guessed = scratch.view(-1).scatter_(0, at_guess, prediction.labels.byte())[at_truth]
    spurious = scratch.view(-1).scatter_(0, at_truth, FREE)[at_guess]
    pairs = torch.cat([truth.labels.clamp(max=classes) * classes + guessed, spurious])
    band = bands.view(-1)[torch.cat([at_truth, at_guess]) // grid.shape[2]].long()
    return tally(pairs.add_(band, alpha=counts[0].numel()), counts.numel()).view_as(counts)


@cached_jit(nogil=True, boundscheck=True)
def _count_in_loop(
    guess_voxels: NDArray,
    guesses: NDArray,
    true_voxels: NDArray,
    truths: NDArray,
    bands: NDArray,
    scratch: NDArray,
    counts: NDArray,
) -> None:
    """Fill `counts` as `_count_voxels` does, on a CPU. `scratch` is (X, Y, Z) zeros."""
    for row in range(len(guesses)):
        x, y, z = guess_voxels[row, 0], guess_voxels[row, 1], guess_voxels[row, 2]
        scratch[x, y, z] = guesses[row]
    for row in range(len(truths)):
        x, y, z = true_voxels[row, 0], true_voxels[row, 1], true_voxels[row, 2]
        counts[bands[x, y], min(truths[row], counts.shape[2]), scratch[x, y, z]] += 1
        scratch[x, y, z] = FREE  # so only predictions on truly free voxels remain
    for row in range(len(guesses)):
        x, y, z = guess_voxels[row, 0], guess_voxels[row, 1], guess_voxels[row, 2]
        counts[bands[x, y], FREE, scratch[x, y, z]] += 1


@cache
def _column_bands(grid: Grid, device: torch.device) -> Tensor:
    """Return the (X, Y) index of the range band that each column of voxels lies in."""
    bands = (planar_range(grid.columns(device)) / _BAND_WIDTH).byte().clamp(max=len(_BANDS) - 1)
    return bands.view(grid.shape[:2])
