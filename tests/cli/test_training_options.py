"""Optimisers, schedulers and other changes to training, given on the command line."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from run_helpers import (
    LAST,
    NO_VALIDATION,
    PLAIN_UNET,
    VALIDATE_ONE_FRAME,
    last_checkpoint,
    metrics,
    saved,
)

import ringvox as package
from ringvox.errors import DataError
from ringvox.training import SegmentationTask, Task

pytestmark = pytest.mark.usefixtures("without_wandb")


def scheduler(name, **options):
    """Return the config of one of torch's learning-rate schedulers."""
    return {"class_path": f"torch.optim.lr_scheduler.{name}", "init_args": options}


def saved_learning_rate():
    return saved()["optimizer_states"][0]["param_groups"][0]["lr"]


def test_optimiser_arguments_may_be_given_one_by_one_and_schedulers_may_be_nested(fit_seg):
    parts = [scheduler("ConstantLR", factor=1.0), scheduler("ExponentialLR", gamma=0.5)]
    sequence = scheduler("SequentialLR", schedulers=parts, milestones=[1])
    fit_seg(
        "--trainer.max_steps=3",
        NO_VALIDATION,
        f"--model.optimiser.scheduler={json.dumps(sequence)}",
        "--model.optimiser.kind.class_path=torch.optim.Adam",
        "--model.optimiser.kind.init_args.lr=0.1",
    )
    assert saved_learning_rate() == pytest.approx(0.1 * 0.5**2)
    kind = SegmentationTask.load_from_checkpoint(LAST).optimiser.kind
    assert kind["class_path"] == "torch.optim.Adam"


def test_the_checkpoint_holds_the_step_that_a_plateau_scheduler_took_after_the_epoch(
    fit_seg, monkeypatch
):
    losses = Task.losses

    def exit_in_the_third_step(task, batch):
        if task.global_step == 2:
            sys.exit("stopped by the test")
        return losses(task, batch)

    monkeypatch.setattr(Task, "losses", exit_in_the_third_step)
    monkeypatch.setattr(Task, "miou", property(lambda task: 0.5))  # never improves
    plateau = json.dumps(scheduler("ReduceLROnPlateau", patience=0))
    one_step_an_epoch = ["--data.epoch_size=2", "--trainer.max_steps=3", VALIDATE_ONE_FRAME]
    with pytest.raises(SystemExit, match="stopped by the test"):
        fit_seg(f"--model.optimiser.scheduler={plateau}", *one_step_an_epoch)
    assert saved_learning_rate() == pytest.approx(0.01 / 10)


def test_norm_statistics_are_frozen_for_the_last_fifth_of_an_occupancy_run(options, ringvox):
    ringvox("fit", *options["occ"], "--trainer.max_steps=5", NO_VALIDATION, "--run_dir=run")
    weights = saved()["state_dict"]
    assert {int(weights[name]) for name in weights if "num_batches_tracked" in name} == {4}


def test_a_training_step_may_skip_a_batch_by_returning_none(fit_seg, monkeypatch):
    training_step = Task.training_step

    def skip_the_second_batch(task, batch, batch_idx):
        return None if batch_idx == 1 else training_step(task, batch, batch_idx)

    monkeypatch.setattr(Task, "training_step", skip_the_second_batch)
    fit_seg("--trainer.max_steps=3", PLAIN_UNET, NO_VALIDATION)
    assert saved()["global_step"] == 3


def test_a_backbone_of_the_user_s_is_chosen_by_class_path_and_opens_only_with_trust(
    ringvox, kitti_root
):
    ringvox(
        "fit",
        "--config=seg/semantickitti",
        "--model.network.backbone=helpers.Pointwise",
        "--model.network.backbone.width=5",
        f"--data.root={kitti_root}",
        "--data.batch_size=1",
        "--data.num_workers=0",
        "--trainer.max_steps=3",
        VALIDATE_ONE_FRAME,
        "--run_dir=run",
    )
    with pytest.raises(DataError, match=r"names helpers\.Pointwise"):
        package.load(LAST)
    network = package.load(LAST, trust=True).network
    assert network.class_segmenter.backbone.widths == {1: 5}


def test_classes_may_have_the_same_names_as_option_groups(trained, ringvox, kitti_root):
    scan = kitti_root / "sequences/00/velodyne/000000.bin"
    points = np.fromfile(scan, "<f4").reshape(-1, 4)
    labels = 1 + np.arange(len(points), dtype="<u4") % 3
    for split in ("train", "val"):
        Path("mine", split).mkdir(parents=True)
        shutil.copy(scan, f"mine/{split}/a.bin")
        labels.tofile(f"mine/{split}/a.label")
    ringvox(
        "fit",
        "--config=seg/finetune",
        f"--init_from={last_checkpoint(trained('seg'))}",
        "--data.root=mine",
        "--data.classes={data: [1], model: [2], network: [3]}",
        "--trainer.max_steps=1",
        "--run_dir=run",
    )
    assert package.load(LAST).label_space.names[1:] == ("data", "model", "network")
    ringvox("validate", "--ckpt_path", LAST, "--run_dir=scored")
    assert list(metrics("scored")["per_class"]) == ["data", "model", "network"]
