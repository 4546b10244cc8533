"""What a GPU step would ask of the host, counted on a CPU."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg
from torch.utils._python_dispatch import TorchDispatchMode

from ringvox import devices
from ringvox.models.pvp.camera_branch import CameraOptions
from ringvox.structures import Batch, Cameras

# On a GPU these wait for a value, or for a copy, and no tensor's size hangs on it.
NEEDLESS = {"_local_scalar_dense", "bincount", "lift_fresh", "equal", "is_nonzero"}
SIZES = {"nonzero", "_unique2", "unique_consecutive", "masked_select"}


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1]):
            name = "nonzero"
        if name in NEEDLESS | SIZES and (name != "lift_fresh" or args[0].dim()):
            self.counts[name] += 1
        return function(*args, **kwargs or {})


def batch_of(points, classes):
    frame = occupancy_frame(points)
    scan = replace(frame.scan, labels=1 + torch.arange(points) % classes, origin=frame.scan.xyz * 0)
    lens = torch.tensor([[[30.0, 0, 32], [0, 30, 16], [0, 0, 1]]])
    pose = torch.tensor([[[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0]]])
    cameras = Cameras(torch.zeros(1, 3, 32, 64).byte(), lens, pose)
    return Batch.collate([replace(frame, scan=scan, cameras=cameras)])


@pytest.mark.parametrize("stage", ["autoencoder", "ring", "class", "pvp"])
def test_a_step_waits_only_for_sizes_and_never_leaves_the_device(stage, monkeypatch):
    if stage == "pvp":
        pytest.importorskip("timm")
        network = small_pvp(camera=CameraOptions("test_resnet", "random"), return_spreads=(2,))
    else:
        network = small_rapid_seg()
        network.begin_stage(stage)
    batches = [batch_of(1000, 2), batch_of(1000, 2), batch_of(3000, 15)]
    monkeypatch.setattr(devices, "HOST_DEVICES", set())
    for name in ("numpy", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_: pytest.fail("a tensor left the device"))
    counts = []
    for batch in batches:  # the first also copies the constants
        with Waits() as waits:
            sum(network.losses(batch).values()).backward()
        counts.append(waits.counts)
    assert counts[1].keys() <= SIZES
    assert counts[2] == counts[1]  # not one for each class, ring or tap
    assert counts[1].total() < 45


def test_a_constant_made_in_evaluation_serves_in_training():
    with torch.inference_mode():
        devices.constant((1.25, 7.5), torch.zeros(()))
    weight = torch.ones(2, requires_grad=True)
    (weight * devices.constant((1.25, 7.5), weight)).sum().backward()
    assert weight.grad.tolist() == [1.25, 7.5]
