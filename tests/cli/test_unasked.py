"""No run changes or loses something unasked, and each explains itself."""

import json
import re
import resource
import shlex
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import ringvox as package
from ringvox.checkpoint.file import read_checkpoint
from ringvox.cli.recipes import find_recipe, recipe_names
from ringvox.datasets import SemanticKittiReader
from ringvox.errors import WriteError
from ringvox.io.files import npy_bytes, write_file
from ringvox.training import Task
from ringvox.training.run.directory import RunDirectory

LAST, BEST = "run/checkpoints/last.ckpt", "run/checkpoints/best.ckpt"


def metrics(run="run"):
    return json.loads(Path(run, "metrics.json").read_text())


def callback(name, **options):
    config = {"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": options}
    return f"--trainer.callbacks+={json.dumps(config)}"


@pytest.fixture
def fit(ringvox, options):
    """Ten steps in epochs of four: the autoencoder's one, R's six and C's three."""
    return lambda *extra: ringvox("fit", *options["seg"], "--run_dir=run", *extra)


@pytest.fixture
def finished(trained):
    shutil.copytree(trained("seg"), "run", ignore=shutil.ignore_patterns("wandb", "pred*", "eval*"))


@pytest.mark.parametrize(("stop", "stage"), [(0.5, "ring"), (9, "class")])
def test_with_weight_averaging_a_checkpoint_scores_as_logged(stop, stage, fit, ringvox):
    stopping = callback("EarlyStopping", monitor="train/stage", mode="max", stopping_threshold=stop)
    fit(callback("EMAWeightAveraging", decay=0.9), stopping)
    ringvox("validate", "--ckpt_path", LAST, "--run_dir=again")
    assert metrics("again") == metrics() and metrics()["stage"] == stage
    assert package.load(LAST).network.stage == stage
    with pytest.raises(SystemExit, match=r"callbacks was .*EMAWeightAveraging"):
        fit()


def test_a_fast_dev_run_neither_saves_nor_resumes(fit, capsys):
    fit("--trainer.fast_dev_run=true", callback("LearningRateMonitor"))
    assert not list(Path().iterdir()) and "nothing was saved" in capsys.readouterr().out
    fit("--trainer.max_steps=3")
    # W&B's service process may still be writing its logs.
    files = [path for path in Path("run").rglob("*") if "wandb" not in path.parts]
    before = {path: path.read_bytes() for path in files if path.is_file()}
    fit("--trainer.fast_dev_run=true")
    assert "Step 1 of 1" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in before} == before


def test_stopped_early_in_r_it_says_so_and_keeps_r_s_best(fit, ringvox, capsys, monkeypatch):
    scores = iter([0.9, 0.2, 0.4, 0.3, 0.1])  # the first is in the autoencoder's stage
    monkeypatch.setattr(Task, "on_validation_start", lambda t: setattr(t, "faked", next(scores)))
    monkeypatch.setattr(Task, "miou", property(lambda task: task.faked))
    stopping = callback("EarlyStopping", monitor="val/miou", mode="max", patience=3)
    fit(stopping, "--data.epoch_size=2")
    printed = capsys.readouterr().out
    assert "weights of the stage `ring`" in printed and "before `class`" in printed
    assert (read_checkpoint(LAST).step, read_checkpoint(BEST).step) == (4, 3)


def test_a_recipe_does_not_change_the_model_that_is_scored(finished, ringvox, options, capsys):
    recipe = yaml.safe_load(find_recipe("seg/sample").read_text())
    recipe["model"]["init_args"]["network"]["init_args"]["voxel_size"] = 0.05
    Path("finer.yaml").write_text(yaml.safe_dump(recipe))
    validate = ["validate", "-c", "finer.yaml", "--ckpt_path", LAST, options["seg"][2]]
    ringvox(*validate, "--run_dir=kept")
    assert metrics("kept")["per_class"] == metrics()["per_class"]
    assert re.search(
        r"stays as it was trained.* model\.network\.voxel_size", capsys.readouterr().out
    )
    ringvox(*validate, "--run_dir=typed", "--model.network.predict_with_ring=true")
    assert metrics("typed")["stage"] == "ring"


