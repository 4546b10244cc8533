"""RayIoU, which scores the surfaces that a LiDAR would see, so that thick ones gain nothing."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ringvox.devices import tally, uncompiled
from ringvox.metrics.rays import cast
from ringvox.structures import FREE, NOISE, LabelSpace, Occupancy, RayTruth

THRESHOLDS = (1, 2, 4)  # metres of error in depth


class RayIoU(Metric):
    """Rays are counted over all frames. Those that are free or noise in the truth are dropped."""

    higher_is_better, is_differentiable, full_state_update = True, False, False
    counts: Tensor

    def __init__(self, label_space: LabelSpace, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("counts", no_rays(label_space), dist_reduce_fx="sum")

    def update(self, preds: Occupancy, target: Occupancy, origins: Tensor) -> None:
        """Add one frame, with a `target` that has no visibility mask, and its (K, 3) origins."""
        add_rays(self.counts, preds, RayTruth(target, origins))

    def compute(self) -> dict[str, Tensor]:
        """`rayiou_1m` and so on are means over the classes present, and `rayiou` is their mean."""
        return ray_figures(self.counts)


def no_rays(label_space: LabelSpace) -> Tensor:
    """Counts by class: of rays in the truth, in the prediction, and right at each threshold."""
    return torch.zeros(2 + len(THRESHOLDS), len(label_space.names), dtype=torch.long)


@uncompiled
def add_rays(counts: Tensor, prediction: Occupancy, truth: RayTruth) -> None:
    guess, guessed_depth = cast(prediction, truth.origins)
    actual, depth = cast(truth.occupancy, truth.origins)
    scored = (actual != FREE) & (actual != NOISE)
    right, error = scored & (guess == actual), (guessed_depth - depth).abs()
    rows = actual[scored], guess[scored], *(actual[right & (error < each)] for each in THRESHOLDS)
    tallies = torch.stack([tally(classes, NOISE + 1) for classes in rows])
    counts += tallies[:, : counts.shape[1]].to(counts.device)


def ray_figures(counts: Tensor) -> dict[str, Tensor]:
    counts = counts[:, 1:].cpu().double()
    means = (counts[2:] / (counts[0] + counts[1] - counts[2:])).nanmean(1)
    each = {f"rayiou_{metres}m": mean for metres, mean in zip(THRESHOLDS, means, strict=True)}
    return {"rayiou": means.mean(), **each}
