from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import SMALL_GRID, SMALL_OCCUPANCY, occupancy_frame, small_joint, small_rapid_seg
from ranks import as_srun_would, joint_step_with_synchronised_norms, run_each

from ringvox.datasets.nuscenes.classes import NUSCENES, OCC3D
from ringvox.errors import ConfigError
from ringvox.geometry import apply_pose
from ringvox.models import Joint
from ringvox.models.joint.painter import ClassVotes
from ringvox.models.pvp.head import Places
from ringvox.structures import Batch, Frame, Scan

LOW_THRESHOLD = {"occupied_threshold": 0.01}  # so that an untrained network predicts voxels


def with_random_painter(network):
    """Give random weights to the painter, which is zero-initialised and so has no effect yet."""
    for weight in network.painter.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return network


@pytest.mark.parametrize("variant", ["ring", "class"])
def test_labels_never_reach_the_predictions(variant):
    network = with_random_painter(small_joint(seg={"variant": variant}, occ=LOW_THRESHOLD)).eval()
    batch = Batch.collate([occupancy_frame(2000)])
    scrambled = replace(batch.points, labels=batch.points.labels[torch.randperm(2000)])
    with torch.no_grad():
        true, *others = map(
            network, (batch, replace(batch, points=scrambled), batch.without_labels())
        )
    assert len(true["occ"][0].labels.unique()) > 1
    for other in others:
        assert torch.equal(other["seg"], true["seg"])
        assert torch.equal(other["occ"][0].dense(), true["occ"][0].dense())


def test_in_training_the_point_labels_reach_only_their_own_loss():
    network = with_random_painter(small_joint())
    batch = Batch.collate([occupancy_frame(2000)])
    results = []
    for labels in (batch.points.labels, batch.points.labels.flip(0)):
        torch.manual_seed(1)
        results.append(network.losses(replace(batch, points=replace(batch.points, labels=labels))))
    for name in results[0]:
        assert torch.equal(results[0][name], results[1][name]) == name.startswith("occ_")


def test_the_backbone_runs_once_and_learns_from_both_tasks():
    network = with_random_painter(small_joint())
    passes = []
    backbone = network.seg.ring_segmenter.backbone
    backbone.register_forward_hook(lambda *_: passes.append(1))
    terms = network.losses(Batch.collate([occupancy_frame(2000)]))
    assert len(passes) == 1
    for name in ("seg_cross_entropy", "occ_cross_entropy"):
        (gradient,) = torch.autograd.grad(
            terms[name], next(backbone.parameters()), retain_graph=True
        )
        assert gradient.any()
    sum(terms.values()).backward()
    assert all(weight.grad.any() for weight in network.painter.parameters())


def test_seg_weight_and_occ_weight_multiply_their_own_loss_terms():
    batch = Batch.collate([occupancy_frame(1000)])
    results = []
    for options in ({}, {"seg_weight": 3, "occ_weight": 0.5}):
        torch.manual_seed(0)
        results.append(small_joint(**options).losses(batch))
    for name, term in results[0].items():
        torch.testing.assert_close(results[1][name], term * (3 if name[:3] == "seg" else 0.5))


def test_a_frame_without_voxels_has_no_part_in_the_occupancy_loss():
    network, frame = with_random_painter(small_joint()).eval(), occupancy_frame(1500)
    bare = replace(occupancy_frame(700), occupancy=None)
    results = []
    for frames in ([frame], [bare, frame, bare]):
        torch.manual_seed(1)
        terms = network.losses(Batch.collate(frames))
        results.append({name: term for name, term in terms.items() if name.startswith("occ")})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert {name[:3] for name in network.losses(Batch.collate([bare]))} == {"seg"}


def test_a_frame_without_point_labels_counts_as_ignored_points():
    network, frame = small_joint().eval(), occupancy_frame(1000)
    bare = replace(frame, scan=replace(frame.scan, labels=None))
    alone, mixed, none = (
        network.losses(Batch.collate(f)) for f in ([frame], [bare, frame], [bare])
    )
    torch.testing.assert_close(mixed["seg_cross_entropy"], alone["seg_cross_entropy"])
    assert none["seg_cross_entropy"] == 0 < none["occ_cross_entropy"]


def test_a_rank_without_voxels_takes_part_in_every_synchronised_norm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    statuses, outputs = run_each(joint_step_with_synchronised_norms, as_srun_would(2), seconds=60)
    assert statuses == [0, 0], outputs
    first, second = (output.partition("STEP")[2].split() for output in outputs)
    assert int(first[0]) == int(second[0]) > 80 and (first[1], second[1]) == ("True", "False")


def test_a_new_painter_leaves_pvp_s_probability_of_occupancy_as_it_is():
    network, batch = small_joint(occ=LOW_THRESHOLD).eval(), Batch.collate([occupancy_frame(2000)])
    with torch.no_grad():
        (painted,), (alone,) = network(batch)["occ"], network.occ(batch)
    assert len(alone.voxels) > 100 and torch.equal(painted.voxels, alone.voxels)


