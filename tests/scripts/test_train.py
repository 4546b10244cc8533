"""How `make train` chooses a recipe, and passes its variables to scripts/train.py."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from ringvox.errors import RingvoxError
from ringvox.recipes import recipe_names

CHECKOUT = Path(__file__).parents[2]
train = runpy.run_path(str(CHECKOUT / "scripts/train.py"))


def test_the_recipe_suits_the_task_the_data_and_the_machine(kitti_root, nuscenes_root):
    expected = {
        ("seg", "", True): "seg/sample",
        ("occ", "", False): "occ/sample",
        ("seg", kitti_root, True): "seg/semantickitti",
        ("seg", kitti_root, False): "seg/semantickitti-cpu",
        ("seg", nuscenes_root, True): "seg/nuscenes",
        ("seg", nuscenes_root, False): "seg/nuscenes-cpu",
        ("occ", nuscenes_root, True): "occ/openoccupancy",
        ("occ", nuscenes_root, False): "occ/openoccupancy-cpu",
        ("occ", kitti_root, True): "occ/semantickitti",
        ("occ", kitti_root, False): "occ/semantickitti-cpu",
        ("joint", "", True): "joint/sample",
        ("joint", nuscenes_root, True): "joint/nuscenes",
        ("joint", nuscenes_root, False): "joint/nuscenes-cpu",
        ("joint", kitti_root, True): "joint/semantickitti",
        ("joint", kitti_root, False): "joint/semantickitti-cpu",
    }
    assert {case: train["choose_recipe"](*case) for case in expected} == expected
    chosen_only_by_name = ("fusion", "finetune", "litept", "warm", "paper", "occ3d", "surroundocc")
    assert sorted(expected.values()) == [
        name for name in recipe_names() if not any(word in name for word in chosen_only_by_name)
    ]


def test_occupancy_uses_the_first_benchmark_whose_labels_are_present(nuscenes_copy):
    for removed, benchmark in (("nuScenes-Occupancy", "occ3d"), ("gts", "surroundocc")):
        shutil.rmtree(nuscenes_copy.parent / removed)
        for task in ("occ", "joint"):
            assert train["choose_recipe"](task, nuscenes_copy, True) == f"{task}/{benchmark}"


def test_a_wrong_or_empty_data_variable_never_falls_back_to_the_sample(tmp_path, monkeypatch):
    for data in (tmp_path / "nowhere", tmp_path):
        with pytest.raises(RingvoxError, match=data.name):
            train["choose_recipe"]("seg", data, gpu=False)
    monkeypatch.setenv("RINGVOX_TASK", "seg")
    monkeypatch.setenv("RINGVOX_DATA_ORIGIN", "command line")
    with pytest.raises(RingvoxError, match="DATA is empty"):
        train["fit_arguments"](gpu=False)


def test_make_passes_on_a_path_without_expanding_its_special_characters(tmp_path):
    """Run the real Makefile, with an interpreter that only prints what it was given."""
    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\nprintf %s "$RINGVOX_DATA"\n')
    python.chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / ".venv/.installed").touch()
    data = "my 'data' $HOME; `true` $(CURDIR)"
    command = ["make", "-s", "-f", CHECKOUT / "Makefile", "train", "TASK=seg", f"DATA={data}"]
    result = subprocess.run([*command, "--no-print-directory"], cwd=tmp_path, capture_output=True)
    assert result.stdout.decode() == data
