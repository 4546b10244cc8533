"""Weight averaging in `fit`: ringvox's `moving_average`, and Lightning's own callback."""

import pytest
import torch
from run_helpers import (
    LAST,
    VALIDATE_ONE_FRAME,
    VALIDATE_ONLY_AT_THE_END,
    callback_option,
    metrics,
    saved,
    stop_early_in,
)

import ringvox as package
from ringvox.training import Task

pytestmark = pytest.mark.usefixtures("without_wandb")

WATCHED_WEIGHT = "network.ring_segmenter.head.layers.1.bias"


def test_the_checkpoint_holds_the_moving_average_that_was_scored_and_resumes_exactly(
    fit_seg, ringvox, monkeypatch
):
    decay = 0.3
    averaging = [f"--model.optimiser.moving_average={decay}", VALIDATE_ONLY_AT_THE_END]
    history = []
    optimizer_step = Task.optimizer_step

    def recording_step(task, *args, **kwargs):
        optimizer_step(task, *args, **kwargs)
        history.append(task.state_dict()[WATCHED_WEIGHT].clone())

    with monkeypatch.context() as patch:
        patch.setattr(Task, "optimizer_step", recording_step)
        fit_seg(*averaging)
    average = history[0]
    for count, weight in enumerate(history[1:], 1):
        warming_up = (1 + count) / (10 + count)
        average = weight.lerp(average, min(decay, warming_up))
    torch.testing.assert_close(saved()["state_dict"][WATCHED_WEIGHT], average)

    ringvox("validate", "--ckpt_path", LAST, "--run_dir=scored")
    assert metrics("scored")["per_class"] == metrics()["per_class"]

    def failing_step(task, *args, **kwargs):
        if task.global_step == 6:
            raise InterruptedError
        optimizer_step(task, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Task, "optimizer_step", failing_step)
        fit_seg(*averaging, "--save_minutes=0", "--run_dir=resumed")
    fit_seg(*averaging, "--run_dir=resumed")
    torch.testing.assert_close(saved("resumed")["state_dict"], saved()["state_dict"])


@pytest.mark.parametrize("stage", ["ring", "class"])
def test_with_lightning_s_ema_a_checkpoint_has_its_stage_and_scores_as_logged(
    stage, fit_seg, ringvox
):
    short = ["--trainer.max_steps=4", "--data.epoch_size=4", VALIDATE_ONE_FRAME]
    fit_seg(*short, callback_option("EMAWeightAveraging", decay=0.9), stop_early_in(stage))
    assert metrics()["stage"] == package.load(LAST).network.stage == stage
    ringvox("validate", "--ckpt_path", LAST, VALIDATE_ONE_FRAME, "--run_dir=scored")
    assert metrics("scored") == metrics()

    with pytest.raises(SystemExit, match=r"callbacks was .*EMAWeightAveraging"):
        fit_seg(*short)  # resuming without the averaging
