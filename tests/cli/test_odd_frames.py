"""A few odd frames are reported and do not end a run, but many are refused at its start."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import small_rapid_seg
from run_helpers import RELEASED, last_checkpoint, loader_of, quiet_trainer

from ringvox.datasets import SemanticKittiCompletionReader, SemanticKittiReader
from ringvox.errors import DataError
from ringvox.training import SegmentationTask, SemanticKittiData

pytestmark = pytest.mark.usefixtures("without_wandb")

CHECKPOINT = last_checkpoint(RELEASED / "0.3.0/stock")


def too_dim(points, labels):
    return points * np.float32([1, 1, 1, 0.01]), labels


def without_intensity(points, labels):
    return points * np.float32([1, 1, 1, 0]), labels


def nearly_empty(points, labels):
    return points[:3], labels[:3]


def shuffled(points, labels):
    order = np.random.default_rng(0).permutation(len(points))
    return points[order], labels[order]


def five_columns(points, labels):
    return np.column_stack([points[:4000], points[:4000, 0]]), labels


@pytest.fixture
def write_sequence(kitti_root):
    """A function that writes `count` frames that are links to one scan, except for the odd ones.

    `odd` maps a frame's number to a function that alters its points and labels. The layout is
    SemanticKITTI's, or with `flat` that of a user's own folder.
    """
    scan = kitti_root / "sequences/08/velodyne/000000.bin"
    label = kitti_root / "sequences/08/labels/000000.label"

    def write(folder, count, odd, flat=False):
        scan_folder = Path(folder) if flat else Path(folder, "velodyne")
        label_folder = Path(folder) if flat else Path(folder, "labels")
        scan_folder.mkdir(parents=True)
        label_folder.mkdir(exist_ok=True)
        for number in range(count):
            scan_path = scan_folder / f"{number:06d}.bin"
            label_path = label_folder / f"{number:06d}.label"
            if number in odd:
                points = np.fromfile(scan, "<f4").reshape(-1, 4)
                points, labels = odd[number](points, np.fromfile(label, "<u4"))
                points.tofile(scan_path)
                labels.tofile(label_path)
            else:
                scan_path.symlink_to(scan)
                label_path.symlink_to(label)

    return write


def listed_odd_frames():
    return Path("run/odd_frames.txt").read_text().splitlines()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_finishes_and_names_its_odd_frames(workers, write_sequence, fit_seg, ringvox, capsys):
    write_sequence("root/00", 40, {0: too_dim, 7: nearly_empty, 9: shuffled})
    write_sequence("root/08", 20, {0: too_dim})  # frame 0 is among those checked at the start
    fit_seg(
        "--data.root=root",
        "--data.epoch_size=40",
        "--data.batch_size=8",
        "--trainer.max_steps=5",
        "--trainer.limit_val_batches=1",
        f"--data.num_workers={workers}",
        "--model.network.variant=ring",
    )
    printed = capsys.readouterr().out
    assert "Odd frames (guessed rings: 1, implausible: 2, nearly empty: 1)" in printed
    expected = [
        "000009.bin has its rings",
        "00/velodyne/000000.bin has remission",
        "08/velodyne",
        "00/000007 has only 3 points",
    ]
    for line, part in zip(listed_odd_frames(), expected, strict=True):
        assert part in line
        assert line.partition(": ")[2] in printed
    with pytest.raises(SystemExit, match="2 faults"):
        ringvox("check", "root")


def test_fine_tuning_on_a_user_s_folder_names_its_odd_scans(write_sequence, ringvox):
    write_sequence("mine/train", 40, {0: too_dim, 5: without_intensity}, flat=True)
    write_sequence("mine/val", 1, {}, flat=True)
    finetune = ["fit", "-c", "seg/finetune", "--init_from", CHECKPOINT, "--trainer.max_steps=1"]
    ringvox(*finetune, "--data.root=mine", "--run_dir=run")
    names = [re.search(r"\d+\.bin", line)[0] for line in listed_odd_frames()]
    assert names == ["000000.bin", "000005.bin"]


@pytest.mark.parametrize("command", ["validate", "predict"])
def test_an_evaluation_finishes_and_names_its_odd_frames(command, write_sequence, ringvox):
    write_sequence("root/08", 32, {2: too_dim, 4: nearly_empty})
    ringvox(command, "--ckpt_path", CHECKPOINT, "--data.root=root", "--run_dir=run")
    assert len(listed_odd_frames()) == 2


def test_a_fault_that_many_frames_share_is_refused_at_the_start(write_sequence, ringvox):
    write_sequence("root/08", 64, dict.fromkeys(range(48, 64), too_dim))
    with pytest.raises(SystemExit, match=r"too dim.*Rescale it"):
        ringvox("validate", "--ckpt_path", CHECKPOINT, "--data.root=root", "--run_dir=run")
    assert not Path("run").exists()


def test_a_stock_trainer_also_names_a_few_odd_frames_and_refuses_many(write_sequence, capsys):
    trainer = quiet_trainer()
    task = SegmentationTask(small_rapid_seg(variant="unet"))
    write_sequence("few/08", 20, {3: too_dim})
    trainer.validate(task, loader_of(SemanticKittiReader("few")))
    printed = capsys.readouterr().out
    assert "000003.bin has remission" in printed
    assert "Odd frames (implausible: 1)" in printed

    write_sequence("many/08", 20, dict.fromkeys(range(20), too_dim))
    with pytest.raises(DataError, match="too dim"):
        trainer.validate(task, SemanticKittiData("many"))


def test_one_frame_whose_voxels_seem_shifted_is_only_noted(kitti_copy):
    reader = SemanticKittiCompletionReader(kitti_copy, "trainval")
    shifted, sound = reader.frame_ids[:2]
    path = reader.truth_path(shifted).with_suffix(".bin")
    occupied = np.unpackbits(np.fromfile(path, "u1")).reshape(256, 256, 32)
    np.packbits(np.roll(occupied, 1, axis=2)).tofile(path)
    reader.frame_ids = [shifted] + [sound] * 31
    (oddity,) = reader[0].oddities
    assert "shifted up by one voxel" in oddity.description


def test_even_one_scan_with_another_number_of_columns_is_refused(write_sequence, ringvox):
    write_sequence("root/08", 32, {2: five_columns})
    with pytest.raises(SystemExit, match="five floats a point"):
        ringvox("predict", "--ckpt_path", CHECKPOINT, "--data.root=root", "--run_dir=run")


def test_a_run_stopped_by_a_signal_has_listed_the_odd_frames_that_it_met(
    write_sequence, fit_seg, monkeypatch
):
    write_sequence("root/00", 2, {0: nearly_empty})
    write_sequence("root/08", 1, {})
    monkeypatch.setattr(
        SegmentationTask, "on_train_batch_end", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    with pytest.raises(SystemExit, match="143"):
        fit_seg("--data.root=root")
    assert len(listed_odd_frames()) == 1
