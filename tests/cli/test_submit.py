import json
import shutil
import zipfile

import numpy as np
import pytest
import torch

from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.datasets.nuscenes import drive as nuscenes_drive
from ringvox.datasets.semantickitti import readers as semantickitti


@pytest.fixture
def kitti_predictions(kitti_root, tmp_path, monkeypatch):
    """A folder of predictions for a test split that is patched to be complete at three frames."""
    monkeypatch.setitem(semantickitti.SPLITS, "test", ([11], 3))
    return write_predictions(SemanticKittiReader(kitti_root, "test"), tmp_path / "predictions")


def write_predictions(reader, folder):
    for frame_id in reader.frame_ids:
        count = len(reader.scan(frame_id))
        reader.write_prediction(folder, frame_id, torch.arange(count) % 16 + 1)
    return folder


def test_predictions_for_unlabelled_scans_make_a_valid_semantickitti_zip(
    ringvox, trained, kitti_copy, monkeypatch
):
    monkeypatch.setitem(semantickitti.SPLITS, "test", ([11], 3))
    scan = kitti_copy / "sequences/11/velodyne/000000.bin"
    scan.write_bytes(scan.read_bytes() + np.array([1e4, -1e4, 300, 0.5], "<f4").tobytes())
    checkpoint = trained("seg") / "checkpoints/last.ckpt"
    data = [f"--data.root={kitti_copy}", "--data.predict_split=test"]
    ringvox("predict", "--ckpt_path", checkpoint, *data, "--run_dir=run")
    ringvox("submit", "semantickitti", kitti_copy, "run/predictions", "--out", "out.zip")
    with zipfile.ZipFile("out.zip") as archive:
        folders = ["sequences/", "sequences/11/", "sequences/11/predictions/"]
        assert archive.namelist() == folders + [f"{folders[2]}00000{n}.label" for n in range(3)]
        ids = np.frombuffer(archive.read(f"{folders[2]}000000.label"), "<u4")
    assert len(ids) == scan.stat().st_size // 16
    assert set(ids) <= {10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "1 of the 3 frames"),
        (lambda path: path.write_bytes(path.read_bytes()[4:]), "000002.label holds"),
        (lambda path: np.full(path.stat().st_size // 4, 9, "<u4").tofile(path), "the id 9"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "leaves points unlabelled"),
    ],
)
def test_a_faulty_prediction_leaves_no_zip(
    damage, message, ringvox, kitti_root, kitti_predictions, tmp_path
):
    damage(kitti_predictions / "sequences/11/predictions/000002.label")
    with pytest.raises(SystemExit, match=message):
        ringvox("submit", "semantickitti", kitti_root, kitti_predictions, "--out", "out.zip")
    assert list(tmp_path.iterdir()) == [kitti_predictions]


def test_an_empty_scan_is_refused(ringvox, kitti_copy, kitti_predictions):
    (kitti_copy / "sequences/11/velodyne/000001.bin").write_bytes(b"")
    (kitti_predictions / "sequences/11/predictions/000001.label").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"000001\.label and its scan are empty"):
        ringvox("submit", "semantickitti", kitti_copy, kitti_predictions, "--out", "out.zip")


def test_a_short_test_split_is_refused(ringvox, kitti_root, tmp_path):
    write_predictions(SemanticKittiReader(kitti_root, "test"), tmp_path)
    with pytest.raises(SystemExit, match="20,351 frames, but the root holds 3"):
        ringvox("submit", "semantickitti", kitti_root, tmp_path, "--out", "out.zip")


@pytest.mark.parametrize("split", ["mini_val", "test"])
def test_the_nuscenes_zip_passes_the_devkits_validator(
    split, ringvox, nuscenes_copy, tmp_path, monkeypatch, limit_devkit_to
):
    from nuscenes import NuScenes
    from nuscenes.eval.lidarseg.validate_submission import validate_submission
    from nuscenes.utils import splits

    version = "v1.0-mini"
    if split == "test":  # as that download is: other scene names, and no labels
        version = "v1.0-test"
        tables = (nuscenes_copy / "v1.0-mini").rename(nuscenes_copy / version)
        scenes = json.loads((tables / "scene.json").read_text())
        renamed = [scene | {"name": name} for scene, name in zip(scenes, splits.test, strict=False)]
        (tables / "scene.json").write_text(json.dumps(renamed))
        (tables / "lidarseg.json").write_text("[]")
        shutil.rmtree(nuscenes_copy / "lidarseg")
        (nuscenes_copy / "lidarseg" / version).mkdir(parents=True)
        monkeypatch.setitem(nuscenes_drive.VERSIONS, version, {"test": 20})
    reader = NuScenesReader(nuscenes_copy, split)
    write_predictions(reader, tmp_path / "predictions")
    ringvox("submit", "nuscenes", nuscenes_copy, "predictions", "--out=out.zip", "--split", split)
    shutil.unpack_archive("out.zip", "unpacked")
    devkit = limit_devkit_to(NuScenes(version, str(nuscenes_copy), verbose=False))
    validate_submission(devkit, "unpacked", split)
    assert len(list(tmp_path.glob(f"unpacked/lidarseg/{split}/*.bin"))) == len(reader.frame_ids)

    path = tmp_path / "predictions" / reader.prediction_path(reader.frame_ids[0])
    path.write_bytes(b"\0" + path.read_bytes()[1:])
    with pytest.raises(SystemExit, match="holds the class 0"):
        ringvox(
            "submit", "nuscenes", nuscenes_copy, "predictions", "--out=bad.zip", "--split", split
        )
