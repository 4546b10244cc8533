from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from helpers import small_pvp
from torch.utils._python_dispatch import TorchDispatchMode

from ringvox.datasets import OpenOccupancyReader
from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY_GRID as GRID
from ringvox.datasets.nuscenes.drive import CAMERAS
from ringvox.errors import ConfigError, DataError
from ringvox.geometry import project, unproject
from ringvox.models.pvp.camera_branch import (
    BINS,
    CameraOptions,
    bin_centres,
    depth_loss,
    depth_target,
    lift,
)
from ringvox.models.pvp.grids import PolarGrid
from ringvox.models.pvp.image_encoder import ImageEncoder
from ringvox.structures import Batch, Cameras
from ringvox.training.optimiser import Optimiser
from ringvox.transforms.augmentation import Augmentation, warp_images

timm = pytest.importorskip("timm")
TINY = CameraOptions("test_resnet", "random", neck_width=4, depth_width=8)
POLAR = PolarGrid.covering(GRID, (128, 128, 10))


@pytest.fixture(scope="module", params=["generated", "real"])
def reader(request):
    real = request.param == "real"
    root = request.getfixturevalue("real_data" if real else "nuscenes_root")
    size = (448, 800) if real else (96, 160)
    return OpenOccupancyReader(
        root / "nuscenes" if real else root, sweeps=0, cameras=CAMERAS, image_size=size
    )


@pytest.fixture(scope="module")
def frame(nuscenes_root):
    reader = OpenOccupancyReader(nuscenes_root, sweeps=1, cameras=CAMERAS, image_size=(64, 96))
    return reader.frame(reader.frame_ids[0])


@cache
def augmented(reader, seed):
    """Return the reader's last frame, before and after augmentation. Tests share both."""
    frame, rng = reader.frame(reader.frame_ids[-1]), np.random.default_rng(seed)
    augment = Augmentation(shift=0.7)
    return frame, augment.apply(frame, None, reader.sensor, reader.label_space, rng)


def in_view(cameras, pixels):
    """Return a (K, N) mask of the projected points that are inside an image and the depth bins."""
    size = torch.tensor(cameras.images.shape[:1:-1])
    inside = ((pixels[..., :2] > 1) & (pixels[..., :2] < size - 1)).all(-1)
    return inside & (pixels[..., 2] > 2) & (pixels[..., 2] < 58)


def fusion_pvp():
    return small_pvp(GRID, camera=TINY, trained_blocks=0.02, split_threshold=1.0)


def test_projection_agrees_with_the_nuscenes_devkit(reader):
    devkit = pytest.importorskip("nuscenes").NuScenes("v1.0-mini", str(reader.root), verbose=False)
    frame = reader.frame(reader.frame_ids[-1])
    tokens = devkit.get("sample", frame.id)["data"]
    ours = project(frame.cameras, frame.scan.xyz)
    for camera, name in enumerate(CAMERAS):
        pixels, depths, image = devkit.explorer.map_pointcloud_to_image(
            tokens["LIDAR_TOP"], tokens[name]
        )
        height, width = reader.inputs.image_size
        top = max(image.height - height * image.width / width, 0)
        scale = [width / image.width, height / (image.height - top)]
        theirs = np.column_stack([(pixels[:2].T + 0.5 - [0, top]) * scale, depths])[::10]
        gaps = (torch.from_numpy(theirs).float()[:, None] - ours[camera]).norm(dim=2).amin(1)
        assert len(gaps) > 10 and gaps.max() < 0.05


@pytest.mark.parametrize("seed", range(4))
def test_a_point_lifted_at_its_own_depth_lands_in_its_own_cell(reader, seed):
    _, frame = augmented(reader, seed)
    cameras, xyz = frame.cameras, frame.scan.xyz
    pixels = project(cameras, xyz)
    seen = in_view(cameras, pixels)
    fine = PolarGrid.covering(GRID, (1000, 1000, 80))
    own, lifted = xyz.expand_as(pixels)[seen], unproject(cameras, pixels)[seen]
    assert seen.sum(1).min() > 20 and (own - lifted).abs().max() < 1e-3
    same = (fine.position(own).floor() == fine.position(lifted).floor()).all(1)
    assert same.float().mean() > 0.998  # the rest lie on a face of their cell


@pytest.mark.parametrize("seed", range(4))
def test_after_augmentation_a_point_projects_onto_the_same_colour(reader, seed):
    before, after = augmented(reader, seed)
    kept = after.scan.source_index
    colours = []
    seen = True
    for cameras, xyz in ((before.cameras, before.scan.xyz[kept]), (after.cameras, after.scan.xyz)):
        pixels = project(cameras, xyz)
        seen &= in_view(cameras, pixels)
        unit = pixels[:, None, :, :2] / torch.tensor(cameras.images.shape[:1:-1]) * 2 - 1
        sampled = torch.nn.functional.grid_sample(cameras.images.float(), unit, align_corners=False)
        colours.append(sampled[:, :, 0].mT)
    assert not torch.equal(before.cameras.images, after.cameras.images)
    assert (colours[0] - colours[1])[seen].abs().mean() < 2  # of 255; resampling blurs


