"""Fixtures for the tests that use a stock Lightning Trainer."""

import pytest

from ringvox.training import SemanticKittiData


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    """Run each test in its own empty folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def kitti_data(kitti_root):
    """A segmentation data module whose epoch is four steps of one frame."""
    return SemanticKittiData(root=kitti_root, batch_size=1, epoch_size=4)
