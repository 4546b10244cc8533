"""Bad options, data and checkpoints end a command with a short message."""

import re
from pathlib import Path

import pytest
import torch
from run_helpers import LAST, last_checkpoint

from ringvox.datasets import Reader

pytestmark = pytest.mark.usefixtures("without_wandb")

LONGEST_MESSAGE = 600  # characters
SWA = "{class_path: StochasticWeightAveraging, init_args: {swa_lrs: 1}}"


@pytest.fixture
def assert_refused(ringvox):
    """A function that asserts that a command stops with a short message that matches a regex."""

    def check(message, *args):
        with pytest.raises(SystemExit) as stopped:
            ringvox(*args)
        assert re.search(message, str(stopped.value), re.DOTALL)
        assert len(str(stopped.value)) < LONGEST_MESSAGE

    return check


@pytest.fixture
def checkpoint(trained):
    """The last checkpoint of a finished segmentation run."""
    return last_checkpoint(trained("seg"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.root=nowhere", "nowhere is not a folder"),
        ("--data.root=null", "--data.root"),
        ("--data.val_split=nothing.txt", "nothing.txt"),
        ("--trainer.precision=bf16-true", "bf16-mixed"),
        ("--model.optimiser.lr=1", r"Did you mean learning_rate\?"),
        ("--model.optimiser.kind=adam", "Cannot use adam.*torch.optim.SGD"),
        ("--model.optimiser.scheduler=torch.optim.SGD", "of a torch LRScheduler"),
        (f"--trainer.callbacks={SWA}", "EMA"),
        ("--data.sweeps=-1", "sweeps"),
        ("--data.random_sweeps=true", "only for sweeps"),
        ("--data.occupancy_root=labels", "occupancy_root is only for occupancy"),
        ("--data.augment.backwards=0.5", "backwards is only for the task 'occ'"),
        ("--trainer.max_epoch=2", r"Did you mean max_epochs\?"),
        ("--model.network.voxelsize=1", r"voxelsize.*Did you mean voxel_size\?"),
        ("--model.network.unet.widht=2", r"Did you mean width\?"),
        ("--data.batchsize=2", r"Did you mean batch_size\?"),
        ("--rundir=run", r"Did you mean run_dir\?"),
        ("--trainer.devices=3", "batch_size 3"),
        ("--model.network.variant=rings", "rings"),
        ("--model.network.voxel_size=0", "voxel_size is 0"),
        ("--trainer.devices=0", "devices"),
        ("--data.augment.sector=0", "sector is 0"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_no_run_behind(option, message, assert_refused, options):
    assert_refused(message, "fit", *options["seg"], option)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.ray_iou=true", "--data.ray_iou is only for occupancy"),
        ("--data.min_distance=1", "--data.min_distance is only for sweeps"),
        ("--data.cameras=[CAM_FRONT]", "--data.cameras is only for occupancy"),
    ],
)
def test_a_data_option_that_segmentation_would_ignore_is_refused(
    option, message, assert_refused, options, nuscenes_root
):
    data = ["--data=OpenOccupancyData", f"--data.root={nuscenes_root}"]
    assert_refused(message, "fit", *options["seg"], *data, option)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.augment.sector=90", "only for the task 'seg'"),
        ("--data.cameras=[CAM_FRONT]", "a network with a camera.backbone"),
    ],
)
def test_a_data_option_that_lidar_occupancy_would_ignore_is_refused(
    option, message, assert_refused, options
):
    assert_refused(message, "fit", *options["occ"], option, "--data.image_size=[32, 64]")


def test_a_mistyped_recipe_name_gets_the_nearest_one_suggested(assert_refused):
    assert_refused(r"Did you mean seg/sample\?", "fit", "-c", "seg/sampel")


