"""Test-time augmentation."""

import torch
from helpers import random_scan

from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.models import SegmentationNetwork
from ringvox.structures import Batch, Frame
from ringvox.training import SegmentationTask


class RecordingNetwork(SegmentationNetwork):
    """Keeps its inputs. It votes strongly for class 1 at first, and then weakly for class 2."""

    def __init__(self, label_space):
        super().__init__(label_space)
        self.batches = []

    def forward(self, batch):
        logits = torch.full((len(batch.points), 19), -100.0)
        logits[:, :2] = torch.tensor([0.0, 1.0] if self.batches else [50.0, 0.0])
        self.batches.append(batch)
        return logits

    def losses(self, batch):
        raise NotImplementedError


def test_tta_averages_probabilities_over_rotations_and_flips_and_hides_the_labels():
    network = RecordingNetwork(SEMANTICKITTI)
    task = SegmentationTask(network, tta=8)
    scan = random_scan(1)
    scan.xyz[0] = torch.tensor([1.0, 2.0, 3.0])
    (labels,) = task.predict_step(Batch.collate([Frame("a", scan)]), 0)["seg"]
    assert labels.tolist() == [2]  # the mean of the logits would give 1

    views = {tuple(batch.points.xyz[0].round().tolist()) for batch in network.batches}
    assert views == {
        (x_sign * x, y_sign * y, 3)
        for x_sign in (1, -1)
        for y_sign in (1, -1)
        for x, y in ((1, 2), (2, 1))
    }
    assert all(batch.points.labels is None for batch in network.batches)