@pytest.mark.parametrize("seed", range(4))
def test_after_augmentation_a_point_lies_in_a_voxel_of_the_same_label(reader, seed):
    before, after = augmented(reader, seed)
    voxels = GRID.locate(before.scan.xyz[after.scan.source_index]), GRID.locate(after.scan.xyz)
    inside = GRID.contains(voxels[0]) & GRID.contains(voxels[1])
    old, new = (
        frame.occupancy.dense()[places[inside].unbind(1)]
        for frame, places in zip((before, after), voxels, strict=True)
    )
    assert (old > 0).float().mean() > 0.6 and (old == new).float().mean() > 0.999


def test_the_depth_target_is_the_bin_of_the_nearest_return(reader):
    _, frame = augmented(reader, 0)
    target = depth_target(frame.cameras, frame.scan.xyz)
    nearest = np.full(target.shape, np.inf)
    for camera, pixels in enumerate(project(frame.cameras, frame.scan.xyz).numpy()):
        for u, v, depth in pixels[pixels[:, 2] > 0]:
            if 0 <= u < reader.inputs.image_size[1] and 0 <= v < reader.inputs.image_size[0]:
                patch = camera, int(v // 16), int(u // 16)
                nearest[patch] = min(nearest[patch], depth)
    nearest = torch.from_numpy(nearest)
    assert torch.equal(target >= 0, (nearest >= 2) & (nearest < 58))
    assert (bin_centres("cpu")[target] - nearest)[target >= 0].abs().max() <= 0.2501

    logits = torch.zeros(len(target), BINS, *target.shape[1:], requires_grad=True)
    depth_loss(logits, target).backward()
    assert torch.equal(logits.grad.argmin(1)[target >= 0], target[target >= 0])


def test_lifting_the_depth_target_fills_the_cells_that_the_scan_does(reader):
    _, frame = augmented(reader, 1)
    target = depth_target(frame.cameras, frame.scan.xyz)
    depth = (target[:, None] == torch.arange(BINS)[:, None, None]).float()
    mass = lift(depth, torch.ones_like(depth[:, :1]), frame.cameras, POLAR)[..., 0]
    position = POLAR.position(frame.scan.xyz)
    scanned = torch.zeros(POLAR.shape)
    scanned[position[POLAR.contains(position)].long().unbind(1)] = 1
    near = torch.max_pool3d(scanned[None], (3, 5, 3), 1, (1, 2, 1))[0]
    assert (mass * near).sum() > 0.9 * mass.sum() > 0.5 * (target >= 0).sum()


def test_lifting_equals_the_summed_outer_product(frame, device):
    cameras = frame.cameras.map(lambda field: field[:2].to(device))
    depth = torch.rand(2, BINS, 4, 6, device=device, requires_grad=True)
    context = torch.randn(2, 3, 4, 6, device=device, requires_grad=True)
    expected = context.new_zeros(*POLAR.shape, 3)
    for row, column in np.ndindex(4, 6):
        pixel = depth.new_tensor([16 * column + 8, 16 * row + 8]).expand(BINS, 2)
        rays = unproject(cameras, torch.column_stack([pixel, bin_centres(device)]))
        position = POLAR.position(rays.flatten(0, 1))
        outer = depth[:, :, None, row, column] * context[:, None, :, row, column]
        inside = POLAR.contains(position)
        cells = position[inside].floor().long().unbind(1)
        expected = expected.index_put(cells, outer.flatten(0, 1)[inside], accumulate=True)
    actual, upstream = lift(depth, context, cameras, POLAR), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(y, (depth, context), upstream) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_lifting_makes_no_tensor_the_size_of_the_frustum(frame):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            parts = result if isinstance(result, tuple | list) else [result]
            self.size = max([self.size, *(p.numel() for p in parts if torch.is_tensor(p))])
            return result

    depth, context = (torch.rand(6, n, 4, 6, requires_grad=True) for n in (BINS, 80))
    with Largest() as largest:
        lift(depth, context, frame.cameras, POLAR.coarsened((16, 16, 2))).sum().backward()
    assert 0 < largest.size <= 3 * depth.numel()


def test_a_mirroring_warp_flips_the_image_exactly(frame):
    flip = torch.tensor([[-1.0, 0, 96], [0, 1, 0], [0, 0, 1]]).expand(6, 3, 3)
    assert torch.equal(warp_images(frame.cameras, flip).images, frame.cameras.images.flip(3))


def test_dropout_leaves_cameras_out_but_never_all(frame):
    augment, rng = Augmentation(camera_dropout=0.7), np.random.default_rng(0)
    counts = [len(augment.apply(frame, None, None, None, rng).cameras) for _ in range(30)]
    assert min(counts) == 1 and 1.4 < np.mean(counts) < 2.6


@pytest.mark.parametrize("bfloat16", [False, True])
def test_every_weight_learns_from_frames_with_different_cameras(frame, bfloat16, device):
    network = fusion_pvp().to(device)
    for weight in network.camera.image_encoder.backbone.parameters():
        weight.data += 0.01  # a residual branch starts at zero
    fewer = replace(frame, cameras=frame.cameras.map(lambda field: field[2:4]))
    with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
        terms = network.losses(Batch.collate([frame, fewer]).to(device))
    sum(terms.values()).backward()
    assert terms["depth"].item() == pytest.approx(np.log(BINS), rel=0.1)
    assert [name for name, p in network.named_parameters() if not p.grad.any()] == []


def test_images_change_the_output_and_any_camera_may_be_off(frame):
    network = fusion_pvp().eval()
    blank = replace(frame.cameras, images=torch.zeros_like(frame.cameras.images))
    rigs = [frame.cameras, blank, frame.cameras.map(lambda field: field[1:]), None]

    def volume(*frames):
        return network.encode(network.index(Batch.collate(frames)))[0].volume[-1]

    volumes = [volume(replace(frame, cameras=rig)) for rig in rigs]
    assert all(v.isfinite().all() and not torch.equal(v, volumes[0]) for v in volumes[1:])
    together = volume(replace(frame, cameras=rigs[2]), frame)
    torch.testing.assert_close(together, volumes[0])
    with pytest.raises(ConfigError, match=r"--data\.cameras"):
        network.train().losses(Batch.collate([replace(frame, cameras=None)]))


def test_checkpointing_gives_the_same_gradients(frame):
    encoder = ImageEncoder("test_resnet", "random", 4, checkpointing=False)
    gradients = []
    for encoder.checkpointing in (False, True):
        loss = encoder(frame.cameras.images).square().mean()
        gradients.append(torch.autograd.grad(loss, list(encoder.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_the_image_backbone_has_its_own_learning_rate():
    network = fusion_pvp()
    rest, backbone = Optimiser(learning_rate=0.02).build(network).param_groups
    assert (rest["lr"], backbone["lr"]) == (0.02, pytest.approx(0.002))
    assert set(backbone["params"]) == set(network.camera.image_encoder.backbone.parameters())
    assert len(rest["params"] + backbone["params"]) == len(list(network.parameters()))


def test_pretrained_weights_load_once_and_never_replace_a_checkpoint_s(frame, tmp_path):
    published = timm.create_model("test_resnet").state_dict()
    torch.save(published, tmp_path / "weights.pth")
    encoder = ImageEncoder("test_resnet", str(tmp_path / "weights.pth"), 4, False)
    encoder(frame.cameras.images)
    assert not torch.equal(encoder.backbone.conv1[0].weight, published["conv1.0.weight"])
    encoder.load_pretrained()
    assert torch.equal(encoder.backbone.conv1[0].weight, published["conv1.0.weight"])
    encoder.backbone.conv1[0].weight.data += 1
    resumed = ImageEncoder("test_resnet", str(tmp_path / "weights.pth"), 4, False)
    resumed.load_state_dict(encoder.state_dict())
    for each in (encoder, resumed):
        each.load_pretrained()
        assert torch.equal(each.backbone.conv1[0].weight, published["conv1.0.weight"] + 1)


@pytest.mark.parametrize("source", ["pretrained", "absent.safetensors", "other.pth"])
def test_pretrained_weights_that_cannot_be_loaded_are_an_error(source, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    torch.save({"conv1.weight": torch.zeros(3)}, "other.pth")
    with pytest.raises(DataError, match=r"timm/test_resnet\S* and name it with .*camera\.weights"):
        ImageEncoder("test_resnet", source, 4, False).load_pretrained()


@pytest.mark.parametrize("name", ["resnet51", "local-dir:weights", "resnet18.no_such_tag"])
def test_an_unknown_backbone_is_refused(name):
    with pytest.raises(ConfigError, match="no backbone named"):
        ImageEncoder(name, "random", 4, False)


def test_moving_the_cameras_moves_their_rays(frame):
    matrix, samples = torch.randn(3, 3), torch.rand(5, 3) * 20

    def motion(xyz):
        return xyz @ matrix + 2

    moved = Cameras.moved(frame.cameras, motion)
    expected = motion(unproject(frame.cameras, samples))
    torch.testing.assert_close(unproject(moved, samples), expected, atol=1e-4, rtol=1e-4)


def test_a_backbone_with_a_fixed_image_size_is_refused():
    with pytest.raises(ConfigError, match="one size only"):
        ImageEncoder("test_vit", "random", 4, False)


@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 1), (True, 12), ("cpu", 12)])
def test_checkpointing_runs_each_image_twice(frame, checkpointing, passes):
    encoder = ImageEncoder("test_resnet", "random", 4, checkpointing)
    calls = []
    encoder.backbone.register_forward_hook(lambda *_: calls.append(1))
    encoder(frame.cameras.images).sum().backward()
    assert len(calls) == passes
