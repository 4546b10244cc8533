"""Tests of RAPiD-Seg: its stages, its forward pass, and its parts against their definitions."""

from dataclasses import replace

import pytest
import torch
from helpers import random_scan, small_rapid_seg
from torch import nn
from torch.nn import functional as F

from ringvox.models.backbones.unet import UNet, UNetOptions
from ringvox.models.rapid_seg.class_aware_loss import class_aware_contrast, sample_anchors
from ringvox.models.rapid_seg.descriptor import Descriptor
from ringvox.models.rapid_seg.nested_autoencoder import AutoencoderOptions, NestedAutoencoder
from ringvox.models.rapid_seg.voxel_set_attention import VoxelSetAttention
from ringvox.sparse import VoxelSet
from ringvox.structures import Batch, Frame

VARIANTS = {
    "class": {},
    "class on the truth": {"class_regions": "truth"},
    "class on a mix": {"class_regions": "mix"},
    "ring": {"variant": "ring"},
    "pdd": {"variant": "pdd"},
    "unet": {"variant": "unet"},
    "no embedding": {"embedding": False},
    "no attention": {"attention": False},
    "no geometry": {"descriptor": Descriptor(geometry=False)},
    "attention alone": {"descriptor": Descriptor(geometry=False, reflectivity=False)},
    "other k": {"descriptor": Descriptor(k=(5, 5, 5), normalisation="scan_max")},
}


def batch_of(*scans):
    return Batch.collate([Frame(str(index), scan) for index, scan in enumerate(scans)])


def trained_in(network, stage, batch):
    """Train a stage for two steps, and return the names of the parameters with a gradient.

    One step would not do, since the weights of the class feature start at zero.
    """
    network.begin_stage(stage)
    for _ in range(2):
        network.zero_grad()
        sum(network.losses(batch).values()).backward()
        torch.optim.SGD(network.parameters(), 0.01).step()
    return {name for name, p in network.named_parameters() if p.grad is not None and p.grad.any()}


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_each_stage_trains_all_of_its_part_and_nothing_else(options, device):
    network = small_rapid_seg(**options).to(device)
    batch = batch_of(random_scan(600), random_scan(400)).to(device)
    trained = set()
    for stage in network.stages:
        part = {name for name, _ in network.named_parameters() if name.startswith(stage)}
        assert trained_in(network, stage, batch) == part
        trained |= part
    assert trained == dict(network.named_parameters()).keys()


def test_the_ring_stage_trains_an_unfrozen_autoencoder():
    network = small_rapid_seg(variant="ring", autoencoder=AutoencoderOptions(freeze=False))
    trained = trained_in(network, "ring", batch_of(random_scan(1500)))
    assert trained == dict(network.named_parameters()).keys()


def test_an_unfrozen_autoencoder_s_losses_have_their_weight_in_the_ring_stage_alone():
    def reconstruction(stage, weight):
        torch.manual_seed(0)
        options = AutoencoderOptions(freeze=False, weight=weight)
        network = small_rapid_seg(variant="ring", autoencoder=options)
        network.begin_stage(stage)
        return network.losses(batch_of(random_scan(500)))["reconstruction"]

    assert reconstruction("ring", 0.5) == 0.5 * reconstruction("ring", 1)
    assert reconstruction("autoencoder", 0.5) == reconstruction("autoencoder", 1)


def test_the_class_stage_copies_the_ring_segmenter_and_leaves_it_unchanged():
    network = small_rapid_seg(class_regions="pseudo")
    before = {name: value.clone() for name, value in network.ring_segmenter.state_dict().items()}
    network.begin_stage("class")
    head = network.class_segmenter.head.layers["1"].weight
    assert torch.equal(head, before["head.layers.1.weight"])
    network.train().losses(batch_of(random_scan(500)))
    torch.testing.assert_close(network.ring_segmenter.state_dict(), before)


def test_predict_with_ring_skips_the_class_pass():
    network = small_rapid_seg().eval()
    batch = batch_of(random_scan(500))
    with_c = network(batch)
    network.predict_with_ring = True
    with_r = network(batch)
    network.predict_with_ring = False
    network.begin_stage("ring")
    assert torch.equal(with_r, network(batch)) and not torch.equal(with_r, with_c)


def test_a_scan_alone_gives_the_same_output_as_in_a_batch(device):
    network = small_rapid_seg().to(device)
    scan = random_scan(900)
    other = random_scan(1200, spread=30)
    network.losses(batch_of(scan, other).to(device))
    network.eval()
    together = network(batch_of(other, scan).to(device))[len(other) :]
    torch.testing.assert_close(network(batch_of(scan).to(device)), together, atol=1e-5, rtol=1e-4)


