"""Runs that are stopped, killed or starved, and then resumed by the same command."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import wandb
from helpers import run_in_own_group
from ranks import CONTEXT

from ringvox.checkpoint.file import read_checkpoint
from ringvox.errors import ConfigError
from ringvox.training import Task
from ringvox.training.run import directory as run_directory
from ringvox.training.run.directory import RunDirectory


@pytest.fixture(scope="module")
def fit(options):
    """Four epochs of three steps. Segmentation enters its last stage at step 8."""

    def arguments(task, run, *extra):
        length = ["--trainer.max_steps=-1", "--trainer.max_epochs=4", "--data.epoch_size=6"]
        quick = ["--trainer.limit_val_batches=1", "--data.device_batch_size=1"]
        quick += ["--model.network.split_threshold=1"] if task == "occ" else []
        return ["fit", *options[task], *length, *quick, f"--run_dir={run}", *extra]

    return arguments


@pytest.fixture(scope="module")
def left_alone(fit, ringvox, tmp_path_factory):
    runs = {}

    def run_of(task):
        if task not in runs:
            runs[task] = tmp_path_factory.mktemp("alone")
            ringvox(*fit(task, runs[task]))
        return runs[task]

    return run_of


def saved(run, name="last"):
    return torch.load(Path(run, f"checkpoints/{name}.ckpt"), weights_only=True)


def terminate(ringvox, arguments, hook, step):
    """Run until SIGTERM arrives in a Task's `hook`, once `step` steps are done."""
    original = getattr(Task, hook)

    def signalling(task, *args):
        if task.global_step == step:
            signal.raise_signal(signal.SIGTERM)
        return original(task, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(Task, hook, signalling)
        ringvox(*arguments)
    assert stopped.value.code == 143


def assert_same_run(run, expected):
    for key in ("global_step", "lr_schedulers"):
        assert saved(run)[key] == saved(expected)[key]
    torch.testing.assert_close(
        saved(run)["state_dict"], saved(expected)["state_dict"], rtol=0, atol=0
    )
    ours, theirs = (json.loads(Path(each, "metrics.json").read_text()) for each in (run, expected))
    assert ours["per_class"] == theirs["per_class"]


@pytest.mark.parametrize("task", ["seg", "occ"])
def test_stopped_after_two_of_four_epochs_it_ends_on_the_same_weights(
    task, fit, left_alone, ringvox
):
    terminate(ringvox, fit(task, "run"), "on_train_batch_start", step=5)
    assert saved("run")["global_step"] == 6
    ringvox(*fit(task, "run"))
    assert_same_run("run", left_alone(task))


def test_stopped_anywhere_it_keeps_its_weights_best_score_and_wandb_run(fit, left_alone, ringvox):
    stops = [("on_train_batch_start", 0), ("on_train_batch_start", 7), ("on_train_batch_start", 9)]
    for (hook, step), done in zip([*stops, ("validation_step", 12)], (1, 8, 10, 12), strict=True):
        terminate(ringvox, fit("seg", "run", f"--data.num_workers={step % 2}"), hook, step)
        assert saved("run")["global_step"] == done
    ringvox(*fit("seg", "run"))
    assert_same_run("run", left_alone("seg"))
    best, expected = saved("run", "best"), saved(left_alone("seg"), "best")
    assert (best["global_step"], best["callbacks"]) == (
        expected["global_step"],
        expected["callbacks"],
    )
    assert {path.stem[4:] for path in Path("run/wandb").glob("offline-*/run-*.wandb")} == {
        best["ringvox"]["run"]["wandb_id"]
    }


@pytest.mark.parametrize("length", ["--trainer.max_steps=6", "--trainer.max_epochs=2"])
def test_stopped_at_every_step_with_other_passes_and_paths_it_draws_the_same(
    length, fit, ringvox, kitti_copy, monkeypatch
):
    seen, step = [], Task.training_step

    def watched(task, batch, batch_idx):
        place = batch_idx // task.trainer.accumulate_grad_batches
        seen.extend((task.global_step, task.current_epoch, place, size) for size in batch.sizes)
        return step(task, batch, batch_idx)

    monkeypatch.setattr(Task, "training_step", watched)
    monkeypatch.setattr(wandb, "setup", None)  # which only takes time here
    ringvox(*fit("seg", "whole", length))
    for done in range(5):
        other = ["--data.device_batch_size=2", f"--data.root={kitti_copy}"] * (done % 2)
        terminate(ringvox, fit("seg", "run", length, *other), "on_train_batch_start", done)
    ringvox(*fit("seg", "run", length))
    assert len(seen) == 24 and seen[12:] == seen[:12]
    assert saved("run")["lr_schedulers"] == saved("whole")["lr_schedulers"]


def test_a_finished_run_is_left_as_it_is(fit, left_alone, ringvox, capsys):
    run = shutil.copytree(left_alone("seg"), "run")
    before = {path: path.read_bytes() for path in Path(run).glob("checkpoints/*")}
    ringvox(*fit("seg", run))
    assert "already finished" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in Path(run).glob("checkpoints/*")} == before


