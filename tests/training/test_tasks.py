import torch
from helpers import random_scan

from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.models import SegmentationNetwork
from ringvox.structures import Batch, Frame
from ringvox.training import SegmentationTask


class Spy(SegmentationNetwork):
    """Votes strongly for class 1 in the first view, and a little for class 2 in the others."""

    def __init__(self, label_space):
        super().__init__(label_space)
        self.seen = []

    def forward(self, batch):
        self.seen.append(batch)
        logits = torch.full((len(batch.points), 19), -100.0)
        logits[:, :2] = torch.tensor([50.0, 0] if len(self.seen) == 1 else [0, 1.0])
        return logits

    def losses(self, batch):
        raise NotImplementedError


def test_tta_averages_probabilities_over_rotations_and_flips_without_labels():
    task, scan = SegmentationTask(Spy(SEMANTICKITTI), tta=8), random_scan(1)
    scan.xyz[0] = torch.tensor([1.0, 2, 3])
    (labels,) = task.predict_step(Batch.collate([Frame("a", scan)]), 0)["seg"]
    assert labels.tolist() == [2]  # the mean of the logits would say 1
    views = {tuple(batch.points.xyz[0].round().tolist()) for batch in task.network.seen}
    assert views == {
        (a * x, b * y, 3) for a in (1, -1) for b in (1, -1) for x, y in ((1, 2), (2, 1))
    }
    assert all(batch.points.labels is None for batch in task.network.seen)
