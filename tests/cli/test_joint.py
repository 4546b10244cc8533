"""A joint model, and segmentation with sweeps, through each command."""

import json
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from published_files import save
from ranks import as_srun_would, run_each

import ringvox as package
from ringvox.checkpoint.file import read_checkpoint
from ringvox.cli import main
from ringvox.datasets import SemanticKittiCompletionReader, SemanticKittiReader
from ringvox.io.clouds import read_cloud
from ringvox.training import JointTask, SemanticKittiData
from ringvox.training.run import tracking

BENCHMARKS = {"seg": "semantickitti", "occ": "semantickitti-completion"}
LAST = "checkpoints/last.ckpt"
UNSCORED = ["--trainer.max_steps=2", "--trainer.limit_val_batches=0"]


def metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


def weights(run, prefix="network."):
    every = read_checkpoint(Path(run, LAST)).weights
    return {n.removeprefix(prefix): w for n, w in every.items() if n.startswith(prefix)}


def scored(ringvox, capsys, *args):
    capsys.readouterr()
    ringvox("score", *args, "--json")
    return json.loads(capsys.readouterr().out)


@pytest.fixture(autouse=True)
def _without_wandb(trained, monkeypatch):
    """The shared runs have it. Its start and finish would only add to each short run here."""
    trained("seg"), trained("joint")
    monkeypatch.setattr(tracking, "wandb_run", lambda *_: nullcontext())


@pytest.fixture(scope="module")
def predicted(trained, ringvox, tmp_path_factory):
    run = tmp_path_factory.mktemp("predicted")
    ringvox("predict", "--ckpt_path", trained("joint") / LAST, "--run_dir", run)
    return run


def test_each_task_is_scored_on_its_own_frames_and_the_best_follows_their_mean(trained):
    scores = metrics(run := trained("joint"))
    assert {task: (own["benchmark"], own["frames"]) for task, own in scores.items()} == {
        "seg": ("semantickitti", 3),
        "occ": ("semantickitti-completion", 1),
    }
    assert scores["seg"]["miou"] > 0.05 and scores["occ"]["iou"] > 0.02
    best = read_checkpoint(run / "checkpoints/best.ckpt")
    assert best.step == 24
    mean = (scores["seg"]["miou"] + scores["occ"]["miou"]) / 2
    assert best.callbacks["Checkpoints"]["best"] == pytest.approx(mean)


def test_predictions_score_as_the_run_did_and_are_shown_and_zipped(
    trained, predicted, ringvox, kitti_root, capsys
):
    for task, benchmark in BENCHMARKS.items():
        expected = metrics(trained("joint"))[task]
        assert len(list(predicted.glob(f"predictions/{task}/**/*.label"))) == expected["frames"]
        for folder in (predicted, predicted / "predictions" / task):
            scores = scored(ringvox, capsys, benchmark, kitti_root, folder)
            assert scores["per_class"] == expected["per_class"]
        ringvox("show", benchmark, kitti_root, predicted, f"--out={task}.html")
        ringvox("submit", benchmark, kitti_root, predicted, "--split=val", f"--out={task}.zip")
        assert "sequences/08/predictions/000000.label" in zipfile.ZipFile(f"{task}.zip").namelist()


def test_label_and_load_give_what_predict_does(trained, predicted, ringvox, kitti_root):
    scan, frame_id = kitti_root / "sequences/08/velodyne/000000.bin", "08/000000"
    points = SemanticKittiReader(kitti_root).read_prediction(
        predicted / "predictions/seg", frame_id
    )
    reader = SemanticKittiCompletionReader(kitti_root)
    grid = reader.read_prediction(predicted / "predictions/occ", frame_id).dense()
    both = package.load(trained("joint") / LAST)(np.fromfile(scan, np.float32).reshape(-1, 4))
    assert np.array_equal(both["seg"], points) and np.array_equal(both["occ"], grid)

    ringvox("label", trained("joint") / LAST, scan, "--out=out")
    assert np.array_equal(read_cloud(Path("out/seg/000000.bin.pcd")).columns["label"], points)
    z, y, x, classes = np.load("out/occ/000000.bin.pcd.npy").T
    assert len(classes) == grid.count_nonzero() and np.array_equal(grid.numpy()[x, y, z], classes)
    for path in ("out/seg/000000.bin.pcd", "out/occ/000000.bin.pcd.npy"):
        ringvox("show", path, "--out=a.html")
        assert "road" in Path("a.html").read_text()


