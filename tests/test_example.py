"""The example of docs/extending.md."""

import json
from pathlib import Path

import numpy as np
import pytest

import ringvox as package
from ringvox.datasets import SemanticKittiReader

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_example_network_and_dataset_train_and_predict(
    ringvox, kitti_root, tmp_path, monkeypatch, capsys
):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    for split, frame_id in (("train", "00/000000"), ("val", "08/000000")):
        Path(split).mkdir()
        scan = SemanticKittiReader(kitti_root).scan(frame_id)
        points, labels = np.column_stack([scan.xyz, scan.reflectivity]), 1 + (scan.xyz[:, 2] > -1.4)
        np.savez(f"{split}/a.npz", points=points, rings=scan.ring, labels=labels)
    ringvox("fit", "-c", EXAMPLES / "point_mlp.yaml", "--data.root=.", "--run_dir=run")
    assert json.loads(Path("run/metrics.json").read_text())["miou"] > 0.9

    predict = ["predict", "--ckpt_path=run/checkpoints/last.ckpt"]
    with pytest.raises(SystemExit, match="not one of ringvox's classes"):
        ringvox(*predict)
    ringvox(*predict, "--trust_checkpoint=true")
    assert "ringvox score point_mlp.NpzReader" in capsys.readouterr().out
    ringvox("score", "point_mlp.NpzReader", ".", "run", "--json")
    scores = json.loads(capsys.readouterr().out)
    assert scores["miou"] == json.loads(Path("run/metrics.json").read_text())["miou"]
    ringvox("show", "point_mlp.NpzReader", ".", "run", "--out=a.png")
    assert Path("a.png").is_file()
    ringvox("check", ".", "--benchmark=point_mlp.NpzReader")
    assert "No faults" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Give a Reader's import path"):
        ringvox("score", "point_mlp.NpzData", ".", "run")
    predictor = package.load("run/checkpoints/last.ckpt", trust=True)
    np.testing.assert_array_equal(np.load("run/predictions/a.npy"), predictor(points))
