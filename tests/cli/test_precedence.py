"""Whole runs in which the checkpoint, a recipe and the command line give different options."""

import re
from pathlib import Path

import pytest
import yaml
from run_helpers import LAST, NO_VALIDATION, VALIDATE_ONE_FRAME, last_checkpoint, metrics

pytestmark = pytest.mark.usefixtures("without_wandb")

FINER_VOXELS = {"model": {"init_args": {"network": {"init_args": {"voxel_size": 0.05}}}}}
PREDICT_WITH_R = "--model.network.predict_with_ring=true"


@pytest.fixture
def checkpoint(trained):
    """The last checkpoint of a finished segmentation run."""
    return last_checkpoint(trained("seg"))


def test_the_command_line_overrides_the_recipe_and_the_checkpoint_in_any_order(
    trained, checkpoint, ringvox
):
    Path("one.txt").write_text("00/000001")
    ringvox(
        "validate",
        "--model.tta=2",
        f"--config={trained('seg') / 'config.yaml'}",
        f"--ckpt_path={checkpoint}",
        "--data.val_split=one.txt",
        "--run_dir=run",
    )
    assert metrics()["tta"] == 2
    assert metrics()["frames"] == 1


def test_a_recipe_does_not_change_the_network_that_is_scored_but_the_command_line_does(
    trained, checkpoint, ringvox, kitti_root, capsys
):
    Path("finer.yaml").write_text(yaml.safe_dump(FINER_VOXELS))
    recipes = ["-c", "seg/sample", "-c", "finer.yaml"]
    validate = ["validate", *recipes, "--ckpt_path", checkpoint, f"--data.root={kitti_root}"]
    ringvox(*validate, "--run_dir=unchanged")
    assert metrics("unchanged")["per_class"] == metrics(trained("seg"))["per_class"]
    printed = capsys.readouterr().out
    assert re.search(r"stays as it was trained.* model\.network\.voxel_size", printed)

    ringvox(*validate, "--run_dir=changed", PREDICT_WITH_R, VALIDATE_ONE_FRAME)
    assert metrics("changed")["stage"] == "ring"


def test_a_recipe_that_names_the_checkpoint_does_not_change_its_network(
    trained, checkpoint, ringvox
):
    Path("finer.yaml").write_text(yaml.safe_dump(FINER_VOXELS | {"ckpt_path": str(checkpoint)}))
    ringvox("validate", "-c", "finer.yaml", "--run_dir=run")
    assert metrics()["per_class"] == metrics(trained("seg"))["per_class"]


def test_a_recipe_does_not_change_the_inputs_of_the_model_that_is_scored(options, ringvox):
    short = ["--trainer.max_steps=1", "--model.network.split_threshold=1", NO_VALIDATION]
    ringvox("fit", *options["occ"], *short, "--run_dir=run")
    recipe = "occ/openoccupancy-cpu"  # which has 10 sweeps and a min_distance
    ringvox("validate", "-c", recipe, "--ckpt_path", LAST, VALIDATE_ONE_FRAME, "--run_dir=scored")
    assert metrics("scored")["inputs"] == "2 sweeps, 0 cameras"
    config = yaml.safe_load(Path("scored/config.yaml").read_text())
    assert config["data"]["init_args"]["min_distance"] == 0


def test_an_evaluation_s_saved_config_repeats_its_change_to_the_network(checkpoint, ringvox):
    ringvox("validate", "--ckpt_path", checkpoint, PREDICT_WITH_R, "--run_dir=first")
    ringvox("validate", "-c", "first/config.yaml", "--run_dir=again")
    assert metrics("again") == metrics("first")
    assert metrics("again")["stage"] == "ring"