def test_nor_does_it_change_the_inputs(trained, ringvox, options):
    ringvox(
        *(
            "validate",
            "-c",
            "occ/openoccupancy-cpu",
            "--trainer.limit_val_batches=1",
            "--run_dir=run",
        ),
        *("--ckpt_path", trained("occ") / "checkpoints/last.ckpt"),
    )
    data = yaml.safe_load(Path("run/config.yaml").read_text())["data"]["init_args"]
    assert (metrics()["inputs"], data["min_distance"]) == ("2 sweeps, 0 cameras", 0)


def test_resuming_from_another_start_is_refused_but_its_start_may_move(fit, trained):
    short = "--trainer.max_steps=3"
    shutil.copy(trained("seg") / "checkpoints/last.ckpt", "first.ckpt")
    torch.save(torch.load("first.ckpt") | {"epoch": 9}, "other.ckpt")
    fit(short, "--init_from=first.ckpt")
    config = Path("run/config.yaml").read_bytes()
    for extra in (["--init_from=other.ckpt"], []):
        with pytest.raises(SystemExit, match=r"init_from was \S*first.ckpt"):
            fit(short, *extra)
    assert Path("run/config.yaml").read_bytes() == config
    fit(short, "--init_from", Path("first.ckpt").rename("moved.ckpt"))


@pytest.mark.parametrize("name", ["labels/000001.label", "velodyne/000001.bin"])
def test_resuming_on_other_data_under_the_same_names_is_refused(name, finished, fit, kitti_copy):
    path, config = kitti_copy / "sequences/05" / name, Path("run/config.yaml").read_bytes()
    np.roll(np.fromfile(path, "<u4"), 400).tofile(path)
    with pytest.raises(SystemExit, match=r"training frames of train .* are not those"):
        fit(f"--data.root={kitti_copy}")
    assert Path("run/config.yaml").read_bytes() == config


@pytest.mark.parametrize("option", ["ray_iou=true", "min_distance=1", "cameras=[CAM_FRONT]"])
def test_inputs_that_segmentation_would_ignore_are_refused(option, fit, nuscenes_root):
    with pytest.raises(
        SystemExit, match=f"--data.{option.partition('=')[0]} is only for (occupancy|sweeps)"
    ):
        fit("--data=OpenOccupancyData", f"--data.root={nuscenes_root}", f"--data.{option}")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.augment.sector=90", "only for the task 'seg'"),
        ("--data.cameras=[CAM_FRONT]", "a network with a camera.backbone"),
    ],
)
def test_so_is_what_occupancy_would_ignore(option, message, ringvox, options):
    with pytest.raises(SystemExit, match=message):
        ringvox("fit", *options["occ"], option, "--data.image_size=[32, 64]")


def test_a_user_s_own_files_are_kept(finished, ringvox, options):
    Path("mine").mkdir()
    own = Path(shutil.copy(find_recipe("seg/sample"), "mine/config.yaml"))
    for _ in range(2):
        ringvox("validate", "--ckpt_path", LAST, "--run_dir=mine")
    assert metrics("mine")["miou"] == metrics()["miou"]
    fit = ["fit", "-c", own, *options["seg"][2:], "--trainer.max_steps=1", "--run_dir=mine"]
    ringvox(*fit)
    assert own.read_bytes() == find_recipe("seg/sample").read_bytes()
    assert {path.stem for path in Path("mine").glob("*.yaml")} == {"config", "validate", "fit"}

    Path("other").mkdir()
    Path("other/metrics.json").write_text("[1]")
    ringvox("validate", "--ckpt_path", LAST, "--run_dir=other")
    with pytest.raises(SystemExit, match="already holds"):
        ringvox(*fit, "--run_dir=other")
    assert metrics("other") == [1]


@pytest.mark.parametrize("command", ["test", "validate"])
def test_a_run_s_scores_are_kept(command, finished, ringvox, capsys):
    before = {path: path.read_bytes() for path in Path("run").glob("[!.]*.*")}
    ringvox(command, "--ckpt_path", LAST, "--run_dir=run", "--data.val_split=train")
    assert {path: path.read_bytes() for path in Path("run").glob("[!.]*.*")} == before
    (scores,) = Path("run").glob("evaluations/*/metrics.json")
    assert str(scores) in capsys.readouterr().out and metrics(scores.parent)["frames"] == 30