def test_a_stock_trainer_scores_it_alike_and_tta_changes_only_the_points(trained, kitti_root):
    task, expected = (
        JointTask.load_from_checkpoint(trained("joint") / LAST),
        metrics(trained("joint")),
    )
    trainer, data = Trainer(logger=False), SemanticKittiData(str(kitti_root), task="joint")
    for task.tta in (1, 2):
        (scores,) = trainer.validate(task, data, verbose=False)
        assert scores["val/occ/miou"] == pytest.approx(expected["occ"]["miou"])
        assert (scores["val/seg/miou"] == pytest.approx(expected["seg"]["miou"])) == (task.tta == 1)


def test_a_report_sets_each_task_beside_that_task_s_own_runs(trained, ringvox):
    ringvox("report", trained("joint"), trained("seg"), "--out=report")
    rows = {task: Path("report", task, "table.csv").read_text().splitlines() for task in BENCHMARKS}
    assert (len(rows["seg"]), len(rows["occ"])) == (3, 2)
    assert f",{100 * metrics(trained('joint'))['occ']['iou']:.1f}," in rows["occ"][1]


def test_two_ranks_train_on_frames_of_both_kinds_and_score_as_one(options, ringvox):
    fit = ["fit", *options["joint"], "--trainer.max_steps=8", "--run_dir=two"]
    statuses, outputs = run_each(main, as_srun_would(2), fit)
    assert statuses == [0, 0], outputs
    ringvox("validate", "--ckpt_path", f"two/{LAST}", "--run_dir=one")
    for task in BENCHMARKS:
        assert metrics("two")[task]["per_class"] == metrics("one")[task]["per_class"]


