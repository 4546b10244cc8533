"""RayIoU, which scores the surfaces that a LiDAR would see, so that thick ones gain nothing."""

import torch
from torch import Tensor
from torchmetrics import Metric

from ringvox.devices import uncompiled
from ringvox.metrics.rays import cast
from ringvox.structures import FREE, NOISE, LabelSpace, Occupancy

THRESHOLDS = (1, 2, 4)  # metres of error in depth


class RayIoU(Metric):
    """Rays are counted over all frames. Those that are free or noise in the truth are dropped."""

    higher_is_better, is_differentiable, full_state_update = True, False, False
    counts: Tensor  # by class: rays in the truth, in the prediction, and right at each threshold

    def __init__(self, label_space: LabelSpace) -> None:
        super().__init__()
        shape = 2 + len(THRESHOLDS), len(label_space.names)
        self.add_state("counts", torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    @uncompiled
    def update(self, preds: Occupancy, target: Occupancy, origins: Tensor) -> None:
        """Add one frame, with a `target` that has no visibility mask, and its (K, 3) origins."""
        (guess, guessed_depth), (actual, depth) = cast(preds, origins), cast(target, origins)
        scored = (actual != FREE) & (actual != NOISE)
        right, error = scored & (guess == actual), (guessed_depth - depth).abs()
        rows = (
            actual[scored],
            guess[scored],
            *(actual[right & (error < each)] for each in THRESHOLDS),
        )
        counts = [classes.bincount(minlength=self.counts.shape[1]) for classes in rows]
        self.counts += torch.stack(counts).to(self.device)

    def compute(self) -> dict[str, Tensor]:
        """`rayiou_1m` and so on are means over the classes present, and `rayiou` is their mean."""
        return ray_figures(self.counts)


def ray_figures(counts: Tensor) -> dict[str, Tensor]:
    counts = counts[:, 1:].cpu().double()
    means = (counts[2:] / (counts[0] + counts[1] - counts[2:])).nanmean(1)
    each = {f"rayiou_{metres}m": mean for metres, mean in zip(THRESHOLDS, means, strict=True)}
    return {"rayiou": means.mean(), **each}
