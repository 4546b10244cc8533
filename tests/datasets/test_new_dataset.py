"""A dataset added as docs/extending.md says: one folder, a line in DATASETS, and recipes."""

import importlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from ringvox import datasets
from ringvox.errors import ConfigError
from ringvox.recipes import find_recipe
from ringvox.training import BenchmarkData

EXAMPLE = Path(__file__).parents[2] / "examples/yard_dataset.py"


@pytest.fixture
def root(kitti_root, tmp_path, monkeypatch):
    """A root of the example dataset, which is installed as ringvox.datasets.yard for one test."""
    monkeypatch.chdir(tmp_path)
    Path("source/yard").mkdir(parents=True)
    shutil.copy(EXAMPLE, "source/yard/__init__.py")
    monkeypatch.setattr(datasets, "__path__", [*datasets.__path__, str(tmp_path / "source")])
    dataset = importlib.import_module("ringvox.datasets.yard").DATASET
    for reader in dataset.readers:  # as importing ringvox.datasets does for each of DATASETS
        monkeypatch.setitem(datasets.READERS, reader.label_space.benchmark, reader)

    for split, sequence in (("train", "00"), ("val", "08")):
        Path("root", split).mkdir(parents=True)
        points = np.fromfile(kitti_root / f"sequences/{sequence}/velodyne/000000.bin", "<f4")
        points.tofile(f"root/{split}/a.bin")
        np.save(f"root/{split}/a.npy", 1 + (points[2::4] > -1.4))
    Path("root/yard.txt").touch()
    datasets.DATASETS.append(dataset)
    yield tmp_path / "root"
    datasets.DATASETS.remove(dataset)
    del sys.modules["ringvox.datasets.yard"], datasets.yard


def test_a_new_dataset_is_densified_and_checked(root, ringvox, capsys):
    ringvox("check", root)
    assert "no labels of yard-voxels" in capsys.readouterr().out
    ringvox("densify", root, "--out", root / "voxels")
    ringvox("check", root)
    printed = capsys.readouterr().out
    assert "Wrote 2 frames" in printed and "% of voxels" in printed and "No faults." in printed

    np.save(root / "val/a.npy", [1, 2])
    (findings,) = datasets.check_dataset(root)
    (fault,) = findings.faults
    assert "val/a, YardPointsReader.truth gave 2 labels" in fault


def test_a_dataset_of_points_alone_is_not_densified(root, ringvox):
    *_, yard = datasets.DATASETS
    datasets.DATASETS[-1] = replace(yard, readers=yard.readers[:1])
    try:
        with pytest.raises(SystemExit, match="no occupancy reader"):
            ringvox("densify", root, "--out", root / "voxels")
    finally:
        datasets.DATASETS[-1] = yard


@pytest.mark.parametrize(("task", "benchmark"), [("seg", "yard"), ("occ", "yard-voxels")])
def test_a_new_dataset_is_trained_on_validated_predicted_and_scored(task, benchmark, root, ringvox):
    recipe = yaml.safe_load(find_recipe(f"{task}/sample").read_text())
    options = {"benchmark": benchmark, "root": str(root)}
    recipe["data"] = {"class_path": "ringvox.training.BenchmarkData", "init_args": options}
    Path("yard.yaml").write_text(yaml.safe_dump(recipe))
    fit = ["fit", "-c", "yard.yaml", "--trainer.max_steps=3", "--run_dir=run"]
    labels = None
    if task == "occ":
        labels = str(root.parent / "labels")
        ringvox("densify", root, "--out", labels)
        fit += [f"--data.occupancy_root={labels}", "--model.network.polar_shape=[32, 32, 16]"]
    ringvox(*fit)
    ringvox("validate", "--ckpt_path=run/checkpoints/last.ckpt", "--run_dir=validated")
    ringvox("predict", "--ckpt_path=run/checkpoints/last.ckpt")
    report = datasets.score_predictions(benchmark, root, "run", occupancy_root=labels)
    validated = json.loads(Path("validated/metrics.json").read_text())
    assert report.as_dict()["per_class"] == validated["per_class"]
    assert (report.benchmark, report.densified) == (benchmark, task == "occ")


def test_a_new_dataset_gives_joint_frames(root, ringvox):
    ringvox("densify", root, "--out", root / "voxels")
    data = BenchmarkData(str(root), benchmark="yard", task="joint", batch_size=1)
    (batch,) = data.train_dataloader()
    assert batch.points.labels.any() and batch.occupancy[0].labels.any()


def test_an_unknown_benchmark_or_an_option_that_its_reader_lacks_is_refused(root, monkeypatch):
    with pytest.raises(ConfigError, match=r"no benchmark garden\. Give .*yard"):
        BenchmarkData(str(root), benchmark="garden")
    with pytest.raises(ConfigError, match="YardDrive has no sweeps"):
        BenchmarkData(str(root), benchmark="yard", sweeps=2).check("validate")
    monkeypatch.setattr(datasets.READERS["yard"], "__init__", lambda self, root, split: None)
    with pytest.raises(ConfigError, match=r"reader of yard .* 'sweeps'"):
        BenchmarkData(str(root), benchmark="yard", sweeps=2)
