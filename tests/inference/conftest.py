from pathlib import Path

import numpy as np
import pytest

import ringvox
from ringvox.datasets import SemanticKittiReader

RELEASED = Path(__file__).parents[1] / "released/0.1.0"


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def checkpoint():
    return RELEASED / "seg/checkpoints/last.ckpt"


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
    """What `ringvox predict` gave for that scan."""
    return np.load(checkpoint.parents[1] / "expected.npz")["labels"]
