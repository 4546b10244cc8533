from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import SMALL_GRID, occupancy_frame, random_scan
from scipy.ndimage import affine_transform
from scipy.spatial.transform import Rotation

from ringvox.datasets import SemanticKittiReader
from ringvox.structures import NOISE, Grid, Occupancy
from ringvox.transforms.augmentation import Augmentation, laser_mix, move, polar_mix, sector_mix


@pytest.fixture(scope="module")
def reader(kitti_root):
    return SemanticKittiReader(kitti_root, "train")


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_points_stay_in_voxels_of_their_own_label(quarters, flip):
    frame = occupancy_frame(500)
    turned = move(frame, 90 * quarters, flip)
    labels = turned.occupancy.dense()[SMALL_GRID.locate(turned.scan.xyz).unbind(1)]
    assert torch.equal(labels.long(), frame.scan.labels)
    assert torch.equal(turned.scan.xyz, frame.scan.xyz) == (quarters == 0 and not flip)


@pytest.mark.parametrize("layers", [-5, 0, 4, 40])
def test_lifted_points_stay_in_their_voxels_and_none_pile_up_on_the_border(layers):
    frame = occupancy_frame(500)
    lifted = move(frame, step=(0, 0, layers))
    torch.testing.assert_close(lifted.scan.xyz[:, 2], frame.scan.xyz[:, 2] + 0.2 * layers)
    voxels = SMALL_GRID.locate(lifted.scan.xyz)
    inside = SMALL_GRID.contains(voxels)
    expected = Occupancy.by_majority(SMALL_GRID, voxels[inside], lifted.scan.labels[inside])
    expected = expected.dense()
    expected[:, :, slice(layers) if layers >= 0 else slice(layers, None)] = NOISE
    assert torch.equal(lifted.occupancy.dense(), expected)


@pytest.mark.parametrize(
    ("degrees", "flip", "step"),
    [(0, False, (9, -4, 0)), (33, False, (0, 0, 0)), (-110, True, (5, 3, -2))],
)
def test_moved_labels_equal_scipy_s_resampling(degrees, flip, step):
    labels = torch.randint(6, SMALL_GRID.shape, dtype=torch.uint8)
    frame = occupancy_frame(0).with_labels(Occupancy.from_dense(SMALL_GRID, labels))
    rotation = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    back, middle = np.linalg.inv(rotation * [1, -1 if flip else 1, 1]), np.array([31.5, 31.5, 0])
    expected = affine_transform(
        labels, back, middle - back @ (middle + step), order=0, mode="grid-constant", cval=NOISE
    )
    assert (move(frame, degrees, flip, step).occupancy.dense().numpy() != expected).mean() < 1e-3


def test_points_from_beyond_the_grid_never_come_into_it():
    frame = replace(occupancy_frame(10), scan=random_scan(2000, spread=9))
    moved = move(frame, 40, step=(8, 0, 0)).scan
    came_from = frame.scan.xyz[
        moved.source_index[SMALL_GRID.contains(SMALL_GRID.locate(moved.xyz))]
    ]
    assert len(came_from) > 500 and came_from[:, :2].abs().max() < 6.4


def test_sector_mix_takes_half_of_each_frame_s_points_with_their_voxels():
    frame, other = occupancy_frame(900), occupancy_frame(900)
    mixed = sector_mix(frame, other, np.pi / 2)
    assert torch.equal(mixed.occupancy.dense()[:32], other.occupancy.dense()[:32])
    assert torch.equal(mixed.occupancy.dense()[32:], frame.occupancy.dense()[32:])
    expected = Occupancy.from_points(SMALL_GRID, mixed.scan.xyz, mixed.scan.labels)
    assert torch.equal(mixed.occupancy.dense(), expected.dense())


def test_laser_mix_alternates_bands_and_keeps_rings_apart(reader):
    first, second = (reader.frame(frame_id).scan for frame_id in reader.frame_ids[:2])
    first, second = (replace(s, labels=s.labels * 0 + n) for n, s in enumerate([first, second]))
    mixed = laser_mix(first, second, (-25, 3), bands=4)
    degrees = torch.rad2deg(torch.asin(mixed.xyz[:, 2] / mixed.xyz.norm(dim=1)))
    for band, low in enumerate([-25, -18, -11, -4]):
        assert mixed.labels[(degrees > low + 0.1) & (degrees < low + 6.9)].unique() == band % 2
    assert not torch.isin(mixed.ring[mixed.labels == 0], mixed.ring[mixed.labels == 1]).any()


