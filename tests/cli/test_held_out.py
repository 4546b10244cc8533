"""A score says whether its frames were trained on, who read them, and how it is averaged."""

import json
import shutil
from pathlib import Path

import pytest

from ringvox.training.run import tracking

LAST = "run/checkpoints/last.ckpt"
RELEASED = Path(__file__).parents[1] / "released/0.3.0"


def metrics(run="run"):
    return json.loads(Path(run, "metrics.json").read_text())


@pytest.fixture
def fit(ringvox, options):
    quick = "--trainer.max_steps=1", "--model.network.variant=unet", "--run_dir=run"
    return lambda *extra: ringvox("fit", *options["seg"], *quick, *extra)


@pytest.fixture
def seen(ringvox):
    def validate(*extra, checkpoint=LAST):
        shutil.rmtree("scores", ignore_errors=True)
        quick = "--trainer.limit_val_batches=1", "--run_dir=scores"
        ringvox("validate", "--ckpt_path", checkpoint, *quick, *extra)
        return metrics("scores")["seen_in_training"]

    return validate


def test_trainval_is_marked_everywhere(fit, ringvox, seen, kitti_root, capsys, monkeypatch):
    runs, start = [], tracking._start
    monkeypatch.setattr(tracking, "_start", lambda *a: runs.append(start(*a)) or runs[-1])
    fit("--data.train_split=trainval")
    assert metrics()["seen_in_training"] is True and "SEEN IN TRAINING" in capsys.readouterr().out
    assert seen() is True
    ringvox("predict", "--ckpt_path", LAST)
    capsys.readouterr()
    ringvox("score", "semantickitti", kitti_root, "run")
    assert "SEEN IN TRAINING" in capsys.readouterr().out
    ringvox("report", "run", "--out=report")
    assert "seen in training" in Path("report/table.tex").read_text()
    assert all("seen_in_training" in run.tags and run.config["seen_in_training"] for run in runs)


def test_a_held_out_score_is_not_marked_even_after_its_data_has_moved(
    fit, seen, kitti_copy, capsys
):
    fit(f"--data.root={kitti_copy}")
    assert metrics()["seen_in_training"] is False and "trained on" not in capsys.readouterr().out
    moved = f"--data.root={kitti_copy.rename('moved')}"
    assert (seen(moved), seen(moved, "--data.val_split=train")) == (False, True)


def test_one_split_file_for_both_is_marked_and_an_edited_one_is_not_trusted(fit, seen):
    Path("one.txt").write_text("00/000000")
    fit("--data.train_split=one.txt", "--data.val_split=one.txt")
    assert metrics()["seen_in_training"] is True and seen("--data.val_split=val") is False
    Path("one.txt").write_text("01/000000")
    assert seen("--data.val_split=val") is None


def test_what_its_starting_point_was_trained_on_counts_too(fit):
    fit("--data.train_split=trainval")
    fit("--init_from", LAST, "--run_dir=second")
    fit("--init_from=second/checkpoints/last.ckpt", "--run_dir=third")
    assert metrics("third")["seen_in_training"] is True


def test_a_stock_trainer_s_checkpoint_knows_and_an_imported_one_does_not(seen, kitti_root, capsys):
    options = f"--data.root={kitti_root}", "--data.val_split=train"
    assert seen(*options, checkpoint=RELEASED / "stock/checkpoints/last.ckpt") is True
    assert seen(*options, checkpoint=RELEASED / "imported/checkpoints/last.ckpt") is None
    assert "not known whether the model was trained" in capsys.readouterr().out


def test_a_folder_s_scans_are_known_by_their_contents(ringvox, capsys):
    shutil.copytree(RELEASED / "finetune/data", "mine")  # train/a.bin is not val/a.bin
    start = "--init_from", RELEASED / "stock/checkpoints/last.ckpt", "--trainer.max_steps=1"
    start += "--data.classes=[ground, things]", "--data.conventions.units=mm"
    ringvox("fit", "-c", "seg/finetune", *start, "--data.root=mine", "--run_dir=run")
    assert metrics()["seen_in_training"] is False and not metrics()["absent_scores_zero"]
    printed = capsys.readouterr().out
    assert "is left out of the mean" in printed and "Data module: FolderData" in printed
    for suffix in ("bin", "label"):
        shutil.copy(f"mine/train/a.{suffix}", f"mine/val/copy.{suffix}")
    ringvox("fit", "-c", "seg/finetune", *start, "--data.root=mine", "--run_dir=again")
    assert metrics("again")["seen_in_training"] is True


def test_the_data_module_and_the_rule_for_absent_classes_are_recorded(trained, ringvox, kitti_root):
    recorded = metrics(trained("seg"))
    assert recorded["data"]["class_path"].endswith("SemanticKittiData")
    assert recorded["data"]["init_args"]["root"] == str(kitti_root)
    ringvox("report", trained("seg"), "--out=report")
    assert "data: SemanticKittiData; absent classes score 0" in Path("report/table.md").read_text()


def test_training_frames_that_are_gone_leave_it_unknown_down_the_line(fit, seen, ringvox):
    Path("list.txt").write_text("08/000000")
    fit("--data.train_split=list.txt")
    Path("list.txt").unlink()
    fit("--init_from", LAST, "--run_dir=second")
    assert metrics("second")["seen_in_training"] is None
    ringvox("report", "second", "--out=report")
    assert "not known to be held out" in Path("report/table.md").read_text()

    shutil.copytree(RELEASED / "finetune/data", "mine")
    Path("mine/list.txt").write_text("train/a.bin")
    start = "--init_from", RELEASED / "finetune/checkpoints/last.ckpt", "--trainer.max_steps=1"
    data = "--data.root=mine", "--data.train_split=mine/list.txt"
    ringvox("fit", "-c", "seg/finetune", *start, *data, "--run_dir=tuned")
    shutil.rmtree("mine/train")
    assert seen(checkpoint="tuned/checkpoints/last.ckpt") is None
