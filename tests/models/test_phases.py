"""The index phase, padding, and the tensor phase's fixed sizes."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg
from hypothesis import given
from hypothesis import strategies as st

from ringvox import devices
from ringvox.models.pvp.losses import draw_blocks
from ringvox.models.rapid_seg.descriptor import Descriptor
from ringvox.replay.buckets import choose_bucket
from ringvox.sparse import Downsampling, VoxelSet
from ringvox.structures import Batch

full_pvp = partial(
    small_pvp,
    downsampling="spreading",
    point_pooling="max",
    return_spreads=(2,),
    line_of_travel=True,
)
NETWORKS = {
    "U-Net": partial(small_rapid_seg, variant="unet"),
    "imported U-Net": partial(
        small_rapid_seg, variant="unet", raw_input="round", interpolate=False
    ),
    "R": partial(small_rapid_seg, variant="ring", class_balance=0.5, time_lag=True),
    "C": partial(small_rapid_seg, descriptor=Descriptor(normalisation="scan_max")),
    "PVP": full_pvp,
    "PVP of release 0.1.0": partial(small_pvp, downsampling="padded", shortcut="after_relu"),
}


def batch_of(*sizes):
    """Build a batch with sweeps, in which a tenth of the points lie above PVP's grid."""
    frames = []
    for frame in map(occupancy_frame, sizes):
        xyz = frame.scan.xyz.clone()
        xyz[::10, 2] += 1e5
        scan = replace(frame.scan, xyz=xyz, origin=frame.scan.xyz / 3, lag=torch.rand(len(xyz)))
        frames.append(replace(frame, scan=scan))
    return Batch.collate(frames)


@pytest.mark.parametrize("wraps", [False, True])
@given(st.integers(0, 200), st.lists(st.sampled_from([2, 3]), max_size=3))
def test_levels_found_at_once_are_those_found_one_after_the_other(wraps, count, kernels):
    frame, coords = torch.randint(3, (count,)), torch.randint(16, (count, 3))
    wanted = torch.rand(count) < 0.8
    steps = [Downsampling((2, 2, 2), (k, k, 2), (8 >> n,) * 3) for n, k in enumerate(kernels)]
    periods = (0, 16 if wraps else 0, 0)
    expected, rows = VoxelSet.of(frame[wanted], coords[wanted], periods)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "HOST_DEVICES", set())
        actual, voxel = VoxelSet.with_levels(frame, coords, steps, periods, wanted)
    assert torch.equal(voxel[wanted], rows) and (voxel[~wanted] == len(expected)).all()
    assert torch.equal(actual.keys, expected.keys)
    for step in steps:
        actual, expected = actual.levels[step], expected.level(step)
        assert torch.equal(actual.keys, expected.keys) and actual.periods == expected.periods


@pytest.mark.parametrize("sizes", [(700,), (500, 0, 300)], ids=str)
@pytest.mark.parametrize("name", NETWORKS)
def test_padding_changes_no_output_gradient_or_running_statistic(name, sizes, device):
    network = NETWORKS[name]().to(device)
    network.begin_stage(network.stage)
    batch = batch_of(*sizes).to(device)
    results = []
    for padded in (False, True):
        twin = copy.deepcopy(network)
        indexed = twin.index(batch)
        if padded:
            indexed = indexed.holding(indexed.padded([2 * size + 1 for size in indexed.sizes]))
        else:  # so that the norms sum in the same way, which on a CPU they otherwise would not
            for level in indexed.levels:
                level.count = torch.tensor(len(level), dtype=torch.int32, device=device)
        torch.manual_seed(0)
        terms = twin._loss_terms(indexed, None) if "PVP" in name else twin._loss_terms(indexed)
        sum(terms.values()).backward()
        gradients = [each.grad.flatten() for each in twin.parameters() if each.grad is not None]
        with torch.no_grad():
            phase = twin.eval().backbone_outputs if "PVP" in name else twin.eval().point_logits
            results.append(
                (terms, dict(twin.named_buffers()), phase(indexed), torch.cat(gradients))
            )
    (*expected, outputs, gradient), (*actual, padded_outputs, padded_gradient) = results
    actual.append({key: rows[: len(outputs[key])] for key, rows in padded_outputs.items()})
    torch.testing.assert_close(actual, [*expected, outputs], rtol=1e-4, atol=1e-4)
    assert (padded_gradient - gradient).norm() < 1e-4 * gradient.norm()


class TensorPhase(torch.nn.Module):
    """A network's prediction, as a function of the padded tensors of batches like `indexed`."""

    def __init__(self, network, indexed):
        super().__init__()
        self.network, self.indexed = network, indexed

    def forward(self, tensors):
        return self.outputs(self.indexed.holding(tensors))

    def outputs(self, indexed):
        if not hasattr(self.network, "head"):
            return [self.network.point_logits(indexed)["logits"]]
        head = self.network.head
        inputs = head.inputs(self.network.encode(indexed)[0])
        blocks = head.all_blocks(inputs)
        voxels = head.voxels_of(blocks.select(torch.arange(0, len(blocks.frame), 9)))
        return [head.block_logits(inputs, blocks), head.voxel_logits(inputs, voxels)]


@pytest.mark.parametrize("name", ["U-Net", "R", "PVP"])
@torch.no_grad()
def test_a_tensor_phase_exported_on_one_scan_gives_the_plain_outputs_on_others(name):
    network = NETWORKS[name]().eval()
    traced, *others = (network.index(batch_of(size).without_labels()) for size in (600, 620, 300))
    bucket = choose_bucket(traced.sizes, [])
    phase = TensorPhase(network, traced)
    exported = torch.export.export(phase, (traced.padded(bucket),)).module()
    for indexed in others:
        for actual, expected in zip(
            exported(indexed.padded(bucket)), phase.outputs(indexed), strict=True
        ):
            torch.testing.assert_close(actual[: len(expected)], expected, rtol=1e-4, atol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**5)), max_size=30))
def test_a_bucket_has_spare_rows_but_not_many(batches):
    known = set()
    for sizes in batches:
        bucket = choose_bucket(sizes, known)
        known.add(bucket)
        assert all(size < rows for size, rows in zip(sizes, bucket, strict=True))
        assert sum(bucket) <= 1.15 * sum(sizes) + 258
        assert choose_bucket(sizes, known) in known


def test_each_frame_draws_evenly_from_its_own_eligible_blocks(device):
    frame = torch.tensor([0, 0, 0, 1, 1, 2, 2], device=device)
    eligible = torch.tensor([1, 0, 1, 0, 0, 0, 1], device=device).bool()
    rows, drawn = draw_blocks(frame, eligible, 3, 2000)
    assert rows[drawn].bincount().tolist() == pytest.approx([1000, 0, 1000, 0, 0, 0, 2000], rel=0.1)
