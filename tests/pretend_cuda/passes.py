"""Runs each case on the pretend GPU, and prints JSON results. Run: passes.py NO_STREAMS.so"""

import ctypes
import sys

ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)

import json
import traceback
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from helpers import SMALL_OCCUPANCY, occupancy_frame, small_joint, small_pvp, small_rapid_seg
from pretend_device import DEVICE

from ringvox.datasets.nuscenes.classes import OCC3D
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.metrics import BenchmarkConfusion
from ringvox.models import PVP, LitePT, RapidSeg
from ringvox.models.pvp.camera_branch import CameraOptions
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


def count_operations(build, stage, frames):
    """Count a training pass's operations and waits, as one of two ranks. No Triton kernel runs."""
    use_backend("triton")
    network = PlainNormsOnly().apply(build()).to("cuda")
    network.stage = stage
    batch = batch_of(frames, 400, cameras=False)
    with ExitStack() as patches:
        for module in (convolution, maps, neighbours, sampling, triton_norm):
            patches.enter_context(patch.object(module, "launch", partial(count_call, "triton")))
        patches.enter_context(patch.object(norm, "_process_group", lambda _: "world"))
        patches.enter_context(
            patch.object(torch.distributed, "all_reduce", partial(count_call, "nccl"))
        )
        patches.enter_context(patch.object(torch.distributed, "get_world_size", lambda _: 2))
        for _ in range(2):  # the first pass fills the caches
            DEVICE.operations.clear()
            DEVICE.waits.clear()
            train(network, batch)
    return {"operations": +DEVICE.operations, "waits": +DEVICE.waits}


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
    "paper-size ring": partial(
        count_operations, partial(RapidSeg, SEMANTICKITTI, "ring"), "ring", 2
    ),
    "paper-size pvp": partial(
        count_operations, partial(PVP, SMALL_OCCUPANCY, (64, 64, 16)), "all", 1
    ),
    "half sum": long_bfloat16_sum,
    "mixed devices": lambda: torch.ones(2, device="cuda") + torch.ones(2),
}

DEVICE.switch_on()
outcomes = {}
for name, case in CASES.items():
    torch.manual_seed(0)
    try:
        outcomes[name] = case()
    except Exception:
        outcomes[name] = {"error": traceback.format_exc()}
print(json.dumps(outcomes))
