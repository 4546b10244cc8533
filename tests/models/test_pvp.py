import math
from dataclasses import replace

import pytest
import torch
from helpers import SMALL_GRID, occupancy_frame, small_pvp
from torch.nn import functional as F

from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY
from ringvox.datasets.semantickitti.classes import COMPLETION_GRID
from ringvox.errors import ConfigError
from ringvox.models.pvp import head
from ringvox.models.pvp.additions.line_of_travel import LineOfTravel
from ringvox.models.pvp.additions.returns import Returns
from ringvox.models.pvp.dense_encoder import DenseEncoder
from ringvox.models.pvp.grids import (
    CartesianGrid,
    PolarGrid,
    as_cells,
    make_dense,
    sample_dense,
    sample_sparse,
)
from ringvox.models.pvp.grp import GRP, _attention
from ringvox.models.pvp.head import CartesianHead, HeadInputs, Places
from ringvox.models.pvp.lidar_encoder import LidarEncoder
from ringvox.models.pvp.losses import coarse_labels
from ringvox.models.pvp.pd_conv import DenseLayer, PDResidual
from ringvox.sparse import SparseTensor, VoxelSet
from ringvox.structures import FREE, NOISE, Batch, Frame, Occupancy
from ringvox.transforms.augmentation import move


def without_free_bias(network):
    """Remove the head's initial bias towards free, so that an untrained network predicts voxels."""
    for layer in network.class_layers():
        layer.bias.data[FREE] = -1
    return network.eval()


def head_inputs(network, *frames):
    """Run the network's backbones on a batch of these frames, and return the head's inputs."""
    features, _ = network.encode(network.index(Batch.collate(frames)))
    return network.head.inputs(features)


def in_frame(indices, frame=0):
    """Place (Q, 3) voxels, blocks or positions in one frame of a batch."""
    return Places(indices.new_full((len(indices),), frame, dtype=torch.long), indices)


def line_of(scan):
    return LineOfTravel(Batch.collate([Frame("", scan)]))


def with_travel(frame, travel):
    """Make half of the frame's points a sweep from half a second ago, `travel` metres back."""
    lag = 0.5 * (torch.arange(len(frame.scan)) % 2)
    origin = -2 * lag[:, None] * torch.tensor(travel)
    return replace(frame, scan=replace(frame.scan, lag=lag, origin=origin))


def test_the_polar_grid_covers_the_corners_and_places_points():
    polar = PolarGrid.covering(OPENOCCUPANCY.grid, (1024, 1024, 80))
    corners = OPENOCCUPANCY.grid.centres(torch.tensor([[0, 0, 0], [511, 511, 39], [0, 511, 0]]))
    assert polar.contains(polar.position(corners)).all()
    position = polar.position(torch.tensor([[0.0, 51.2 / math.sqrt(2), -1.0]]))
    torch.testing.assert_close(position, torch.tensor([[512.0, 768.0, 40.0]]))


def test_a_label_grid_in_front_gets_180_degrees_that_do_not_wrap():
    polar = PolarGrid.covering(COMPLETION_GRID, (100, 180, 32))
    corners = COMPLETION_GRID.centres(torch.tensor([[0, 0, 0], [0, 255, 0], [255, 255, 31]]))
    assert polar.position(corners)[:, 1].long().tolist() == [0, 179, 116]
    assert polar.contains(polar.position(corners)).all()
    assert not polar.contains(polar.position(torch.tensor([[-0.1, 5.0, 0.0]])))
    assert polar.periods == (0, 0, 0)


def test_a_point_at_an_azimuth_of_pi_is_in_the_first_cell():
    polar = PolarGrid.covering(OPENOCCUPANCY.grid, (1024, 1024, 80))
    position = polar.position(torch.tensor([[-9.0, 0.0, 0.0], [-9.0, -0.0, 0.0]]))
    assert polar.contains(position).all() and (position[:, 1] < 1).all()


def test_cartesian_cells_are_as_many_as_polar_ones_and_nearly_square():
    grid = CartesianGrid.covering(OPENOCCUPANCY.grid, (384, 640, 40), tile=(32, 32, 8))
    assert sorted(grid.shape) == [40, 480, 512] and 480 * 512 == 384 * 640
    position = grid.position(torch.tensor([[0.0, 51.2, -5.0]]))[0]
    assert position.tolist() == pytest.approx([grid.shape[0] / 2, grid.shape[1], 0])


