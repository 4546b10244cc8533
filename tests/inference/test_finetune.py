"""The recipe `seg/finetune` on a folder of a user's labelled scans."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("pypcd4")
from scan_files import points_of, save_bin, save_las, save_pcd

import ringvox as package
from ringvox.checkpoint.file import read_checkpoint
from ringvox.datasets import SemanticKittiReader
from ringvox.datasets.label_spaces import label_space_of
from ringvox.datasets.own.reader import FolderReader
from ringvox.errors import DataError
from ringvox.sensors import Conventions

GROUND = (9, 10, 11, 17)


@pytest.fixture
def root(kitti_root):
    """A folder of scans in millimetres, in which the ground has the id 1 and the rest 2."""
    reader = SemanticKittiReader(kitti_root, "trainval")
    for split, frame_ids in (("train", reader.frame_ids[:9:3]), ("val", ["08/000000"])):
        Path("mine", split).mkdir(parents=True)
        for number, frame_id in enumerate(frame_ids):
            scan = reader.frame(frame_id).scan.moved(lambda xyz: xyz * 1000)
            ids = ((2 - np.isin(scan.labels, GROUND)) * (scan.labels.numpy() > 0)).astype("<u4")
            if number == 1:
                save_bin(f"mine/{split}/{number}.bin", points_of(scan))
                ids.tofile(f"mine/{split}/{number}.label")
            else:
                save_pcd(f"mine/{split}/{number}.pcd", points_of(scan, label=ids))
    return Path("mine")


def fit(ringvox, checkpoint, *extra):
    """Fine-tune on the folder `mine`, and return the weights."""
    places = "--init_from", checkpoint, "--data.root=mine", "--run_dir=run"
    ringvox("fit", "-c", "seg/finetune", *places, "--data.conventions.units=mm", *extra)
    return torch.load("run/checkpoints/last.ckpt")["state_dict"]


def test_fine_tuning_learns_new_classes_and_keeps_the_scans_conventions(
    root, ringvox, checkpoint, scan
):
    fit(
        ringvox,
        checkpoint,
        "--data.classes=[ground, things]",
        "--trainer.max_steps=60",
        "--model.optimiser.learning_rate=0.02",
    )
    scores = json.loads(Path("run/metrics.json").read_text())
    assert list(scores["per_class"]) == ["ground", "things"] and scores["miou"] > 0.75
    labels = package.load("run/checkpoints/last.ckpt")(
        points_of(scan.moved(lambda xyz: xyz * 1000))
    )
    right = (labels == 2 - np.isin(scan.labels, GROUND))[scan.labels > 0]
    assert right.mean() == pytest.approx(scores["accuracy"], abs=0.002)
    ringvox("validate", "--ckpt_path=run/checkpoints/last.ckpt", "--run_dir=again")
    assert json.loads(Path("again/metrics.json").read_text())["miou"] == scores["miou"]


def test_all_but_the_head_starts_from_the_checkpoint(root, ringvox, checkpoint):
    classes = "--data.classes={z: [2], a: [1]}"
    after = fit(
        ringvox, checkpoint, classes, "--trainer.max_steps=3", "--model.optimiser.learning_rate=0"
    )
    for name, weight in read_checkpoint(checkpoint).weights.items():
        if ".head." in name:
            assert len(after[name]) == 2
        elif "ring_segmenter" in name and name.endswith("weight"):
            assert torch.equal(after[name], weight)
    assert package.load("run/checkpoints/last.ckpt").label_space.names == ("ignored", "z", "a")


def test_a_network_of_another_size_is_refused_and_not_partly_loaded(root, ringvox, checkpoint):
    with pytest.raises(SystemExit, match="does not fit this model"):
        fit(ringvox, checkpoint, "--data.classes=[a, b]", "--model.network.point_width=12")


def test_ids_are_mapped_to_classes_and_an_unknown_id_is_named(root):
    def truth(classes, ignored=(0,), units="mm"):
        space = label_space_of(classes, ignored)
        return FolderReader(root, "val", space, Conventions(units=units), None).truth("val/0.pcd")

    plain = truth(["ground", "things"])
    assert torch.equal(truth({"rest": [0, 2], "ground": [1]}), 1 + (plain == 1))
    with pytest.raises(DataError, match=r"0\.pcd has the label 2 in label, which no class has"):
        truth({"ground": [1], "other": [7]})
    with pytest.raises(DataError, match=r"--data\.conventions\.units mm"):
        truth(["ground", "things"], units="m")


def test_a_class_without_training_points_stops_the_run_before_it_starts(root, ringvox, checkpoint):
    with pytest.raises(SystemExit, match=r"No point of the split train has the class c.*\[3\]"):
        fit(ringvox, checkpoint, "--data.classes=[a, b, c]")
    assert not Path("run").exists()


def test_a_label_file_overrides_the_classification_that_every_las_has(root, scan):
    save_las(
        root / "val/1.las", points_of(scan, intensity=(scan.reflectivity * 255).round().numpy())
    )
    np.full(len(scan), 2, "<u4").tofile(root / "val/1.label")
    reader = FolderReader(root, "val", label_space_of(["a", "b"], [0]), Conventions(), None)
    assert (reader.truth("val/1.las") == 2).all()


def test_a_second_fine_tuning_keeps_the_conventions_and_resumes_without_its_source(
    root, ringvox, checkpoint
):
    short = ["--data.classes=[a, b]", "--trainer.max_steps=1"]
    fit(ringvox, checkpoint, *short)
    source = Path("run/checkpoints/last.ckpt").rename("first.ckpt")
    again = "fit", "-c", "seg/finetune", "--init_from", source, "--data.root=mine", "--run_dir=two"
    ringvox(*again, *short)
    source.unlink()
    ringvox(*again, *short)
    assert package.load("two/checkpoints/last.ckpt").conventions.units == "mm"
