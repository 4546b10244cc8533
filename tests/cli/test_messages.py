"""What a run prints about itself, and that the commands that it suggests work."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from run_helpers import (
    LAST,
    NO_VALIDATION,
    PLAIN_UNET,
    VALIDATE_ONE_FRAME,
    assert_same_weights,
    callback_option,
    metrics,
    saved,
)

import ringvox as package
from ringvox.datasets import SemanticKittiReader
from ringvox.recipes import recipe_names
from ringvox.training import Task


def suggested_command(printed, introduction):
    """Return the arguments of the `ringvox` command that was printed after `introduction`."""
    return shlex.split(re.search(f"{introduction}: ringvox (.*)", printed)[1])


def test_a_saved_config_repeats_a_run_which_describes_itself_and_suggests_working_commands(
    trained, ringvox, kitti_root, capsys
):
    original = trained("seg")
    capsys.readouterr()
    ringvox("fit", "-c", original / "config.yaml")
    printed = capsys.readouterr().out
    (run,) = Path("runs").iterdir()
    assert_same_weights(run, original)

    checkpoint = run / "checkpoints/last.ckpt"
    count = sum(weight.numel() for weight in package.load(checkpoint).network.parameters())
    assert printed.startswith(f"Model: C-RAPiD-Seg with our changes; {count:,} parameters")
    assert "Stages: autoencoder (steps 1-1), ring (steps 2-7), class (steps 8-10)" in printed
    assert re.search(r"Step 4 of 10: stage ring, .*val/miou \d", printed)
    assert "\r" not in printed  # a log file gets lines, and no progress bar
    assert "wandb sync" in printed
    assert "SYNTHETIC" in printed
    assert "traffic-sign" in printed  # in the table of classes
    assert printed.splitlines()[-2].startswith(f"Checkpoint: {checkpoint}")

    reader = SemanticKittiReader(kitti_root)
    present = {int(label) for name in reader.frame_ids for label in reader.truth(name).unique()}
    classes = list(enumerate(reader.label_space.names))[1:]
    absent = [name for label, name in classes if label not in present]
    assert absent
    assert re.findall(r"(\S+) +│ \(absent\) 0.0", printed) == absent == metrics(run)["absent"]

    ringvox("predict", "--ckpt_path", checkpoint)
    ringvox(*suggested_command(capsys.readouterr().out, "Next"))
    assert f"{100 * metrics(run)['miou']:.1f}" in capsys.readouterr().out

    pytest.importorskip("pypcd4")
    shutil.copytree(kitti_root / "sequences/08/velodyne", "SCANS")
    ringvox(*suggested_command(printed, "to label your scans"))
    assert len(list(Path("labelled").glob("*.pcd"))) == 3


def test_a_run_stopped_early_names_its_stage_and_keeps_that_stage_s_best(
    fit_seg, without_wandb, monkeypatch, capsys
):
    scores = {1: 0.9, 2: 0.2, 3: 0.4, 4: 0.3}  # by step; the first is in the autoencoder's stage
    monkeypatch.setattr(Task, "miou", property(lambda task: scores[task.global_step]))
    stopping = callback_option("EarlyStopping", monitor="val/miou", mode="max", patience=3)
    fit_seg(stopping, "--data.epoch_size=2", VALIDATE_ONE_FRAME)
    printed = capsys.readouterr().out
    assert "weights of the stage `ring`" in printed
    assert "before `class`" in printed
    assert saved()["global_step"] == 4
    assert saved(name="best")["global_step"] == 3


def test_a_progress_bar_of_the_user_s_replaces_ringvox_s(fit_seg, without_wandb, capsys):
    fit_seg("--trainer.max_steps=2", NO_VALIDATION, callback_option("RichProgressBar"))
    printed = capsys.readouterr().out
    assert "Epoch 0" in printed
    assert "Step 1 of" not in printed


def test_every_cpu_recipe_validates_on_at_most_32_frames(ringvox, capsys):
    limits = set()
    for recipe in recipe_names():
        if recipe.endswith("-cpu"):
            with pytest.raises(SystemExit, match="0"):
                ringvox("fit", "-c", recipe, "--print_config")
            config = yaml.safe_load(capsys.readouterr().out)
            limits.add(config["data"]["init_args"]["val_frames"])
    assert limits == {32}


def test_val_frames_are_spread_over_the_split_and_the_score_is_marked_as_a_subset_s(
    fit_seg, ringvox, kitti_copy, without_wandb, monkeypatch, capsys
):
    sequence = kitti_copy / "sequences/08"
    for number in range(3, 40):
        (sequence / f"velodyne/{number:06d}.bin").symlink_to("000000.bin")
        (sequence / f"labels/{number:06d}.label").symlink_to("000000.label")
    validated = []
    validation_step = Task.validation_step

    def recording_step(task, batch, batch_idx):
        validated.extend(batch.frame_ids)
        return validation_step(task, batch, batch_idx)

    monkeypatch.setattr(Task, "validation_step", recording_step)
    fit_seg(f"--data.root={kitti_copy}", "--data.val_frames=4", "--trainer.max_steps=1", PLAIN_UNET)
    printed = capsys.readouterr().out
    assert validated == ["08/000005", "08/000015", "08/000025", "08/000035"]
    assert metrics()["subset"]
    assert "SUBSET from all over it, 4 of 40 frames" in printed

    validated.clear()
    validate = suggested_command(printed, "to score the whole split")
    assert LAST in validate
    ringvox(*validate, "--trainer.limit_val_batches=2", "--run_dir=whole")
    assert validated == ["08/000000", "08/000001"]
    assert not metrics("whole")["subset"]
