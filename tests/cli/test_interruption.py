"""A run that is stopped, killed or fails keeps its checkpoint, and the same command finishes it."""

import signal
from pathlib import Path

import pytest
import torch
import wandb
from ranks import fit_until_killed, run_each
from run_helpers import (
    LAST,
    NO_VALIDATION,
    PLAIN_UNET,
    VALIDATE_ONE_FRAME,
    VALIDATE_ONLY_AT_THE_END,
    assert_same_weights,
    metrics,
    room_for,
    saved,
    wandb_ids,
)

from ringvox.training import Task


@pytest.fixture(scope="module")
def fit_command(options):
    """A function that gives the command line of a run in the directory `run`.

    The run has four epochs of three steps, and each step accumulates two passes. Segmentation
    enters its last stage after step 8.
    """

    def command(*extra, task="seg"):
        return [
            "fit",
            *options[task],
            "--trainer.max_steps=-1",
            "--trainer.max_epochs=4",
            "--data.epoch_size=6",
            "--data.device_batch_size=1",
            VALIDATE_ONE_FRAME,
            "--run_dir=run",
            *extra,
        ]

    return command


@pytest.fixture(scope="module")
def uninterrupted(fit_command, ringvox, tmp_path_factory):
    """The directory of a segmentation run that nothing interrupted."""
    run = tmp_path_factory.mktemp("uninterrupted")
    ringvox(*fit_command(f"--run_dir={run}"))
    return run


@pytest.fixture
def terminate(ringvox):
    """A function that runs a command, and sends SIGTERM from a hook of Task at a `global_step`."""

    def run(command, global_step, hook="on_train_batch_start"):
        original = getattr(Task, hook)

        def signalling(task, *args):
            if task.global_step == global_step:
                signal.raise_signal(signal.SIGTERM)
            return original(task, *args)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
            patch.setattr(Task, hook, signalling)
            ringvox(*command)
        assert stopped.value.code == 143

    return run


def assert_same_outcome(run, expected):
    """Assert that two runs ended with the same step, learning rate, weights and scores."""
    for key in ("global_step", "lr_schedulers"):
        assert saved(run)[key] == saved(expected)[key]
    assert_same_weights(run, expected)
    assert metrics(run)["per_class"] == metrics(expected)["per_class"]


def test_segmentation_stopped_anywhere_keeps_its_weights_best_score_and_wandb_run(
    fit_command, uninterrupted, terminate, ringvox
):
    # After the first step, at the end of an epoch, at the end of a stage, and inside the last one.
    for done, workers in [(1, 0), (6, 1), (8, 0), (10, 0)]:
        terminate(fit_command(f"--data.num_workers={workers}"), global_step=done - 1)
        assert saved()["global_step"] == done
    terminate(fit_command(), global_step=12, hook="validation_step")
    assert saved()["global_step"] == 12

    ringvox(*fit_command())
    assert_same_outcome("run", uninterrupted)
    best, expected = saved("run", "best"), saved(uninterrupted, "best")
    assert best["global_step"] == expected["global_step"]
    assert best["callbacks"] == expected["callbacks"]
    assert wandb_ids("run") == {best["ringvox"]["run"]["wandb_id"]}


def test_occupancy_stopped_between_epochs_ends_on_the_same_weights(
    fit_command, terminate, ringvox, without_wandb
):
    command = fit_command("--trainer.max_epochs=2", NO_VALIDATION, task="occ")
    ringvox(*command, "--run_dir=uninterrupted")
    terminate(command, global_step=2)
    assert saved()["global_step"] == 3
    ringvox(*command)
    assert saved()["lr_schedulers"] == saved("uninterrupted")["lr_schedulers"]
    assert_same_weights("run", "uninterrupted")


