"""Runs that release 0.1.0 trained on the generated sample, with what it predicted from them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ringvox.datasets import OpenOccupancyReader, SemanticKittiReader


@pytest.fixture(params=["seg", "occ"])
def released(request, kitti_root, nuscenes_root, tmp_path):
    run = shutil.copytree(
        Path(__file__).parents[1] / "released/0.1.0" / request.param, tmp_path / "run"
    )
    root = kitti_root if request.param == "seg" else nuscenes_root
    return run, root, (SemanticKittiReader if request.param == "seg" else OpenOccupancyReader)(root)


def test_a_released_checkpoint_predicts_what_it_did(ringvox, released):
    run, root, reader = released
    Path("one.txt").write_text(reader.frame_ids[0])
    ringvox(
        *("predict", "--ckpt_path", run / "checkpoints/last.ckpt"),
        *("--data.root", root, "--data.predict_split=one.txt"),
    )
    labels = reader.read_prediction(run / "predictions", reader.frame_ids[0])
    labels = (labels if isinstance(labels, torch.Tensor) else labels.dense()).numpy()
    expected = np.load(run / "expected.npz")["labels"]
    assert len(np.unique(expected)) > 2
    assert (labels != expected).sum() < 0.002 * (expected > 0).sum()  # near-ties may round apart


def test_a_released_run_resumes_with_its_config(ringvox, released, capsys):
    run, root, _ = released
    checkpoint = run / "checkpoints/last.ckpt"
    before = checkpoint.read_bytes()
    ringvox("fit", "-c", run / "config.yaml", "--ckpt_path", checkpoint, "--data.root", root)
    assert "mIoU" in capsys.readouterr().out and checkpoint.read_bytes() == before
