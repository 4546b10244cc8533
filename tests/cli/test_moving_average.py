import json
from pathlib import Path

import pytest
import torch
from helpers import small_rapid_seg
from lightning import Trainer

from ringvox.checkpoint.file import read_checkpoint
from ringvox.training import Optimiser, SegmentationTask, SemanticKittiData, Task

NAME = "network.ring_segmenter.head.layers.1.bias"


def test_the_checkpoint_has_the_average_and_scores_as_logged(ringvox, options, monkeypatch):
    history = []
    step = Task.optimizer_step

    def recording(task, *args, **kwargs):
        step(task, *args, **kwargs)
        history.append(task.state_dict()[NAME].clone())

    monkeypatch.setattr(Task, "optimizer_step", recording)
    ringvox("fit", *options["seg"], "--model.optimiser.moving_average=0.3", "--run_dir=run")
    average = history[0]
    for count, weight in enumerate(history[1:], 1):
        average = weight.lerp(average, min(0.3, (1 + count) / (10 + count)))
    torch.testing.assert_close(read_checkpoint("run/checkpoints/last.ckpt").weights[NAME], average)
    ringvox("validate", "--ckpt_path=run/checkpoints/last.ckpt", "--run_dir=again")
    first, second = (json.loads(Path(run, "metrics.json").read_text()) for run in ("run", "again"))
    assert first["per_class"] == second["per_class"]


def test_it_resumes_exactly(ringvox, options, monkeypatch):
    fit = "fit", *options["seg"], "--model.optimiser.moving_average=0.9", "--save_minutes=0.00001"
    ringvox(*fit, "--run_dir=whole")
    begin = Task.on_train_batch_start

    def failing(task, *args):
        if task.global_step == 6:
            raise KeyError
        begin(task, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(Task, "on_train_batch_start", failing)
        ringvox(*fit, "--run_dir=parts")
    ringvox(*fit, "--run_dir=parts")
    whole, parts = (
        read_checkpoint(f"{run}/checkpoints/last.ckpt").weights for run in ("whole", "parts")
    )
    torch.testing.assert_close(parts, whole)


def test_a_stock_trainer_averages_too(kitti_root):
    data = SemanticKittiData(kitti_root, epoch_size=4)
    task = SegmentationTask(small_rapid_seg(variant="unet"), Optimiser(moving_average=0.9))
    trainer = Trainer(max_epochs=1, logger=False, default_root_dir="stock", limit_val_batches=0)
    trainer.fit(task, data)
    stored = torch.load(trainer.checkpoint_callback.best_model_path)
    assert not torch.equal(stored["state_dict"][NAME], stored["current_model_state"][NAME])
