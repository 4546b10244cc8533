"""Occ3D and SurroundOcc, and what they share with OpenOccupancy."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from pyquaternion import Quaternion

import ringvox as package
from ringvox.datasets import READERS, NuScenesReader, Occ3DReader, SurroundOccReader
from ringvox.datasets.nuscenes.classes import OCC3D
from ringvox.datasets.predictions import score, write_submission
from ringvox.errors import DataError
from ringvox.geometry import project
from ringvox.inference.show import RecordingScenes, first_recording
from ringvox.structures import NOISE, Occupancy
from ringvox.training import Occ3DData, OpenOccupancyData
from ringvox.transforms import Augmentation

ON_NUSCENES = ["openoccupancy", "occ3d", "surroundocc"]
SHAPE = 200, 200, 16
MOVES = {"shift": 1.0, "slide": 4.0, "yaw": 45.0, "sector_mix": 1.0}


@pytest.fixture
def occ3d(nuscenes_root, tmp_path):
    """An Occ3D reader of one frame, whose labels the test writes."""
    (split := tmp_path / "one.txt").write_text(NuScenesReader(nuscenes_root).frame_ids[0])
    reader = Occ3DReader(nuscenes_root, str(split), tmp_path, ray_iou=False)
    reader.truth_path(reader.frame_ids[0]).parent.mkdir(parents=True)
    return reader


def real_folder(request, name):
    if not (folder := request.getfixturevalue("real_data") / name).is_dir():
        pytest.skip(f"the real data has no {name}")
    return folder


def random_labels(rng):
    ids = rng.choice([0, 1, 4, 11, 16, 17, 17, 17], SHAPE).astype(np.uint8)
    return {"semantics": ids, "mask_camera": rng.random(SHAPE) < 0.2, "mask_lidar": ids * 0}


@pytest.mark.parametrize("source", ["random", "real"])
def test_occ3d_s_miou_is_that_of_the_masked_arrays(source, occ3d, tmp_path, request):
    rng, token = np.random.default_rng(0), occ3d.frame_ids[0]
    labels = random_labels(rng)
    if source == "real":
        labels = dict(np.load(next(real_folder(request, "real-labels/occ3d").glob("*/*/*"))))
    np.savez(occ3d.truth_path(token), **labels)
    guess = np.where(
        rng.random(SHAPE) < 0.1, np.roll(labels["semantics"], 1, 0), labels["semantics"]
    )
    guess[:100, :, 3] = 9  # a class that only the prediction has
    np.savez_compressed(tmp_path / f"{token}.npz", guess)
    truth, guess = (each[labels["mask_camera"] > 0] for each in (labels["semantics"], guess))
    present = sorted({*truth.tolist(), *guess.tolist()} - {17})
    ious = {
        n: ((truth == n) & (guess == n)).sum() / ((truth == n) | (guess == n)).sum()
        for n in present
    }
    scores = score(occ3d, tmp_path).scores
    assert scores.summary["miou"] == pytest.approx(np.mean(list(ious.values())), abs=1e-12)
    assert scores.per_class["others"] == ious.get(0) and scores.per_class["car"] == ious[4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask_camera": None}, "no array mask_camera"),
        ({"semantics": np.zeros((16, 200, 200))}, r"\(16, 200, 200\), not"),
        ({"semantics": np.full(SHAPE, 18)}, "besides 0 to 17"),
        ({"semantics": np.full(SHAPE, 0.5)}, "besides 0 to 17"),
        ({"semantics": np.array([None])}, "not an .npz of numbers"),
        ({}, "is damaged"),
    ],
)
def test_a_bad_occ3d_file_is_named(change, message, occ3d):
    labels, path = (
        random_labels(np.random.default_rng(0)) | change,
        occ3d.truth_path(occ3d.frame_ids[0]),
    )
    np.savez(path, **{name: array for name, array in labels.items() if array is not None})
    path.write_bytes(path.read_bytes()[: None if change else -200])
    with pytest.raises(DataError, match=f"labels.npz .*{message}.*--benchmark occ3d"):
        occ3d.truth(occ3d.frame_ids[0])


@pytest.mark.parametrize("name", ["arr_0", "pred"])
def test_an_occ3d_submission_is_a_folder_of_unnamed_uint8_arrays(name, occ3d, tmp_path):
    path, ids = tmp_path / f"{occ3d.frame_ids[0]}.npz", np.full(SHAPE, 17)
    ids[:, :, 0], ids[:9, :9, 1] = 11, 0
    np.savez(path, **{name: ids})
    write_submission(occ3d, tmp_path, tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        stored = np.load(archive.open(f"results_folder/{path.name}"))["arr_0"]
    np.testing.assert_array_equal(stored, ids.astype(np.uint8), strict=True)


def test_occ3d_predictions_with_0_for_free_are_refused_even_if_they_have_a_17(occ3d, tmp_path):
    ids = np.zeros(SHAPE, np.uint8)
    ids[:, :, 0], ids[0, 0, 1] = 11, 17
    np.savez(tmp_path / f"{occ3d.frame_ids[0]}.npz", ids)
    occ3d.truth_path(occ3d.frame_ids[0]).parent.mkdir(parents=True, exist_ok=True)
    np.savez(occ3d.truth_path(occ3d.frame_ids[0]), **random_labels(np.random.default_rng(0)))
    with pytest.raises(DataError, match="Write free as 17"):
        score(occ3d, tmp_path)
    with pytest.raises(DataError, match="Write free as 17"):
        write_submission(occ3d, tmp_path, tmp_path / "b.zip")
    assert not (tmp_path / "b.zip").exists()


def test_show_draws_a_surroundocc_file_as_voxels(nuscenes_root):
    reader = SurroundOccReader(nuscenes_root)
    truth = reader.truth(reader.frame_ids[0])
    with first_recording(reader.truth_path(reader.frame_ids[0]), None) as recording:
        (panel,) = next(RecordingScenes(recording).frames())[1].panels
    np.testing.assert_array_equal(
        panel.xyz, truth.grid.centres(truth.voxels[truth.labels != NOISE])
    )


def test_only_training_may_go_without_the_camera_mask(occ3d):
    labels, token = random_labels(np.random.default_rng(0)), occ3d.frame_ids[0]
    np.savez(occ3d.truth_path(token), **labels)
    for masked in (True, False):
        data = Occ3DData(
            occ3d.root,
            occupancy_root=occ3d.occupancy_root,
            camera_mask=masked,
            train_split=occ3d.split,
        )
        reader = data.reader("fit")
        trained = reader.training_frame(token, np.random.default_rng(0)).occupancy
        assert np.array_equal(trained.dense() == NOISE, ~labels["mask_camera"] & masked)
        truth = reader.truth(token)
        assert np.array_equal(truth.dense() == NOISE, ~labels["mask_camera"])
        assert np.array_equal(truth.rays.occupancy.dense() == 0, labels["semantics"] == 17)


def test_surroundocc_s_rows_start_with_x_and_its_class_0_is_ignored(nuscenes_root, tmp_path):
    reader = SurroundOccReader(nuscenes_root, occupancy_root=tmp_path)
    token = reader.frame_ids[0]
    name = reader.drive.scan_path(reader.key_frame(token).row).name
    (tmp_path / "samples").mkdir()
    np.save(path := tmp_path / f"samples/{name}.npy", [[0, 0, 0, 0], [150, 20, 3, 4]])
    truth = reader.truth(token)
    assert truth.labels.tolist() == [NOISE, 4]
    assert truth.grid.centres(truth.voxels)[1].tolist() == [25.25, -39.75, -3.25]
    np.save(path, [[3, 20, 150, 4]])
    with pytest.raises(DataError, match=r"\(x, y, z, class\) rows within \(200, 200, 16\)"):
        reader.truth(token)


@pytest.mark.parametrize("source", ["nuscenes_root", "real_data"])
def test_occ3d_s_points_are_in_the_devkit_s_ego_frame_and_the_cameras_follow(source, request):
    root = request.getfixturevalue(source)
    options = {"sweeps": 0, "cameras": ["CAM_FRONT"], "image_size": (64, 128)}
    ego, lidar = (each(root, **options) for each in (Occ3DReader, SurroundOccReader))
    devkit, token = NuScenes("v1.0-mini", str(ego.root), verbose=False), ego.frame_ids[-1]
    record = devkit.get("sample_data", devkit.get("sample", token)["data"]["LIDAR_TOP"])
    mount = devkit.get("calibrated_sensor", record["calibrated_sensor_token"])
    cloud = LidarPointCloud.from_file(str(ego.root / record["filename"]))
    cloud.rotate(Quaternion(mount["rotation"]).rotation_matrix)
    cloud.translate(np.array(mount["translation"]))
    np.testing.assert_allclose(ego.scan(token).xyz, cloud.points[:3].T, atol=1e-4)
    np.testing.assert_allclose(
        np.array(OCC3D.grid_from_lidar), ego.grid_from_lidar(ego.key_frame(token)), atol=0.05
    )
    ours, theirs = (project(each.cameras(token), each.scan(token).xyz)[0] for each in (ego, lidar))
    torch.testing.assert_close(ours[ours[:, 2] > 3], theirs[ours[:, 2] > 3], atol=0.01, rtol=1e-4)
    assert (ego.ray_origins(token) - torch.tensor(mount["translation"])).norm(dim=1).min() < 1e-4


@pytest.mark.parametrize("source", ["generated", "real"])
@pytest.mark.parametrize("benchmark", [*ON_NUSCENES, "semantickitti-completion"])
def test_after_every_augmentation_points_lie_in_voxels_of_their_label(
    benchmark, source, request, ringvox, tmp_path
):
    name = "nuscenes" if benchmark in ON_NUSCENES else "semantickitti"
    if source == "generated":
        reader = READERS[benchmark](
            request.getfixturevalue("nuscenes_root" if name == "nuscenes" else "kitti_root")
        )
    elif name == "nuscenes":
        root = real_folder(request, "other-scene/nuscenes")
        (split := tmp_path / "two.txt").write_text("\n".join(NuScenesReader(root).frame_ids[4:6]))
        ringvox(
            "densify",
            root,
            "--benchmark",
            benchmark,
            "--split",
            split,
            "--out",
            tmp_path / "labels",
        )
        reader = READERS[benchmark](root, str(split), tmp_path / "labels")
    else:
        voxels = real_folder(request, "semantickitti-voxels")
        reader = READERS[benchmark](real_folder(request, name), "val", voxels)
    reader.inputs = reader.inputs and replace(reader.inputs, sweeps=0)

    points = READERS[name](reader.root if name == "nuscenes" else reader.sequences, reader.split)

    def labelled(frame_id):
        return reader.frame(frame_id).with_labels(points.truth(frame_id))

    def agreement(frame):
        voxels = frame.occupancy.grid.locate(frame.scan.xyz)
        kept = frame.occupancy.grid.contains(voxels) & (frame.scan.labels > 0)
        assert kept.sum() > 100
        return (
            (frame.occupancy.dense()[voxels[kept].unbind(1)] == frame.scan.labels[kept])
            .float()
            .mean()
        )

    frame, other = labelled(reader.frame_ids[0]), labelled(reader.frame_ids[-1])
    still = min(agreement(frame), agreement(other))
    assert still > 0.88  # a voxel has one label, though its points may not
    for seed, options in enumerate([{}, *({name: MOVES[name]} for name in MOVES), MOVES]):
        context = lambda: other, reader.sensor, reader.label_space, np.random.default_rng(seed)
        assert agreement(Augmentation(**options).apply(frame, *context)) > still - 0.04


def test_training_draws_every_number_of_sweeps_and_evaluation_takes_them_all(nuscenes_root):
    for random, counts in ((True, {0, 1, 2, 3}), (False, {3})):
        reader = OpenOccupancyData(nuscenes_root, sweeps=3, random_sweeps=random).reader("fit")
        token, rng = reader.frame_ids[0], np.random.default_rng(0)
        scans = [reader.training_frame(token, rng).scan for _ in range(30)]
        assert {len(scan.lag.unique()) - 1 for scan in scans} == counts
        assert len(reader.frame(token).scan.lag.unique()) == 4
        assert reader.provenance.inputs.exceed_one_scan == (random is False)


@pytest.mark.parametrize("benchmark", ["occ3d", "surroundocc"])
def test_a_benchmark_is_densified_checked_trained_on_scored_and_labelled(
    benchmark, nuscenes_root, ringvox, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    token = NuScenesReader(nuscenes_root).frame_ids[0]
    (tmp_path / "one.txt").write_text(token)
    ringvox("densify", nuscenes_root, "--benchmark", benchmark, "--split=one.txt", "--out=labels")
    with pytest.raises(SystemExit, match="faults"):  # the other frames have no labels there
        ringvox("check", nuscenes_root, "--occupancy_root=labels")
    assert f"--benchmark {benchmark}" in capsys.readouterr().out
    ringvox(
        *("fit", "-c", f"occ/{benchmark}-cpu", f"--data.root={nuscenes_root}", "--run_dir=run"),
        *(
            "--data.val_split=one.txt",
            "--trainer.max_steps=6",
            "--data.ray_iou=true",
            "--data.sweeps=1",
        ),
        *("--model.network.polar_shape=[64, 64, 16]", "--model.network.trained_voxels=2048"),
        *("--model.network.occupied_threshold=0.01", "--model.network.split_threshold=1"),
    )
    ringvox("predict", "--ckpt_path=run/checkpoints/last.ckpt", "--data.sweeps=0")
    ringvox(
        "validate", "--ckpt_path=run/checkpoints/last.ckpt", "--data.sweeps=0", "--run_dir=alone"
    )
    capsys.readouterr()
    ringvox("score", benchmark, nuscenes_root, "run", "--split=one.txt", "--ray_iou", "--json")
    scored, logged = (
        json.loads(capsys.readouterr().out),
        json.loads((tmp_path / "alone/metrics.json").read_text()),
    )
    assert scored["iou"] > 0 and scored["rayiou"] is not None
    assert all(
        scored[key] == logged[key] for key in ("iou", "miou", "rayiou", "rayiou_1m", "per_class")
    )

    # A lone scan needs no option, and its grid is in the scan's own frame.
    reader = READERS[benchmark](nuscenes_root)
    points = np.fromfile(reader.drive.scan_path(reader.key_frame(token).row), "<f4").reshape(-1, 5)
    own = package.load("run/checkpoints/last.ckpt").predict(points).occupancy
    pose = torch.tensor(reader.grid_from_lidar(reader.key_frame(token))).float()
    centres = own.grid.centres(own.voxels) @ pose[:3, :3].T + pose[:3, 3]
    expected = reader.read_prediction(tmp_path / "run/predictions", token)
    wrong = Occupancy.from_points(expected.grid, centres, own.labels).dense() != expected.dense()
    assert wrong.sum() < 0.02 * len(expected.labels)
    if benchmark == "occ3d":
        ringvox("submit", "occ3d", nuscenes_root, "run", "--split=one.txt", "--out=occ3d.zip")
        with zipfile.ZipFile("occ3d.zip") as archive:
            assert archive.namelist() == ["results_folder/", f"results_folder/{token}.npz"]
            (ids,) = np.load(archive.open(archive.namelist()[1])).values()
        assert "only camera methods" in capsys.readouterr().out
        assert ids.dtype == np.uint8 and np.array_equal(ids == 17, expected.dense() == 0)