def test_true_scrambled_and_absent_labels_give_identical_logits():
    network = small_rapid_seg(class_regions="truth").eval()
    scan = random_scan(800)
    expected = network(batch_of(scan))
    for labels in (scan.labels[torch.randperm(len(scan))], None):
        assert torch.equal(network(batch_of(replace(scan, labels=labels))), expected)


@pytest.mark.parametrize(("variant", "used"), [("class", True), ("ring", True), ("pdd", False)])
def test_rings_reach_the_logits_through_the_descriptor(variant, used):
    network = small_rapid_seg(variant=variant).eval()
    scan = random_scan(800)
    one_ring = replace(scan, ring=torch.zeros_like(scan.ring))
    assert torch.equal(network(batch_of(scan)), network(batch_of(one_ring))) != used


@pytest.mark.parametrize("count", [0, 1, 3])
def test_nearly_empty_scans_train_and_predict(count):
    network = small_rapid_seg()
    batch = batch_of(random_scan(count))
    for stage in network.stages:
        network.begin_stage(stage)
        loss = sum(network.losses(batch).values())
        loss.backward()
        assert loss.isfinite()
    assert network.eval()(batch).shape == (count, 19)


def test_every_stage_runs_under_bfloat16(device):
    network = small_rapid_seg().to(device)
    batch = batch_of(random_scan(600)).to(device)
    for stage in network.stages:
        network.begin_stage(stage)
        with torch.autocast(device, torch.bfloat16):
            loss = sum(network.losses(batch).values())
        loss.backward()
        assert loss.dtype == torch.float32 and loss.isfinite()


def test_voxel_set_attention_equals_a_softmax_in_each_voxel():
    attention = VoxelSetAttention(5, 16, slots=3)
    projection = nn.Linear(16, 4)
    points = torch.randn(40, 5)
    voxel = torch.arange(40) % 7
    slots = []
    for index in range(7):
        embedded = attention.embed(points[voxel == index])
        weights = (attention.codes @ attention.key(embedded).T / 4).softmax(1)
        slots.append(weights @ attention.value(embedded))
    slots = torch.stack(slots)
    torch.testing.assert_close(attention(points, voxel, 7), slots.mean(1))
    actual = attention.projected_slots(points, voxel, 7, projection)
    torch.testing.assert_close(actual, projection(slots))


def test_the_inner_autoencoder_passes_information_between_neighbours_only():
    voxels, voxel = VoxelSet.of(
        torch.zeros(3).long(), torch.tensor([[0, 0, 0], [0, 0, 1], [9, 0, 0]])
    )
    autoencoder = NestedAutoencoder(4, AutoencoderOptions())
    rows = torch.rand(3, 4)
    changed = torch.cat([1 - rows[:1], rows[1:]])
    moved = (autoencoder(rows, voxel, voxels) != autoencoder(changed, voxel, voxels)).any(1)
    assert moved.tolist() == [True, True, False]


def test_the_contrastive_loss_equals_a_loop_over_anchors():
    embeddings = torch.randn(40, 3)
    labels = torch.randint(4, (40,))
    frame = torch.arange(40) % 2
    labels[0] = 7  # alone in its class, so it must not be paired with itself
    terms = []
    for i in labels.nonzero()[:, 0]:
        peers = (frame == frame[i]) & (labels > 0) & (torch.arange(40) != i)
        similarity = F.cosine_similarity(embeddings[i][None], embeddings)
        same, other = (
            similarity[peers & mask] for mask in (labels == labels[i], labels != labels[i])
        )
        terms.append(((0.9 - same.max()).relu() if len(same) else 0) + (other.max() - 0.5).relu())
    actual = class_aware_contrast(embeddings, labels, frame, anchors=4096)
    torch.testing.assert_close(actual, torch.stack(terms).mean())


def test_anchors_are_balanced_by_class():
    labels = torch.tensor([0] * 50 + [1] * 500 + [2] * 20)
    assert labels[sample_anchors(labels, labels * 0, 30)].bincount().tolist() == [0, 15, 15]


@pytest.mark.parametrize(("width", "millions"), [(1.0, 37.9), (1.6, 96.5)])
def test_the_unet_has_the_published_size(width, millions):
    with torch.device("meta"):
        unet = UNet(4, UNetOptions(width=width))
    assert round(sum(p.numel() for p in unet.parameters()) / 1e6, 1) == millions
