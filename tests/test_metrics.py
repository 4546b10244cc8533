"""The benchmarks' scores, against independent counts."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import SMALL_GRID, SMALL_OCCUPANCY

from ringvox.datasets.nuscenes.classes import NUSCENES
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.metrics import BenchmarkConfusion, Report
from ringvox.structures import NOISE, Grid, Occupancy


def score(label_space, *frames):
    """Score frames, each a pair of a prediction and a truth."""
    first = frames[0][0]
    confusion = BenchmarkConfusion(label_space).to(getattr(first, "labels", first).device)
    for prediction, truth in frames:
        confusion.update(prediction, truth)
    return confusion.scores()


POINTS = torch.tensor([1, 1, 2, 2, 2, 3, 3]), torch.tensor([1, 1, 1, 2, 2, 0, 0])


def test_semantickitti_counts_an_absent_class_as_zero():
    scores = score(SEMANTICKITTI, POINTS)
    assert scores.summary == pytest.approx({"miou": (2 / 3 + 2 / 3) / 19, "accuracy": 4 / 5})
    assert scores.per_class["motorcycle"] == 0


def test_nuscenes_leaves_out_a_class_that_is_only_predicted_on_noise():
    scores = score(NUSCENES, POINTS)
    assert scores.summary == pytest.approx({"miou": 2 / 3, "fwiou": 2 / 3})
    assert scores.per_class["bus"] is None


def test_predicting_class_0_lowers_the_iou_but_not_the_accuracy():
    scores = score(SEMANTICKITTI, (torch.tensor([1, 0]), torch.tensor([1, 1])))
    assert (scores.per_class["car"], scores.summary["accuracy"]) == (0.5, 1.0)


def test_iou_pools_the_counts_of_all_frames():
    ones = torch.ones(9).long()
    scores = score(NUSCENES, (ones, ones), (torch.tensor([2]), torch.tensor([1])))
    assert (scores.per_class["barrier"], scores.frames) == (0.9, 2)


def test_occupancy_scores_equal_those_counted_on_dense_arrays():
    rng = np.random.default_rng(0)
    prediction = rng.choice([0, 1, 2, 3], SMALL_GRID.shape, p=[0.7, 0.1, 0.1, 0.1])
    truth = rng.choice([0, 1, 2, 5, NOISE], SMALL_GRID.shape, p=[0.6, 0.1, 0.1, 0.1, 0.1])
    sparse = [
        Occupancy(SMALL_GRID, grid.nonzero(), grid[grid > 0])
        for grid in map(torch.from_numpy, (prediction, truth))
    ]
    prediction, truth = prediction[truth != NOISE], truth[truth != NOISE]

    def iou(a, b):
        return (a & b).sum() / (a | b).sum()

    miou = np.mean([iou(prediction == label, truth == label) for label in (1, 2, 3, 5)])
    expected = {"miou": miou, "iou": iou(prediction > 0, truth > 0)}
    assert score(SMALL_OCCUPANCY, sparse).summary == pytest.approx(expected)


def test_each_range_band_is_scored_on_its_own_voxels(device):
    grid = Grid((64, 64, 2), (-51.2, -51.2, 0), 1.6)
    prediction, truth = torch.randint(3, (2, *grid.shape))
    truth[torch.rand(grid.shape) < 0.1] = NOISE
    sparse = [Occupancy.from_dense(grid, labels.to(device)) for labels in (prediction, truth)]
    bands = score(SMALL_OCCUPANCY, sparse).by_range
    distance = ((torch.ones(grid.shape).nonzero()[:, :2] - 31.5) * 1.6).norm(dim=1).view(grid.shape)
    for name, near, far in [("0-10m", 0, 10), ("30-40m", 30, 40), ("50m+", 50, 99)]:
        a, b = (
            x[(distance >= near) & (distance < far) & (truth != NOISE)] for x in (prediction, truth)
        )
        ious = [
            float((p & t).sum() / (p | t).sum())
            for p, t in [(a > 0, b > 0), (a == 1, b == 1), (a == 2, b == 2)]
        ]
        assert bands[name] == pytest.approx({"iou": ious[0], "miou": np.mean(ious[1:])})


def test_the_printed_report_states_its_caveats(capsys):
    Report(score(NUSCENES, POINTS), "nuscenes", "[red]val", 6019, synthetic=True, tta=4).print()
    printed = capsys.readouterr().out
    for words in ("66.7", "1 of 6,019 frames", "SYNTHETIC", "4 views", "[red]val"):
        assert words in printed


def test_an_occupancy_from_dense_labels_is_copied_and_pickled_like_a_listed_one():
    grid, labels = Grid((2, 2, 2), (0, 0, 0), 1), torch.tensor([0, 3, 0, 0, NOISE, 0, 0, 0])
    occupancy = pickle.loads(pickle.dumps(Occupancy.from_dense(grid, labels).to("cpu")))
    occupancy.dense().zero_()
    assert occupancy.voxels.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert occupancy.labels.tolist() == [3, NOISE]
    changed = replace(occupancy, labels=torch.tensor([1, 2])).to("cpu")
    assert changed.dense().flatten().tolist() == [0, 1, 0, 0, 2, 0, 0, 0]
