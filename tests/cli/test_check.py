"""`ringvox check`, and unusual roots and scans that must work without any option."""

import gc
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg, voxel_logits

from ringvox.datasets import NuScenesReader, OpenOccupancyReader, SemanticKittiReader
from ringvox.errors import DataError
from ringvox.structures import MAX_POINTS, Batch, Frame, Scan
from ringvox.training import Task


def cut(path):
    path.write_bytes(path.read_bytes()[:-7])


def empty(path):
    path.write_bytes(b"")


def starting_with(start):
    return lambda path: path.write_bytes(start + path.read_bytes()[len(start) :])


def rows(change):
    return lambda path: np.save(path, change(np.load(path)))


def without_ids(path):
    path.write_text(
        json.dumps([{"token": r["token"], "name": r["name"]} for r in json.loads(path.read_text())])
    )


@pytest.fixture
def faults_after(ringvox, capsys):
    def spoil_and_check(root, damage):
        expected = []
        for number, (pattern, spoil, message) in enumerate(damage):
            paths = sorted(root.glob(pattern))
            spoil(path := paths[number % len(paths)])
            expected.append(re.escape("/".join(path.parts[-3:])) + f" .*{message}")
        with pytest.raises(SystemExit, match=f"has {len(damage)} faults"):
            ringvox("check", root)
        faults = re.findall("^Fault: .*", capsys.readouterr().out, re.MULTILINE)
        for pattern in expected:
            assert sum(bool(re.search(pattern, fault)) for fault in faults) == 1, pattern

    return spoil_and_check


def test_each_fault_of_semantickitti_is_listed_once(kitti_copy, faults_after):
    faults_after(
        kitti_copy / "sequences",
        [
            ("00/velodyne/000001.bin", cut, "is truncated"),
            ("11/velodyne/000002.bin", empty, "is empty"),
            ("01/velodyne/000002.bin", os.remove, "is missing. Unpack the dataset's LiDAR"),
            ("02/velodyne/000001.bin", starting_with(b"\xff" * 4), "NaN or infinite"),
            ("03/labels/000001.label", empty, "holds 0 labels but"),
            ("04/labels/000001.label", os.remove, "is missing. Unpack the SemanticKITTI labels"),
            ("05/labels/000001.label", starting_with(b"\x07\0"), "holds the id 7"),
            ("06/voxels/000000.invalid", cut, "so it is truncated"),
        ],
    )


def test_each_fault_of_nuscenes_is_listed_once(nuscenes_copy, faults_after):
    voxels = "../nuScenes-Occupancy/*/occupancy/*.npy"
    faults_after(
        nuscenes_copy,
        [
            ("samples/LIDAR_TOP/*", os.remove, "is missing. Unpack the dataset's LiDAR"),
            ("sweeps/LIDAR_TOP/*", os.remove, "is missing. It is a sweep. Download the full blobs"),
            ("sweeps/LIDAR_TOP/*", empty, "is empty"),
            ("samples/CAM_BACK/*", os.remove, "is missing. Unpack the camera"),
            ("samples/CAM_FRONT/*", empty, "is damaged"),
            ("lidarseg/*/*", cut, "labels but"),
            ("lidarseg/*/*", starting_with(b"\x63"), "holds the id 99"),
            ("v1.0-mini/log.json", cut, "is missing or damaged"),
            ("v1.0-mini/category.json", without_ids, "from before lidarseg"),
            (voxels, rows(np.ravel), "has been flattened"),
            (voxels, rows(lambda r: r[:, [2, 1, 0, 3]]), "axes are swapped"),
            (voxels, rows(lambda r: r[:, [0, 2, 1, 3]]), "has x and y swapped"),
            (voxels, cut, "is truncated"),
            (voxels, os.remove, "is missing"),
        ],
    )


def test_a_sound_subset_passes_with_its_counts_and_notes(
    nuscenes_copy, kitti_root, ringvox, capsys
):
    grids = "../nuScenes-Occupancy", "../gts", "../nuscenes_occ"
    for folder in ("sweeps", "maps", *grids, *nuscenes_copy.glob("samples/CAM*")):
        shutil.rmtree(nuscenes_copy / folder)
    ringvox("check", nuscenes_copy)
    ringvox("check", kitti_root)
    printed = capsys.readouterr().out
    reader = SemanticKittiReader(kitti_root, "trainval")
    road = torch.cat([reader.truth(name) == 9 for name in reader.frame_ids]).float().mean()
    for words in (
        r"mini_val\W+4\W+81",
        r"train\W+30\W+19,130",
        rf"road\W+{100 * road:.2f}",
        "a subset",
        "no sweeps",
        "no images",
    ):
        assert re.search(words, printed)
    assert printed.count("No faults.") == 2