def test_features_do_not_cross_between_the_ends_of_a_180_degree_grid():
    front = replace(SMALL_GRID, origin=(0.0, -6.4, -1.6))
    network = small_pvp(grid=front, grp_blocks=0, polar_shape=(32, 512, 16)).eval()
    frame = occupancy_frame(4000)
    without_left = frame.scan.select(frame.scan.xyz[:, 1] < frame.scan.xyz[:, 0].abs() * 4)
    whole = head_inputs(network, frame).volume[0]
    cut = head_inputs(network, replace(frame, scan=without_left)).volume[0]
    assert torch.allclose(whole[:, :8], cut[:, :8], atol=1e-7, rtol=0)
    assert not torch.allclose(whole[:, -1], cut[:, -1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("wraps", [True, False])
def test_trilinear_sampling_equals_grid_sample_with_and_without_wrapping(wraps, device):
    shape = (5, 8, 4)
    volume = torch.randn(2, 3, *shape, device=device, requires_grad=True)
    position = torch.rand(300, 3, device=device) * volume.new_tensor(shape)
    frame = torch.ones(300, dtype=torch.long, device=device)
    # `grid_sample` cannot wrap, so it samples the middle of three copies side by side.
    copies = 3 if wraps else 1
    tiled = volume[1:].repeat(1, 1, 1, copies, 1)
    in_tiled = position + volume.new_tensor([0, shape[1] * (copies // 2), 0])
    grid = (in_tiled / volume.new_tensor(tiled.shape[2:]) * 2 - 1).flip(1)[None, None, None]
    coords = torch.ones(2, *shape, device=device).nonzero()
    voxels, _ = VoxelSet.of(coords[:, 0], coords[:, 1:], (0, shape[1] if wraps else 0, 0))
    cells = SparseTensor(volume.movedim(1, -1).flatten(0, 3), voxels)
    for actual, padding in (
        (sample_dense(volume.movedim(1, -1), frame, position, wraps), "border"),
        (sample_sparse(cells, frame, position), "zeros"),
    ):
        sampled = F.grid_sample(tiled, grid, padding_mode=padding, align_corners=False)
        expected = sampled[0, :, 0, 0].T
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
        upstream = torch.randn_like(actual)
        gradients = [
            torch.autograd.grad(y, volume, upstream, retain_graph=True) for y in (actual, expected)
        ]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wraps", [True, False])
@pytest.mark.parametrize(("kernel", "stride"), [((1, 3, 3), 1), ((3, 1, 3), 1), ((3, 3, 3), 2)])
def test_a_dense_layer_is_conv3d_with_its_norm(kernel, stride, wraps, device):
    layer = DenseLayer(3, 5, kernel, stride).to(device)
    volume = torch.randn(2, 5, 6, 3, 3).to(device)
    assert layer.conv.weight.is_contiguous()  # as a stored optimiser's state is
    r, a, z = (size // 2 for size in kernel)
    padded = F.pad(volume.movedim(-1, 1), (0, 0, a, a, 0, 0), "circular" if wraps else "constant")
    for training in (True, False):
        with torch.set_grad_enabled(training):
            actual = layer.train(training)(as_cells(volume, wraps)).features
        expected = layer.norm(layer.conv(F.pad(padded, (z, z, 0, 0, r, r)))).relu()
        torch.testing.assert_close(
            actual, expected.movedim(1, -1).flatten(0, 3), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("stacking", ["serial", "parallel", "3d"])
def test_rotating_the_input_rotates_the_backbone_output(stacking):
    network = small_pvp(stacking=stacking)
    cells = network.cell_encoder(network.index(Batch.collate([occupancy_frame(3000)])))
    coords = cells.voxels.coords + torch.tensor([0, 48, 0])  # three of the coarsest cells
    rotated, rows = VoxelSet.of(cells.voxels.frame, coords, cells.voxels.periods)

    def backbone(cells):
        network.cell_encoder.forward = lambda *_: cells
        return head_inputs(network, occupancy_frame(1)).volume[0]

    actual = backbone(SparseTensor(cells.features[rows.argsort()], rotated))
    expected = backbone(cells).roll(6, 1)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("labels", [OPENOCCUPANCY.grid, COMPLETION_GRID])
def test_grp_carries_information_from_every_cell_to_every_other(labels):
    grid = PolarGrid.covering(labels, (8, 16, 4))
    volume = torch.randn(1, *grid.shape, 8, dtype=torch.float32, requires_grad=True)
    GRP(8, grid, (2, 2, 2))(volume)[0, 0, 0, 0, 0].backward()
    assert volume.grad.abs().sum(4).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stacking": "parallel"},
        {"grp_blocks": 0, "z_strides": (1, 1, 8)},
        {"cells": "cartesian", "return_spreads": (2, 5)},
        {"refine": False},
        {"additions": False, "downsampling": "spreading", "block_size": 2},
        {"line_of_travel": True, "return_spreads": (2,), "point_widths": (6, 5)},
    ],
)
def test_every_parameter_gets_a_gradient(options, device):
    network = small_pvp(**options).to(device)
    terms = network.losses(Batch.collate([occupancy_frame(2000), occupancy_frame(900)]).to(device))
    sum(terms.values()).backward()
    assert len(terms) == 4
    assert [name for name, p in network.named_parameters() if not p.grad.any()] == []


def test_a_frame_alone_gives_the_same_output_as_in_a_batch(device):
    network = without_free_bias(small_pvp(return_spreads=(2,), line_of_travel=True)).to(device)
    frame = with_travel(occupancy_frame(1500), [0.0, 4.0, 0.1])
    other = with_travel(occupancy_frame(700), [3.0, 0.0, 0.0])
    voxels = frame.occupancy.voxels.to(device)
    outputs = []
    for frames in ([frame], [other, frame]):
        batch = Batch.collate(frames).to(device)
        inputs = network.head.inputs(network.encode(network.index(batch))[0])
        logits = network.head.voxel_logits(inputs, in_frame(voxels, len(frames) - 1))
        outputs.append((logits, network(batch)[-1].dense()))
    torch.testing.assert_close(outputs[0][0], outputs[1][0], atol=1e-5, rtol=1e-4)
    assert outputs[0][1].any()
    assert (outputs[0][1] != outputs[1][1]).float().mean() < 1e-3  # near-ties may round apart


def test_refinement_in_chunks_classifies_every_voxel(monkeypatch):
    monkeypatch.setattr(head, "_HOST_CHUNK", 6400)
    network = without_free_bias(small_pvp(split_threshold=0.0))
    inputs = head_inputs(network, occupancy_frame(900))
    everywhere = torch.ones(SMALL_GRID.shape).nonzero()
    expected = network.head.voxel_logits(inputs, in_frame(everywhere)).argmax(1)
    assert (network.head.predict(inputs)[0].dense().flatten() != expected).float().mean() < 1e-3


def test_without_refinement_a_voxel_has_the_class_of_its_block():
    network = without_free_bias(small_pvp(refine=False))
    inputs = head_inputs(network, occupancy_frame(900))
    logits = network.head.block_logits(inputs, network.head.all_blocks(inputs))
    expected = torch.kron(logits.argmax(1).view(16, 16, 4), torch.ones(4, 4, 4).long())
    assert expected.any() and torch.equal(network.head.predict(inputs)[0].dense().long(), expected)


@pytest.mark.parametrize(("threshold", "labels"), [(0.3, [2, FREE]), ("argmax", [FREE, FREE])])
def test_only_a_threshold_calls_a_voxel_occupied_when_free_is_likeliest(threshold, labels):
    network = small_pvp(occupied_threshold=threshold)
    inputs = head_inputs(network, occupancy_frame(50))
    logits = torch.tensor([[0.6, 0.15, 0.25], [0.8, 0.15, 0.05]]).log()
    decided = network.head.decide(inputs, in_frame(torch.zeros(2, 3).long()), logits)
    assert decided.tolist() == labels


def test_each_frame_is_trained_on_its_own_labels():
    network, frame = small_pvp(), occupancy_frame(5)
    voxels = torch.ones(8, 8, 8).nonzero()
    frame = replace(frame, occupancy=Occupancy(SMALL_GRID, voxels, torch.full((512,), 9)))
    nothing = Occupancy(SMALL_GRID, torch.zeros(0, 3).long(), torch.zeros(0).long())
    terms = network.losses(Batch.collate([replace(frame, occupancy=nothing), frame]))
    terms["cross_entropy"].backward()
    assert network.head.fine[-1].bias.grad[9] < 0


def test_empty_and_all_noise_frames_train_and_predict():
    network, frame = small_pvp(return_spreads=(2,)), occupancy_frame(300)
    noise = replace(frame.occupancy, labels=torch.full_like(frame.occupancy.labels, NOISE))
    for unusual in (occupancy_frame(0), replace(frame, occupancy=noise)):
        network.zero_grad()
        sum(network.train().losses(Batch.collate([unusual])).values()).backward()
        assert all(p.grad.isfinite().all() for p in network.parameters())
        assert len(network.eval()(Batch.collate([unusual]))[0].labels) == 0


def test_pvp_trains_and_predicts_under_bfloat16(device):
    network = small_pvp(return_spreads=(2,)).to(device)
    batch = Batch.collate([occupancy_frame(900)]).to(device)
    with torch.autocast(device, torch.bfloat16):
        loss = sum(network.losses(batch).values())
    assert loss.dtype == torch.float32 and loss.isfinite()
    with torch.autocast(device, torch.bfloat16):
        assert len(without_free_bias(network)(batch)[0].labels)


def test_returns_around_a_voxel_equal_a_count_of_the_points(device):
    frame = occupancy_frame(3000)
    returns = Returns(Batch.collate([occupancy_frame(500), frame]).to(device), SMALL_GRID)
    located = SMALL_GRID.locate(frame.scan.xyz)
    for voxel in [*located[:5], torch.tensor([0, 63, 15])]:
        near = torch.ones(3, 3, 3).nonzero() - 1 + voxel
        expected = (located[None] == near[:, None]).all(2).sum(1) ** 0.25
        torch.testing.assert_close(
            returns.around(*in_frame(voxel[None].to(device), 1))[0].cpu(), expected
        )


def test_return_densities_equal_pooling_and_interpolating_the_dense_grid(device):
    frame = occupancy_frame(3000)
    hit = F.pad((frame.occupancy.dense() > 0).float(), (6, 6)).permute(2, 0, 1)
    pooled = F.pad(F.avg_pool2d(hit, 4), (1, 1, 1, 1))
    smooth = F.interpolate(pooled[None], scale_factor=4, mode="bilinear")[0, :, 4:-4, 4:-4]
    voxels = torch.cat(
        [
            frame.occupancy.voxels[::20],
            torch.tensor([[0, 0, 0], [63, 63, 15]]),
            torch.ones(2, 2, 4).nonzero() + 7,
        ]
    )
    expected = torch.stack([smooth[z : z + 13, x, y] for x, y, z in voxels])
    returns = Returns(
        Batch.collate([occupancy_frame(500), frame]).to(device), SMALL_GRID, spreads=[4]
    )
    actual = returns.densities(*in_frame(SMALL_GRID.centres(voxels).to(device), 1))
    torch.testing.assert_close(actual.cpu() ** 2, expected)
    above_and_below = torch.tensor([[6.3, 6.3, 9.0], [-6.3, -6.3, -9.0]], device=device)
    assert not returns.densities(*in_frame(above_and_below, 1)).any()


def test_blocks_that_hold_a_return_are_always_split():
    network, frame = small_pvp(), occupancy_frame(60)
    inputs = head_inputs(network, occupancy_frame(500), frame)
    blocks = network.head.all_blocks(inputs)
    surely_free = F.one_hot(torch.full((len(blocks.frame),), FREE), 17) * 100.0
    split = blocks.indices[
        network.head.should_split(inputs, blocks, surely_free) & (blocks.frame == 1)
    ]
    assert torch.equal(split, (SMALL_GRID.locate(frame.scan.xyz) // 4).unique(dim=0))


def test_the_line_of_travel_follows_the_slope_and_moves_with_the_augmentation():
    frame = with_travel(occupancy_frame(50), [0.0, 4.0, 0.2])
    features = line_of(frame.scan).features(*in_frame(torch.tensor([[8.0, 20.0, -1.0]])))
    along, _, beside, above = features[0, :4]
    assert (along * 25, beside, above) == pytest.approx((20, 2 / math.e, 0), abs=1e-5)
    moved = move(frame, 270, flip=True, step=(0, 0, 2)).scan
    expected = line_of(frame.scan).features(*in_frame(frame.scan.xyz))
    torch.testing.assert_close(
        line_of(moved).features(*in_frame(moved.xyz)), expected, atol=1e-4, rtol=0
    )


def test_the_road_rise_ignores_objects_above_and_beside_the_lane():
    along = torch.arange(-20.0, 41)
    road = torch.column_stack([along * 0, along, 0.03 * (along - 10).clamp(min=0) - 1.8])
    xyz = torch.cat([road, road + torch.tensor([0, 0, 1.5]), road + torch.tensor([4, 0, -1.0])])
    frame = occupancy_frame(len(xyz))
    frame = replace(frame, scan=replace(frame.scan, xyz=xyz))
    line = line_of(with_travel(frame, [0.0, 4.0, 0.0]).scan)
    places = torch.tensor([[9.0, -15, 0], [0, 5, 0], [-20, 30, 2], [0, 51, 0]])
    assert line.road_rise(*in_frame(places)).tolist() == pytest.approx([0, 0, 0.6, 0.9], abs=0.07)


def test_a_vehicle_at_rest_has_the_line_of_travel_of_a_scan_without_sweeps():
    frame = occupancy_frame(50)
    at_rest = line_of(with_travel(frame, [0.01, 0.0, 0.01]).scan).features(
        *in_frame(frame.scan.xyz)
    )
    torch.testing.assert_close(at_rest, line_of(frame.scan).features(*in_frame(frame.scan.xyz)))


def test_a_block_takes_its_commonest_class_and_is_noise_only_if_all_of_it_is(device):
    dense = torch.zeros(SMALL_GRID.shape, dtype=torch.uint8)
    dense[:3, 0, 0] = torch.tensor([2, 7, 7])
    dense[4:16, :4, :4] = NOISE
    dense[4, 0, 0], dense[15, 3, 3] = 3, FREE
    blocks = in_frame(torch.ones(16, 16, 4, device=device).nonzero())
    coarse = coarse_labels(dense[None].to(device), *blocks, 4, 16).view(16, 16, 4)
    assert coarse[:5, 0, 0].tolist() == [7, 3, NOISE, FREE, FREE]


def test_the_losses_see_every_class_and_free_but_no_noise(device):
    network, frame = small_pvp().to(device), occupancy_frame(900)
    seen = []
    truth = frame.occupancy.masked(torch.arange(64)[:, None, None].expand(-1, 64, 16) > 29)
    network.class_losses = lambda _, labels: seen.append(labels) or {"cross_entropy": 0}
    network.losses(Batch.collate([frame.with_labels(truth)]).to(device))
    assert [labels.unique().tolist() for labels in seen] == [[FREE, 1, 2, 3, 4, 5]] * 2


@pytest.mark.parametrize("wraps", [True, False])
@pytest.mark.parametrize(
    ("downsampling", "z_stride"), [("spreading", 2), ("spreading", 8), ("tiled", 8)]
)
def test_downsampling_is_conv3d_on_every_cell_that_it_reaches(
    downsampling, z_stride, wraps, device
):
    grid = PolarGrid.covering(OPENOCCUPANCY.grid if wraps else COMPLETION_GRID, (8, 12, 16))
    encoder = LidarEncoder(grid, (3, 5), [z_stride], downsampling, 0, 1, "3d", "before_relu").to(
        device
    )
    conv = encoder.stages[1][0][0]
    filled = (torch.rand(2, *grid.shape) < 0.03).to(device)
    volume = torch.randn(2, *grid.shape, 3).to(device) * filled[..., None]
    places = filled.nonzero()
    cells = VoxelSet.of(places[:, 0], places[:, 1:], grid.periods)[0]
    actual = conv(SparseTensor(volume[filled], cells))
    lead = conv.kernel[0] - 2
    padded = F.pad(
        volume.movedim(-1, 1), (0, 0, lead, 0, 0, 0), "circular" if wraps else "constant"
    )
    weight = conv.weight.permute(2, 1, 0).unflatten(2, conv.kernel)
    padded = F.pad(padded, (0, 0, 0, 0, lead, 0))
    expected = F.conv3d(padded, weight, stride=conv.stride).movedim(1, -1)
    torch.testing.assert_close(make_dense(actual, 2, grid.coarsened(conv.stride)), expected)
    assert len(actual.voxels) == expected.any(-1).sum()


def test_attention_is_the_softmax_of_its_biased_scores(device):
    q, k, v = (torch.randn(2, 3, 4, rows, 20, device=device) for rows in (5, 27, 27))
    bias = torch.randn(1, 3, 4, 5, 27, device=device, requires_grad=True)
    expected, actual = (q @ k.mT / 20**0.5 + bias).softmax(-1) @ v, _attention(q, k, v, bias)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y.square().sum(), bias) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_drop_path_skips_the_same_whole_frames_forward_and_backward():
    grid = PolarGrid.covering(OPENOCCUPANCY.grid, (4, 8, 2))
    grp, volume = GRP(8, grid, (2, 2, 2), drop_path=0.5), torch.randn(24, *grid.shape, 8)
    result = grp(volume.requires_grad_())
    result.sum().backward()
    skipped = (result == volume).flatten(1).all(1)
    assert 0 < skipped.sum() < 24 and torch.equal(skipped, (volume.grad == 1).flatten(1).all(1))
    assert torch.equal(grp.eval()(volume), grp(volume))


def test_without_our_additions_the_head_is_the_paper_s_and_reads_only_the_volume():
    network = small_pvp(additions=False, return_spreads=(2,), line_of_travel=True)
    network = without_free_bias(network)
    inputs = head_inputs(network, with_travel(occupancy_frame(900), [0.0, 4.0, 0.0]))
    paper = CartesianHead(network.head.layout, 16, 4, True, 0.3, "argmax", 1.0, 1)
    paper.load_state_dict(network.head.state_dict())
    expected = paper.predict(HeadInputs(inputs.volume))[0].dense()
    assert expected.any() and torch.equal(network.head.predict(inputs)[0].dense(), expected)


def test_with_our_additions_the_head_reads_more_than_the_volume():
    network = small_pvp().eval()
    frame = occupancy_frame(900)
    inputs = head_inputs(network, frame, occupancy_frame(900))
    same_volume = replace(inputs, volume=inputs.volume[[0, 0]])
    logits = [
        network.head.voxel_logits(same_volume, in_frame(frame.occupancy.voxels, n)) for n in (0, 1)
    ]
    assert not torch.equal(*logits)


def test_the_line_of_travel_is_off_unless_it_is_asked_for():
    frame = occupancy_frame(900)
    both_ways = [with_travel(frame, [0.0, travel, 0.0]) for travel in (4.0, -4.0)]
    for network, used in ((small_pvp(), False), (small_pvp(line_of_travel=True), True)):
        inputs = head_inputs(network.eval(), *both_ways)
        logits = (
            network.head.voxel_logits(inputs, in_frame(frame.occupancy.voxels, n)) for n in (0, 1)
        )
        assert torch.allclose(*logits, atol=1e-5) != used


def test_a_polar_shape_that_the_strides_do_not_divide_is_refused():
    with pytest.raises(ConfigError, match=r"multiples of \[16, 16, 16\]"):
        small_pvp(polar_shape=(32, 120, 32))


def dense_form(layer, volume):
    """Apply a `DenseLayer`'s convolution and norm to a (B, C, R, A, Z) volume with torch's own."""
    padding = [size // 2 for size in layer.kernel]
    return layer.norm(torch.conv3d(volume, layer.conv.weight, None, layer.stride, padding))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("stacking", ["serial", "parallel", "3d"])
def test_a_residual_block_adds_its_input_before_the_last_relu(stacking, training):
    block = PDResidual(DenseLayer, 4, stacking, 1, "before_relu").train(training)
    volume = torch.randn(2, 5, 6, 3, 4)
    x = volume.movedim(-1, 1)
    *earlier, last = block.branch[0].planes.values()
    if stacking == "parallel":
        body = sum(dense_form(plane, x) for plane in (*earlier, last))
    else:
        hidden = x
        for plane in earlier:
            hidden = dense_form(plane, hidden).relu()
        body = dense_form(last, hidden)
    actual = block(as_cells(volume, wraps=False)).features.view_as(volume)
    torch.testing.assert_close(actual, (x + body).relu().movedim(1, -1), atol=1e-4, rtol=1e-4)


def test_the_pyramid_interpolates_its_coarser_level_at_a_width_of_its_own():
    encoder = DenseEncoder((4, 6), 10, "trilinear", 0, 1, "3d", "before_relu").eval()
    encoder.smooth = torch.nn.Identity()
    volume = torch.randn(1, 7, 5, 3, 4)
    x = volume.movedim(-1, 1)
    coarse = dense_form(encoder.laterals[1], dense_form(encoder.stages[1][0], x).relu()).relu()
    expected = dense_form(encoder.laterals[0], x).relu()
    expected += torch.nn.functional.interpolate(
        coarse, x.shape[2:], mode="trilinear", align_corners=True
    )
    actual = encoder(as_cells(volume, wraps=False)).features.view(1, 7, 5, 3, 10)
    torch.testing.assert_close(actual, expected.movedim(1, -1), atol=1e-4, rtol=1e-4)


def test_neither_form_of_the_residual_block_loads_the_other_s_weights():
    old, new = (PDResidual(DenseLayer, 4, "3d", 1, form) for form in ("after_relu", "before_relu"))
    with pytest.raises(RuntimeError, match="Missing key"):
        new.load_state_dict(old.state_dict())
