"""Whole runs through the real command line, on generated files in the real formats."""

import json
import re
import runpy
import shutil
import struct
from pathlib import Path

import pytest
import torch
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from ringvox.training.run.directory import RunDirectory

tasks = pytest.mark.parametrize("task", ["seg", "occ"])


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def weights(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def wandb_records(run):
    """The records of the offline run's LevelDB-style log: 32 KiB blocks of 7-byte headed parts."""
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    data, position, parts = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
        _, length, kind = struct.unpack_from("<IHB", data, position)
        parts += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@tasks
def test_the_logged_score_equals_that_of_the_written_predictions(task, trained, ringvox, capsys):
    run = trained(task)
    assert {path.name for path in run.glob("checkpoints/*")} == {"best.ckpt", "last.ckpt"}
    ringvox("predict", "--ckpt_path", run / "checkpoints/last.ckpt")
    root = yaml.safe_load((run / "config.yaml").read_text())["data"]["init_args"]["root"]
    capsys.readouterr()
    ringvox("score", metrics(run)["benchmark"], root, run / "predictions", "--json")
    scored = json.loads(capsys.readouterr().out)
    assert scored.items() <= metrics(run).items()
    assert scored["synthetic"] and scored["miou"] > 0
    assert ("iou" in scored) == (task == "occ")
    assert metrics(run).get("inputs") == ("2 sweeps, 0 cameras" if task == "occ" else None)
    shutil.rmtree(sorted(run.glob("wandb/offline-run-*"))[-1])


@pytest.mark.parametrize(
    ("task", "terms"),
    [
        ("seg", ["reconstruction", "contrast", "cross_entropy", "lovasz"]),
        ("occ", ["cross_entropy", "lovasz", "geometric_affinity", "semantic_affinity"]),
    ],
)
def test_the_offline_wandb_run_holds_what_was_logged(task, terms, trained):
    run, logged = trained(task), {}
    records = list(wandb_records(run))
    for record in records:
        logged |= as_dict(record.history.item)
    for key in ("loss", "lr", "frames_per_second", *(f"loss_{term}" for term in terms)):
        assert logged[f"train/{key}"] > 0
    assert logged["val/miou"] == pytest.approx(metrics(run)["miou"])
    assert logged["val/class_iou/car"] == pytest.approx(metrics(run)["per_class"]["car"])
    assert logged.get("val/iou") == pytest.approx(metrics(run).get("iou"))
    charts = ["class_radar", "range_bands"] if task == "occ" else ["class_radar"]
    for name in ("prediction", *charts):
        (picture,) = logged[f"val/{name}.filenames"]
        assert len(list(run.glob(f"wandb/offline-run-*/files/{picture}"))) == 1
    assert sorted(path.stem for path in run.glob("*.png")) == charts
    for band, figures in metrics(run).get("by_range", {}).items():
        assert logged.get(f"val/range_iou/{band}") == pytest.approx(figures["iou"])
    started = next(record.run for record in records if record.HasField("run"))
    config = as_dict(started.config.update)
    assert config["model"] == yaml.safe_load((run / "config.yaml").read_text())["model"]
    assert "git_commit" in config and "synthetic" in started.tags


@pytest.mark.parametrize("task", ["seg", "joint"])
def test_at_every_step_the_logged_terms_sum_to_the_loss(task, trained):
    rows = [as_dict(record.history.item) for record in wandb_records(trained(task))]
    rows = [row for row in rows if "train/loss" in row]
    assert len({row["train/stage"] for row in rows}) > 1
    for row in rows:
        terms = [value for key, value in row.items() if key.startswith("train/loss_")]
        assert sum(terms) == pytest.approx(row["train/loss"], rel=1e-4)


@pytest.mark.parametrize("command", ["validate", "test"])
def test_an_evaluation_is_logged_at_its_checkpoint_s_step(command, trained, ringvox, with_pictures):
    with with_pictures():
        ringvox(command, "--ckpt_path", trained("seg") / "checkpoints/last.ckpt", "--run_dir=run")
    rows = [as_dict(record.history.item) for record in wandb_records(Path("run"))]
    assert [row["trainer/global_step"] for row in rows if row] == [10] * 4


def test_two_runs_in_one_second_get_two_directories(tmp_path):
    paths = [RunDirectory.fresh(tmp_path, "seg").path.mkdir() for _ in range(3)]
    assert len(list(tmp_path.iterdir())) == len(paths)


@pytest.mark.parametrize("task", ["seg", "occ", "joint"])
def test_every_dashboard_panel_names_a_key_that_a_run_logs(
    task, trained, options, ringvox, tmp_path
):
    pytest.importorskip("wandb_workspaces")
    run, logged = trained(task), set()
    if task == "occ":  # only a run with cameras has the depth loss
        camera = "--model.network.camera={backbone: test_resnet, weights: random, depth_width: 8}"
        images = ["--data.cameras=[CAM_FRONT]", "--data.image_size=[32, 64]"]
        quick = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0"]
        ringvox("fit", *options[task], camera, *images, *quick, "--run_dir", tmp_path)
    for record in [*wandb_records(run), *(wandb_records(tmp_path) if task == "occ" else [])]:
        logged |= {key.partition(".")[0] for key in as_dict(record.history.item)}
        if record.HasField("run"):
            assert as_dict(record.run.config.update)["task"] == task
    logged |= {"train/loss_occ_depth"} if task == "joint" else set()  # which needs cameras
    dashboard = runpy.run_path(str(Path(__file__).parents[2] / "scripts/dashboard.py"))
    workspace = dashboard["workspace"](task, "entity", "project")
    assert task in workspace._to_model().spec.model_dump_json()
    panels = [panel for section in workspace.sections for panel in section.panels]
    assert len(panels) > 10
    for panel in panels:
        if getattr(panel, "metric_regex", None):
            assert any(re.search(panel.metric_regex, key) for key in logged)
        else:
            named = getattr(panel, "media_keys", None) or [panel.x, *panel.y]
            assert {getattr(key, "name", key) for key in named} <= logged


def test_norm_statistics_are_frozen_for_the_last_fifth_of_the_steps(trained):
    counts = {int(value) for name, value in weights(trained("occ")).items() if "tracked" in name}
    assert counts == {24}


def test_the_saved_config_reruns_the_run_elsewhere(trained, ringvox, tmp_path, capsys):
    ringvox("fit", "-c", trained("seg") / "config.yaml")
    (rerun,) = tmp_path.glob("runs/*")
    torch.testing.assert_close(weights(rerun), weights(trained("seg")), rtol=0, atol=0)
    printed = capsys.readouterr().out
    assert "wandb sync" in printed and "traffic-sign" in printed and "SYNTHETIC" in printed


@pytest.mark.parametrize("command", ["validate", "test"])
def test_a_checkpoint_alone_gives_the_same_score(command, trained, ringvox):
    run = trained("seg")
    ringvox(command, "--ckpt_path", run / "checkpoints/last.ckpt")
    (evaluation,) = run.glob(f"evaluations/*-{command}-*")
    assert metrics(evaluation) == metrics(run)


def test_typed_options_beat_the_recipe_and_the_checkpoint_in_any_order(trained, ringvox, tmp_path):
    (tmp_path / "one.txt").write_text("00/000001")
    last = trained("seg") / "checkpoints/last.ckpt"
    ringvox(
        "validate",
        "--model.tta=2",
        *("-c", trained("seg") / "config.yaml"),
        f"--ckpt_path={last}",
        "--data.val_split=one.txt",
        "--run_dir=out",
    )
    assert (metrics(tmp_path / "out")["tta"], metrics(tmp_path / "out")["frames"]) == (2, 1)


def test_a_run_stopped_in_the_last_stage_resumes_there(options, ringvox, tmp_path):
    stop = "{class_path: lightning.pytorch.callbacks.EarlyStopping, init_args: {monitor: train/stage, mode: max, stopping_threshold: 1.5}}"  # noqa: E501
    fit = ["fit", *options["seg"], "--trainer.max_epochs=2"]  # max_steps must beat this
    ringvox(*fit, "--run_dir=run", f"--trainer.callbacks={stop}")
    last = tmp_path / "run/checkpoints/last.ckpt"
    stopped = torch.load(last, weights_only=True)
    ringvox(*fit, "--ckpt_path", last)
    finished = torch.load(last, weights_only=True)
    assert (stopped["global_step"], finished["global_step"]) == (8, 10)
    for name, value in finished["state_dict"].items():
        if "ring_segmenter" in name or name.endswith("head.layers.1.weight"):
            assert torch.equal(value, stopped["state_dict"][name]) == ("ring_segmenter" in name)
