"""A joint model through each command, starting one from other models, and segmentation's sweeps."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from published_files import save
from run_helpers import (
    LAST,
    NO_VALIDATION,
    TINY_CAMERA_BRANCH,
    VALIDATE_ONLY_AT_THE_END,
    assert_same_weights,
    last_checkpoint,
    metrics,
    quiet_trainer,
    saved,
)

import ringvox as package
from ringvox.datasets import SemanticKittiCompletionReader, SemanticKittiReader
from ringvox.io.clouds import read_cloud
from ringvox.training import JointTask, SemanticKittiData

pytestmark = pytest.mark.usefixtures("without_wandb")

BENCHMARKS = {"seg": "semantickitti", "occ": "semantickitti-completion"}
TWO_UNSCORED_STEPS = ["--trainer.max_steps=2", NO_VALIDATION]
FROZEN_BACKBONE = "--model.network.backbone_rate=0"
NO_LEARNING = "--model.optimiser.learning_rate=0"


def weights(run, prefix="network."):
    """Return the weights of a run's last checkpoint that start with `prefix`, without it."""
    return {
        name.removeprefix(prefix): weight
        for name, weight in saved(run)["state_dict"].items()
        if name.startswith(prefix)
    }


def read_points(scan):
    return np.fromfile(scan, np.float32).reshape(-1, 4)


@pytest.fixture
def class_scores(ringvox, capsys):
    """A function that runs `ringvox score`, and gives the IoU of each class."""

    def score(*args):
        capsys.readouterr()
        ringvox("score", *args, "--json")
        return json.loads(capsys.readouterr().out)["per_class"]

    return score


@pytest.fixture(scope="module")
def joint_run(trained):
    """The directory of a finished joint run."""
    return trained("joint")


@pytest.fixture(scope="module")
def predicted(joint_run, ringvox, tmp_path_factory):
    """A run directory that holds the joint model's predictions for the validation split."""
    run = tmp_path_factory.mktemp("predicted")
    ringvox("predict", "--ckpt_path", last_checkpoint(joint_run), "--run_dir", run)
    return run


def test_each_task_is_scored_on_its_own_frames_and_best_ckpt_follows_their_mean(joint_run):
    seg, occ = metrics(joint_run)["seg"], metrics(joint_run)["occ"]
    assert (seg["benchmark"], seg["frames"]) == ("semantickitti", 3)
    assert (occ["benchmark"], occ["frames"]) == ("semantickitti-completion", 1)
    assert seg["miou"] > 0.05
    assert occ["iou"] > 0.02
    best = saved(joint_run, "best")
    assert best["global_step"] == 24
    mean = (seg["miou"] + occ["miou"]) / 2
    assert best["callbacks"]["Checkpoints"]["best"] == pytest.approx(mean)


@pytest.mark.parametrize("task", BENCHMARKS)
def test_joint_predictions_score_as_the_run_did_and_can_be_shown_and_zipped(
    task, joint_run, predicted, ringvox, class_scores, kitti_root
):
    benchmark = BENCHMARKS[task]
    expected = metrics(joint_run)[task]
    assert len(list(predicted.glob(f"predictions/{task}/**/*.label"))) == expected["frames"]
    for folder in (predicted, predicted / "predictions" / task):
        assert class_scores(benchmark, kitti_root, folder) == expected["per_class"]
    ringvox("show", benchmark, kitti_root, predicted, "--out=page.html")
    assert "road" in Path("page.html").read_text()
    ringvox("submit", benchmark, kitti_root, predicted, "--split=val", "--out=out.zip")
    assert "sequences/08/predictions/000000.label" in zipfile.ZipFile("out.zip").namelist()


def test_label_and_load_give_the_same_points_and_voxels_as_predict(
    joint_run, predicted, ringvox, kitti_root
):
    scan = kitti_root / "sequences/08/velodyne/000000.bin"
    point_reader = SemanticKittiReader(kitti_root)
    point_labels = point_reader.read_prediction(predicted / "predictions/seg", "08/000000")
    voxel_reader = SemanticKittiCompletionReader(kitti_root)
    grid = voxel_reader.read_prediction(predicted / "predictions/occ", "08/000000").dense()

    both = package.load(last_checkpoint(joint_run))(read_points(scan))
    assert np.array_equal(both["seg"], point_labels)
    assert np.array_equal(both["occ"], grid)

    ringvox("label", last_checkpoint(joint_run), scan, "--out=out")
    points_file = Path("out/seg/000000.bin.pcd")
    voxels_file = Path("out/occ/000000.bin.pcd.npy")
    assert np.array_equal(read_cloud(points_file).columns["label"], point_labels)
    z, y, x, classes = np.load(voxels_file).T
    assert len(classes) == grid.count_nonzero()
    assert np.array_equal(grid.numpy()[x, y, z], classes)
    for path in (points_file, voxels_file):
        ringvox("show", path, "--out=page.html")
        assert "road" in Path("page.html").read_text()