def test_kills_at_random_times(fit, ringvox):
    """It saves after every step, and each kill comes while or soon after it does."""
    arguments = fit(
        "seg",
        "run",
        "--save_minutes=0",
        "--trainer.max_epochs=10",
        "--trainer.check_val_every_n_epoch=99",
    )
    rng, last, steps = random.Random(0), Path("run/checkpoints/last.ckpt"), []
    for _ in range(5):
        child = CONTEXT.Process(target=run_in_own_group, args=[arguments], daemon=True)
        child.start()
        draft, deadline = last.with_name(f".last.ckpt.{child.pid}.part"), time.monotonic() + 200
        while not (last.exists() and draft.exists()):
            assert child.is_alive() and time.monotonic() < deadline
            time.sleep(0.001)
        time.sleep(rng.choice([0.02, 0.15]) * rng.random())
        os.killpg(child.pid, signal.SIGKILL)
        child.join()
        assert child.exitcode == -signal.SIGKILL
        steps.append(read_checkpoint(last).step)
    assert steps == sorted(steps) and steps[0] < steps[-1]
    ringvox(*arguments)
    ringvox(*arguments, "--run_dir=whole", "--save_minutes=9")
    assert_same_run("run", "whole")
    assert sorted(path.name for path in last.parent.iterdir()) == ["best.ckpt", "last.ckpt"]


def test_a_full_disk_leaves_the_last_checkpoint(fit, left_alone, ringvox, monkeypatch):
    terminate(ringvox, fit("seg", "run"), "on_train_batch_start", step=0)
    save, limits = torch.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def cramped(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with (
        monkeypatch.context() as patch,
        pytest.raises(SystemExit, match=r"last\.ckpt: File too large"),
    ):
        patch.setattr(torch, "save", cramped)
        ringvox(*fit("seg", "run"))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last.ckpt"]
    ringvox(*fit("seg", "run"))
    assert_same_run("run", left_alone("seg"))


@pytest.mark.parametrize(
    ("poison", "message"),
    [
        (lambda loss: loss * torch.nan, r"not finite at step \d, on the frames \d\d/\d{6}\."),
        (lambda loss: loss + (loss * 0).sqrt(), "weights are not finite after step 6"),
    ],
)
def test_a_loss_or_gradient_that_is_not_finite_spares_the_checkpoint(
    poison, message, fit, ringvox, monkeypatch
):
    step = Task.training_step
    monkeypatch.setattr(
        Task,
        "training_step",
        lambda self, batch, batch_idx: (poison if self.global_step == 5 else abs)(
            step(self, batch, batch_idx)
        ),
    )
    with pytest.raises(SystemExit, match=message):
        ringvox(*fit("seg", "run"))
    assert saved("run")["global_step"] == 3


@pytest.mark.parametrize("broken", [(wandb, "init"), (wandb.Run, "log"), (wandb.Run, "finish")])
def test_a_wandb_failure_does_not_stop_training(broken, fit, ringvox, monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr(*broken, fail)
        ringvox(*fit("seg", "run", "--trainer.max_steps=3"))
    wandb.finish()
    assert saved("run")["global_step"] == 3 and Path("run/metrics.json").exists()
    assert capsys.readouterr().out.count("not logged") == 1


def test_two_runs_cannot_write_to_one_directory(fit, ringvox, monkeypatch):
    monkeypatch.setattr(run_directory, "_PATIENCE", 0)
    run = RunDirectory(Path("run"))
    with run.claimed("fit", None):
        with pytest.raises(SystemExit, match="Another process is writing to run"):
            ringvox(*fit("seg", "run"))
        with run.claimed("predict", None), pytest.raises(ConfigError, match="Another process"):
            run.claimed("predict", None).__enter__()
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize(
    ("status", "preempt_time", "requeued"),
    [
        (0, "", False),
        (1, "", False),
        (143, "", True),
        (138, "", True),
        (143, "2027-01-02", True),
        (143, "N/A", False),
    ],
    ids=["finished", "failed", "time limit", "while starting", "pre-empted", "cancelled"],
)
def test_the_slurm_template_requeues_a_run_that_saved(status, preempt_time, requeued, tmp_path):
    signalled = "kill -TERM $PPID" if preempt_time else ""  # the batch shell gets it too
    for name, script in {
        "srun": f'printf "%s|" srun "$@"\n{signalled}\nexit {status}',
        "scontrol": 'printf "%s|" scontrol "$@"',
        "squeue": f"echo {preempt_time}",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    environment["SLURM_CPUS_PER_TASK"] = "6"
    command = ["bash", Path(__file__).parents[2] / "scripts/slurm.sbatch", "--data.root", "a $b"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    expected = (
        "srun|--wait=30|--cpus-per-task=6|ringvox|fit|--run_dir|runs/slurm-7|--data.root|a $b|"
    )
    assert (result.stdout, result.returncode) == (
        expected + "scontrol|requeue|7|" * requeued,
        status,
    )