def test_a_bad_scan_met_by_a_loader_process_gives_a_short_error_and_costs_no_training(
    assert_refused, options, kitti_copy, monkeypatch
):
    monkeypatch.setattr(Reader, "screen", lambda *_: [])  # or it would be found at the start
    scan = kitti_copy / "sequences/08/velodyne/000002.bin"
    scan.write_bytes(b"\xff" * scan.stat().st_size)
    data = [f"--data.root={kitti_copy}", "--data.num_workers=1"]
    fit = ["fit", *options["seg"], *data, "--trainer.max_steps=1", "--run_dir=run"]
    assert_refused(r"^error: \S.*000002.bin holds NaN", *fit)
    assert Path(LAST).exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("09/labels/000002.label", "labels but"), ("08/velodyne/000002.bin", "is truncated")],
)
def test_fit_finds_a_truncated_scan_or_label_file_before_it_starts(
    name, message, assert_refused, options, kitti_copy
):
    path = kitti_copy / "sequences" / name
    cut_short(path)
    fit = ["fit", *options["seg"], f"--data.root={kitti_copy}", "--run_dir=run"]
    assert_refused(f"{path.name} .*{message}", *fit)
    assert not Path("run").exists()


def test_fit_finds_a_truncated_sweep_before_it_starts(assert_refused, options, nuscenes_copy):
    (path,) = nuscenes_copy.glob("sweeps/LIDAR_TOP/scene-0916*800000.pcd.bin")
    cut_short(path)
    fit = ["fit", *options["occ"], f"--data.root={nuscenes_copy}", "--run_dir=run"]
    assert_refused(f"{path.name} .*is truncated", *fit)
    assert not Path("run").exists()


def test_an_evaluation_without_a_checkpoint_is_refused(assert_refused):
    assert_refused("--ckpt_path", "validate", "-c", "seg/sample")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.network.point_width=8", "does not fit"),
        ("--data=NuScenesData", "other classes"),
        ("--config=occ/sample", "for the task 'seg', not 'occ'"),
    ],
)
def test_a_checkpoint_of_another_size_classes_or_task_is_refused(
    option, message, assert_refused, checkpoint
):
    assert_refused(message, "validate", "--ckpt_path", checkpoint, option)


def test_a_truncated_or_corrupted_checkpoint_is_refused(assert_refused, checkpoint):
    Path("cut.ckpt").write_bytes(checkpoint.read_bytes()[:5000])
    assert_refused("cut.ckpt is damaged", "validate", "--ckpt_path=cut.ckpt")

    # Flip bits in the tensors only, and spare the zip's directory at the end.
    corrupted = bytearray(checkpoint.read_bytes())
    for position in range(len(corrupted) // 2, len(corrupted) - 100_000, 997):
        corrupted[position] ^= 1
    Path("corrupted.ckpt").write_bytes(corrupted)
    assert_refused("corrupted.ckpt is damaged", "validate", "--ckpt_path=corrupted.ckpt")


def test_a_checkpoint_without_a_model_or_of_a_newer_format_is_refused(assert_refused, checkpoint):
    torch.save({"ringvox": {"format": 1}}, "hollow.ckpt")
    assert_refused("not a ringvox checkpoint", "validate", "--ckpt_path=hollow.ckpt")

    contents = torch.load(checkpoint)
    contents["ringvox"]["format"] += 1
    torch.save(contents, "newer.ckpt")
    assert_refused("newer format", "validate", "--ckpt_path=newer.ckpt")


def test_pickled_code_in_a_checkpoint_is_not_run(assert_refused, tmp_path):
    class CreatesAFileWhenUnpickled:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save({"ringvox": CreatesAFileWhenUnpickled()}, "pickled.ckpt")
    assert_refused("pickled.ckpt is damaged", "validate", "--ckpt_path=pickled.ckpt")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "network", ["this.Class", {"class_path": "this.Class"}, [{"class_path": "this.Class"}]]
)
def test_a_checkpoint_that_names_a_foreign_class_needs_trust(network, assert_refused, checkpoint):
    contents = torch.load(checkpoint)
    contents["ringvox"]["model"]["network"] = network
    torch.save(contents, "foreign.ckpt")
    assert_refused("names this.Class.*trust_checkpoint", "validate", "--ckpt_path=foreign.ckpt")


def test_score_refuses_missing_predictions(assert_refused, kitti_root):
    assert_refused("3 of the 3 frames.*000000.label", "score", "semantickitti", kitti_root, ".")
