"""A few odd frames are reported, and do not end a run; many are refused at its start."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import small_rapid_seg
from lightning import Trainer
from torch.utils.data import DataLoader

from ringvox.datasets import SemanticKittiCompletionReader, SemanticKittiReader
from ringvox.errors import DataError
from ringvox.structures import Batch
from ringvox.training import SegmentationTask, SemanticKittiData

CHECKPOINT = Path(__file__).parents[1] / "released/0.3.0/stock/checkpoints/last.ckpt"


def dim(points, labels):
    return points * np.float32([1, 1, 1, 0.01]), labels


def nearly_empty(points, labels):
    return points[:3], labels[:3]


def shuffled(points, labels):
    order = np.random.default_rng(0).permutation(len(points))
    return points[order], labels[order]


@pytest.fixture
def linked(kitti_root):
    """Writes a sequence of links to one scan, but for the `changes` by frame number."""
    scan, label = (
        kitti_root / "sequences/08" / name
        for name in ("velodyne/000000.bin", "labels/000000.label")
    )

    def write(sequence, count, changes, folders=("velodyne", "labels")):
        for number in range(count):
            paths = [
                Path(sequence, folder, f"{number:06d}{source.suffix}")
                for folder, source in zip(folders, (scan, label), strict=True)
            ]
            for path, source in zip(paths, (scan, label), strict=True):
                path.parent.mkdir(parents=True, exist_ok=True)
                if number not in changes:
                    path.symlink_to(source)
            if number in changes:
                arrays = np.fromfile(scan, "<f4").reshape(-1, 4), np.fromfile(label, "<u4")
                for path, array in zip(paths, changes[number](*arrays), strict=True):
                    array.tofile(path)

    return write


def listed():
    return Path("run/odd_frames.txt").read_text().splitlines()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_finishes_and_names_its_odd_frames(workers, linked, ringvox, options, capsys):
    linked("root/00", 40, {0: dim, 7: nearly_empty, 9: shuffled})
    linked("root/08", 20, {0: dim})  # which is among those that are screened
    epoch = "--data.epoch_size=40", "--trainer.max_steps=40", "--data.batch_size=1"
    ringvox(
        *("fit", *options["seg"], *epoch, "--data.root=root", "--run_dir=run"),
        *(f"--data.num_workers={workers}", "--model.network.variant=ring"),
    )
    printed = capsys.readouterr().out
    assert "Odd frames (guessed rings: 1, implausible: 2, nearly empty: 1)" in printed
    expected = ["000009.bin has its rings", "00/velodyne/000000.bin has remission", "08/velodyne"]
    for line, part in zip(listed(), [*expected, "00/000007 has only 3 points"], strict=True):
        assert part in line and line.partition(": ")[2] in printed
    with pytest.raises(SystemExit, match="2 faults"):
        ringvox("check", "root")


def test_so_does_a_folder_of_the_user_s_own_scans(linked, ringvox):
    blank = lambda points, labels: (points * np.float32([1, 1, 1, 0]), labels)  # noqa: E731
    linked("mine/train", 40, {0: dim, 5: blank}, folders=("", ""))
    linked("mine/val", 1, {}, folders=("", ""))
    fit = "fit", "-c", "seg/finetune", "--init_from", CHECKPOINT, "--trainer.max_steps=1"
    ringvox(*fit, "--data.root=mine", "--run_dir=run")
    assert [re.search(r"\d+\.bin", line)[0] for line in listed()] == ["000000.bin", "000005.bin"]


@pytest.mark.parametrize("command", ["validate", "predict"])
def test_an_evaluation_takes_every_frame(command, linked, ringvox):
    linked("root/08", 32, {2: dim, 4: nearly_empty})
    ringvox(command, "--ckpt_path", CHECKPOINT, "--data.root=root", "--run_dir=run")
    assert len(listed()) == 2


def test_a_fault_of_many_frames_is_refused_at_the_start(linked, ringvox):
    linked("root/08", 64, dict.fromkeys(range(48, 64), dim))
    with pytest.raises(SystemExit, match=r"too dim.*Rescale it"):
        ringvox("validate", "--ckpt_path", CHECKPOINT, "--data.root=root", "--run_dir=run")
    assert not Path("run").exists()


def test_a_stock_trainer_and_a_loader_of_one_s_own_do_the_same(linked, capsys):
    trainer = Trainer(logger=False, enable_progress_bar=False)
    task = SegmentationTask(small_rapid_seg(variant="unet"))
    linked("one/08", 20, {3: dim})
    trainer.validate(task, DataLoader(SemanticKittiReader("one"), collate_fn=Batch.collate))
    printed = capsys.readouterr().out
    assert "000003.bin has remission" in printed and "Odd frames (implausible: 1)" in printed
    linked("all/08", 20, dict.fromkeys(range(20), dim))
    with pytest.raises(DataError, match="too dim"):
        trainer.validate(task, SemanticKittiData("all"))


def test_one_frame_whose_voxels_seem_shifted_is_noted(kitti_copy):
    reader = SemanticKittiCompletionReader(kitti_copy, "trainval")
    path = reader.truth_path(reader.frame_ids[0]).with_suffix(".bin")
    bits = np.unpackbits(np.fromfile(path, "u1")).reshape(256, 256, 32)
    np.packbits(np.roll(bits, 1, 2)).tofile(path)
    reader.frame_ids = reader.frame_ids[:1] + reader.frame_ids[1:2] * 31
    (oddity,) = reader[0].oddities
    assert "shifted up by one voxel" in oddity.description


def test_a_file_of_another_width_is_no_oddity(linked, ringvox):
    linked("root/08", 32, {2: lambda p, labels: (np.tile(p[:4000], 2)[:, :5].copy(), labels)})
    with pytest.raises(SystemExit, match="five floats a point"):
        ringvox("predict", "--ckpt_path", CHECKPOINT, "--data.root=root", "--run_dir=run")


def test_a_run_that_is_stopped_has_listed_what_it_met(linked, ringvox, options, monkeypatch):
    linked("root/00", 2, {0: nearly_empty})
    linked("root/08", 1, {})
    monkeypatch.setattr(
        SegmentationTask, "on_train_batch_end", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    with pytest.raises(SystemExit, match="143"):
        ringvox("fit", *options["seg"], "--data.root=root", "--run_dir=run")
    assert len(listed()) == 1
