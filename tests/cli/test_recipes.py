"""Tests that every recipe builds its run, and that one of each kind trains and validates."""

from contextlib import nullcontext

import pytest
import torch
from published_files import save

import ringvox as package
from ringvox.datasets import NuScenesReader
from ringvox.models import PVP, RapidSeg
from ringvox.option_rules import by_name, defaults_of
from ringvox.recipes import recipe_names
from ringvox.training.run import tracking
from ringvox.training.run.command import RingvoxCLI
from ringvox.training.run.sources import CommandLine, Sources

# Between them they have each task, dataset, backbone and size, the cameras and a warm start.
TRAINED = [
    "seg/semantickitti",
    "seg/nuscenes-litept",
    "seg/semantickitti-warm",
    "occ/semantickitti-cpu",
    "occ/occ3d",
    "occ/surroundocc-fusion",
    "joint/semantickitti",
    "joint/occ3d-cpu",
]
FINE_TUNING = {"seg/finetune", "occ/finetune"}  # tests/inference trains them, on a user's files


@pytest.fixture
def small_options(kitti_root, nuscenes_root, tmp_path, ringvox, monkeypatch):
    """Gives the options that make a recipe quick. Its network keeps its depth and its parts."""
    monkeypatch.setattr(tracking, "wandb_run", lambda *_: nullcontext())

    def options_for(recipe):
        task = recipe.partition("/")[0]
        is_kitti = recipe in ("seg/sample", "joint/sample") or "semantickitti" in recipe
        paper_size = not recipe.endswith(("cpu", "sample", "warm"))
        frame_id = "08/000000" if is_kitti else NuScenesReader(nuscenes_root).frame_ids[0]
        (tmp_path / "one.txt").write_text(frame_id)
        options = {
            "data.root": kitti_root if is_kitti else nuscenes_root,
            "data.val_split": "one.txt",
            "data.num_workers": 0,
            "data.batch_size": 2 if is_kitti else 1,
            "data.device_batch_size": 1,
            "trainer.max_steps": {"seg": 3, "occ": 1, "joint": 2}[task],  # one for each stage
        }
        seg = "model.network.seg" if task == "joint" else "model.network"
        occ = "model.network.occ" if task == "joint" else "model.network"
        if "litept" in recipe:
            options[f"{seg}.backbone.down"] = [6, 6, 6, 18, 18]
            options[f"{seg}.backbone.up"] = [6, 6, 6, 6]
        elif task != "occ" and paper_size:
            options[f"{seg}.unet.width"] = 0.25
        if task != "seg":
            options[f"{occ}.split_threshold"] = 1  # after one step, every block would be split
        if task != "seg" and paper_size:
            options[f"{occ}.polar_shape"] = [64, 128, 16]
            options[f"{occ}.dense_widths"] = [8, 8, 8, 8]
            options[f"{occ}.pyramid_width"] = 12
            options[f"{occ}.trained_voxels"] = 1024
            options[f"{occ}.trained_blocks"] = 0.05
        if "fusion" in recipe:
            options |= {f"{occ}.camera.weights": "random", "data.image_size": [32, 64]}
        if recipe.endswith("warm"):
            foreign = save("torchsparse_v2" if is_kitti else "litept", "a.pth")
            ringvox("import", foreign, "--out=imported.ckpt")
            options["init_from"] = "imported.ckpt"
        return options

    return options_for


@pytest.mark.parametrize("recipe", sorted({*recipe_names()} - {*TRAINED} - FINE_TUNING))
def test_a_recipe_builds_its_run_and_opens_its_data(recipe, small_options):
    words = [f"--{name}={value}" for name, value in small_options(recipe).items()]
    cli = RingvoxCLI(Sources.read("fit", CommandLine([recipe], words)))
    assert not [note for note in cli.resolved.notes if "no effect" in note]
    run = cli.build_run()
    assert run.data.task == recipe.partition("/")[0] and len(run.reader) == 1


@pytest.mark.parametrize("recipe", TRAINED)
def test_a_recipe_trains_and_validates(recipe, small_options):
    options = small_options(recipe)
    run = package.run("fit", recipe, options=options | {"run_dir": "run"})
    checkpoint = torch.load(run.last, weights_only=True)
    assert checkpoint["global_step"] == options["trainer.max_steps"]
    assert all(weight.isfinite().all() for weight in checkpoint["state_dict"].values())
    assert {scores["frames"] for scores in run.metrics().values()} == {1}


@pytest.mark.parametrize(
    ("recipe", "network"), [("seg/semantickitti", RapidSeg), ("occ/openoccupancy", PVP)]
)
def test_a_network_s_defaults_are_the_paper_size_recipe_s(recipe, network):
    config = RingvoxCLI(Sources.read("fit", CommandLine([recipe], []))).resolved.config
    options = by_name(config["model"]["init_args"]["network"]["init_args"])
    assert options == {name: defaults_of(network)[name] for name in options}
