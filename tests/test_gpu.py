"""Tests of whole runs that need a real GPU."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg

from ringvox.checkpoint.spec import ModelSpec
from ringvox.inference.predictor import Predictor
from ringvox.replay import Replay
from ringvox.sensors import Provenance
from ringvox.structures import Batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def fit_arguments(root, run):
    options = [f"--data.root={root}", f"--run_dir={run}", "--data.num_workers=2"]
    options += ["--trainer.accelerator=cuda", "--trainer.precision=bf16-mixed"]
    return ["fit", "-c", "seg/sample", *options]


@pytest.mark.parametrize("devices", sorted({1, min(torch.cuda.device_count(), 2)} - {0}))
def test_every_stage_learns_under_nccl(kitti_root, tmp_path, devices):
    command = [sys.executable, "-m", "ringvox", *fit_arguments(kitti_root, tmp_path)]
    command += ["--trainer.max_steps=120", "--trainer.strategy=ddp", f"--trainer.devices={devices}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert ("CUDA graphs: on for training" in result.stderr) == (devices == 1), result.stderr
    assert json.loads((tmp_path / "metrics.json").read_text())["miou"] > 0.1


def test_a_fatal_error_on_the_device_ends_the_process(kitti_root, tmp_path):
    script = (
        "from ringvox.cli import main; from ringvox.training import Task\n"
        "Task.training_step = lambda _, b, __: b.points.lag[b.frame_index + 10**9].sum().item()\n"
        "main()"
    )
    command = [sys.executable, "-c", script, *fit_arguments(kitti_root, tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode and "device-side assert" in result.stderr


@pytest.mark.parametrize("scale", [1, 1e7], ids=["in range", "overflowing"])
def test_float16_prediction_matches_the_logits_on_a_cpu(scale):
    network = small_rapid_seg(variant="ring").eval()
    batch = Batch.collate([occupancy_frame(3000)])
    network.ring_segmenter.backbone.stem[0][1].norm.weight.data *= scale
    expected = network(batch).detach()
    predictor = Predictor(network, ModelSpec.of(network, Provenance()), "cuda")
    actual = predictor.forward(batch.to("cuda")).float().cpu()
    assert (actual - expected).norm() < 0.003 * expected.norm()


@pytest.mark.parametrize("half", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("build", [small_rapid_seg, small_pvp])
def test_replayed_steps_and_predictions_are_the_plain_ones(build, half, capsys):
    network = build().cuda()
    twin = copy.deepcopy(network)
    tolerance = 0.05 if half else 0.002
    with Replay(network).active():
        for training in (True, False):
            for step, size in enumerate([3000] * 6 + [2900, 5000, 3050]):
                batch = Batch.collate([occupancy_frame(size)]).to("cuda")
                results = []
                for each in (network, twin):
                    torch.manual_seed(step)
                    with (
                        torch.set_grad_enabled(training),
                        torch.autocast("cuda", torch.bfloat16, half),
                    ):
                        output = each.losses(batch) if training else each.eval()(batch)
                    if training:
                        output = torch.stack([*output.values()])
                        output.sum().backward()
                    results.append(output if torch.is_tensor(output) else output[0].dense() + 1)
                actual, expected = (result.float() for result in results)
                assert (actual - expected).norm() <= tolerance * expected.norm()
    said = capsys.readouterr().err
    assert "on for training" in said and "on for prediction" in said and "off" not in said
