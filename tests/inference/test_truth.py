"""Labels never reach the input, predictions never stand for the truth, and a fine-tuning keeps
what its checkpoint knew."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pypcd4")
import torch
from scan_files import points_of, save_bin, save_las, save_pcd, save_ply

import ringvox as package
from ringvox.checkpoint.file import read_checkpoint
from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.datasets.label_spaces import label_space_of
from ringvox.datasets.own.reader import FolderReader
from ringvox.errors import DataError
from ringvox.sensors import Conventions

KITTI = SemanticKittiReader.label_space


def read_scan(label_field=None, classes=19, **conventions):
    """Read the first scan of mine/val as fine-tuning does."""
    space = label_space_of([f"class {n}" for n in range(classes)], [0])
    return FolderReader("mine", "val", space, Conventions(**conventions), label_field)[0].scan


def save_both(save, name, points):
    for split in ("train", "val"):
        save(Path("mine", split, name), points)


@pytest.fixture
def ids(scan, finetune):
    return np.random.default_rng(0).integers(1, 9, len(scan)).astype("u1")


def test_labels_in_the_fourth_column_are_not_the_intensity(scan, ids):
    np.save("mine/val/a.npy", np.column_stack([scan.xyz, ids]))
    with pytest.raises(DataError, match=r"apart from the labels.*conventions\.intensity_field"):
        read_scan("intensity")
    with pytest.raises(DataError, match="cannot be an input too"):
        read_scan("intensity", intensity_field="intensity")
    result = read_scan("intensity", intensity_field="none")
    assert np.array_equal(result.labels, ids) and len(result.reflectivity.unique()) == 1


def test_renumbered_labels_are_not_read_as_intensity_or_rings(scan, ids):
    save_pcd("mine/val/a.pcd", points_of(scan, reflectivity=ids * 20, ring=ids + 7))
    (ids * 20).astype("<u4").tofile("mine/val/a.label")
    result = read_scan(classes=200)
    assert torch.equal(result.reflectivity, scan.reflectivity)
    assert torch.equal(result.ring, scan.ring)


@pytest.mark.parametrize(("name", "field"), [("a.bin", "ring"), ("a.npy", "column_4")])
def test_labels_are_not_read_as_rings(name, field, scan, ids):
    rows = np.column_stack([scan.xyz, scan.reflectivity, 64 - scan.ring]).astype("f4")
    if name == "a.bin":
        rows.tofile("mine/val/a.bin")
    else:
        np.save("mine/val/a.npy", rows)
    assert torch.equal(read_scan(field, classes=64).ring, scan.ring)


@pytest.mark.parametrize(("name", "save"), [("a.pcd", save_pcd), ("a.ply", save_ply)])
def test_a_labelled_copy_gives_its_true_labels_and_not_the_predictions(
    name, save, scan, ids, label
):
    save(Path(name), points_of(scan, classification=ids))
    label(name)
    Path("out", name).rename(f"mine/val/{name}")
    assert b"ringvox added label" in Path("mine/val", name).read_bytes()
    assert np.array_equal(read_scan().labels, ids)


def test_predictions_saved_again_by_another_program_are_not_taken_for_truth(scan, ids):
    ours = {"label": ids[::-1], "confidence": np.ones(len(ids), "f4")}
    save_pcd("mine/val/a.pcd", points_of(scan, classification=ids, **ours))
    assert np.array_equal(read_scan().labels, ids)
    renamed = {f"scalar_{name}": column.astype("f4") for name, column in ours.items()}
    for fields in (renamed, {"label": ids[::-1], "classification": ids}):
        save_pcd("mine/val/a.pcd", points_of(scan, **fields))
        with pytest.raises(DataError, match="may be a prediction"):
            read_scan()
    assert np.array_equal(read_scan("classification").labels, ids)


def test_corrected_copies_keep_the_classes_and_the_head(
    scan, label, finetune, checkpoint, ringvox, capsys
):
    save_las(Path("a.las"), points_of(scan, intensity=(scan.reflectivity * 255).round().numpy()))
    label("a.las")
    save_both(lambda path, _: path.write_bytes(Path("out/a.las").read_bytes()), "a.las", None)
    with pytest.raises(SystemExit, match=r"name their field: --data\.label_field label$"):
        finetune()
    after = finetune("--data.label_field=label", "--model.optimiser.learning_rate=0", steps=3)
    printed = capsys.readouterr().out
    assert "UNCORRECTED" in printed and "so they may fade" in printed and "road [9]" in printed
    space = after.spec.label_spaces["seg"]
    assert (space.names, space.colours) == (KITTI.names, KITTI.colours)
    heads = [name for name in after.weights if "ring_segmenter.head" in name]
    assert heads and all(
        torch.equal(after.weights[n], read_checkpoint(checkpoint).weights[n]) for n in heads
    )
    with pytest.raises(SystemExit, match="no labels but those that ringvox predicted"):
        ringvox(
            "validate", "--ckpt_path", after.path, "--data.root", shutil.copytree("mine", "new")
        )
    ringvox("validate", "--ckpt_path", after.path, "--data.root=mine")


@pytest.mark.parametrize("raw", [False, True])
def test_finetuning_tells_a_benchmark_s_raw_ids_from_class_numbers(raw, scan, finetune, ringvox):
    ids = np.array([each[0] for each in KITTI.raw_ids])[scan.labels] if raw else scan.labels.numpy()
    for split in ("train", "val"):
        Path("mine", split, "velodyne").mkdir()
        Path("mine", split, "labels").mkdir()
        save_bin(f"mine/{split}/velodyne/0.bin", points_of(scan))
        ids.astype("<u4").tofile(f"mine/{split}/labels/0.label")
    after = finetune()
    assert torch.equal(after.spec.label_spaces["seg"].classes_of(ids), scan.labels)
    ringvox("label", after.path, "mine/val/velodyne", "--out=out")
    car_ids = "10 252" if raw else "1"
    assert Path("out/classes.csv").read_text().splitlines()[2] == f"1,car,#6496f5,{car_ids}"
    ringvox("fit", "-c", "run/config.yaml", "--run_dir=run")  # and the run resumes


def test_a_fine_tuning_keeps_its_checkpoint_s_sensor(
    scan, ids, finetune, nuscenes_root, ringvox, checkpoint, capsys
):
    data = "--data=NuScenesData", f"--data.root={nuscenes_root}", "--data.epoch_size=2"
    run = "--trainer.max_steps=1", "--run_dir=first"
    ringvox("fit", "-c", "seg/finetune", "--init_from", checkpoint, *data, *run)
    save_both(save_pcd, os.fsdecode(b"caf\xe9.pcd"), points_of(scan, label=ids))
    after = finetune("--data.conventions.forward=x", source="first/checkpoints/last.ckpt")
    assert after.spec.sensor == NuScenesReader.sensor and after.spec.conventions.forward == "x"
    assert after.spec.label_spaces["seg"].names == NuScenesReader.label_space.names
    printed = capsys.readouterr().out
    assert "x ahead, from 1.84 m" in printed and "intensity is read as 0-1" in printed
    accuracy = json.loads(Path("run/metrics.json").read_text())["accuracy"]
    assert (package.load(after.path)(points_of(scan)) == ids).mean() == pytest.approx(accuracy)


def test_nan_is_unlabelled_and_the_remedy_for_an_unknown_id_works(scan, ids, finetune):
    labels = np.array([np.nan, 1, 2, -1], "f4")[ids % 4]
    save_both(save_ply, "a.ply", points_of(scan, scalar_Classification=labels))
    with pytest.raises(SystemExit, match="has the label -1") as refusal:
        finetune("--data.classes=[a, b]")
    after = finetune("--data.classes=[a, b]", *shlex.split(str(refusal.value))[-2:])
    space = after.spec.label_spaces["seg"]
    truth = FolderReader("mine", "val", space, Conventions(), None).truth("val/a.ply")
    assert np.array_equal(truth, np.nan_to_num(labels).clip(0))
