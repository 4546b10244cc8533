from dataclasses import replace

import numpy as np
import pytest
import torch

from ringvox.datasets.nuscenes.classes import OCC3D
from ringvox.datasets.nuscenes.occupancy import choose_ray_origins
from ringvox.metrics import BenchmarkConfusion, RayIoU
from ringvox.metrics.ray_iou import cast, directions
from ringvox.structures import NOISE, Grid, Occupancy, RayTruth

GRID = Grid((24, 20, 6), (-9.6, -8.0, -1.0), 0.8)
ORIGINS = torch.tensor([[0.93, 0.07, 1.84], [-5.1, 3.3, 4.9]])  # the second is above the grid


def random_occupancy(classes):
    labels = torch.tensor(classes)[torch.randint(len(classes), GRID.shape)]
    return Occupancy.from_dense(GRID, labels * (torch.rand(GRID.shape) < 0.05))


def nearest_boxes(occupancy):
    """Cast the rays by testing each against every voxel's box. Returns classes and depths."""
    low = (occupancy.voxels.numpy() * 0.8 + GRID.origin)[None]
    classes, depths = [], []
    for origin in ORIGINS.double().numpy():
        with np.errstate(divide="ignore"):
            near, far = ((face - origin) / directions()[:, None] for face in (low, low + 0.8))
        enter, leave = np.minimum(near, far).max(2), np.maximum(near, far).min(2)
        leave = np.where((enter < leave) & (leave > 0), leave, np.inf)
        classes.append(occupancy.labels.numpy()[leave.argmin(1)] * np.isfinite(leave.min(1)))
        depths.append(np.nan_to_num(leave.min(1), posinf=0))
    return np.concatenate(classes), np.concatenate(depths)


def test_ray_directions_follow_the_benchmark_s_formula():
    pitches = np.arcsin(directions()[::360, 2])
    assert len(directions()) == 39 * 360 and pitches[-2] < 0.21 < pitches[-1]
    np.testing.assert_allclose(-1 / np.tan(pitches[:10]), np.arange(1, 11))
    np.testing.assert_allclose(np.diff(pitches[8:]), pitches[9] - pitches[8])


def test_eight_origins_are_taken_at_even_steps_from_inside_the_grid():
    along = torch.arange(-45.0, 46, 3)
    positions = torch.column_stack([along, along * 0, along * 0 + 1.8])
    chosen = choose_ray_origins(positions, OCC3D.grid)
    assert chosen[:, 0].tolist() == [-36, -27, -15, -6, 6, 15, 27, 36]
    assert choose_ray_origins(positions[:6], OCC3D.grid)[:, 0].tolist() == [-36, -33, -30]


def test_a_ray_through_a_corner_steps_in_z_and_then_in_y():
    corner = torch.tensor([[0.0, 0.0, 0.6]], dtype=torch.float64)  # of the voxel (12, 10, 2)
    grid = replace(GRID, origin=(-12.0, -10.0, -1.4), voxel_size=1.0)
    voxels = torch.tensor([[11, 10, 2], [12, 9, 2], [12, 10, 1]])
    for count in (3, 2):
        occupancy = Occupancy(grid, voxels[:count], torch.tensor([1, 2, 3])[:count])
        if count == 2:
            occupancy = replace(occupancy, voxels=voxels[:2] - torch.tensor([0, 0, 1]))
        assert cast(occupancy, corner)[0][200] == count  # down, and back in x and y


def test_ray_iou_equals_a_search_of_every_box_pooled_over_frames():
    frames = [
        (random_occupancy([1, 2, 5]), random_occupancy(own)) for own in ([1, 2, NOISE], [1, 17])
    ]
    metric, confusion, rows = RayIoU(OCC3D), BenchmarkConfusion(replace(OCC3D, grid=GRID)), []
    for guess, truth in frames:
        metric.update(guess, truth, ORIGINS)
        confusion(guess, replace(truth, rays=RayTruth(truth, ORIGINS)))
        rows.append(np.stack([*nearest_boxes(guess), *nearest_boxes(truth)]))
        np.testing.assert_allclose(np.stack(cast(guess, ORIGINS)), rows[-1][:2], atol=1e-9)
    rows = np.concatenate(rows, 1)
    guess, guessed_depth, truth, depth = rows[:, ~np.isin(rows[2], [0, NOISE])]
    expected = {}
    for metres in (1, 2, 4):
        right = (guess == truth) & (abs(guessed_depth - depth) < metres)
        hits = np.array([(right & (truth == n)).sum() for n in (1, 2, 5, 17)])
        both = np.array([(truth == n).sum() + (guess == n).sum() for n in (1, 2, 5, 17)])
        expected[f"rayiou_{metres}m"] = (hits / (both - hits)).mean()
    expected["rayiou"] = np.mean(list(expected.values()))
    assert 0 < expected["rayiou_1m"] < expected["rayiou_4m"]
    assert {key: float(value) for key, value in metric.compute().items()} == pytest.approx(expected)
    assert {key: confusion.scores().summary[key] for key in expected} == pytest.approx(expected)
    confusion.reset()
    assert "rayiou" not in confusion.scores().summary