@pytest.mark.parametrize("length", ["--trainer.max_steps=4", "--trainer.max_epochs=2"])
def test_a_run_resumed_with_another_device_batch_or_root_draws_the_same_frames(
    length, fit_command, terminate, ringvox, kitti_copy, without_wandb, monkeypatch
):
    drawn = []
    training_step = Task.training_step

    def recording_step(task, batch, batch_idx):
        step_in_epoch = batch_idx // task.trainer.accumulate_grad_batches
        for points in batch.sizes:
            drawn.append((task.global_step, task.current_epoch, step_in_epoch, points))
        return training_step(task, batch, batch_idx)

    monkeypatch.setattr(Task, "training_step", recording_step)
    command = fit_command(length, "--data.epoch_size=4", PLAIN_UNET, VALIDATE_ONLY_AT_THE_END)
    ringvox(*command, "--run_dir=uninterrupted")
    expected = drawn.copy()
    assert len(expected) == 8

    drawn.clear()
    changed = [*command, "--data.device_batch_size=2", f"--data.root={kitti_copy}"]
    terminate(command, global_step=0)
    terminate(changed, global_step=1)
    terminate(command, global_step=2)
    ringvox(*changed)
    assert drawn == expected
    assert saved()["lr_schedulers"] == saved("uninterrupted")["lr_schedulers"]


def test_a_run_killed_while_saving_or_in_a_step_resumes_from_its_last_whole_checkpoint(
    fit_command, uninterrupted, ringvox, without_wandb
):
    command = fit_command("--save_minutes=0")  # saves after every step
    for step, while_saving, last_saved in [(5, True, 4), (10, False, 10)]:
        exit_codes, outputs = run_each(fit_until_killed, [{}], command, step, while_saving)
        assert exit_codes == [-signal.SIGKILL], outputs
        assert saved()["global_step"] == last_saved
    ringvox(*command)
    assert_same_outcome("run", uninterrupted)
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}


def test_a_full_disk_leaves_the_last_checkpoint_as_it_was(
    fit_command, terminate, ringvox, without_wandb, monkeypatch
):
    terminate(fit_command(), global_step=0)
    before = Path(LAST).read_bytes()
    monkeypatch.setattr(torch, "save", room_for(200_000)(torch.save))
    with pytest.raises(SystemExit, match=r"last\.ckpt: File too large"):
        ringvox(*fit_command())
    assert list(Path("run/checkpoints").iterdir()) == [Path(LAST)]
    assert Path(LAST).read_bytes() == before


def nan_loss(loss):
    return loss * torch.nan


def finite_loss_with_nan_gradient(loss):
    return loss + (loss * 0).sqrt()


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        (nan_loss, r"not finite at step \d, on the frames \d\d/\d{6}\."),
        (finite_loss_with_nan_gradient, "weights are not finite after step 2"),
    ],
)
def test_a_loss_or_gradient_that_is_not_finite_stops_the_run_and_is_not_saved(
    poison, message, fit_command, ringvox, without_wandb, monkeypatch
):
    training_step = Task.training_step

    def poisoned_step(task, batch, batch_idx):
        loss = training_step(task, batch, batch_idx)
        is_last_pass_of_second_step = task.global_step == 1 and batch_idx == 1
        return poison(loss) if is_last_pass_of_second_step else loss

    monkeypatch.setattr(Task, "training_step", poisoned_step)
    with pytest.raises(SystemExit, match=message):
        ringvox(*fit_command("--data.epoch_size=2"))  # so that each step is saved
    assert saved()["global_step"] == 1


@pytest.mark.parametrize(
    ("owner", "function"), [(wandb, "init"), (wandb.Run, "log"), (wandb.Run, "finish")]
)
def test_a_wandb_failure_is_reported_once_and_does_not_stop_training(
    owner, function, fit_command, ringvox, monkeypatch, capsys
):
    def fail(*args, **kwargs):
        raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr(owner, function, fail)
        ringvox(*fit_command("--trainer.max_steps=2", PLAIN_UNET))
    wandb.finish()
    assert metrics()["step"] == saved()["global_step"] == 2
    assert capsys.readouterr().out.count("not logged") == 1
