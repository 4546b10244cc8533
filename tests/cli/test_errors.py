"""Bad input ends in a short message, and loses nothing."""

import re
import shutil

import pytest
import torch

from ringvox.datasets import reader


@pytest.fixture
def refused(ringvox):
    def check(message, *args):
        with pytest.raises(SystemExit) as stopped:
            ringvox(*args)
        assert re.search(message, str(stopped.value), re.DOTALL)
        assert len(str(stopped.value)) < 600

    return check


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
        (
            "--trainer.callbacks={class_path: StochasticWeightAveraging, init_args: {swa_lrs: 1}}",
            "EMA",
        ),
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
def test_a_bad_option_leaves_no_run_behind(option, message, refused, options, tmp_path):
    refused(message, "fit", *options["seg"], option)
    assert not list(tmp_path.iterdir())


def test_a_mistyped_recipe_gets_the_near_match(refused):
    refused(r"Did you mean seg/sample\?", "fit", "-c", "seg/sampel")


def test_a_fault_met_in_a_worker_is_still_short(refused, options, kitti_copy, monkeypatch):
    scan = kitti_copy / "sequences/08/velodyne/000002.bin"
    monkeypatch.setattr(reader, "SAMPLED_FRAMES", 1)  # or it would be found at the start
    scan.write_bytes(b"\xff" * scan.stat().st_size)
    args = [f"--data.root={kitti_copy}", "--data.num_workers=1", "--trainer.max_steps=1"]
    refused(r"^error: \S.*000002.bin holds NaN", "fit", *options["seg"], *args, "--run_dir=run")
    assert (kitti_copy.parent / "run/checkpoints/last.ckpt").exists()


@pytest.mark.parametrize(
    ("task", "files", "message"),
    [
        ("seg", "semantickitti/sequences/09/labels/000002.label", "labels but"),
        ("seg", "semantickitti/sequences/08/velodyne/000002.bin", "is truncated"),
        ("occ", "copy/nuscenes/sweeps/LIDAR_TOP/scene-0916*800000.pcd.bin", "is truncated"),
    ],
)
def test_fit_finds_a_cut_file_before_it_starts(
    task, files, message, refused, options, kitti_copy, nuscenes_copy, tmp_path
):
    (path,) = tmp_path.glob(files)
    path.write_bytes(path.read_bytes()[:-4])
    root = kitti_copy if task == "seg" else nuscenes_copy
    refused(
        f"{path.name} .*{message}", "fit", *options[task], f"--data.root={root}", "--run_dir=run"
    )
    assert not (tmp_path / "run").exists()


def test_another_run_s_checkpoint_does_not_write_over_this_one(refused, options, trained, tmp_path):
    copy = shutil.copy(trained("seg") / "checkpoints/last.ckpt", tmp_path)
    refused(
        "already holds a run",
        "fit",
        *options["seg"],
        "--run_dir",
        trained("seg"),
        "--ckpt_path",
        copy,
    )


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--trainer.max_steps=20", "trainer.max_steps was 10 and is now 20"),
        ("--model.optimiser.learning_rate=1", "model.optimiser.learning_rate was 0.01"),
        ("--model.network.point_width=8", "model.network.point_width was 16 and is now 8"),
        ("--data.train_split=trainval", "training frames of trainval .* not those that train "),
        ("--seed_everything=1", "seed_everything was 0"),
    ],
)
def test_resuming_with_other_options_is_refused(option, message, refused, options, trained):
    refused(message, "fit", *options["seg"], "--run_dir", trained("seg"), option)


def test_predictions_of_different_models_never_mix(ringvox, refused, trained, kitti_copy):
    predict = ["predict", "--ckpt_path", trained("seg") / "checkpoints/last.ckpt", "--run_dir=out"]
    ringvox(*predict)
    refused("another checkpoint or other options", *predict, "--model.tta=2")
    refused("another checkpoint or other options", *predict, f"--data.root={kitti_copy}")


def test_unusable_checkpoints(refused, trained, nuscenes_root, tmp_path):
    last = trained("seg") / "checkpoints/last.ckpt"
    refused("--ckpt_path", "validate", "-c", "seg/sample")
    refused("does not fit", "validate", "--ckpt_path", last, "--model.network.point_width=8")
    refused("other classes", "validate", "--ckpt_path", last, "--data=NuScenesData")
    (tmp_path / "cut.ckpt").write_bytes(last.read_bytes()[:5000])
    refused("cut.ckpt is damaged", "validate", "--ckpt_path", "cut.ckpt")
    flipped = bytearray(last.read_bytes())
    flipped[len(flipped) // 2 :: 997] = bytes(b ^ 1 for b in flipped[len(flipped) // 2 :: 997])
    (tmp_path / "flipped.ckpt").write_bytes(flipped[:-100_000] + last.read_bytes()[-100_000:])
    refused("flipped.ckpt is damaged", "validate", "--ckpt_path", "flipped.ckpt")
    refused("for the task 'seg', not 'occ'", "validate", "--ckpt_path", last, "-c", "occ/sample")
    torch.save({"ringvox": {"format": 1}}, "hollow.ckpt")
    refused("not a ringvox checkpoint", "validate", "--ckpt_path", "hollow.ckpt")

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"ringvox": Payload()}, "pickled.ckpt")
    refused("pickled.ckpt is damaged", "validate", "--ckpt_path", "pickled.ckpt")
    assert not (tmp_path / "ran").exists()

    checkpoint = torch.load(last, weights_only=True)
    for network in ("this.Class", {"class_path": "this.Class"}, [{"class_path": "this.Class"}]):
        checkpoint["ringvox"]["model"]["network"] = network
        torch.save(checkpoint, "foreign.ckpt")
        refused("names this.Class.*trust_checkpoint", "validate", "--ckpt_path", "foreign.ckpt")
    checkpoint["ringvox"]["format"] += 1
    torch.save(checkpoint, "newer.ckpt")
    refused("newer format", "validate", "--ckpt_path", "newer.ckpt")


def test_scoring_refuses_missing_predictions(refused, kitti_root):
    refused("3 of the 3 frames.*000000.label", "score", "semantickitti", kitti_root, ".")
