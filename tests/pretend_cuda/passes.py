"""Runs each case on the pretend GPU, and prints JSON results.

Run: passes.py NO_STREAMS.so [CASE...]
"""

import ctypes
import sys

ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)

import json
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pretend_graphs
import replays
import torch
from helpers import (
    SMALL_OCCUPANCY,
    occupancy_frame,
    random_scan,
    small_joint,
    small_pvp,
    small_rapid_seg,
)
from pretend_device import DEVICE

import ringvox.replay
from ringvox.checkpoint.spec import ModelSpec
from ringvox.datasets.nuscenes.classes import OCC3D
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.inference.predictor import Predictor
from ringvox.metrics import BenchmarkConfusion
from ringvox.models import PVP, LitePT, RapidSeg
from ringvox.models.backbones.unet import UNetOptions
from ringvox.models.pvp.camera_branch import CameraOptions
from ringvox.replay import Replay
from ringvox.scans.conventions import AdaptedScan
from ringvox.sensors import Provenance
from ringvox.sparse import norm, use_backend
from ringvox.sparse.backends.triton_backend import convolution, maps, neighbours, sampling
from ringvox.sparse.backends.triton_backend import norm as triton_norm
from ringvox.structures import Batch, Cameras
from ringvox.training.run.machine import PlainNormsOnly


def batch_of(frames, points, cameras):
    """Build a batch on the GPU. One voxel holds 100 points, as voxels near a real sensor do."""
    frame = occupancy_frame(points)
    frame.scan.xyz[:100] = 1.01 + torch.rand(100, 3) / 100
    lens = torch.tensor([[[30.0, 0, 32], [0, 30, 16], [0, 0, 1]]])
    pose = torch.tensor([[[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0]]])
    rig = Cameras(torch.zeros(1, 3, 32, 64).byte(), lens, pose) if cameras else None
    frame = replace(frame, scan=replace(frame.scan, origin=frame.scan.xyz * 0), cameras=rig)
    return Batch.collate([frame] * frames).to("cuda")


def train(network, batch, half=torch.bfloat16):
    network.zero_grad()
    with torch.autocast("cuda", half):
        loss = sum(network.losses(batch).values())
    loss.backward()
    return loss


def train_and_score(build, stage, half=torch.bfloat16):
    """Run a training pass, a prediction and its scoring, with real arithmetic."""
    use_backend("torch")
    network = build().to("cuda")
    network.begin_stage(stage)
    batch = batch_of(2, 800, getattr(network, "camera", None))
    if len(network.label_spaces) > 1:  # a joint network also gets frames without voxel labels
        batch = replace(batch, occupancy=(batch.occupancy[0], None))
        with patch("ringvox.models.joint.network._on_any_rank", return_value=True):
            assert train(network, replace(batch, occupancy=None), half).isfinite()
    assert train(network, batch, half).isfinite()
    assert all(w.grad.isfinite().all() for w in network.parameters() if w.grad is not None)
    with torch.no_grad(), torch.autocast("cuda", half):
        predictions = network.eval().predictions(batch.without_labels())
    for task, space in network.label_spaces.items():
        confusion = BenchmarkConfusion(space).to("cuda")
        confusion.update(predictions[task][0], batch.frames()[0].labels[task])
    return {"frames": confusion.scores().frames}


@contextmanager
def counting_launches():
    """Use the Triton back end, but only count its kernels."""
    use_backend("triton")
    with ExitStack() as patches:
        for module in (convolution, maps, neighbours, sampling, triton_norm):
            patches.enter_context(patch.object(module, "launch", partial(count_call, "triton")))
        # Skipped kernels leave nothing to compare.
        patches.enter_context(patch("ringvox.replay._agree", return_value=True))
        yield


def counted(job):
    DEVICE.operations.clear()
    DEVICE.waits.clear()
    job()
    return {"operations": +DEVICE.operations, "waits": +DEVICE.waits}


