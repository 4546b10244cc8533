"""Tests that the runs in tests/released, one set from each release, still predict and resume."""

import json
import shutil
import sys
from os.path import getmtime
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning import Trainer

import ringvox as package
from ringvox.checkpoint.file import read_checkpoint
from ringvox.checkpoint.upgrade import FORMAT, _checkpoint_to_2
from ringvox.datasets import (
    Occ3DReader,
    OpenOccupancyReader,
    SemanticKittiCompletionReader,
    SemanticKittiReader,
)
from ringvox.datasets.own.densified import DensifiedReader
from ringvox.errors import DataError
from ringvox.options import differences
from ringvox.training import OccupancyTask, SegmentationTask, SemanticKittiData

TESTS = Path(__file__).parents[1]
LAST = "run/checkpoints/last.ckpt"
SEGMENTATION = ["0.1.0/seg", "0.2.0/seg", "0.2.0/halfway"]
SEGMENTATION += ["0.3.0/seg", "0.3.0/halfway", "0.3.0/imported", "0.3.0/stock"]
OCCUPANCY = ["0.1.0/occ", "0.2.0/occ", "0.2.0/cameras", "0.3.0/occ", "0.3.0/occ3d", "0.3.0/drive"]
FORMAT_4 = [f"0.3.0/{name}" for name in ("seg", "occ", "occ3d", "joint", "finetune", "drive")]


@pytest.fixture
def released(kitti_root, nuscenes_root):
    """Copies a run to `run`, and gives the option for its data and a reader of that."""

    def copy(name):
        shutil.copytree(TESTS / "released" / name, "run")
        if Path("run/data").is_dir():
            reader = DensifiedReader("run/data") if name.endswith("drive") else None
            return "--data.root=run/data", reader
        # Another CPU rounds the generated scans a little differently, so their digests may differ.
        if name.startswith("0.3.0"):
            edit(lambda checkpoint: checkpoint["ringvox"].get("run", {}).pop("contents", None))
        if name in OCCUPANCY:
            reader = Occ3DReader if name.endswith("occ3d") else OpenOccupancyReader
            return f"--data.root={nuscenes_root}", reader(nuscenes_root)
        return f"--data.root={kitti_root}", SemanticKittiReader(kitti_root)

    return copy


def predicted(ringvox, root, reader, folder="run/predictions"):
    Path("one.txt").write_text(reader.frame_ids[0])
    ringvox("predict", "--ckpt_path", LAST, root, "--data.predict_split=one.txt")
    labels = reader.read_prediction(Path(folder), reader.frame_ids[0])
    return (labels if isinstance(labels, torch.Tensor) else labels.dense()).numpy()


def assert_as_stored(labels, key="labels", tolerance=0.002):  # near-ties may round apart
    expected = np.load("run/expected.npz")[key]
    assert len(np.unique(expected)) > 1
    assert (labels != expected).sum() < tolerance * (expected > 0).sum()


def edit(change):
    checkpoint = torch.load(LAST)
    change(checkpoint)
    torch.save(checkpoint, LAST)


@pytest.mark.parametrize("name", SEGMENTATION + OCCUPANCY)
def test_a_released_checkpoint_predicts_its_stored_labels(name, released, ringvox):
    assert_as_stored(predicted(ringvox, *released(name)))
    task = (OccupancyTask if name in OCCUPANCY else SegmentationTask).load_from_checkpoint(LAST)
    torch.testing.assert_close(task.network.state_dict(), package.load(LAST).network.state_dict())