def test_a_stock_trainer_scores_a_joint_model_alike_and_tta_changes_only_the_points(
    joint_run, kitti_root
):
    task = JointTask.load_from_checkpoint(last_checkpoint(joint_run))
    data = SemanticKittiData(str(kitti_root), task="joint")
    expected = metrics(joint_run)
    for tta in (1, 2):
        task.tta = tta
        (scores,) = quiet_trainer().validate(task, data, verbose=False)
        assert scores["val/occ/miou"] == pytest.approx(expected["occ"]["miou"])
        same_on_points = scores["val/seg/miou"] == pytest.approx(expected["seg"]["miou"])
        assert same_on_points == (tta == 1)


def test_a_report_puts_each_task_of_a_joint_run_beside_that_task_s_own_runs(
    joint_run, trained, ringvox
):
    ringvox("report", joint_run, trained("seg"), "--out=report")
    _, *seg_rows = Path("report/seg/table.csv").read_text().splitlines()
    _, *occ_rows = Path("report/occ/table.csv").read_text().splitlines()
    assert len(seg_rows) == 2
    assert len(occ_rows) == 1
    assert f",{100 * metrics(joint_run)['occ']['iou']:.1f}," in occ_rows[0]


def test_a_joint_run_starts_from_both_single_task_models_and_resumes_without_them(
    trained, ringvox, kitti_root, capsys, monkeypatch
):
    common = [f"--data.root={kitti_root}", "--data.batch_size=1", NO_VALIDATION]
    ringvox(
        "fit",
        "--config=occ/semantickitti-cpu",
        *common,
        "--model.network.polar_shape=[32, 32, 32]",
        "--model.network.dense_widths=[8, 8]",
        "--model.network.trained_blocks=0.05",
        "--model.network.trained_voxels=2048",
        "--trainer.max_steps=1",
        "--run_dir=occ",
    )
    shutil.copy(last_checkpoint(trained("seg")), "seg.ckpt")
    sources = ["--init_from=seg.ckpt", f"--init_from={last_checkpoint('occ')}"]
    fit = ["fit", "-c", "joint/sample", *common, *sources, FROZEN_BACKBONE]

    ringvox(*fit, "--trainer.max_steps=1", NO_LEARNING, "--run_dir=unchanged")
    printed = capsys.readouterr().out
    assert f"segmentation network starts from {Path('seg.ckpt').absolute()}." in printed
    assert f"occupancy network starts from {last_checkpoint('occ').absolute()}." in printed
    assert "the checkpoint's model.network.occ.polar" in printed
    assert "train/loss 0\n" not in printed  # it draws only frames that have voxels to learn from
    given = weights("occ")
    for name, weight in weights("unchanged", "network.occ.").items():
        if name.endswith("weight"):
            assert torch.equal(weight, given[name])

    # The frozen segmentation network stays exactly the checkpoint's R, without its C.
    fit += ["--trainer.max_steps=2", "--save_minutes=0"]
    ringvox(*fit, "--run_dir=uninterrupted")
    given = weights(trained("seg"))
    ring = {name: weight for name, weight in given.items() if not name.startswith("class_")}
    frozen = weights("uninterrupted", "network.seg.") | {"stage_index": ring["stage_index"]}
    torch.testing.assert_close(frozen, ring, rtol=0, atol=0)

    training_step = JointTask.training_step

    def fail_in_the_second_step(task, *args):
        if task.global_step == 1:
            raise InterruptedError
        return training_step(task, *args)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(JointTask, "training_step", fail_in_the_second_step)
        ringvox(*fit, "--run_dir=resumed")
    Path("seg.ckpt").unlink()
    ringvox(*fit, "--run_dir=resumed")
    assert_same_weights("resumed", "uninterrupted")


