"""Scoring under transforms, on another dataset's classes, and by range."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from run_helpers import metrics

import ringvox as package
from ringvox.cli import main
from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.datasets.class_map import ClassMap
from ringvox.errors import ConfigError, DataError
from ringvox.training import OpenOccupancyData, SemanticKittiData
from ringvox.transforms import Augmentation, DropBeams, RangeNoise, Rotate, Transform

KITTI, NUSCENES = SemanticKittiReader.label_space, NuScenesReader.label_space


@pytest.fixture(scope="module")
def checkpoint(kitti_root, tmp_path_factory):
    run = tmp_path_factory.mktemp("robust")
    options = ["--trainer.max_steps=30", "--data.batch_size=1", "--model.network.variant=unet"]
    main(["fit", "-c", "seg/sample", f"--data.root={kitti_root}", *options, f"--run_dir={run}"])
    return run / "checkpoints/last.ckpt"


@pytest.fixture
def frame(kitti_root):
    return SemanticKittiReader(kitti_root, "val")[0]


def iou(predicted, true):
    return (predicted & true).sum() / (predicted | true).sum()


def test_a_class_map_scores_as_labelling_each_scan_in_its_sensor_s_conventions_does(
    ringvox, checkpoint, nuscenes_root
):
    Path("map.yaml").write_text("ground: [road, sidewalk, driveable_surface]\ncar: car")
    other = ["--data=NuScenesData", f"--data.root={nuscenes_root}"]
    with pytest.raises(SystemExit, match=r"give --data\.class_map"):
        ringvox("validate", f"--ckpt_path={checkpoint}", *other)
    ringvox(
        "validate", f"--ckpt_path={checkpoint}", *other, "--data.class_map=map.yaml", "--run_dir=a"
    )

    model = package.load(checkpoint)
    predicted, true = [], []
    for frame in NuScenesReader(nuscenes_root, "val"):
        points = np.column_stack([frame.scan.xyz, frame.scan.reflectivity, frame.scan.ring])
        predicted += [KITTI.names[n] for n in model(points, forward="y", height=1.84)]
        true += [NUSCENES.names[n] for n in frame.scan.labels]
    ground = ["road", "sidewalk", "driveable_surface"]
    scored = np.isin(true, [*ground, "car"])
    expected = iou(np.isin(predicted, ground)[scored], np.isin(true, ground)[scored])
    assert list(metrics(Path("a"))["per_class"]) == ["ground", "car"]
    assert metrics(Path("a"))["per_class"]["ground"] == pytest.approx(expected, abs=2e-3)
    assert expected > 0.1
    ringvox("validate", "-c", "a/config.yaml", "--run_dir=again")
    assert metrics(Path("again")) == metrics(Path("a"))


def test_the_built_in_class_map_works_both_ways_and_on_one_dataset():
    for predicted, true in [(KITTI, NUSCENES), (NUSCENES, KITTI), (KITTI, KITTI)]:
        shared = ClassMap("kitti-nuscenes", predicted, true)
        mapped = shared.of_predicted(torch.arange(len(predicted.names)))
        names = dict(
            zip(predicted.names, (shared.label_space.names[n] for n in mapped), strict=True)
        )
        assert names.get("trunk", names["vegetation"]) == "vegetation"
        assert names.get("pedestrian", names.get("person")) == "person"
        assert int((mapped == 0).sum()) == 2  # ignored, and the other ground


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("car: [car, vann]", "names vann"),
        ("a: [car]\nb: [car, truck]", "car in two"),
        ("person: [person]", "no class of the dataset"),
        ("car: [car]\ncar: [truck]", "has car twice"),
        ("- car", "must hold lines"),
    ],
)
def test_a_bad_class_map_is_refused(text, message):
    Path("map.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"map.yaml.*{message}"):
        ClassMap("map.yaml", KITTI, NUSCENES)


def test_points_are_scored_by_their_distance(ringvox, checkpoint, kitti_root, capsys):
    ringvox("predict", f"--ckpt_path={checkpoint}", "--run_dir=run")
    capsys.readouterr()
    ringvox("score", "semantickitti", kitti_root, "run", "--json")
    by_range = json.loads(capsys.readouterr().out)["by_range"]
    assert by_range == metrics(checkpoint.parents[1])["by_range"]

    reader = SemanticKittiReader(kitti_root, "val")
    true = torch.cat([frame.scan.labels for frame in reader])
    distance = torch.cat([frame.scan.xyz.norm(dim=1) for frame in reader])
    predicted = torch.cat(
        [reader.read_prediction(Path("run/predictions"), n) for n in reader.frame_ids]
    )
    scored = (distance >= 10) & (distance < 20) & (true > 0)
    ious = [iou(predicted[scored] == n, true[scored] == n).nan_to_num() for n in range(1, 20)]
    assert by_range["10-20m"]["miou"] == pytest.approx(float(sum(ious)) / 19)

    ringvox(
        "show", "semantickitti", kitti_root, "run", "run/predictions", "--out", "a.pdf", "a.html"
    )
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")
    assert '"titles": ["run", "run/predictions", "truth"]' in Path("a.html").read_text()


def test_transforms_change_an_evaluation_repeatably_and_are_named(ringvox, checkpoint, capsys):
    noise = ["--data.transforms+=RangeNoise", "--data.transforms.deviation=0.5"]
    for run in "ab":
        ringvox("validate", f"--ckpt_path={checkpoint}", *noise, f"--run_dir={run}")
    assert metrics(Path("a"))["miou"] == metrics(Path("b"))["miou"]
    assert metrics(Path("a"))["miou"] != metrics(checkpoint.parents[1])["miou"]
    assert "Transformed by RangeNoise(deviation 0.5)." in capsys.readouterr().out
    with pytest.raises(SystemExit, match="not for transformed ones"):
        ringvox("predict", f"--ckpt_path={checkpoint}", *noise, "--run_dir=c")
    with pytest.raises(SystemExit, match="only for fit"):
        ringvox("validate", f"--ckpt_path={checkpoint}", "--data.train_transforms+=Rotate")


@pytest.mark.parametrize("option", ["transforms", "train_transforms"])
def test_only_transforms_reach_the_validation_frames(kitti_root, option):
    plain = Augmentation(laser_mix=0, polar_mix=0)
    data = SemanticKittiData(
        str(kitti_root), batch_size=1, augment=plain, **{option: [DropBeams()]}
    )
    train, val = (next(iter(loader)) for loader in (data.train_dataloader(), data.val_dataloader()))
    assert not (train.points.ring % 2).any()
    assert bool((val.points.ring % 2).any()) == (option == "train_transforms")


def test_a_transform_that_spoils_a_frame_is_named(kitti_root):
    class Forgetful(Transform):
        def __call__(self, frame, rng):
            return frame.scan

    data = SemanticKittiData(str(kitti_root), transforms=[Forgetful()])
    with pytest.raises(DataError, match="Forgetful gave a Scan"):
        next(iter(data.val_dataloader())).to("cpu")


def test_a_transform_may_not_drop_ray_iou_unasked(nuscenes_root):
    data = OpenOccupancyData(str(nuscenes_root), sweeps=0, ray_iou=True, transforms=[Rotate()])
    with pytest.raises(ConfigError, match="ray_iou false"):
        next(iter(data.val_dataloader())).to("cpu")


def test_rotate_is_rigid_and_tilts_by_its_angle(frame):
    before = frame.scan.xyz.double()
    after = Rotate(tilt=7)(frame, np.random.default_rng(0)).scan.xyz.double()
    rotation = torch.linalg.lstsq(before, after).solution
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(3).double(), atol=1e-5, rtol=0)
    assert float(rotation[2, 2].acos().rad2deg()) == pytest.approx(7, abs=1e-2)


def test_range_noise_keeps_each_point_on_its_beam(frame):
    before = frame.scan.xyz
    after = RangeNoise(0.1)(frame, np.random.default_rng(0)).scan.xyz
    assert float((after.norm(dim=1) - before.norm(dim=1)).std()) == pytest.approx(0.1, rel=0.1)
    assert torch.cosine_similarity(before, after).min() > 1 - 1e-6