def test_killed_just_after_the_last_metrics_it_writes_best_on_resuming(fit, monkeypatch):
    write = RunDirectory.write_metrics

    def write_and_die(run, metrics):
        write(run, metrics)
        if metrics["seg"]["step"] == 10:
            raise SystemExit(137)

    once = "--trainer.check_val_every_n_epoch=9"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunDirectory, "write_metrics", write_and_die)
        fit(once)
    assert not Path(BEST).exists()
    fit(once)
    torch.testing.assert_close(read_checkpoint(BEST).weights, read_checkpoint(LAST).weights)


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "owner", "method", "name"),
    [
        ("predict", SemanticKittiReader, "write_prediction", "000000.label"),
        ("validate", RunDirectory, "write_metrics", "metrics.json"),
    ],
)
def test_a_full_disk_is_a_short_error_and_leaves_no_part(
    command, owner, method, name, finished, ringvox, monkeypatch
):
    monkeypatch.setattr(owner, method, room_for(100)(getattr(owner, method)))
    with pytest.raises(SystemExit, match=rf"^error: Cannot write \S*{name}: .*Make room"):
        ringvox(command, "--ckpt_path", LAST, "--run_dir=out")
    assert not list(Path("out").rglob(f"*{name}*"))


def test_an_array_that_fits_in_a_buffer_is_also_written_whole_or_not_at_all():
    with room_for(200), pytest.raises(WriteError):
        write_file(Path("small.npy"), npy_bytes(np.zeros(100, np.uint8)))
    assert not list(Path().iterdir())


