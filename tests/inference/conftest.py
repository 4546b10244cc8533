from pathlib import Path

import numpy as np
import pytest
import torch

import ringvox
from ringvox.checkpoint.file import read_checkpoint
from ringvox.datasets import SemanticKittiReader
from ringvox.models import PVP, RapidSeg
from ringvox.structures import Occupancy

RELEASED = Path(__file__).parents[1] / "released/0.1.0"


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def checkpoint():
    return RELEASED / "seg/checkpoints/last.ckpt"


@pytest.fixture
def label(ringvox, checkpoint):
    """Runs `ringvox label` with the segmentation checkpoint, into the folder `out`."""
    return lambda *args: ringvox("label", checkpoint, *args, "--out", "out")


@pytest.fixture
def refusal(label, capsys):
    """Runs `label` on an input that it must refuse, and returns the error messages."""

    def refused(*args):
        with pytest.raises(SystemExit):
            label(*args)
        return capsys.readouterr().err

    return refused


@pytest.fixture
def finetune(ringvox, checkpoint):
    """Fine-tunes on the folder `mine`, and returns the new checkpoint."""

    def fit(*options, source=checkpoint, steps=1):
        places = "--init_from", source, "--data.root=mine", "--run_dir=run"
        ringvox("fit", "-c", "seg/finetune", *places, f"--trainer.max_steps={steps}", *options)
        return read_checkpoint("run/checkpoints/last.ckpt")

    for split in ("train", "val"):
        Path("mine", split).mkdir(parents=True)
    return fit


@pytest.fixture(scope="session")
def occupancy_checkpoint():
    return RELEASED / "occ/checkpoints/last.ckpt"


@pytest.fixture(scope="session")
def predictor(checkpoint):
    return ringvox.load(checkpoint, "cpu")


@pytest.fixture(scope="session")
def scan(kitti_root):
    return SemanticKittiReader(kitti_root).frame("08/000000").scan


@pytest.fixture(scope="session")
def expected(checkpoint):
    """The labels that `ringvox predict` gave for `scan`, with the segmentation checkpoint."""
    return np.load(checkpoint.parents[1] / "expected.npz")["labels"]


@pytest.fixture
def seen(monkeypatch):
    """Replaces the networks by simple rules, and collects the scans that they are given.

    PVP gives class 1 to each voxel that holds a point. RAPiD-Seg gives class 9 to the points below
    -1.5 m and class 1 to the rest.
    """
    scans = []

    def voxels(network, batch):
        scans.append(batch.points)
        xyz = batch.points.xyz
        return [Occupancy.from_points(network.label_space.grid, xyz, torch.ones(len(xyz)).long())]

    def points(network, batch):
        scans.append(batch.points)
        low = batch.points.xyz[:, 2] < -1.5
        return 5.0 * torch.eye(network.label_space.num_classes)[8 * low.long()]

    monkeypatch.setattr(PVP, "forward", voxels)
    monkeypatch.setattr(RapidSeg, "forward", points)
    return scans