def test_check_passes_on_the_real_frames(real_data, ringvox, capsys):
    ringvox("check", real_data)
    assert capsys.readouterr().out.count("% of points") == 2


def test_the_root_may_be_a_level_off_or_a_symlink_or_hold_hidden_files(
    kitti_copy, nuscenes_copy, tmp_path, ringvox
):
    for folder in [path for path in tmp_path.rglob("*") if path.is_dir()]:
        for name in [".DS_Store", *(f"._{path.name}" for path in folder.iterdir())]:
            (folder / name).write_bytes(b"\0\5\26\7")
    nuscenes = nuscenes_copy.rename(nuscenes_copy.with_name("nu [scenes] velodyne"))
    (tmp_path / "links").mkdir()
    (tmp_path / "links/one").symlink_to(nuscenes)
    for root in (nuscenes.parent, nuscenes / "samples", nuscenes / "v1.0-mini", tmp_path / "links"):
        reader = OpenOccupancyReader(root)
        assert len(reader.frame_ids) == 4 and len(reader.truth(reader.frame_ids[0]).labels)
    for root in (tmp_path, kitti_copy / "sequences/08", kitti_copy / "sequences/08/velodyne"):
        assert len(SemanticKittiReader(root).frame_ids) == 3
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    ringvox("check", nuscenes)
    ringvox("check", kitti_copy)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before

    shutil.copytree(nuscenes / "v1.0-mini", tmp_path / "links/two/v1.0-mini")
    with pytest.raises(DataError, match="holds both one and two"):
        NuScenesReader(tmp_path / "links")


@pytest.mark.parametrize("build", [small_rapid_seg, small_pvp])
def test_tiny_or_degenerate_scans_do_not_crash_or_change_other_frames_outputs(build):
    network, frame = build().eval(), occupancy_frame(2000)

    def outputs(*scans):
        batch = Batch.collate([Frame("", scan) for scan in scans])
        if build is small_rapid_seg:
            return network(batch)[:2000]
        return voxel_logits(network, batch, frame.occupancy.voxels)

    few = [frame.scan.map(lambda column, n=n: column[:n]) for n in (0, 1, 3)]
    twins = frame.scan.map(lambda column: column[[0] * 50])
    torch.testing.assert_close(
        outputs(frame.scan, *few, twins), outputs(frame.scan), atol=1e-5, rtol=1e-4
    )
    stray = few[1].moved(lambda xyz: xyz + 1e4)
    torch.testing.assert_close(
        outputs(Scan.concatenate([frame.scan, stray])), outputs(frame.scan), atol=1e-3, rtol=0
    )
    for scan in (*few, twins):
        terms = network.train().losses(Batch.collate([Frame("", scan, frame.occupancy)]))
        assert sum(terms.values()).isfinite()


def test_too_many_points_are_refused_without_being_read(kitti_copy, monkeypatch):
    os.truncate(kitti_copy / "sequences/08/velodyne/000000.bin", 16 * (MAX_POINTS + 1))
    monkeypatch.delattr(np, "fromfile")
    with pytest.raises(DataError, match="5,000,001 points, and a scan may have 5,000,000"):
        SemanticKittiReader(kitti_copy).scan("08/000000")


def test_validation_does_not_keep_tensors_of_earlier_frames(
    trained, ringvox, kitti_copy, monkeypatch
):
    for folder, size in (("velodyne", 16), ("labels", 4)):
        first = min((kitti_copy / "sequences/08" / folder).iterdir())
        for number in range(1, 30):
            first.with_stem(f"{number:06d}").write_bytes(first.read_bytes()[: size * (number % 10)])
    alive, step = {}, Task.validation_step

    def counting(task, batch, batch_idx):
        if batch_idx in (9, 29):
            gc.collect()
            alive[batch_idx] = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        return step(task, batch, batch_idx)

    monkeypatch.setattr(Task, "validation_step", counting)
    ringvox(
        "validate",
        "--ckpt_path",
        trained("seg") / "checkpoints/last.ckpt",
        f"--data.root={kitti_copy}",
        "--run_dir=out",
    )
    assert alive[29] <= alive[9]
