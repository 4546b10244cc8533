"""Fixtures for the tests that go through the command line."""

from unittest.mock import patch

import pytest
import wandb

REAL_WANDB_SETUP = wandb.setup


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    """Run each test in its own empty folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_wandb(monkeypatch):
    """Save each run the time that W&B takes: it fails to start, and the run goes on without it."""

    def fail(*args, **kwargs):
        raise RuntimeError("switched off for this test")

    monkeypatch.setattr(wandb, "setup", fail)


@pytest.fixture(scope="session")
def options(kitti_root, nuscenes_root):
    """The `fit` options, by task, of a run that learns a little in seconds.

    The `seg` run takes ten steps in epochs of four: one for the autoencoder, six for R and three
    for C.
    """
    common = ["--trainer.log_every_n_steps=1", "--data.batch_size=2"]
    return {
        "seg": [
            "-c",
            "seg/sample",
            f"--data.root={kitti_root}",
            *common,
            "--trainer.max_steps=10",
            "--data.epoch_size=8",
        ],
        "occ": [
            "-c",
            "occ/sample",
            f"--data.root={nuscenes_root}",
            *common,
            "--trainer.max_steps=30",
            "--data.epoch_size=60",
            "--model.network.polar_shape=[64, 64, 40]",
            "--model.network.trained_blocks=0.03",
            "--model.network.trained_voxels=2048",
            "--model.network.split_threshold=0.6",
        ],
        "joint": [
            "-c",
            "joint/sample",
            f"--data.root={kitti_root}",
            *common,
            "--trainer.max_steps=24",
            "--data.epoch_size=24",
            "--model.network.occ.polar_shape=[64, 64, 32]",
            "--model.network.occ.trained_blocks=0.05",
            "--model.network.occ.trained_voxels=2048",
            "--model.network.occ.split_threshold=0.9",
            "--model.network.occ.occupied_threshold=0.2",
        ],
    }


@pytest.fixture(scope="session")
def trained(ringvox, options, tmp_path_factory, with_pictures):
    """A function that gives the directory of a task's finished run, with its offline W&B log.

    Each task is trained once, when a test first asks for it. Do not write into the directory.
    """
    runs = {}

    def run_of(task):
        if task not in runs:
            runs[task] = tmp_path_factory.mktemp(task)
            with with_pictures(), patch.object(wandb, "setup", REAL_WANDB_SETUP):
                ringvox("fit", *options[task], "--run_dir", runs[task])
        return runs[task]

    return run_of


@pytest.fixture
def fit_seg(ringvox, options):
    """A function that trains `options["seg"]` in the directory `run`, with any further options."""
    return lambda *extra: ringvox("fit", *options["seg"], "--run_dir=run", *extra)