def test_classes_may_be_named_like_options(trained, ringvox, kitti_root):
    for split in ("train", "val"):
        Path("mine", split).mkdir(parents=True)
        scan = shutil.copy(kitti_root / "sequences/00/velodyne/000000.bin", f"mine/{split}/a.bin")
        (1 + np.arange(Path(scan).stat().st_size // 16, dtype="<u4") % 3).tofile(
            f"mine/{split}/a.label"
        )
    ringvox(
        *(
            "fit",
            "-c",
            "seg/finetune",
            "--data.root=mine",
            "--run_dir=run",
            "--trainer.max_steps=1",
        ),
        *("--init_from", trained("seg") / "checkpoints/last.ckpt"),
        "--data.classes={data: [1], model: [2], network: [3]}",
    )
    assert package.load(LAST).label_space.names[1:] == ("data", "model", "network")
    ringvox("validate", "--ckpt_path", LAST)


def test_a_cpu_recipe_validates_on_frames_from_all_over_a_large_split(
    ringvox, kitti_copy, capsys, monkeypatch
):
    recipes = [find_recipe(name) for name in recipe_names() if name.endswith("-cpu")]
    assert len(recipes) == 11 and all("val_frames: 32" in path.read_text() for path in recipes)
    for number in range(3, 320):
        for name in ("velodyne/{:06d}.bin", "labels/{:06d}.label"):
            (kitti_copy / "sequences/08" / name.format(number)).symlink_to(
                Path(name.format(0)).name
            )
    seen, step = [], Task.validation_step
    monkeypatch.setattr(
        Task, "validation_step", lambda t, b, i: seen.extend(b.frame_ids) or step(t, b, i)
    )
    ringvox(
        *("fit", "-c", "seg/semantickitti-cpu", f"--data.root={kitti_copy}", "--run_dir=run"),
        *("--trainer.max_steps=1", "--model.network.variant=unet"),
    )
    assert seen == [f"08/{number:06d}" for number in range(5, 320, 10)] and metrics()["subset"]
    printed = capsys.readouterr().out
    assert "SUBSET from all over it, 32 of 320 frames" in printed
    whole = shlex.split(re.search("whole split: ringvox (.*)", printed)[1])
    ringvox(*whole, "--trainer.limit_val_batches=2", "--run_dir=whole")
    assert seen[32:] == ["08/000000", "08/000001"] and not metrics("whole")["subset"]


def test_a_run_explains_itself_and_its_next_commands_work(fit, ringvox, kitti_root, capsys):
    fit()
    printed = capsys.readouterr().out
    count = sum(weight.numel() for weight in package.load(LAST).network.parameters())
    assert printed.startswith(f"Model: RapidSeg with {count:,} parameters")
    assert "Stages: autoencoder (steps 1-1), ring (steps 2-7), class (steps 8-10)" in printed
    assert "\r" not in printed and re.search(r"Step 4 of 10: stage ring, .*val/miou \d", printed)
    reader = SemanticKittiReader(kitti_root)
    present = {int(label) for name in reader.frame_ids for label in reader.truth(name).unique()}
    absent = [name for n, name in enumerate(reader.label_space.names) if n and n not in present]
    assert re.findall(r"(\S+) +│ \(absent\) 0.0", printed) == absent == metrics()["absent"] != []
    *_, checkpoint, label = printed.splitlines()
    assert checkpoint.startswith(f"Checkpoint: {LAST}")

    pytest.importorskip("pypcd4")
    shutil.copytree(kitti_root / "sequences/08/velodyne", "SCANS")
    ringvox(*shlex.split(label.partition(": ringvox ")[2]))
    ringvox("predict", "--ckpt_path", LAST)
    ringvox(*shlex.split(capsys.readouterr().out.rpartition("Next: ringvox ")[2]))
    assert f"{100 * metrics()['miou']:.1f}" in capsys.readouterr().out


def test_a_rich_progress_bar_replaces_ours(fit, capsys):
    fit("--trainer.max_steps=2", callback("RichProgressBar"))
    printed = capsys.readouterr().out
    assert "Epoch 0" in printed and "Step 1 of" not in printed


def test_nor_when_a_recipe_names_the_checkpoint_but_a_saved_evaluation_reruns(finished, ringvox):
    finer = {"model": {"init_args": {"network": {"init_args": {"voxel_size": 0.05}}}}}
    Path("finer.yaml").write_text(yaml.safe_dump(finer | {"ckpt_path": LAST}))
    ringvox("validate", "-c", "finer.yaml", "--run_dir=kept")
    assert metrics("kept")["per_class"] == metrics()["per_class"]
    ringvox(
        "validate", "--ckpt_path", LAST, "--model.network.predict_with_ring=true", "--run_dir=r"
    )
    ringvox("validate", "-c", "r/config.yaml", "--run_dir=again")
    assert metrics("again") == metrics("r") != metrics()


def test_one_command_s_scores_do_not_replace_another_s(finished, ringvox):
    for command, frames in (("validate", 1), ("test", 2)):
        limits = [f"--trainer.limit_{name}_batches={frames}" for name in ("val", "test")]
        ringvox(command, "--ckpt_path", LAST, "--run_dir=both", *limits)
    (tested,) = Path("both/evaluations").iterdir()
    assert (metrics("both")["frames"], metrics(tested)["frames"]) == (1, 2)


def test_other_validation_frames_cost_neither_scores_nor_the_best_checkpoint(fit):
    fit(callback("EarlyStopping", monitor="train/stage", mode="max", stopping_threshold=0))
    best = Path(BEST).read_bytes()
    fit("--data.val_frames=1")
    assert Path("run/checkpoints/best-step4.ckpt").read_bytes() == best
    before = [Path(path).read_bytes() for path in (BEST, "run/metrics.json")]
    fit("--data.val_frames=2")
    assert [Path(path).read_bytes() for path in (BEST, "run/metrics.json")] == before


def test_a_plateau_scheduler_resumes_with_the_step_that_it_took(fit, monkeypatch):
    plateau = "{class_path: torch.optim.lr_scheduler.ReduceLROnPlateau, init_args: {patience: 0}}"
    options, step = [f"--model.optimiser.scheduler={plateau}", "--data.epoch_size=2"], Task.losses
    monkeypatch.setattr(Task, "miou", property(lambda task: 0.5))  # which never improves
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Task, "losses", lambda t, b: sys.exit() if t.global_step == 2 else step(t, b))
        fit(*options, "--trainer.max_steps=3")
    assert torch.load(LAST)["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.001)


def test_a_scheduler_s_arguments_may_be_typed_one_by_one_and_nested(fit):
    def named(name, **options):
        return {"class_path": f"torch.optim.lr_scheduler.{name}", "init_args": options}

    parts = [named("ConstantLR", factor=1.0), named("ExponentialLR", gamma=0.5)]
    sequence = json.dumps(named("SequentialLR", schedulers=parts, milestones=[1]))
    fit(
        *("--trainer.max_steps=3", f"--model.optimiser.scheduler={sequence}"),
        "--model.optimiser.kind.class_path=torch.optim.Adam",
        "--model.optimiser.kind.init_args.lr=0.1",
    )
    assert torch.load(LAST)["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.025)
    kind = package.training.SegmentationTask.load_from_checkpoint(LAST).optimiser.kind
    assert kind["class_path"] == "torch.optim.Adam"