def count_operations(build, stage, frames):
    """Count a training pass's operations and waits: as one of two ranks, and then replayed."""
    network = PlainNormsOnly().apply(build()).to("cuda")
    network.stage = stage
    batch = batch_of(frames, 400, cameras=False)
    step = partial(train, network, batch)
    with counting_launches():
        with (
            patch.object(norm, "_process_group", lambda _: "world"),
            patch.object(torch.distributed, "all_reduce", partial(count_call, "nccl")),
            patch.object(torch.distributed, "get_world_size", lambda _: 2),
        ):
            step()  # which fills the caches
            plain = counted(step)
        with Replay(network).active():
            step()  # which captures
            return {"plain": plain, "replayed": counted(step)}


def count_prediction(build):
    """Count the operations and waits of a replayed prediction, from an array to an array."""
    network = build()
    with counting_launches():
        predictor = Predictor(network, ModelSpec.of(network, Provenance()), "cuda")
        scan = AdaptedScan(random_scan(400), [], np.eye(4), np.eye(4))
        predict = partial(predictor.predict_adapted, scan, 400, scan.scan)
        predict()
        return counted(predict)


def count_call(name, *_, **__):
    DEVICE.operations[name] += 1


def long_bfloat16_sum():
    gates = torch.ones(1, 4, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    gates.index_select(0, torch.zeros(1000, dtype=torch.long, device="cuda")).sum().backward()


litept = partial(LitePT, down=(8, 18), depths=(1, 1), up=(8,), conv_stages=1, patch=64)
in_ego_frame = replace(OCC3D, grid=SMALL_OCCUPANCY.grid)
CASES = {
    **{
        stage: partial(train_and_score, small_rapid_seg, stage)
        for stage in ("autoencoder", "ring", "class")
    },
    "litept": partial(
        train_and_score, partial(small_rapid_seg, backbone=litept, raw_input="floor"), "ring"
    ),
    "ancestors": partial(
        train_and_score, partial(small_rapid_seg, variant="unet", interpolate=False), "ring"
    ),
    "pvp": partial(train_and_score, partial(small_pvp, return_spreads=(2,)), "all"),
    "fusion": partial(
        train_and_score, partial(small_pvp, camera=CameraOptions("test_resnet", "random")), "all"
    ),
    "joint": partial(
        train_and_score, partial(small_joint, in_ego_frame, seg={"time_lag": True}), "ring"
    ),
    "float16 autoencoder": partial(train_and_score, small_rapid_seg, "autoencoder", torch.float16),
    "float16 joint": partial(train_and_score, small_joint, "ring", torch.float16),
    # These have the paper-size networks' layers, but narrower ones.
    "paper-size ring": partial(
        count_operations,
        partial(RapidSeg, SEMANTICKITTI, "ring", unet=UNetOptions(width=0.125)),
        "ring",
        2,
    ),
    "paper-size pvp": partial(
        count_operations,
        partial(PVP, SMALL_OCCUPANCY, (64, 64, 16), dense_widths=(32, 8, 8, 8), trained_voxels=512),
        "all",
        1,
    ),
    "R's prediction": partial(count_prediction, partial(small_rapid_seg, variant="ring")),
    "C's prediction": partial(count_prediction, small_rapid_seg),
    "PVP's prediction": partial(count_prediction, small_pvp),
    **replays.CASES,
    "half sum": long_bfloat16_sum,
    "mixed devices": lambda: torch.ones(2, device="cuda") + torch.ones(2),
}

DEVICE.switch_on()
pretend_graphs.switch_on()
ringvox.replay._PLAIN_CALLS = 0
outcomes = {}
for name in sys.argv[2:] or CASES:
    torch.manual_seed(0)
    try:
        outcomes[name] = CASES[name]()
    except Exception:
        outcomes[name] = {"error": traceback.format_exc()}
print(json.dumps(outcomes))
