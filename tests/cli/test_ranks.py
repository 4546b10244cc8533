"""Runs on several ranks, under each launcher. CPU processes over gloo stand in for GPUs."""

import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from ranks import (
    TIMEOUT,
    as_srun_would,
    child_process,
    fit_and_report_weights,
    free_port,
    predict_and_report_frames,
    python_m,
    run_each,
)
from run_helpers import (
    LAST,
    TINY_CAMERA_BRANCH,
    VALIDATE_ONLY_AT_THE_END,
    last_checkpoint,
    metrics,
    saved,
    wandb_ids,
)

from ringvox.cli import main
from ringvox.datasets import OpenOccupancyReader, SemanticKittiReader

WANDB_OFFLINE = {"WANDB_MODE": "offline"}


def scores(run):
    """Read a run's metrics, without the checkpoint's path."""
    return metrics(run) | {"checkpoint": None}


def write_split(name, frame_ids):
    """Write a split file, and return its path."""
    Path(name).write_text("\n".join(frame_ids))
    return Path(name).absolute()


@pytest.fixture
def assert_scored_as_on_one_device(ringvox):
    """A function that validates a run's checkpoint on one device, and compares the scores."""

    def check(run):
        ringvox("validate", "--ckpt_path", last_checkpoint(run), "--run_dir=one-device")
        assert scores(run) == scores("one-device")

    return check


def test_three_ranks_train_each_stage_in_step_through_empty_and_unlabelled_scans(
    options, kitti_copy, assert_scored_as_on_one_device
):
    sequence = kitti_copy / "sequences/00"
    (sequence / "velodyne/000000.bin").write_bytes(b"")
    (sequence / "labels/000000.label").write_bytes(b"")
    unlabelled = sequence / "labels/000001.label"
    unlabelled.write_bytes(bytes(unlabelled.stat().st_size))
    frame_ids = SemanticKittiReader(kitti_copy, "train").frame_ids
    fit = [
        "fit",
        *options["seg"],
        f"--data.root={kitti_copy}",
        f"--data.train_split={write_split('three', frame_ids[:3])}",
        f"--data.val_split={write_split('seven', frame_ids[:7])}",
        "--data.augment.laser_mix=0",
        "--data.augment.polar_mix=0",
        "--data.batch_size=3",
        VALIDATE_ONLY_AT_THE_END,
    ]
    exit_codes, outputs = run_each(fit_and_report_weights, as_srun_would(3), fit)
    assert exit_codes == [0, 0, 0], outputs

    # DDP reduces just the weights that each stage trains, and the ranks end on the same weights.
    steps = re.findall(r"STAGE (\w+) (\d+) (\d+)", outputs[1])
    assert {stage for stage, _, _ in steps} == {"autoencoder", "ring", "class"}
    assert all(reduced == trained for _, reduced, trained in steps)
    assert len({re.search("SUM .*", output)[0] for output in outputs}) == 1

    (run,) = Path("runs").iterdir()
    assert scores(run)["frames"] == 7
    assert_scored_as_on_one_device(run)


def test_two_nodes_score_a_checkpoint_as_one_device_does(trained):
    validate = ["validate", f"--ckpt_path={last_checkpoint(trained('seg'))}", "--run_dir=run"]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    nodes = [job | {"NODE_RANK": "0"}, job | {"NODE_RANK": "1"}]
    exit_codes, outputs = run_each(main, nodes, [*validate, "--trainer.num_nodes=2"])
    assert exit_codes == [0, 0], outputs
    assert scores("run") == scores(trained("seg"))


def test_two_devices_train_a_joint_model_on_frames_with_and_without_voxels(options, ringvox):
    fit = ["fit", *options["joint"], "--trainer.max_steps=8", "--trainer.devices=2"]
    exit_codes, outputs = run_each(python_m, [WANDB_OFFLINE], "ringvox", *fit)
    assert exit_codes == [0], outputs
    (run,) = Path("runs").iterdir()
    assert len(wandb_ids(run)) == 1

    ringvox("validate", "--ckpt_path", last_checkpoint(run), "--run_dir=one-device")
    for task in ("seg", "occ"):
        assert metrics(run)[task]["per_class"] == metrics("one-device")[task]["per_class"]


def test_torchrun_trains_occupancy_with_cameras_through_empty_and_unlabelled_frames(
    options, nuscenes_copy, assert_scored_as_on_one_device
):
    reader = OpenOccupancyReader(nuscenes_copy, "train")
    empty, unlabelled = reader.frame_ids[:2]
    for row in reader.drive.sweep_keys(reader.key_frame(empty).row, 2):
        reader.drive.scan_path(row).write_bytes(b"")
    np.save(reader.truth_path(empty), np.zeros((0, 4)))
    np.save(reader.truth_path(unlabelled), np.load(reader.truth_path(unlabelled)) * [1, 1, 1, 0])
    fit = [
        "fit",
        *options["occ"],
        "--trainer.max_steps=2",
        "--model.network.split_threshold=1",
        "--model.network.occupied_threshold=0.3",
        f"--model.network.camera={TINY_CAMERA_BRANCH}",
        f"--data.root={nuscenes_copy}",
        f"--data.train_split={write_split('four', reader.frame_ids[:4])}",
        f"--data.val_split={write_split('one', reader.frame_ids[5:6])}",
        "--data.cameras=[CAM_FRONT, CAM_BACK]",
        "--data.image_size=[32, 64]",
        "--data.augment.camera_dropout=0.5",
    ]
    torchrun = ["torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    exit_codes, outputs = run_each(python_m, [WANDB_OFFLINE], *torchrun, "-m", "ringvox", *fit)
    assert exit_codes == [0], outputs
    (run,) = Path("runs").iterdir()
    assert len(wandb_ids(run)) == 1
    assert scores(run)["frames"] == 1  # the second rank's padding is not scored
    assert_scored_as_on_one_device(run)


def test_two_ranks_write_each_prediction_once(trained, ringvox):
    predict = [
        "predict",
        f"--ckpt_path={last_checkpoint(trained('seg'))}",
        f"--data.predict_split={write_split('one', ['08/000001'])}",
    ]
    ranks = as_srun_would(2)
    exit_codes, outputs = run_each(predict_and_report_frames, ranks, [*predict, "--run_dir=two"])
    assert exit_codes == [0, 0], outputs
    assert "".join(outputs).count("WROTE 08/000001") == 1

    ringvox(*predict, "--run_dir=one-device")
    name = "predictions/sequences/08/predictions/000001.label"
    assert Path("two", name).read_bytes() == Path("one-device", name).read_bytes()


def test_sigterm_to_every_process_saves_and_one_device_finishes_the_run(
    options, ringvox, assert_scored_as_on_one_device
):
    steps = 30
    fit = [
        "fit",
        *options["seg"],
        f"--trainer.max_steps={steps}",
        f"--data.epoch_size={2 * steps}",
        "--run_dir=run",
    ]
    on_two = ["ringvox", *fit, "--trainer.devices=2", "--data.num_workers=1", "--save_minutes=0"]
    with child_process(python_m, on_two, WANDB_OFFLINE, "output.log") as process:
        while process.is_alive() and not Path(LAST).exists():
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGTERM)
        process.join(TIMEOUT)
    output = Path("output.log").read_text()
    assert process.exitcode == 143, output
    assert "Stopped by SIGTERM" in output
    assert 0 < saved()["global_step"] < steps
    (wandb_id,) = wandb_ids("run")

    ringvox(*fit)
    assert saved()["global_step"] == steps
    assert wandb_ids("run") == {wandb_id}
    assert_scored_as_on_one_device("run")
