"""Tests the precedence of defaults, checkpoints, recipes and the command line. Nothing trains."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import ringvox as package
from ringvox.errors import ConfigError
from ringvox.option_rules import by_name
from ringvox.training.run.command import RingvoxCLI
from ringvox.training.run.sources import CommandLine, Sources

RELEASED = Path(__file__).parents[1] / "released"
SEG = RELEASED / "0.3.0/seg/checkpoints/last.ckpt"
OCC = RELEASED / "0.3.0/occ/checkpoints/last.ckpt"
VOXEL_SIZE = "model.network.voxel_size"


def resolved(command, *args):
    """Give a command's options by name, and its notes under "notes"."""
    result = RingvoxCLI(
        Sources.read(command, CommandLine.parse([str(arg) for arg in args]))
    ).resolved
    return by_name(result.config) | {"notes": " ".join(result.notes)}


def stored(checkpoint, option):
    return torch.load(checkpoint)["ringvox"]["model"]["network"]["init_args"][option]


def write_recipe(path, base=None, **network):
    recipe = {"base": base, "model": {"init_args": {"network": {"init_args": network}}}}
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(yaml.safe_dump(recipe))
    return path


def test_the_command_line_overrides_a_later_recipe_which_overrides_an_earlier_one():
    later = write_recipe("later.yaml", voxel_size=0.3, point_width=8)
    options = resolved("fit", f"--{VOXEL_SIZE}=0.7", "-c", "seg/sample", "-c", later)
    assert options[VOXEL_SIZE] == 0.7
    assert options["model.network.point_width"] == 8
    assert options["model.network.class_balance"] == 0.5  # from seg/sample
    assert options["model.network.class_rate"] == 0.25  # the default


def test_a_recipe_overrides_its_base_whose_path_starts_from_the_recipe_s_folder():
    write_recipe("mine/coarse.yaml", "seg/sample", voxel_size=0.3, point_width=8)
    options = resolved("fit", "-c", write_recipe("mine/coarser.yaml", "coarse.yaml", voxel_size=1))
    assert (options[VOXEL_SIZE], options["model.network.point_width"]) == (1, 8)
    assert options["data.root"] == "@sample" and "base" not in options


def test_a_recipe_may_name_its_options_as_the_command_line_does():
    Path("mine.yaml").write_text(
        "base: occ/sample\nmodel.network.camera.backbone: resnet18\nmodel: {network: {blocks: 3}}\n"
        "data: ringvox.training.Occ3DData\ndata.cameras: [CAM_FRONT]\n"
    )
    typed = ["--model.network.camera.backbone=resnet18", "--model.network.blocks=3"]
    typed += ["--data:keep=Occ3DData", "--data.cameras=[CAM_FRONT]"]
    assert resolved("fit", "-c", "mine.yaml") == resolved("fit", "-c", "occ/sample", *typed)


@pytest.mark.parametrize(
    ("base", "text", "name", "value"),
    [
        ("seg/sample", "model.network.variant: ring", "model.network.variant", "ring"),
        ("occ/openoccupancy", "data.sweeps: 0", "data.sweeps", 0),
        (
            "occ/openoccupancy-cpu",
            "data: {class_path: SemanticKittiData, sweeps: 3}",
            "data.sweeps",
            3,
        ),
        ("seg/finetune", "data: {classes: {a.b: [1], c: [2]}}", "data.classes.a.b", [1]),
        ("seg/sample", "trainer: short.yaml", "trainer.max_epochs", 7),
        (
            "seg/sample",
            "model.network.backbone: ringvox.models.LitePT\nmodel.network.backbone.drop_path: 0.1",
            "model.network.backbone.drop_path",
            0.1,
        ),
    ],
)
def test_a_recipe_may_change_anything_of_its_base(base, text, name, value):
    Path("mine").mkdir()
    Path("mine/short.yaml").write_text("max_epochs: 7")
    Path("mine/recipe.yaml").write_text(f"base: {base}\n{text}")
    assert resolved("fit", "-c", "mine/recipe.yaml")[name] == value


def test_a_recipe_on_a_saved_config_is_not_taken_for_one():
    config = RELEASED / "0.3.0/seg/config.yaml"
    Path("mine.yaml").write_text(f"base: {config}\nckpt_path: {SEG}\n{VOXEL_SIZE}: 0.77")
    assert resolved("validate", "-c", "mine.yaml")[VOXEL_SIZE] == stored(SEG, "voxel_size")


