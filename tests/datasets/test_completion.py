"""SemanticKITTI's scene completion, on generated files in its format."""

import json
import zipfile

import numpy as np
import pytest
import torch

from ringvox.datasets import SemanticKittiCompletionReader
from ringvox.datasets.semantickitti.classes import COMPLETION_GRID, SEMANTICKITTI
from ringvox.errors import DataError
from ringvox.structures import NOISE
from ringvox.transforms import Augmentation

BENCHMARK, VOXELS = "semantickitti-completion", 256 * 256 * 32


def dense_scores(root, predictions, sequences):
    """Compute the benchmark's scores from the files alone, without ringvox's readers."""
    table = np.full(260, 255)
    for label, raw_ids in enumerate(SEMANTICKITTI.raw_ids[1:], start=1):
        table[list(raw_ids)] = label
    table[0], truths, guesses = 0, [], []
    for sequence in sequences:
        stem = root / "sequences" / sequence / "voxels" / "000000"
        truth = table[np.fromfile(stem.with_suffix(".label"), "<u2")]
        packed = np.fromfile(stem.with_suffix(".invalid"), np.uint8)
        invalid = (packed[:, None] >> np.arange(7, -1, -1) & 1).ravel() == 1
        guess = np.fromfile(
            predictions / "sequences" / sequence / "predictions/000000.label", "<u2"
        )
        truths.append(truth[~invalid & (truth != 255)])
        guesses.append(table[guess][~invalid & (truth != 255)])
    truth, guess = np.concatenate(truths), np.concatenate(guesses)
    ious = [
        ((truth == c) & (guess == c)).sum() / max(((truth == c) | (guess == c)).sum(), 1)
        for c in range(1, 20)
    ]
    both = ((truth > 0) & (guess > 0)).sum()
    return {
        "miou": np.mean(ious),
        "iou": both / ((truth > 0) | (guess > 0)).sum(),
        "precision": both / (guess > 0).sum(),
        "recall": both / (truth > 0).sum(),
    }


