"""Several CPU processes over gloo stand in for GPUs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import small_pvp, small_rapid_seg
from ranks import as_srun_would, free_port, run_each, telling_what_it_writes
from torch import nn

from ringvox.cli import main
from ringvox.datasets import OpenOccupancyReader, SemanticKittiReader
from ringvox.models import RapidSeg
from ringvox.models.pvp.image_encoder import ImageEncoder
from ringvox.training.run.machine import PlainNormsOnly, suit_machine

RINGVOX = [sys.executable, "-m", "ringvox"]


def launch(*command, **environment):
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=280)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == code, output
    return output


def scores(run):
    metrics = json.loads(Path(run, "metrics.json").read_text())
    return {key: value for key, value in metrics.items() if key != "checkpoint"}


def write_list(name, frame_ids):
    Path(name).write_text("\n".join(frame_ids))
    return Path(name).absolute()


def assert_one_run_scored_as_alone(ringvox, frames):
    (run,) = Path("runs").iterdir()
    assert len({path.name for path in run.glob("wandb/offline-*/run-*.wandb")}) == 1
    ringvox("validate", "--ckpt_path", run / "checkpoints/last.ckpt", "--run_dir=alone")
    assert scores(run) == scores("alone") and scores(run)["frames"] == frames
    return run


def test_three_ranks_train_every_stage_through_empty_and_all_noise_scans(
    options, ringvox, kitti_copy
):
    sequence = kitti_copy / "sequences/00"
    for name in ("velodyne/000000.bin", "labels/000000.label"):
        (sequence / name).write_bytes(b"")
    (sequence / "labels/000001.label").write_bytes(
        bytes((sequence / "labels/000001.label").stat().st_size)
    )
    frame_ids = SemanticKittiReader(kitti_copy, "train").frame_ids
    splits = [
        f"--data.train_split={write_list('three', frame_ids[:3])}",
        f"--data.val_split={write_list('seven', frame_ids[:7])}",
    ]
    unmixed = ["--data.augment.laser_mix=0", "--data.augment.polar_mix=0"]
    arguments = [
        *options["seg"],
        *splits,
        *unmixed,
        f"--data.root={kitti_copy}",
        "--data.batch_size=3",
    ]
    finish(launch(*RINGVOX, "fit", *arguments, "--trainer.devices=3"))
    run = assert_one_run_scored_as_alone(ringvox, frames=7)

    # Two nodes of one process each.
    validate = [
        "validate",
        "--ckpt_path",
        run / "checkpoints/last.ckpt",
        "--trainer.num_nodes=2",
        "--run_dir=two",
    ]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    nodes = [meeting | {"NODE_RANK": rank} for rank in "01"]
    assert run_each(main, nodes, list(map(str, validate)))[0] == [0, 0]
    assert scores("two") == scores("alone")


def test_torchrun_trains_occupancy_with_cameras_on_odd_frames_and_scores_one_frame_once(
    options, ringvox, nuscenes_copy
):
    reader = OpenOccupancyReader(nuscenes_copy, "train")
    empty, noisy = reader.frame_ids[:2]
    for row in reader.drive.sweep_rows(reader.key_frame(empty).row, 2):
        reader.drive.scan_path(row).write_bytes(b"")
    np.save(reader.truth_path(empty), np.zeros((0, 4)))
    np.save(reader.truth_path(noisy), np.load(reader.truth_path(noisy)) * [1, 1, 1, 0])
    arguments = [
        *(*options["occ"], f"--data.root={nuscenes_copy}", "--trainer.max_steps=4"),
        *("--model.network.split_threshold=1", "--model.network.occupied_threshold=0.3"),
        *(
            "--data.train_split",
            write_list("four", reader.frame_ids[:4]),
            "--data.val_split",
            write_list("one", reader.frame_ids[5:6]),
        ),
        "--model.network.camera={backbone: test_resnet, weights: random, depth_width: 8}",
        *(
            "--data.cameras=[CAM_FRONT, CAM_BACK]",
            "--data.image_size=[32, 64]",
            "--data.augment.camera_dropout=0.5",
        ),
    ]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        f"--master_port={free_port()}",
    ]
    finish(launch(*torchrun, *RINGVOX[1:], "fit", *arguments))
    assert_one_run_scored_as_alone(ringvox, frames=1)


def test_under_slurm_each_frame_is_predicted_once(trained, ringvox):
    predict = [
        "predict",
        "--ckpt_path",
        trained("seg") / "checkpoints/last.ckpt",
        "--data.predict_split",
        write_list("one", ["08/000001"]),
    ]
    arguments = [*map(str, predict), "--run_dir=two"]
    statuses, outputs = run_each(telling_what_it_writes, as_srun_would(2), arguments)
    assert statuses == [0, 0] and "".join(outputs).count("WROTE 08/000001") == 1
    ringvox(*predict, "--run_dir=alone")
    two, alone = (
        Path(run, "predictions/sequences/08/predictions/000001.label") for run in ("two", "alone")
    )
    assert two.read_bytes() == alone.read_bytes()


def test_sigterm_to_every_process_saves_and_one_device_finishes_the_run(options, ringvox):
    fit = [
        "fit",
        *options["seg"],
        "--trainer.max_steps=60",
        "--data.epoch_size=120",
        "--run_dir=runs/run",
    ]
    process, last = (
        launch(
            *RINGVOX, *fit, "--trainer.devices=2", "--data.num_workers=1", "--save_minutes=0.001"
        ),
        Path("runs/run/checkpoints/last.ckpt"),
    )
    while process.poll() is None and not last.exists():
        time.sleep(0.02)
    os.killpg(process.pid, signal.SIGTERM)
    assert "Stopped by SIGTERM" in finish(process, code=143)
    assert 0 < torch.load(last)["global_step"] < 60
    ringvox(*fit)
    assert_one_run_scored_as_alone(ringvox, frames=3)
    assert torch.load(last)["global_step"] == 60


def test_one_rank_s_nan_stops_all_and_names_its_frames(options):
    poisoned = (
        "from ringvox.cli import main\nfrom ringvox.training import Task\n"
        "step = Task.training_step\n"
        "Task.training_step = lambda self, *args: step(self, *args) / (1 - self.global_rank)\n"
        "main()"
    )
    Path("poisoned.py").write_text(poisoned)
    splits = ["--data.train_split", write_list("two", ["00/000000", "01/000001"]), "--run_dir=run"]
    output = finish(
        launch(
            sys.executable, "poisoned.py", "fit", *options["seg"], *splits, "--trainer.devices=2"
        ),
        code=1,
    )
    assert output.count("error: The loss is not finite") == 1 and "Traceback" not in output
    assert ("00/000000" in output) != ("01/000001" in output)
    assert not list(Path("run/checkpoints").iterdir())


@pytest.mark.parametrize("build", [small_rapid_seg, small_pvp])
def test_on_gpus_every_norm_is_synchronised(build):
    options = {"precision": 32, "max_steps": -1, "num_nodes": 1}
    options |= {"accelerator": "cuda", "devices": 2, "strategy": "auto"}
    (plugin,) = suit_machine(options | {"sync_batchnorm": True, "plugins": None})["plugins"]
    network = plugin.apply(build())
    owners = {name.rpartition(".")[0] for name in network.state_dict() if "running_mean" in name}
    assert len(owners) > 10
    assert all(isinstance(network.get_submodule(name), nn.SyncBatchNorm) for name in owners)


def test_synchronising_keeps_the_activations_in_a_timm_backbone_s_norms():
    encoder = ImageEncoder("test_efficientnet", "random", 4, checkpointing=False).eval()
    images = torch.randint(256, (1, 3, 64, 64)).byte()
    before = encoder(images)
    assert torch.equal(PlainNormsOnly().apply(encoder)(images), before)


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"momentum": None}, {"track_running_stats": False}]
)
def test_a_user_s_norm_does_the_same_once_it_is_synchronised(options):
    network, images = nn.Sequential(nn.BatchNorm2d(3, **options)), 5 * torch.randn(2, 3, 4, 4) + 2
    expected = network(images)
    torch.testing.assert_close(PlainNormsOnly().apply(network)(images), expected, check_stride=True)


def test_a_subclass_with_its_own_terms_has_nothing_frozen():
    class Mine(RapidSeg):
        def losses(self, batch):
            return super().losses(batch)

    network = small_rapid_seg()
    assert network.idle_parts() == [network.autoencoder, network.ring_segmenter]
    network.__class__ = Mine
    assert network.idle_parts() == []