@pytest.mark.parametrize("refine", [True, False])
def test_a_prediction_is_the_argmax_of_the_training_logits_with_the_prior(refine):
    network = with_random_painter(small_joint(occ={"refine": refine, "split_threshold": 0})).eval()
    batch = Batch.collate([occupancy_frame(2000)])
    head = network.occ.head
    with torch.no_grad():
        (head.fine if refine else head.coarse)[-1].bias[0] = 0.6
        segmented = network.seg.segment(network.seg.index(batch))
        painting = network.painter(segmented, segmented.points.voxel, batch)
        inputs = head.inputs(network.occ.encode(network.occ.index(batch), painting)[0])
        grid = SMALL_GRID if refine else head.block_grid
        places = Places(torch.zeros(grid.size).long(), grid.unflatten(torch.arange(grid.size)))
        logits = (head.voxel_logits if refine else head.block_logits)(inputs, places)
        expected = head.adjust_logits(inputs, places, logits).argmax(1)
        step = 1 if refine else head.block_size
        predicted = network(batch)["occ"][0].dense()[::step, ::step, ::step]
    assert 0.02 < (expected > 0).float().mean() < 0.98
    assert (predicted.flatten() == expected).float().mean() > 0.9999


def test_a_voxel_s_prior_favours_the_class_of_the_nearest_point_in_its_frame():
    space = replace(OCC3D, grid=SMALL_GRID, names=("free", *OCC3D.names[:0:-1]))
    votes = ClassVotes(NUSCENES, space)
    names = space.names[1:]
    places = SMALL_GRID.centres(torch.tensor([[10, 10, 4], [14, 10, 4]]))
    frames = [Frame("", Scan.from_sensor(places, torch.zeros(2), torch.zeros(2).long()))] * 2
    classes = [NUSCENES.names.index(name) - 1 for name in ("car", "bus", "truck", "terrain")]
    cube_votes = votes.count(torch.eye(16)[classes], Batch.collate(frames))
    queries = SMALL_GRID.centres(torch.tensor([[10, 10, 4], [9, 11, 4], [15, 10, 5], [60, 60, 4]]))
    for frame, (near, far) in enumerate([("car", "bus"), ("truck", "terrain")]):
        odds = votes(cube_votes, torch.full((4,), frame), queries)
        assert [names[column] for column in odds[:3].argmax(1)] == [near, near, far]
        assert odds[3].std() == 0


def test_segmentation_gets_points_in_the_lidar_frame_when_the_grid_has_another():
    network, frame = small_joint(replace(OCC3D, grid=SMALL_GRID)).eval(), occupancy_frame(1000)
    moved = frame.scan.moved(lambda xyz: apply_pose(np.array(OCC3D.grid_from_lidar), xyz))
    with torch.no_grad():
        expected = network.seg(Batch.collate([frame]))
        actual = network(Batch.collate([replace(frame, scan=moved)]))["seg"]
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_a_frozen_backbone_keeps_its_weights_and_norms_and_has_a_loss_without_voxels():
    network, frame = (
        with_random_painter(small_joint(backbone_rate=0)).train(),
        occupancy_frame(1000),
    )
    before = {name: weight.clone() for name, weight in network.seg.state_dict().items()}
    network.begin_stage(*network.stages)
    for each in (frame, replace(frame, occupancy=None)):
        loss = sum(network.losses(Batch.collate([each])).values())
        loss.backward()
    assert loss == 0 and all(weight.grad is None for weight in network.seg.parameters())
    torch.testing.assert_close(network.seg.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("seg", [{"variant": "ring"}, {"variant": "unet", "raw_input": "round"}])
def test_time_lag_tells_sweeps_apart(seg):
    batch = Batch.collate([occupancy_frame(500)])
    older = replace(batch, points=replace(batch.points, lag=torch.rand(500)))
    for time_lag in (False, True):
        network = small_joint(seg=seg | {"time_lag": time_lag}).seg.eval()
        assert torch.equal(network(batch), network(older)) != time_lag


@pytest.mark.parametrize("variant", ["unet", "ring", "class"])
@pytest.mark.parametrize("width", [15, 16])
def test_a_trained_network_gains_the_time_lag_and_predicts_as_before(variant, width):
    batch = Batch.collate([occupancy_frame(500)])
    batch = replace(batch, points=replace(batch.points, lag=torch.rand(500)))
    before, after = (
        small_rapid_seg(variant=variant, point_width=width, time_lag=lag).eval()
        for lag in (False, True)
    )
    before.begin_stage(before.stage)  # which copies R-RAPiD-Seg's weights into C-RAPiD-Seg
    after.load_state_dict(after.adapt_state_dict(before.state_dict()))
    torch.testing.assert_close(after(batch), before(batch), rtol=1e-4, atol=1e-4)


def test_joint_refuses_the_label_space_of_a_single_task():
    with pytest.raises(ConfigError, match='task="joint"'):
        Joint(SMALL_OCCUPANCY)
