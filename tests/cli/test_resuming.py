"""What may and may not change when a run is resumed, and what the resumed run keeps."""

import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from run_helpers import (
    BEST,
    LAST,
    NO_VALIDATION,
    PLAIN_UNET,
    VALIDATE_ONE_FRAME,
    VALIDATE_ONLY_AT_THE_END,
    copy_run,
    file_contents,
    last_checkpoint,
    saved,
    stop_early_in,
)

from ringvox.datasets import Reader
from ringvox.training import LidarData, OpenOccupancyData, SemanticKittiData

pytestmark = pytest.mark.usefixtures("without_wandb")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--trainer.max_steps=20", "trainer.max_steps was 10 and is now 20"),
        ("--model.optimiser.learning_rate=1", "model.optimiser.learning_rate was 0.01"),
        ("--model.network.point_width=8", "model.network.point_width was 16 and is now 8"),
        ("--data.train_split=trainval", "training frames of trainval .* not those that train "),
        ("--seed_everything=1", "seed_everything was 0"),
    ],
)
def test_resuming_with_other_options_is_refused(option, message, trained, fit_seg):
    copy_run(trained("seg"))
    with pytest.raises(SystemExit, match=message) as stopped:
        fit_seg(option)
    assert len(str(stopped.value)) < 600


@pytest.mark.parametrize("name", ["labels/000001.label", "velodyne/000001.bin"])
def test_resuming_on_other_data_under_the_same_names_is_refused(name, trained, fit_seg, kitti_copy):
    copy_run(trained("seg"))
    config = Path("run/config.yaml").read_bytes()
    path = kitti_copy / "sequences/05" / name
    np.roll(np.fromfile(path, "<u4"), 400).tofile(path)
    with pytest.raises(SystemExit, match=r"training frames of train .* are not those"):
        fit_seg(f"--data.root={kitti_copy}")
    assert Path("run/config.yaml").read_bytes() == config


def test_resuming_needs_the_same_init_from_checkpoint_though_its_file_may_move(
    trained, fit_seg, capsys
):
    short = ["--trainer.max_steps=1", NO_VALIDATION]
    shutil.copy(last_checkpoint(trained("seg")), "first.ckpt")
    torch.save(torch.load("first.ckpt") | {"epoch": 9}, "other.ckpt")
    fit_seg(*short, "--init_from=first.ckpt")
    config = Path("run/config.yaml").read_bytes()
    for start in (["--init_from=other.ckpt"], []):
        with pytest.raises(SystemExit, match=r"init_from was \S*first.ckpt"):
            fit_seg(*short, *start)
    assert Path("run/config.yaml").read_bytes() == config

    Path("first.ckpt").rename("moved.ckpt")
    fit_seg(*short, "--init_from=moved.ckpt")
    assert "Resuming from" in capsys.readouterr().out


def test_resuming_a_finished_run_leaves_its_checkpoints_as_they_are(trained, fit_seg, capsys):
    copy_run(trained("seg"))
    before = file_contents(Path("run/checkpoints").iterdir())
    fit_seg()
    assert "already finished" in capsys.readouterr().out
    assert file_contents(Path("run/checkpoints").iterdir()) == before


def test_a_run_stopped_in_the_last_stage_resumes_there_from_ckpt_path(options, ringvox):
    # max_steps, which is 10, must override max_epochs, which would be 8 steps.
    fit = ["fit", *options["seg"], "--trainer.max_epochs=2", VALIDATE_ONE_FRAME]
    ringvox(*fit, "--run_dir=run", stop_early_in("class"))
    stopped = saved()
    ringvox(*fit, "--ckpt_path", LAST)
    finished = saved()
    assert (stopped["global_step"], finished["global_step"]) == (8, 10)

    changed = [
        name
        for name, weight in finished["state_dict"].items()
        if not torch.equal(weight, stopped["state_dict"][name])
    ]
    assert "network.class_segmenter.head.layers.1.weight" in changed
    assert not any("ring_segmenter" in name for name in changed)


def test_a_run_killed_between_its_last_scores_and_best_ckpt_writes_that_on_resuming(fit_seg):
    short = ["--trainer.max_steps=2", PLAIN_UNET, VALIDATE_ONLY_AT_THE_END]
    fit_seg(*short)
    Path(BEST).unlink()  # last.ckpt and metrics.json are written before it
    fit_seg(*short)
    torch.testing.assert_close(saved(name="best")["state_dict"], saved()["state_dict"])


def test_resuming_with_other_validation_frames_loses_no_score_or_best_checkpoint(fit_seg):
    short = ["--trainer.max_steps=4", "--data.epoch_size=4"]
    fit_seg(*short, stop_early_in("ring"))
    best_on_all_frames = Path(BEST).read_bytes()
    fit_seg(*short, "--data.val_frames=1")
    assert Path("run/checkpoints/best-step2.ckpt").read_bytes() == best_on_all_frames

    finished = file_contents([BEST, "run/metrics.json"])
    fit_seg(*short, "--data.val_frames=2")
    assert file_contents([BEST, "run/metrics.json"]) == finished


@pytest.fixture
def stat_calls(monkeypatch):
    """How often `LidarData.check` has asked the file system about each scan or label file."""
    calls = Counter()
    stat = os.stat
    check = LidarData.check

    def counting_stat(path, **options):
        if Path(path).suffix in (".bin", ".label", ".npy"):
            calls[str(path)] += 1
        return stat(path, **options)

    def counted_check(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", counting_stat)
            return check(*args, **kwargs)

    monkeypatch.setattr(LidarData, "check", counted_check)
    monkeypatch.setattr(Reader, "screen", lambda *_: [])  # which reads a few frames in full
    return calls


@pytest.mark.parametrize("task", ["seg", "occ"])
def test_each_data_file_is_checked_once_at_the_start_and_not_on_resuming(
    task, options, ringvox, stat_calls, kitti_root, nuscenes_root
):
    # A new data module has yet to open its splits, so that is counted too.
    if task == "seg":
        SemanticKittiData(kitti_root).check("fit")
    else:
        OpenOccupancyData(nuscenes_root, sweeps=2).check("fit")
    assert len(stat_calls) > 20
    assert max(stat_calls.values()) == 1

    fit = ["fit", *options[task], "--trainer.max_steps=1", NO_VALIDATION, "--run_dir=run"]
    ringvox(*fit)
    assert max(stat_calls.values()) == 2
    stat_calls.clear()
    ringvox(*fit)
    assert not stat_calls