def test_polar_mix_swaps_half_a_turn_and_pastes_rare_objects():
    scan, other = random_scan(4000), random_scan(4000)
    scan = replace(scan, labels=torch.full_like(scan.labels, 9))
    other = replace(other, labels=torch.where(other.source_index < 10, 6, 13))
    seen = set()
    for seed in range(12):
        mixed = polar_mix(scan, other, (6,), np.random.default_rng(seed))
        copies = (mixed.labels == 6) & (mixed.source_index == 0)
        assert 2 <= copies.sum() <= 4  # the swapped half may hold one more
        assert (
            len(mixed.ring[copies].unique()) == len(mixed.xyz[copies].unique(dim=0)) == copies.sum()
        )
        seen.add(round(float((mixed.labels == 13).sum()) / 4000, 1))
    assert seen == {0.0, 0.5}


def test_augmentation_keeps_each_point_with_its_label_and_repeats_for_a_seed(reader):
    frame = reader.frame(reader.frame_ids[0])
    augment = Augmentation(scale=0, sector=90)
    results = [
        augment.apply(frame, lambda: frame, reader.sensor, reader.label_space, rng).scan
        for rng in map(np.random.default_rng, (0, 0, 1))
    ]
    for scan in results:
        assert 0.15 < len(scan) / len(frame.scan) < 0.5
        assert torch.equal(scan.labels, frame.scan.labels[scan.source_index])
        torch.testing.assert_close(
            scan.xyz.norm(dim=1), frame.scan.xyz[scan.source_index].norm(dim=1)
        )
    assert torch.equal(results[0].xyz, results[1].xyz)
    assert not torch.equal(results[0].xyz, results[2].xyz)


@pytest.mark.parametrize(
    ("shape", "origin", "views"),
    [
        ((64, 64), (-6.4, -6.4), 8),
        ((64, 56), (-6.4, -5.6), 4),
        ((64, 64), (-5.2, -6.4), 2),
        ((64, 64), (-6.4, -5.2), 1),
    ],
)
def test_flips_and_quarter_turns_only_map_a_grid_onto_itself(shape, origin, views, reader):
    grid, frame = Grid((*shape, 16), (*origin, -1.6), 0.2), occupancy_frame(100)
    frame = frame.with_labels(Occupancy.from_points(grid, frame.scan.xyz, frame.scan.labels))
    seen = set()
    for rng in map(np.random.default_rng, range(40)):
        moved = Augmentation().apply(frame, None, reader.sensor, reader.label_space, rng)
        expected = Occupancy.from_points(grid, moved.scan.xyz, moved.scan.labels)
        assert torch.equal(moved.occupancy.dense(), expected.dense())
        seen.add(tuple(moved.scan.xyz[0].tolist()))
    assert len(seen) == views


def augmented(reader, **options):
    still = {"turn": False, "scale": 0, "laser_mix": 0, "polar_mix": 0}
    context = lambda: reader[4], reader.sensor, reader.label_space, np.random.default_rng(0)
    return Augmentation(**still | options).apply(reader[0], *context).scan


def test_polar_mix_pastes_cars(reader):
    pasted, plain = (augmented(reader, polar_mix=1, paste_cars=each) for each in (True, False))
    cars = int((reader[4].scan.labels == 1).sum())
    assert cars and len(pasted) - len(plain) in (2 * cars, 3 * cars)
    assert len(pasted) - len(plain) == (pasted.labels == 1).sum() - (plain.labels == 1).sum()


def test_scene_mix_is_two_whole_scenes_with_rings_and_rotations_of_their_own(reader):
    first, second, both = reader[0].scan, reader[4].scan, augmented(reader, scene_mix=1, turn=True)
    assert torch.equal(both.labels, torch.cat([first.labels, second.labels]))
    assert both.ring[: len(first)].max() < both.ring[len(first) :].min()
    before = torch.cdist(first.xyz[:9], second.xyz[:9])
    assert not torch.allclose(
        torch.cdist(both.xyz[:9], both.xyz[len(first) :][:9]), before, atol=0.1
    )