def test_an_imported_backbone_predicts_as_before_if_frozen_and_may_learn_slowly(
    options, ringvox, kitti_root
):
    ringvox("import", save("torchsparse_v2", "a.pth"), "--out=imported.ckpt")
    fit = ["fit", *options["joint"], *TWO_UNSCORED_STEPS, "--init_from=imported.ckpt"]
    ringvox(*fit, FROZEN_BACKBONE, "--run_dir=frozen")
    points = read_points(kitti_root / "sequences/08/velodyne/000000.bin")
    before = package.load("imported.ckpt").predict(points)
    after = package.load(last_checkpoint("frozen")).predict(points)
    np.testing.assert_allclose(after.confidence, before.confidence, atol=1e-4)

    ringvox(*fit, "--model.network.backbone_rate=0.1", "--run_dir=slow")
    groups = saved("slow")["optimizer_states"][0]["param_groups"]
    assert [group["initial_lr"] for group in groups] == pytest.approx([0.012, 0.0012])


@pytest.mark.parametrize(("task", "prefix"), [("joint", "network."), ("seg", "network.seg.")])
def test_a_joint_checkpoint_starts_a_joint_run_or_a_single_task_run(
    task, prefix, joint_run, options, ringvox
):
    start = ["--init_from", last_checkpoint(joint_run), NO_LEARNING]
    ringvox("fit", *options[task], *TWO_UNSCORED_STEPS, *start, "--run_dir=run")
    given, kept = weights(joint_run, prefix), weights("run")
    assert kept.keys() == given.keys()
    for name in given:
        is_norm_statistic = "running_" in name or "tracked" in name
        assert is_norm_statistic or torch.equal(kept[name], given[name])


@pytest.mark.parametrize(
    ("task", "sources", "extra", "message"),
    [
        ("joint", [], [FROZEN_BACKBONE], "has not been trained"),
        ("joint", ["seg"], [FROZEN_BACKBONE, "--data.sweeps=2"], "--data.sweeps 0"),
        ("joint", ["seg", "joint"], [], "both for the task 'seg'"),
        ("seg", ["seg", "joint"], [], "Only a joint network"),
        ("seg", [], ["--data.augment.points_only=0.5"], "only for the task 'joint'"),
        ("joint", [], ["--data=NuScenesData"], "no labels for the task 'joint'"),
    ],
)
def test_joint_options_and_starting_checkpoints_that_cannot_work_are_refused(
    task, sources, extra, message, trained, options, ringvox
):
    start = [f"--init_from={last_checkpoint(trained(source))}" for source in sources]
    with pytest.raises(SystemExit, match=message):
        ringvox("fit", *options[task], *extra, *start)


def test_a_joint_model_with_cameras_trains_on_occ3d_and_predicts_both_tasks(
    options, ringvox, class_scores, nuscenes_root
):
    ringvox(
        "fit",
        *options["joint"],
        f"--model.network.occ.camera={TINY_CAMERA_BRANCH}",
        "--data=Occ3DData",
        f"--data.root={nuscenes_root}",
        "--data.sweeps=1",
        "--data.cameras=[CAM_FRONT]",
        "--data.image_size=[32, 64]",
        "--data.ray_iou=false",
        "--data.augment.sector_mix=0",
        "--data.augment.points_only=0.5",
        "--trainer.max_steps=4",
        "--run_dir=run",
    )
    ringvox("predict", "--ckpt_path", LAST)
    assert class_scores("nuscenes", nuscenes_root, "run") == metrics()["seg"]["per_class"]
    voxel_scores = class_scores("occ3d", nuscenes_root, "run", "--no-ray_iou")
    assert voxel_scores == metrics()["occ"]["per_class"]


@pytest.mark.parametrize(
    ("benchmark", "data"), [("semantickitti", "SemanticKittiData"), ("nuscenes", "NuScenesData")]
)
def test_segmentation_with_sweeps_scores_and_writes_only_the_key_frame(
    benchmark, data, fit_seg, ringvox, class_scores, kitti_root, nuscenes_root
):
    root = kitti_root if benchmark == "semantickitti" else nuscenes_root
    sweeps = [f"--data={data}", f"--data.root={root}", "--data.sweeps=2"]
    fit_seg(*sweeps, "--model.network.time_lag=true", VALIDATE_ONLY_AT_THE_END)
    assert metrics()["inputs"].startswith("2 sweeps")
    ringvox("predict", "--ckpt_path", LAST)
    assert class_scores(benchmark, root, "run") == metrics()["per_class"]

    ringvox("validate", "--ckpt_path", LAST, "--data.sweeps=0", "--run_dir=without-sweeps")
    assert metrics("without-sweeps")["miou"] != metrics()["miou"]
