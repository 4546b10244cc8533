"""Frames with both kinds of label, and segmentation's sweeps."""

import numpy as np
import pytest
import torch

from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.errors import DataError
from ringvox.structures import FREE, NOISE, Batch
from ringvox.training import NuScenesData, Occ3DData, OpenOccupancyData, SemanticKittiData
from ringvox.training.loading import FrameDataset
from ringvox.transforms import Augmentation


def test_kitti_s_sweeps_are_the_earlier_scans_moved_by_their_poses(kitti_copy):
    sequence = kitti_copy / "sequences/08"
    camera = np.vstack([np.loadtxt(sequence / "calib.txt", usecols=range(1, 13))[-1], np.zeros(12)])
    rows = np.vstack([camera[0], np.loadtxt(sequence / "poses.txt")]).reshape(-1, 3, 4)
    from_lidar, *poses = (np.vstack([each, [0, 0, 0, 1]]) for each in rows)
    plain = SemanticKittiReader(kitti_copy)
    key = plain.frame("08/000002").scan
    for numbers in ([1, 0], [0]):
        scan = (
            SemanticKittiData(str(kitti_copy), sweeps=5).reader("validate").frame("08/000002").scan
        )
        assert scan.lag.unique().tolist() == pytest.approx([0, *(0.7 * (2 - n) for n in numbers)])
        for number, lag in zip(numbers, scan.lag.unique()[1:], strict=True):
            pose = np.linalg.inv(poses[2] @ from_lidar) @ poses[number] @ from_lidar
            xyz, sweep = plain.scan(f"08/{number:06d}").xyz.numpy(), scan.select(scan.lag == lag)
            np.testing.assert_allclose(sweep.xyz, xyz @ pose[:3, :3].T + pose[:3, 3], atol=1e-4)
            assert not sweep.labels.any()
            assert not torch.isin(sweep.ring, scan.ring[scan.lag != lag]).any()
        assert torch.equal(scan.key_frame().xyz, key.xyz)
        assert torch.equal(scan.key_frame().labels, key.labels)
        (sequence / "velodyne/000001.bin").unlink(missing_ok=True)  # a gap is skipped


@pytest.mark.parametrize("name", ["times.txt", "poses.txt"])
def test_only_sweeps_need_times_and_poses(kitti_copy, name):
    (kitti_copy / "sequences/08" / name).unlink()
    SemanticKittiData(str(kitti_copy)).check("validate")
    with pytest.raises(DataError, match=f"{name} is missing.*data_odometry_calib"):
        SemanticKittiData(str(kitti_copy), sweeps=1).check("validate")


@pytest.mark.parametrize(("kind", "task"), [(NuScenesData, "seg"), (OpenOccupancyData, "joint")])
def test_min_distance_spares_the_points_that_are_to_be_labelled(nuscenes_root, kind, task):
    reader = kind(str(nuscenes_root), task=task, sweeps=2, min_distance=6).reader("validate")
    scan = reader[-1].scan
    key = NuScenesReader(nuscenes_root)[-1].scan
    assert len(key.beyond(6)) < len(key) < len(scan)
    assert torch.equal(scan.key_frame().labels, key.labels)
    assert (scan.xyz - scan.origin)[scan.lag > 0].norm(dim=1).min() >= 6


def test_a_frame_may_lack_either_kind_of_label_but_not_both(kitti_copy):
    def training():
        return SemanticKittiData(str(kitti_copy), task="joint").reader("fit")

    (kitti_copy / "sequences/01/labels/000000.label").unlink()
    reader = training()
    kinds = [set(reader.frame(each).labels) for each in ("00/000000", "00/000001", "01/000000")]
    assert kinds == [{"seg", "occ"}, {"seg"}, {"occ"}]
    assert "30 frames: 29 with point labels, and 10 with voxels" in reader.count_labels()
    assert reader.spread(9).frame_ids == [f"{n:02d}/000000" for n in (0, 2, 3, 4, 5, 6, 7, 9, 10)]
    frames = FrameDataset(reader, True, Augmentation(sector_mix=1, scene_mix=1))
    batch = Batch.collate([frames[index, index] for index in range(6)])
    assert [each is not None for each in batch.occupancy] == [True, False, False] * 2

    frozen = SemanticKittiData(str(kitti_copy), task="joint", augment=Augmentation(points_only=0.9))
    frozen.needs_voxels = True
    assert [all(batch.occupancy) for batch in frozen.train_dataloader()] == [True] * 5

    (kitti_copy / "sequences/01/labels/000001.label").unlink()
    with pytest.raises(DataError, match=r"01/labels/000001\.label"):
        training().check_files("01/000001", labelled=True)
    for path in kitti_copy.glob("sequences/*/voxels/*.label"):
        path.unlink()
    with pytest.raises(DataError, match="voxel download"):
        training().count_labels()


@pytest.mark.parametrize("kind", [SemanticKittiData, OpenOccupancyData, Occ3DData])
def test_augmentation_moves_points_and_both_labels_together(kind, kitti_root, nuscenes_root):
    def agreement(frame):
        grid, scan = frame.occupancy.grid, frame.scan
        voxels = grid.locate(scan.xyz)
        rows = grid.contains(voxels) & (scan.labels > 0)
        found = frame.occupancy.dense()[voxels[rows].unbind(1)]
        assert (found != FREE).float().mean() > 0.95
        return (found == scan.labels[rows])[found != NOISE].float().mean()

    root = kitti_root if kind is SemanticKittiData else nuscenes_root
    reader = kind(str(root), task="joint", sweeps=1).reader("fit")
    augment = Augmentation(yaw=40, slide=3, shift=0.5, sector_mix=0.5, crop_to_grid=True)
    assert agreement(reader[0]) > 0.9
    for seed in range(4):
        frame = FrameDataset(reader, True, augment)[0, seed]
        assert agreement(frame) > 0.9
        grid = frame.occupancy.grid
        assert grid.contains(grid.locate(frame.scan.xyz) * torch.tensor([1, 1, 0])).all()


def test_points_alone_are_rotated_about_the_lidar_and_not_the_vehicle(nuscenes_root):
    reader = Occ3DData(str(nuscenes_root), task="joint", sweeps=0).reader("fit")
    frames = FrameDataset(reader, True, Augmentation(points_only=0.99, laser_mix=0, polar_mix=0))
    plain, frame = reader[0].scan, frames[0, 0]
    assert frame.occupancy is None and (frame.scan.xyz - plain.xyz).norm(dim=1).median() > 1
    torch.testing.assert_close(frame.scan.origin, plain.origin, rtol=0, atol=0.05)