def test_another_class_inherits_only_the_arguments_that_it_takes():
    recipe = {"base": "occ/openoccupancy-cpu", "data": "ringvox.training.SemanticKittiData"}
    Path("mine.yaml").write_text(yaml.safe_dump(recipe))
    options = resolved("fit", "-c", "mine.yaml")
    assert options["data.sweeps"] == 10 and "data.min_distance" not in options


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("mine.yaml", "mine.yaml inherits from itself"),
        ("seg/sampel", "In mine.yaml, the base 'seg/sampel' is neither.*Did you mean seg/sample"),
        (["seg/sample"], "Give one recipe's name or path"),
    ],
)
def test_a_bad_base_is_refused_with_the_file_s_name(base, message):
    with pytest.raises(ConfigError, match=message):
        resolved("fit", "-c", write_recipe("mine.yaml", base))


def test_an_evaluation_keeps_the_checkpoint_s_network_unless_the_command_line_changes_it():
    recipe = write_recipe("finer.yaml", "seg/sample", voxel_size=0.01)
    options = resolved("validate", "--ckpt_path", SEG, "-c", recipe)
    assert options[VOXEL_SIZE] == stored(SEG, "voxel_size")
    assert "stays as it was trained" in options["notes"] and VOXEL_SIZE in options["notes"]
    assert options["data.root"] == "@sample"  # the recipe does override the data
    assert resolved("validate", "--ckpt_path", SEG, f"--{VOXEL_SIZE}=0.01")[VOXEL_SIZE] == 0.01


def test_a_recipe_overrides_the_network_of_init_from():
    recipe = write_recipe("finer.yaml", "seg/semantickitti", voxel_size=0.01)
    options = resolved("fit", "--init_from", SEG, "-c", recipe)
    assert options[VOXEL_SIZE] == 0.01 and f"the recipe's {VOXEL_SIZE}" in options["notes"]
    assert options["model.network.point_width"] == stored(SEG, "point_width")


def test_the_networks_of_init_from_override_a_joint_recipe():
    options = resolved("fit", "-c", "joint/nuscenes", "--init_from", SEG, "--init_from", OCC)
    assert options["model.network.seg.voxel_size"] == stored(SEG, "voxel_size")
    assert options["model.network.occ.polar_shape"] == stored(OCC, "polar_shape")
    assert options["model.network.seg.variant"] == "ring"  # which the recipe still decides
    assert options["init_from"] == [str(SEG), str(OCC)]


def test_a_resumed_run_keeps_a_default_that_a_built_in_recipe_has_since_changed():
    shutil.copytree(RELEASED / "0.2.0/occ", "run")
    fit = ["fit", "-c", "occ/sample", "--run_dir=run"]
    options = resolved(*fit)
    assert options["model.network.downsampling"] == "padded" and "downsampling" in options["notes"]
    typed = resolved(*fit, "--model.network.downsampling=tiled")
    assert typed["model.network.downsampling"] == "tiled"  # which the run then refuses


def test_a_resumed_run_does_not_make_up_for_an_option_that_its_first_command_had():
    shutil.copytree(RELEASED / "0.3.0/seg", "run")
    checkpoint = torch.load(SEG)
    checkpoint["ringvox"]["run"]["stated"] = [VOXEL_SIZE]
    torch.save(checkpoint, "run/checkpoints/last.ckpt")
    options = resolved("fit", "-c", "seg/semantickitti", "--run_dir=run")
    assert options[VOXEL_SIZE] == 0.05 != stored(SEG, "voxel_size")  # which the run then refuses


def test_paths_are_stored_as_absolute_ones_and_names_of_splits_as_they_are():
    Path("ids.txt").touch()
    options = resolved("fit", "-c", "seg/sample", "--data.root=kitti", "--data.val_split=ids.txt")
    assert options["data.root"] == str(Path("kitti").absolute())
    assert options["data.val_split"] == str(Path("ids.txt").absolute())
    assert options["data.train_split"] == "train"


def test_the_python_call_refuses_an_unknown_command_or_option():
    with pytest.raises(ConfigError, match="no command 'train'"):
        package.run("train", "seg/sample")
    with pytest.raises(ConfigError, match="Did you mean batch_size"):
        package.run("fit", "seg/sample", options={"data.batchsize": 2})