def test_the_completion_score_equals_a_dense_count_without_invalid_voxels(
    kitti_copy, tmp_path, ringvox, capsys
):
    rng = np.random.default_rng(0)
    for sequence in ("00", "08"):
        voxels = kitti_copy / "sequences" / sequence / "voxels"
        rng.choice([0, 0, 1, 10, 40, 52, 60, 252], VOXELS).astype("<u2").tofile(
            voxels / "000000.label"
        )
        rng.integers(256, size=VOXELS // 8).astype(np.uint8).tofile(voxels / "000000.invalid")
        folder = tmp_path / "sequences" / sequence / "predictions"
        folder.mkdir(parents=True)
        rng.choice([0, 10, 40, 70], VOXELS).astype("<u2").tofile(folder / "000000.label")
    (tmp_path / "two.txt").write_text("00/000000\n08/000000")
    ringvox("score", BENCHMARK, kitti_copy, tmp_path, "--split", tmp_path / "two.txt", "--json")
    scored, expected = (
        json.loads(capsys.readouterr().out),
        dense_scores(kitti_copy, tmp_path, ["00", "08"]),
    )
    assert {key: scored[key] for key in expected} == pytest.approx(expected, rel=1e-12)


def test_scene_completion_is_trained_scored_and_submitted(kitti_root, tmp_path, ringvox):
    run, checkpoint = tmp_path / "run", tmp_path / "run/checkpoints/last.ckpt"
    ringvox(
        *("fit", "-c", "occ/semantickitti-cpu", "--data.root", kitti_root, "--run_dir", run),
        *("--trainer.max_steps=25", "--model.network.polar_shape=[64, 64, 32]"),
        *("--model.network.trained_voxels=2048", "--model.network.trained_blocks=0.1"),
        *("--model.network.split_threshold=1", "--model.network.occupied_threshold=0.2"),
    )
    ringvox("predict", "--ckpt_path", checkpoint)
    logged, expected = (
        json.loads((run / "metrics.json").read_text()),
        dense_scores(kitti_root, run / "predictions", ["08"]),
    )
    assert {key: logged[key] for key in expected} == pytest.approx(expected, rel=1e-12)
    assert logged["iou"] > 0.1

    (tmp_path / "test.txt").write_text("11/000000")
    ringvox("predict", "--ckpt_path", checkpoint, "--data.predict_split=test")
    with pytest.raises(SystemExit, match="3,901 frames, but the root holds 1"):
        ringvox("submit", BENCHMARK, kitti_root, run, "--out", tmp_path / "a.zip")
    ringvox(
        "submit",
        BENCHMARK,
        kitti_root,
        run,
        "--out",
        tmp_path / "a.zip",
        "--split",
        tmp_path / "test.txt",
    )
    assert {
        entry.filename: entry.file_size for entry in zipfile.ZipFile(tmp_path / "a.zip").infolist()
    } == {
        "sequences/": 0,
        "sequences/11/": 0,
        "sequences/11/predictions/": 0,
        "sequences/11/predictions/000000.label": 2 * VOXELS,
    }


def test_an_off_centre_voxel_and_an_invalid_bit_land_in_place(kitti_copy):
    raw, packed = np.zeros((256, 256, 32), "<u2"), np.zeros(VOXELS // 8, np.uint8)
    raw[100, 30, 9], packed[1] = 252, 0b0100_0000
    raw.tofile(kitti_copy / "sequences/08/voxels/000000.label")
    packed.tofile(kitti_copy / "sequences/08/voxels/000000.invalid")
    truth = SemanticKittiCompletionReader(kitti_copy).truth("08/000000")
    assert truth.labels.tolist() == [NOISE, 1] and truth.voxels[0].tolist() == [0, 0, 9]
    assert COMPLETION_GRID.centres(truth.voxels)[1].tolist() == pytest.approx(
        [20.1, -19.5, -0.1], abs=1e-5
    )


def test_augmentation_keeps_the_grid_in_front_and_points_in_their_voxels(kitti_root):
    reader = SemanticKittiCompletionReader(kitti_root)
    frame, mirrored = reader.frame("08/000000"), set()
    for rng in map(np.random.default_rng, range(6)):
        after = Augmentation(shift=0.5).apply(frame, None, reader.sensor, reader.label_space, rng)
        before = frame.scan.xyz[after.scan.source_index]
        assert torch.equal(after.scan.xyz[:, 0], before[:, 0])
        mirrored.add(torch.equal(after.scan.xyz[:, 1], -before[:, 1]))
        old, new = COMPLETION_GRID.locate(before), COMPLETION_GRID.locate(after.scan.xyz)
        inside = COMPLETION_GRID.contains(old) & COMPLETION_GRID.contains(new)
        labels = frame.occupancy.dense()[old[inside].unbind(1)]
        assert labels.all() and torch.equal(after.occupancy.dense()[new[inside].unbind(1)], labels)
    assert mirrored == {True, False}


def test_faults_in_voxel_files_name_the_file_and_the_cause(kitti_copy):
    reader, sequence = SemanticKittiCompletionReader(kitti_copy), kitti_copy / "sequences/08"
    (sequence / "labels").rename(sequence / "predictions")
    with pytest.raises(DataError, match=r"000000\.label has .* such as point labels"):
        reader.read_prediction(kitti_copy, "08/000000")
    np.full(VOXELS, 99, "<u2").tofile(sequence / "predictions/000000.label")
    with pytest.raises(DataError, match="predicts an ignored id"):
        reader.read_prediction(kitti_copy, "08/000000")
    (sequence / "voxels/000000.invalid").unlink()
    with pytest.raises(DataError, match=r"000000\.invalid is missing"):
        reader.truth("08/000000")
    (sequence / "voxels").rename(sequence / "elsewhere")
    with pytest.raises(DataError, match=r"no NN/voxels files.*ringvox densify"):
        SemanticKittiCompletionReader(kitti_copy)
