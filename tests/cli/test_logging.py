"""What a run records in `metrics.json` and in its offline W&B log, and the dashboard over that."""

import json
import re
from pathlib import Path

import pytest
import yaml
from run_helpers import (
    LAST,
    NO_VALIDATION,
    TINY_CAMERA_BRANCH,
    copy_run,
    last_checkpoint,
    metrics,
    wandb_history,
    wandb_starts,
)


@pytest.fixture(scope="module")
def short_joint_run(options, ringvox, with_pictures, tmp_path_factory):
    """The directory of a joint run that takes a few steps in two stages, and validates once."""
    run = tmp_path_factory.mktemp("short-joint")
    split = tmp_path_factory.mktemp("split") / "with-voxels.txt"
    split.write_text("00/000000\n01/000000")
    short = [
        "--trainer.max_steps=3",
        "--model.network.occ.split_threshold=1",
        f"--data.train_split={split}",
    ]
    with with_pictures():
        ringvox("fit", *options["joint"], *short, "--run_dir", run)
    return run


def latest_values(run):
    """Return the last value of each key in a run's offline W&B log."""
    values = {}
    for row in wandb_history(run):
        values |= row
    return values


def saved_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize("task", ["seg", "occ"])
def test_the_logged_score_equals_that_of_the_written_predictions(task, trained, ringvox, capsys):
    run = trained(task)
    assert {path.name for path in run.glob("checkpoints/*")} == {"best.ckpt", "last.ckpt"}
    ringvox("predict", "--ckpt_path", last_checkpoint(run), "--run_dir=predicted")
    root = saved_config(run)["data"]["init_args"]["root"]
    capsys.readouterr()
    ringvox("score", metrics(run)["benchmark"], root, "predicted/predictions", "--json")
    scored = json.loads(capsys.readouterr().out)
    assert scored.items() <= metrics(run).items()
    assert scored["synthetic"]
    assert scored["miou"] > 0
    assert ("iou" in scored) == (task == "occ")
    assert metrics(run).get("inputs") == {"seg": None, "occ": "2 sweeps, 0 cameras"}[task]


@pytest.mark.parametrize(
    ("task", "loss_terms", "charts"),
    [
        (
            "seg",
            ["reconstruction", "contrast", "cross_entropy", "lovasz"],
            ["class_radar", "range_bands"],
        ),
        (
            "occ",
            ["cross_entropy", "lovasz", "geometric_affinity", "semantic_affinity"],
            ["class_radar", "range_bands"],
        ),
    ],
)
def test_the_offline_wandb_log_holds_the_losses_scores_pictures_and_config(
    task, loss_terms, charts, trained
):
    run = trained(task)
    logged = latest_values(run)
    for key in ("loss", "lr", "frames_per_second", *(f"loss_{term}" for term in loss_terms)):
        assert logged[f"train/{key}"] > 0

    scores = metrics(run)
    assert logged["val/miou"] == pytest.approx(scores["miou"])
    assert logged["val/class_iou/car"] == pytest.approx(scores["per_class"]["car"])
    assert logged.get("val/iou") == pytest.approx(scores.get("iou"))
    for band, band_scores in scores["by_range"].items():
        for key, score in band_scores.items():
            assert logged.get(f"val/range_{key}/{band}") == pytest.approx(score)

    for name in ("prediction", *charts):
        (picture,) = logged[f"val/{name}.filenames"]
        assert len(list(run.glob(f"wandb/offline-run-*/files/{picture}"))) == 1
    assert sorted(path.stem for path in run.glob("*.png")) == charts

    config, tags = wandb_starts(run)[0]
    assert config["model"] == saved_config(run)["model"]
    assert "git_commit" in config
    assert "synthetic" in tags


@pytest.mark.parametrize("task", ["seg", "joint"])
def test_at_every_step_the_logged_terms_sum_to_the_loss(task, trained, short_joint_run):
    run = short_joint_run if task == "joint" else trained(task)
    rows = [row for row in wandb_history(run) if "train/loss" in row]
    assert len({row["train/stage"] for row in rows}) > 1
    for row in rows:
        terms = [value for key, value in row.items() if key.startswith("train/loss_")]
        assert sum(terms) == pytest.approx(row["train/loss"], rel=1e-4)


@pytest.mark.parametrize("command", ["validate", "test"])
def test_a_checkpoint_alone_gives_its_run_s_score_which_is_logged_at_its_step(
    command, trained, ringvox, with_pictures
):
    copy_run(trained("seg"))
    with with_pictures():
        ringvox(command, "--ckpt_path", LAST)
    (evaluation,) = Path("run").glob(f"evaluations/*-{command}-*")
    assert metrics(evaluation) == metrics() | {"checkpoint": str(Path(LAST).absolute())}
    # One row each for the picture, the 3D view, both charts and the scores.
    assert [row["trainer/global_step"] for row in wandb_history(evaluation)] == [10] * 5


@pytest.mark.parametrize("task", ["seg", "occ", "joint"])
def test_every_dashboard_panel_names_a_key_that_a_run_logs(
    task, trained, short_joint_run, options, ringvox
):
    dashboard = pytest.importorskip("ringvox.training.run.dashboard")
    run = short_joint_run if task == "joint" else trained(task)
    config, _ = wandb_starts(run)[0]
    assert config["task"] == task  # by which a workspace chooses its runs
    logged = {key.partition(".")[0] for key in latest_values(run)}

    # Only a run with cameras has a depth loss.
    if task == "occ":
        ringvox(
            "fit",
            *options["occ"],
            f"--model.network.camera={TINY_CAMERA_BRANCH}",
            "--data.cameras=[CAM_FRONT]",
            "--data.image_size=[32, 64]",
            "--trainer.max_steps=1",
            NO_VALIDATION,
            "--run_dir=cameras",
        )
        logged.update(latest_values("cameras"))
    if task == "joint":
        logged.add("train/loss_occ_depth")

    workspace = dashboard.build_workspace(task, "entity", "project")
    assert task in workspace._to_model().spec.model_dump_json()
    panels = [panel for section in workspace.sections for panel in section.panels]
    assert len(panels) > 10
    for panel in panels:
        if getattr(panel, "metric_regex", None):
            assert any(re.search(panel.metric_regex, key) for key in logged)
        else:
            keys = getattr(panel, "media_keys", None) or [panel.x, *panel.y]
            assert {getattr(key, "name", key) for key in keys} <= logged
