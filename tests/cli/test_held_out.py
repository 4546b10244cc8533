"""A score says whether its frames were trained on, which data module read them, and its rule."""

import shutil
from pathlib import Path

import pytest
from run_helpers import (
    LAST,
    NO_VALIDATION,
    PLAIN_UNET,
    RELEASED,
    VALIDATE_ONE_FRAME,
    last_checkpoint,
    metrics,
    wandb_starts,
)

STORED_RUNS = RELEASED / "0.3.0"


@pytest.fixture
def fit(fit_seg):
    """A function that trains one step in the directory `run`, and validates on one frame."""
    return lambda *extra: fit_seg("--trainer.max_steps=1", PLAIN_UNET, VALIDATE_ONE_FRAME, *extra)


@pytest.fixture
def seen_in_training(ringvox):
    """A function that validates a checkpoint into `scores`, and gives its `seen_in_training`."""

    def validate(*extra, checkpoint=LAST):
        shutil.rmtree("scores", ignore_errors=True)
        ringvox(
            "validate", f"--ckpt_path={checkpoint}", VALIDATE_ONE_FRAME, "--run_dir=scores", *extra
        )
        return metrics("scores")["seen_in_training"]

    return validate


def test_a_score_on_training_frames_is_marked_by_every_command_and_in_wandb(
    fit, ringvox, seen_in_training, kitti_root, capsys
):
    fit("--data.train_split=trainval")
    assert metrics()["seen_in_training"] is True
    assert "SEEN IN TRAINING" in capsys.readouterr().out
    assert seen_in_training() is True

    ringvox("predict", "--ckpt_path", LAST)
    capsys.readouterr()
    ringvox("score", "semantickitti", kitti_root, "run")
    assert "SEEN IN TRAINING" in capsys.readouterr().out
    ringvox("report", "run", "--out=report")
    assert "seen in training" in Path("report/table.tex").read_text()

    starts = wandb_starts("run") + wandb_starts("scores")
    assert len(starts) == 3
    for config, tags in starts:
        assert config["seen_in_training"]
        assert "seen_in_training" in tags


def test_a_held_out_score_is_not_marked_even_after_its_data_has_moved(
    fit, seen_in_training, kitti_copy, without_wandb, capsys
):
    fit(f"--data.root={kitti_copy}")
    assert metrics()["seen_in_training"] is False
    assert "trained on" not in capsys.readouterr().out
    kitti_copy.rename("moved")
    assert seen_in_training("--data.root=moved") is False
    assert seen_in_training("--data.root=moved", "--data.val_split=train") is True


def test_a_split_file_used_for_both_is_marked_and_editing_it_makes_the_mark_unknown(
    fit, seen_in_training, without_wandb
):
    Path("one.txt").write_text("00/000000")
    fit("--data.train_split=one.txt", "--data.val_split=one.txt")
    assert metrics()["seen_in_training"] is True
    assert seen_in_training("--data.val_split=val") is False
    Path("one.txt").write_text("01/000000")
    assert seen_in_training("--data.val_split=val") is None


def test_the_training_frames_of_every_earlier_init_from_checkpoint_count(fit, without_wandb):
    fit("--data.train_split=trainval", NO_VALIDATION)
    fit("--init_from", LAST, "--run_dir=second", NO_VALIDATION)
    fit("--init_from", last_checkpoint("second"), "--run_dir=third")
    assert metrics("third")["seen_in_training"] is True


def test_a_stock_trainer_s_checkpoint_knows_its_training_split_and_an_imported_one_does_not(
    seen_in_training, kitti_root, without_wandb, capsys
):
    data = [f"--data.root={kitti_root}", "--data.val_split=train"]
    assert seen_in_training(*data, checkpoint=last_checkpoint(STORED_RUNS / "stock")) is True
    assert seen_in_training(*data, checkpoint=last_checkpoint(STORED_RUNS / "imported")) is None
    assert "not known whether the model was trained" in capsys.readouterr().out


def test_scans_in_a_user_s_folder_are_compared_by_contents_and_not_by_name(
    ringvox, without_wandb, capsys
):
    shutil.copytree(STORED_RUNS / "finetune/data", "mine")  # train/a.bin differs from val/a.bin
    finetune = [
        "fit",
        "--config=seg/finetune",
        f"--init_from={last_checkpoint(STORED_RUNS / 'stock')}",
        "--trainer.max_steps=1",
        "--data.root=mine",
        "--data.classes=[ground, things]",
        "--data.conventions.units=mm",
    ]
    ringvox(*finetune, "--run_dir=run")
    assert metrics()["seen_in_training"] is False
    assert not metrics()["absent_scores_zero"]
    printed = capsys.readouterr().out
    assert "is left out of the mean" in printed
    assert "Data module: FolderData" in printed

    for suffix in ("bin", "label"):
        shutil.copy(f"mine/train/a.{suffix}", f"mine/val/copy.{suffix}")
    ringvox(*finetune, "--run_dir=again")
    assert metrics("again")["seen_in_training"] is True


def test_the_data_module_and_the_rule_for_absent_classes_are_recorded(trained, ringvox, kitti_root):
    data = metrics(trained("seg"))["data"]
    assert data["class_path"].endswith("SemanticKittiData")
    assert data["init_args"]["root"] == str(kitti_root)
    ringvox("report", trained("seg"), "--out=report")
    assert "data: SemanticKittiData; absent classes score 0" in Path("report/table.md").read_text()


def test_the_mark_is_unknown_if_the_split_file_of_an_init_from_checkpoint_is_gone(
    fit, ringvox, without_wandb
):
    Path("list.txt").write_text("08/000000")
    fit("--data.train_split=list.txt", NO_VALIDATION)
    Path("list.txt").unlink()
    fit("--init_from", LAST, "--run_dir=second")
    assert metrics("second")["seen_in_training"] is None
    ringvox("report", "second", "--out=report")
    assert "not known to be held out" in Path("report/table.md").read_text()


def test_the_mark_is_unknown_if_a_user_s_training_scans_are_gone(
    ringvox, seen_in_training, without_wandb
):
    shutil.copytree(STORED_RUNS / "finetune/data", "mine")
    Path("mine/list.txt").write_text("train/a.bin")
    ringvox(
        "fit",
        "--config=seg/finetune",
        f"--init_from={last_checkpoint(STORED_RUNS / 'finetune')}",
        "--trainer.max_steps=1",
        "--data.root=mine",
        "--data.train_split=mine/list.txt",
        "--run_dir=run",
    )
    shutil.rmtree("mine/train")
    assert seen_in_training() is None
