"""`ringvox densify` on a user's drive, and fine-tuning an occupancy model on its labels."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("kiss_icp")
import torch
from drive_files import generated, moved, pose_of, save_drive, save_folder, save_kitti

from ringvox.checkpoint.file import read_checkpoint
from ringvox.datasets import OpenOccupancyReader
from ringvox.datasets.label_spaces import own_classes
from ringvox.datasets.own.densified import DensifiedReader, read_scan
from ringvox.datasets.superimposing import Source, superimpose
from ringvox.drives.densify import movable_classes
from ringvox.structures import NOISE, Grid, Occupancy
from ringvox.training.run import tracking


def save_labelled(drive, ids=None):
    save_folder("in/velodyne", drive.scans)
    save_kitti("in/poses.txt", drive.poses)
    Path("in/labels").mkdir()
    for number, each in enumerate(ids or drive.ids):
        each.astype("<u4").tofile(f"in/labels/{number:06d}.label")


def test_the_labels_are_the_scans_superimposed_in_the_model_s_frame(ringvox):
    drive = generated(count=5, period=0.15, height=2.5)
    ids = [np.full(len(scan), 50 if number < 4 else 70) for number, scan in enumerate(drive.scans)]
    save_labelled(drive.remounted(pose_of(yaw=90)), ids)
    ringvox(
        "densify",
        "in",
        "--out=dense",
        "--height=2.5",
        "--classes=semantickitti",
        "--benchmark=semantickitti-completion",
    )
    train, val = DensifiedReader("dense", "train", sweeps=2), DensifiedReader("dense", "val")
    assert (train.frame_ids[-1], val.frame_ids, train.model_labelled) == (
        "000003",
        ["000004"],
        False,
    )
    to_model = pose_of(z=2.5 - 1.73) @ np.linalg.inv(drive.poses[2])
    parts = [
        moved(to_model @ pose, scan[(np.abs(scan[:, :2]) > [2.7, 1.7]).any(1)])[:, :3]
        for pose, scan in zip(drive.poses[:4], drive.scans, strict=False)
    ]
    xyz, frame = torch.from_numpy(np.concatenate(parts)).float(), train.frame("000002")
    expected = Occupancy.from_points(frame.occupancy.grid, xyz, torch.full((len(xyz),), 13)).dense()
    found = frame.occupancy.dense()
    assert (found == NOISE).float().mean() > 0.3 and (found == 0).sum() > 10 * (found == 13).sum()
    assert ((found == 13) != (expected == 13)).sum() < 0.002 * (expected == 13).sum()
    assert not (found == 15).any() and (val.truth("000004").labels == 15).any()  # nothing leaks
    np.testing.assert_allclose(
        frame.scan.xyz[frame.scan.lag > 0.15],
        moved(to_model @ drive.poses[0], drive.scans[0])[:, :3],
        atol=1e-4,
    )


def test_a_parked_car_is_completed_and_a_moving_one_leaves_no_trail():
    def face(x, low, high):
        y, z = np.meshgrid(np.arange(low, high, 0.05), np.arange(-0.95, 1, 0.05))
        return np.column_stack([np.full(y.size, x), y.ravel(), z.ravel()])

    sources = []
    for number in range(5):
        cars = np.vstack(
            [face(8.1, -4.97, -4 + 0.2 * min(number, 1)), face(8.1, number + 0.03, number + 0.6)]
        )
        wall = face(16.1, -12, 12)
        y = wall[:, 1] * 8.1 / 16.1
        wall = wall[np.abs(y[:, None] - np.unique(cars[:, 1])).min(1) > 0.05] * [1, 1, 2]
        labels = torch.tensor([1] * len(cars) + [2] * len(wall)).byte()
        sources.append(Source(torch.tensor(np.vstack([cars, wall])).float(), labels, labels == 1))
    grid, still = Grid((90, 60, 10), (0, -6, -1), 0.2), np.tile(np.eye(4), (5, 1, 1))
    for unsure, parked_to in ((True, -3.9), (False, -4.1)):
        occupancy = superimpose(grid, sources, still, unsure).occupancy
        y = grid.centres(occupancy.voxels[occupancy.labels == 1])[:, 1]
        assert y.max() == pytest.approx(0.5) and y[y < -1].max() == pytest.approx(parked_to)


@pytest.mark.parametrize("labelled", ["out", "out.mcap"])
def test_a_model_labelled_drive_is_marked_as_such(labelled, ringvox, checkpoint, seen):
    drive = generated(count=3)
    save_drive("a.bag", drive.scans, drive.times)
    ringvox("label", checkpoint, "a.bag", "--out", labelled)
    ringvox("densify", labelled, "--out=dense", "--range=20")
    reader = DensifiedReader("dense")
    assert reader.model_labelled and reader.truth("000002").labels.unique().tolist() == [
        1,
        9,
        NOISE,
    ]
    with pytest.raises(SystemExit, match="did not write"):
        ringvox("densify", labelled, "--out=.")


def test_finetuning_keeps_the_checkpoint_s_inputs_and_its_scores_are_marked(
    ringvox, checkpoint, occupancy_checkpoint, nuscenes_root, monkeypatch, capsys
):
    monkeypatch.setattr(tracking, "wandb_run", lambda *_: nullcontext())
    drive = generated(count=3, period=0.2, height=2.5)
    save_drive("a.bag", drive.scans, drive.times)
    ringvox("label", checkpoint, "a.bag", "--out=a.mcap")
    ringvox("densify", "a.mcap", "--out=dense", "--benchmark=surroundocc")
    places = "--init_from", occupancy_checkpoint, "--data.root=dense", "--run_dir=run"
    ringvox("fit", "-c", "occ/finetune", *places, "--trainer.max_steps=1")
    assert "MODEL-LABELLED" in capsys.readouterr().out
    metrics = json.loads(Path("run/metrics.json").read_text())
    spec = read_checkpoint("run/checkpoints/last.ckpt").spec
    assert (
        metrics["model_labelled"]
        and metrics["same_place"]
        and metrics["densified"]
        and "road" in metrics["per_class"]
    )
    assert (spec.inputs.sweeps, spec.sweep_period, spec.conventions.forward) == (2, 0.2, "x")
    assert spec.conventions.height == pytest.approx(2.5, abs=0.03)
    ringvox("label", "run/checkpoints/last.ckpt", "a.bag", "--out=again")
    assert "up to 2 sweeps, from the last 0.4 s" in capsys.readouterr().out
    assert OpenOccupancyReader(nuscenes_root).provenance.sweep_period == 0.1


def test_ids_that_are_no_benchmark_s_are_refused_until_their_classes_are_named(ringvox):
    drive = generated(count=2)
    save_labelled(drive, [np.where(ids == 40, 10, 40) for ids in drive.ids])  # KITTI's car and road
    with pytest.raises(SystemExit, match=r"not shown to be those of semantickitti.* --classes"):
        ringvox("densify", "in", "--out=dense")
    ringvox(
        "densify", "in", "--out=dense", "--classes={floor: [10], rest: [40]}", "--benchmark=occ3d"
    )
    frame = DensifiedReader("dense")[0]
    z = frame.occupancy.grid.centres(frame.occupancy.voxels[frame.occupancy.labels == 1])[:, 2]
    assert len(z) > 100 and z.abs().max() < 0.3  # Occ3D's frame is on the road


def test_copies_in_a_map_s_frame_are_densified_like_any_others(ringvox, checkpoint, seen):
    drive, world = generated(count=12), pose_of(16, 5, 0, yaw=40)
    save_folder(
        "in", [moved(world @ p, scan) for p, scan in zip(drive.poses, drive.scans, strict=True)]
    )
    save_kitti("in/poses.txt", world @ drive.poses)
    ringvox("label", checkpoint, "in", "--out=out")
    ringvox("densify", "out", "--out=dense", "--benchmark=surroundocc", "--forward=y", "--range=8")
    np.testing.assert_allclose(
        read_scan(Path("dense"), 11).xyz[:, :2], drive.scans[11][:, :2], atol=1e-3
    )


@pytest.mark.parametrize("labelled", ["out", "out.mcap"])
def test_densify_finds_a_drive_s_breaks_in_the_output_of_label(labelled, ringvox, checkpoint, seen):
    save_folder("in", generated().scans[:3] + generated(seed=1).scans[:3])
    ringvox("label", checkpoint, "in", "--poses=estimate", "--out", labelled)
    ringvox("densify", labelled, "--out=dense", "--range=8")
    assert DensifiedReader("dense").index.stretches == [0, 0, 0, 1, 1, 1]


def test_a_failed_run_spares_earlier_labels_and_an_unlabelled_scan_fails_alone(ringvox):
    def contents():
        return {path: path.read_bytes() for path in Path("dense").glob("[!.]*/*")}

    drive = generated(count=3)
    densify = "densify", "in", "--out=dense", "--benchmark=surroundocc"
    densify += ("--classes={road: [40], car: [10]}", "--overwrite")
    save_labelled(drive, [np.full(len(scan), 40) for scan in drive.scans])
    ringvox(*densify)
    before = contents()
    last = Path("in/labels/000002.label")
    np.full(len(drive.scans[2]), 7, "<u4").tofile(last)
    with pytest.raises(SystemExit, match="label 7"):
        ringvox(*densify)
    assert contents() == before and len(DensifiedReader("dense").index.times) == 3
    last.unlink()
    with pytest.raises(SystemExit, match="is kept"):
        ringvox(*densify)
    assert contents() == before and not list(Path("dense").rglob(".*"))
    with pytest.raises(SystemExit, match="1 of the scans"):
        ringvox(*densify, "--out=other")
    assert len(DensifiedReader("other").index.times) == 2


def test_other_options_need_overwrite_which_spares_the_user_s_files(ringvox):
    save_labelled(generated(count=3))
    densify = "densify", "in", "--out=dense", "--range=10"
    ringvox(*densify)
    mine = Path("dense/voxels/000001.png")
    mine.write_text("mine")
    ringvox(*densify)
    with pytest.raises(SystemExit, match="--overwrite"):
        ringvox(*densify, "--voxel_size=0.5")
    ringvox(*densify, "--voxel_size=0.5", "--every=2", "--overwrite")
    reader = DensifiedReader("dense")
    assert reader.label_space.grid == Grid((40, 40, 16), (-10, -10, -3), 0.5) and mine.exists()
    assert len(list(Path("dense/voxels").glob("*.npz"))) == 2
    Path("dense/voxels/000001.npz").write_text("corrected")
    with pytest.raises(SystemExit, match="not as ringvox wrote it"):
        ringvox(*densify, "--overwrite")


def test_unlabelled_scans_give_static_voxels_and_no_trail_of_a_walker(checkpoint, ringvox, seen):
    drive, rng = generated(count=12), np.random.default_rng(0)
    walker = rng.uniform([0, -0.2, 0.6, 0], [0.1, 0.2, 1.6, 1], (300, 4))
    world = [moved(pose, scan) for pose, scan in zip(drive.poses, drive.scans, strict=True)]
    places = [drive.poses[0] @ pose_of(-4 - 0.5 * n, z=-1.73) for n in range(12)]
    scans = [np.vstack([w, moved(p, walker)]) for w, p in zip(world, places, strict=True)]
    save_folder("in", [moved(np.linalg.inv(p), s) for p, s in zip(drive.poses, scans, strict=True)])
    save_kitti("in/poses.txt", drive.poses)
    ringvox("label", checkpoint, "in", "--out=in/labelled")
    ringvox("densify", "in", "--out=dense", "--range=16")
    reader = DensifiedReader("dense", "train")
    truth = reader.truth("000000")
    assert reader.label_space.names == ("free", "occupied") and len(reader.index.times) == 12

    def occupied(points):
        xyz = torch.from_numpy(moved(np.linalg.inv(drive.poses[0]), points)[:, :3]).float()
        voxels = truth.grid.locate(xyz)
        return (truth.dense()[*voxels[truth.grid.contains(voxels)].T] == 1).float().mean()

    assert occupied(world[7]) > 0.9 and occupied(moved(places[0], walker)) > 0.95
    assert occupied(np.vstack([moved(place, walker) for place in places[2:9]])) < 0.2


def test_a_long_drive_has_a_gap_before_its_validation_frames(ringvox):
    drive = generated(count=30, period=0.2)
    save_labelled(drive)
    ringvox("densify", "in", "--out=dense", "--range=4", "--voxel_size=0.5")
    index = DensifiedReader("dense").index
    train, val = (drive.poses[index.splits[name], :3, 3] for name in ("train", "val"))
    assert np.linalg.norm(train[:, None] - val, axis=2).min() > 8 * 2**0.5 and not index.same_place


def test_the_last_word_of_a_class_name_says_whether_it_may_move():
    names = ["car_park", "bus stop", "parked car", "bicycles", "vehicle.bus", "caravan site"]
    assert movable_classes(own_classes(names)) == names[2:5]


def test_the_mount_that_label_was_given_is_kept_and_empty_labels_are_refused(label, ringvox, seen):
    save_folder("in", generated(count=3).scans)
    label("in", "--forward=-y", "--height=2.4")
    ringvox("densify", "out", "--out=dense", "--range=10")
    conventions = DensifiedReader("dense").conventions
    assert (conventions.forward, conventions.height) == ("-y", 2.4)
    with pytest.raises(SystemExit, match="No point lies in the grid"):
        ringvox("densify", "out", "--out=high", "--range", 0, 0, 90, 4, 4, 94)