@pytest.mark.parametrize(("name", "scale"), [("0.2.0/finetune", 1000), ("0.2.0/example", 1)])
def test_a_user_s_own_model_predicts_what_it_did(name, scale, released, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    scan = released(name)[1].scan("08/000000")
    predictor = package.load(LAST, trust=name.endswith("example"))
    assert_as_stored(predictor(np.column_stack([scan.xyz * scale, scan.reflectivity])))
    expected = ("folder", ((0,), (2,), (1,))) if scale > 1 else ("npz", ((0,), (1,), (2,)))
    assert (predictor.label_space.benchmark, predictor.label_space.raw_ids) == expected


def test_a_joint_model_predicts_what_it_did(released, ringvox, kitti_root):
    root, points = released("0.3.0/joint")
    for task, reader in {"seg": points, "occ": SemanticKittiCompletionReader(kitti_root)}.items():
        assert_as_stored(predicted(ringvox, root, reader, f"run/predictions/{task}"), task)


def test_a_model_fine_tuned_in_millimetres_predicts_what_it_did(released):
    released("0.3.0/finetune")
    assert_as_stored(package.load(LAST)(np.fromfile("run/data/val/a.bin", "<f4").reshape(-1, 4)))


def test_a_saved_evaluation_reruns(released, ringvox):
    root, _ = released("0.3.0/seg")
    ringvox("validate", "-c", "run/validate.yaml", "--ckpt_path", LAST, root, "--run_dir=again")
    old, new = (json.loads(Path(run, "metrics.json").read_text()) for run in ("run", "again"))
    assert new["miou"] == pytest.approx(old["miou"], abs=0.002) and new["seen_in_training"] is False


def test_a_stock_trainer_s_checkpoint_resumes_in_a_stock_trainer(released, kitti_root):
    released("0.3.0/stock")
    task = SegmentationTask.load_from_checkpoint(LAST)
    trainer = Trainer(max_steps=42, logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(task, SemanticKittiData(kitti_root, epoch_size=20), ckpt_path=LAST)
    steps = {int(state["step"]) for state in trainer.optimizers[0].state.values()}
    assert steps == {42}


def test_an_imported_model_starts_a_run(released, ringvox):
    root, _ = released("0.3.0/imported")
    short = "--trainer.max_steps=3", "--trainer.limit_val_batches=0", "--data.num_workers=0"
    ringvox(
        "fit",
        "-c",
        "seg/semantickitti-warm",
        "--init_from",
        LAST,
        root,
        *short,
        "--data.batch_size=1",
        "--run_dir=new",
    )
    assert package.load("new/checkpoints/last.ckpt").network.stage == "class"


def test_a_command_with_an_option_that_is_now_refused_still_resumes(released, ringvox, capsys):
    root, _ = released("0.3.0/occ3d")
    Path("run/metrics.json").unlink()
    fit = "fit", "-c", "run/config.yaml", root, "--model.network.drop_path=0.1"
    ringvox(*fit, "--run_dir=run")
    assert "mIoU" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="drop_path is only for GRP"):
        ringvox(*fit, "--run_dir=new")


@pytest.mark.parametrize(
    "name", ["0.1.0/seg", "0.1.0/occ", "0.2.0/occ", "0.2.0/cameras", *FORMAT_4]
)
def test_a_finished_run_resumes_with_its_config(name, released, ringvox, capsys):
    root, _ = released(name)
    Path("run/metrics.json").unlink(missing_ok=True)
    # An unedited config.yaml of format 4 is written again, with today's paths.
    kept = [LAST] if name in FORMAT_4 else [LAST, "run/config.yaml"]
    before = [Path(path).read_bytes() for path in kept]
    ringvox("fit", "-c", "run/config.yaml", "--ckpt_path", LAST, root, "--data.val_frames=1")
    assert "mIoU" in capsys.readouterr().out
    assert [Path(path).read_bytes() for path in kept] == before


def test_a_finished_run_keeps_its_scores_and_its_best(released, ringvox):
    root, _ = released("0.2.0/occ")
    Path("run/metrics.json").touch()
    kept = [Path("run/metrics.json"), Path("run/checkpoints/best.ckpt")]
    before = [path.read_bytes() for path in kept]
    ringvox("fit", "-c", "run/config.yaml", "--run_dir=run", root, "--data.val_frames=1")
    assert [path.read_bytes() for path in kept] == before


@pytest.mark.parametrize("name", ["0.2.0/halfway", "0.3.0/halfway"])
def test_the_run_that_stopped_half_way_ends_as_it_would_have(name, released, ringvox):
    root, reader = released(name)
    ringvox("fit", "-c", "run/config.yaml", "--run_dir=run", root)
    assert (read_checkpoint(LAST).step, package.load(LAST).network.stage) == (40, "class")
    # Another CPU rounds the 17 steps a little differently.
    assert_as_stored(predicted(ringvox, root, reader), "finished", tolerance=0.05)


@pytest.mark.parametrize(
    "name", ["0.1.0/seg", "0.1.0/occ", "0.2.0/seg", "0.2.0/cameras", *FORMAT_4[:4]]
)
def test_a_saved_config_reruns_as_the_same_model(name, released, ringvox):
    root, _ = released(name)
    short = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0"]
    ringvox("fit", "-c", "run/config.yaml", "--run_dir=again", root, *short)
    old, new = read_checkpoint(LAST).spec, read_checkpoint("again/checkpoints/last.ckpt").spec
    assert (new.label_spaces, new.sensor, new.inputs) == (old.label_spaces, old.sensor, old.inputs)
    assert not differences(old.network, new.network)
    options = new.network["init_args"]
    assert options.get("voxel_offset", 0) == (0.0005 if name in ("0.2.0/seg", "0.3.0/seg") else 0)


def test_an_option_that_the_checkpoint_lacks_cannot_change_on_resuming(released, ringvox):
    fit = ["fit", "-c", "run/config.yaml", "--run_dir=run", released("0.1.0/seg")[0]]
    for option, message in {
        "--model.network.voxel_offset=0.0005": "voxel_offset was 0.0 and is now 0.0005",
        "--trainer.gradient_clip_val=1": "gradient_clip_val was 10",  # from its config.yaml
        f"--init_from={LAST}": "init_from was None",
    }.items():
        with pytest.raises(SystemExit, match=message):
            ringvox(*fit, option)


def test_an_old_folder_of_predictions_may_be_added_to(released, ringvox, nuscenes_root):
    root, reader = released("0.2.0/occ")
    record = Path("run/predictions.json")
    record.write_text(record.read_text().replace("/data/nuscenes", str(nuscenes_root)))
    Path("run/predictions/scene_1").mkdir(parents=True)
    with pytest.raises(SystemExit, match="other options"):
        ringvox("predict", "--ckpt_path", LAST, root, "--data.sweeps=1")
    assert_as_stored(predicted(ringvox, root, reader))
    assert json.loads(record.read_text())["format"] == FORMAT


def test_options_that_were_recorded_and_ignored_do_not_stop_a_rerun(
    released, ringvox, nuscenes_root
):
    released("0.2.0/seg")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    config["data"]["class_path"] = "helpers.OwnNuScenesData"
    config["data"]["init_args"] |= {"sweeps": 10, "min_distance": 0.0, "root": str(nuscenes_root)}
    config["data"]["init_args"]["augment"]["backwards"] = 0.5
    Path("old.yaml").write_text(yaml.safe_dump(config))
    ringvox("fit", "-c", "old.yaml", "--run_dir=again", "--trainer.max_steps=1")
    assert read_checkpoint("again/checkpoints/last.ckpt").spec.inputs.sweeps == 0


def test_a_stage_index_that_weight_averaging_changed_is_restored(released):
    released("0.2.0/seg")

    def average(checkpoint):
        checkpoint["current_model_state"] = dict(checkpoint["state_dict"])
        checkpoint["state_dict"]["network.stage_index"] = torch.tensor(1)

    edit(average)
    assert package.load(LAST).network.stage == "class"


def test_an_old_run_resumes_with_a_recipe_that_lacks_the_newer_options(released, ringvox):
    root, _ = released("0.2.0/halfway")
    recipe = yaml.safe_load(Path("run/config.yaml").read_text())
    del recipe["weights_only"]  # now it is a recipe, silent on every newer option
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    for _ in range(2):
        ringvox("fit", "-c", "recipe.yaml", "--run_dir=run", root)
    assert read_checkpoint(LAST).step == 40
    assert not package.load(LAST).network.ring_segmenter.head.interpolate


def test_a_recipe_that_is_silent_on_pvp_s_newer_options_still_resumes(released, ringvox):
    root, _ = released("0.2.0/occ")
    recipe = yaml.safe_load(Path("run/config.yaml").read_text())
    del recipe["weights_only"]
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    ringvox("fit", "-c", "recipe.yaml", "--run_dir=run", root, "--data.val_frames=1")
    ringvox(
        "fit",
        "-c",
        "recipe.yaml",
        "--run_dir=new",
        root,
        "--trainer.max_steps=1",
        "--trainer.limit_val_batches=0",
    )
    old, new = (read_checkpoint(path).spec for path in (LAST, "new/checkpoints/last.ckpt"))
    assert [each.network["init_args"]["line_of_travel"] for each in (old, new)] == [True, False]


def test_format_2_is_upgraded_like_format_1(released):
    released("0.2.0/occ")
    expected = read_checkpoint(LAST)

    def as_format_2(checkpoint):
        _checkpoint_to_2(checkpoint, LAST, trusted=False)
        assert "line_of_travel" not in str(checkpoint["ringvox"])

    edit(as_format_2)
    assert (read_checkpoint(LAST).spec, read_checkpoint(LAST).config) == (
        expected.spec,
        expected.config,
    )


def test_an_openoccupancy_model_starts_a_run_on_occ3d_s_grid(released, ringvox):
    root, _ = released("0.2.0/occ")
    short = (
        "--trainer.max_steps=1",
        "--trainer.limit_val_batches=0",
        "--model.optimiser.learning_rate=0",
    )
    ringvox("fit", "--data=Occ3DData", root, "--init_from", LAST, "--run_dir=new", *short)
    old, new = (read_checkpoint(path).weights for path in (LAST, "new/checkpoints/last.ckpt"))
    assert torch.equal(old["network.head.fine.0.weight"], new["network.head.fine.0.weight"])
    assert len(new["network.head.fine.4.bias"]) == 18


def test_a_refused_load_does_not_change_what_a_trusted_one_gives(released, monkeypatch):
    released("0.2.0/example")
    monkeypatch.syspath_prepend(TESTS.parent / "examples")
    monkeypatch.delitem(sys.modules, "point_mlp", raising=False)
    with pytest.raises(DataError, match="trust=True"):
        package.load(LAST)
    assert package.load(LAST, trust=True).label_space.benchmark == "npz"


@pytest.mark.parametrize("name", ["0.2.0/occ", "0.3.0/occ", "0.3.0/joint", "0.3.0/seg"])
def test_an_old_run_resumes_with_a_recipe_that_relies_on_the_old_defaults(name, released, ringvox):
    root, _ = released(name)
    Path("run/metrics.json").unlink(missing_ok=True)
    network = read_checkpoint(LAST).spec.network
    changed = {"point_widths", "point_pooling", "downsampling", "grp_blocks", "drop_path"}
    changed |= {"class_share", "share", "weights_only", "format"}

    def without_changed(options):
        if not isinstance(options, dict):
            return options
        return {key: without_changed(part) for key, part in options.items() if key not in changed}

    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("recipe.yaml").write_text(yaml.safe_dump(without_changed(config)))
    ringvox("fit", "-c", "recipe.yaml", "--run_dir=run", root, "--data.val_frames=1")
    assert Path("run/metrics.json").exists()
    resolved = yaml.safe_load(max(Path("run").glob("*.yaml"), key=getmtime).read_text())
    assert not differences(network, resolved["model"]["init_args"]["network"])


def test_a_stock_trainer_s_class_paths_are_made_public(released):
    released("0.3.0/stock")
    assert "ringvox.training.data.SemanticKittiData" in str(torch.load(LAST)["ringvox"])
    saved = read_checkpoint(LAST)
    assert saved.config["data"]["class_path"] == "ringvox.training.SemanticKittiData"
    assert saved.spec.network["class_path"] == "ringvox.models.RapidSeg"
    assert SemanticKittiData().recorded_config["class_path"] == "ringvox.training.SemanticKittiData"
