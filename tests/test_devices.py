"""Cached constants, and CPU loops that run on torch's threads."""

import threading
from functools import partial

import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg, voxel_logits

from ringvox import devices
from ringvox.models import RapidSeg
from ringvox.structures import Batch


def test_a_constant_cached_in_inference_mode_can_be_used_in_training():
    with torch.inference_mode():
        devices.constant((1.25, 7.5), torch.zeros(()))
    weight = torch.ones(2, requires_grad=True)
    (weight * devices.constant((1.25, 7.5), weight)).sum().backward()
    assert weight.grad.tolist() == [1.25, 7.5]


@pytest.fixture
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_in_threads_runs_its_calls_at_once_and_raises_their_errors(_three_threads):
    meeting = threading.Barrier(2, timeout=30)
    calls = devices.in_threads(lambda *args: (meeting.wait(), args)[1], "work", most=2)
    assert calls == [("work", 0, 2), ("work", 1, 2)]
    with pytest.raises(ZeroDivisionError):
        devices.in_threads(lambda thread, _: 1 / (thread - 2), most=9)


@pytest.mark.parametrize("build", [small_rapid_seg, partial(small_pvp, return_spreads=(2,))])
def test_threaded_cpu_loops_give_the_same_logits_as_tensor_operations(
    build, _three_threads, monkeypatch
):
    network = build()
    batch = Batch.collate([occupancy_frame(9000), occupancy_frame(300)])
    network.losses(batch)  # updates the norms' running statistics

    def logits():
        if isinstance(network.eval(), RapidSeg):
            return network(batch)
        return voxel_logits(network, batch, batch.occupancy[0].voxels)

    with torch.no_grad():
        actual = logits()
    monkeypatch.setattr(devices, "HOST_DEVICES", set())
    torch.testing.assert_close(actual, logits(), atol=1e-4, rtol=1e-4)