def test_it_starts_from_both_single_task_models_and_resumes_without_them(
    trained, options, ringvox, kitti_root, capsys, monkeypatch
):
    small = ["--model.network.polar_shape=[32, 32, 32]", "--model.network.dense_widths=[8, 8]"]
    ringvox(
        "fit",
        "-c",
        "occ/semantickitti-cpu",
        f"--data.root={kitti_root}",
        *small,
        *UNSCORED,
        "--run_dir=occ",
    )
    shutil.copy(trained("seg") / LAST, "seg.ckpt")
    fit = [
        "fit",
        "-c",
        "joint/sample",
        f"--data.root={kitti_root}",
        *UNSCORED,
        "--data.batch_size=2",
    ]
    fit += ["--init_from=seg.ckpt", f"--init_from=occ/{LAST}", "--model.network.backbone_rate=0"]
    ringvox(*fit, "--model.optimiser.learning_rate=0", "--run_dir=still")
    printed = capsys.readouterr().out
    assert f"segmentation network starts from {Path('seg.ckpt').absolute()}." in printed
    assert f"occupancy network starts from {Path('occ', LAST).absolute()}." in printed
    assert "train/loss 0\n" not in printed and "the checkpoint's model.network.occ.polar" in printed
    for name, weight in weights("still", "network.occ.").items():
        assert not name.endswith("weight") or torch.equal(weight, weights("occ")[name])

    fit += ["--trainer.max_steps=4", "--save_minutes=0"]
    ringvox(*fit, "--run_dir=whole")
    ring = {n: w for n, w in weights(trained("seg")).items() if not n.startswith("class_")}
    frozen = weights("whole", "network.seg.") | {"stage_index": ring["stage_index"]}
    torch.testing.assert_close(frozen, ring, rtol=0, atol=0)

    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        step = JointTask.training_step
        patches.setattr(
            JointTask, "training_step", lambda t, *a: step(t, *a) * (2 // (t.global_step != 2) / 2)
        )
        ringvox(*fit, "--run_dir=stopped")
    Path("seg.ckpt").unlink()
    ringvox(*fit, "--run_dir=stopped")
    torch.testing.assert_close(weights("stopped"), weights("whole"), rtol=0, atol=0)


def test_a_published_backbone_predicts_as_before_and_may_learn_slowly(options, ringvox, kitti_root):
    ringvox("import", save("torchsparse_v2", "a.pth"), "--out=imported.ckpt")
    fit = ["fit", *options["joint"], *UNSCORED, "--init_from=imported.ckpt"]
    ringvox(*fit, "--model.network.backbone_rate=0", "--run_dir=frozen")
    points = np.fromfile(kitti_root / "sequences/08/velodyne/000000.bin", np.float32).reshape(-1, 4)
    before, after = (
        package.load(path).predict(points) for path in ("imported.ckpt", f"frozen/{LAST}")
    )
    np.testing.assert_allclose(after.confidence, before.confidence, atol=1e-4)
    ringvox(*fit, "--model.network.backbone_rate=0.1", "--run_dir=slow")
    groups = torch.load(f"slow/{LAST}")["optimizer_states"][0]["param_groups"]
    assert [group["initial_lr"] for group in groups] == pytest.approx([0.012, 0.0012])


def test_a_joint_checkpoint_starts_a_joint_run_or_either_task_s(trained, options, ringvox):
    start = [*UNSCORED, "--init_from", trained("joint") / LAST, "--model.optimiser.learning_rate=0"]
    ringvox("fit", *options["joint"], *start, "--run_dir=joint")
    ringvox("fit", *options["seg"], *start, "--run_dir=seg")
    for run, prefix in (("joint", "network."), ("seg", "network.seg.")):
        given = weights(trained("joint"), prefix)
        assert weights(run).keys() == given.keys()
        learnt = [n for n in given if "running_" not in n and "tracked" not in n]
        assert all(torch.equal(weights(run)[name], given[name]) for name in learnt)


@pytest.mark.parametrize(
    ("task", "sources", "option", "message"),
    [
        ("joint", [], "--model.network.backbone_rate=0", "has not been trained"),
        ("joint", ["seg"], "--model.network.backbone_rate=0 --data.sweeps=2", "--data.sweeps 0"),
        ("joint", ["seg", "joint"], "--run_dir=a", "both for the task 'seg'"),
        ("seg", ["seg", "joint"], "--run_dir=a", "Only a joint network"),
        ("seg", [], "--data.augment.points_only=0.5", "only for the task 'joint'"),
        ("joint", [], "--data=NuScenesData", "no labels for the task 'joint'"),
    ],
)
def test_what_cannot_work_is_refused(trained, options, ringvox, task, sources, option, message):
    with pytest.raises(SystemExit, match=message):
        ringvox(
            "fit",
            *options[task],
            *option.split(),
            *(f"--init_from={trained(s) / LAST}" for s in sources),
        )


@pytest.mark.parametrize("benchmark", ["semantickitti", "nuscenes"])
def test_segmentation_with_sweeps_scores_and_writes_only_the_key_frame(
    benchmark, options, ringvox, kitti_root, nuscenes_root, capsys
):
    root, data = kitti_root, "SemanticKittiData"
    if benchmark == "nuscenes":
        root, data = nuscenes_root, "NuScenesData"
    sweeps = [f"--data={data}", f"--data.root={root}", "--data.sweeps=2"]
    ringvox("fit", *options["seg"], *sweeps, "--model.network.time_lag=true", "--run_dir=run")
    ringvox("predict", "--ckpt_path", f"run/{LAST}")
    assert (
        scored(ringvox, capsys, benchmark, root, "run")["per_class"] == metrics("run")["per_class"]
    )
    ringvox("validate", "--ckpt_path", f"run/{LAST}", "--data.sweeps=0", "--run_dir=bare")
    assert metrics("run")["inputs"].startswith("2 sweeps")
    assert metrics("bare")["miou"] != metrics("run")["miou"]


def test_occ3d_with_cameras_trains_and_predicts_both(options, ringvox, nuscenes_root, capsys):
    camera = "--model.network.occ.camera={backbone: test_resnet, weights: random, depth_width: 8}"
    data = ["--data=Occ3DData", f"--data.root={nuscenes_root}", "--data.sweeps=1"]
    data += ["--data.cameras=[CAM_FRONT]", "--data.image_size=[32, 64]", "--data.ray_iou=false"]
    data += ["--data.augment.sector_mix=0", "--data.augment.points_only=0.5"]
    ringvox("fit", *options["joint"], *data, camera, "--trainer.max_steps=4", "--run_dir=run")
    ringvox("predict", "--ckpt_path", f"run/{LAST}")
    for task, arguments in {"seg": ["nuscenes"], "occ": ["--no-ray_iou", "occ3d"]}.items():
        scores = scored(ringvox, capsys, *arguments, nuscenes_root, "run")
        assert scores["per_class"] == metrics("run")[task]["per_class"]
