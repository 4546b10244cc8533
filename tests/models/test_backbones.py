"""Tests of RAPiD-Seg's backbones and of their linear head."""

from itertools import product

import pytest
import torch
from helpers import random_scan, small_rapid_seg

from ringvox.models import LitePT
from ringvox.models.backbones import LinearHead
from ringvox.models.backbones.litept import order_along
from ringvox.sparse import VoxelSet
from ringvox.structures import Batch, Frame


def small_litept(in_channels):
    return LitePT(in_channels, (6, 18, 18), (1, 4, 1), (8, 8), conv_stages=1, patch=64)


def test_the_head_interpolates_trilinearly_between_occupied_voxels(device):
    voxels, _ = VoxelSet.of(
        torch.randint(2, (90,)).to(device), torch.randint(-9, 9, (90, 3)).to(device)
    )
    coarse = voxels.coarser((2, 2, 2))[0].coarser((2, 2, 2))[0]
    head = LinearHead({4: 5, 1: 2}, 3, interpolate=True).to(device)
    features = {
        4: torch.randn(len(coarse), 5).to(device),
        1: torch.randn(len(voxels), 2).to(device),
    }
    weights = (1 - (voxels.coords[:, None] / 4 - coarse.coords).abs()).clamp(min=0).prod(2)
    weights = weights * (voxels.frame[:, None] == coarse.frame)
    blended = weights / weights.sum(1, keepdim=True) @ features[4]
    expected = head.layers["4"](blended) + head.layers["1"](features[1])
    torch.testing.assert_close(head(features, voxels), expected)


@pytest.mark.parametrize("curve", [2, 3])
def test_the_hilbert_curve_only_steps_to_adjacent_voxels(curve):
    cube = torch.tensor(list(product(range(8), repeat=3))) - 3
    voxels, _ = VoxelSet.of(torch.zeros(512).long(), cube)
    assert (voxels.coords[order_along(voxels, curve)].diff(dim=0).abs().sum(1) == 1).all()


@pytest.mark.parametrize("backbone", [None, small_litept])
@pytest.mark.parametrize("raw_input", [None, "round"])
def test_the_class_stage_starts_with_the_predictions_of_the_ring_stage(backbone, raw_input, device):
    network = small_rapid_seg(backbone=backbone, raw_input=raw_input).to(device)
    batch = Batch.collate([Frame("", random_scan(count)) for count in (900, 40)]).to(device)
    network.begin_stage("ring")
    network.losses(batch)  # so that the norms have statistics of their own
    before = network.eval()(batch)
    network.begin_stage("class")
    torch.testing.assert_close(network(batch), before)


def test_litept_is_random_only_in_training():
    network = small_rapid_seg(variant="unet", backbone=small_litept)
    batch = Batch.collate([Frame("", random_scan(900))])
    assert not torch.equal(network(batch), network(batch))
    assert torch.equal(network.eval()(batch), network(batch))
    with torch.autocast("cpu", torch.bfloat16):
        sum(network.train().losses(batch).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in network.parameters())
