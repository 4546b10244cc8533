"""Compares every kind of sparse convolution with dense conv3d, forward and backward."""

import pytest
import torch
from torch.nn import functional as F

from ringvox.nn.sparse_layers import DepthwiseConv, SparseConv, TransposedConv
from ringvox.sparse import SparseTensor, VoxelSet

SIZE = (6, 8, 4)
wrapping = pytest.mark.parametrize("wrap", [False, True], ids=["flat", "wrapped"])


def random_voxels(wrap, device, size=SIZE, density=0.4):
    occupied = (torch.rand(2, *size) < density).nonzero().to(device)
    return VoxelSet.of(occupied[:, 0], occupied[:, 1:], (0, size[1] if wrap else 0, 0))[0]


def random_features(voxels, channels=3):
    features = torch.randn(len(voxels), channels, dtype=torch.float64, device=voxels.keys.device)
    return SparseTensor(features.requires_grad_(), voxels)


def densify(x, size):
    """Scatter a sparse tensor of two frames into a (2, C, *size) volume."""
    volume = x.features.new_zeros(2, *size, x.features.shape[1])
    volume[x.voxels.frame, *x.voxels.coords.T] = x.features
    return volume.movedim(-1, 1)


def features_at(volume, voxels):
    return volume.movedim(1, -1)[voxels.frame, *voxels.coords.T]


def dense_convolution(volume, weight, kernel, stride, wrap, groups=1):
    """Apply conv3d with zero padding, or with circular padding of axis 1 if `wrap`."""
    for axis, size in enumerate(kernel):
        before, after = (size - 1) // 2, size // 2
        length = volume.shape[2 + axis]
        places = torch.arange(-before, length + after, device=volume.device)
        volume = volume.index_select(2 + axis, places % length)
        if not (wrap and axis == 1):
            inside = (places >= 0) & (places < length)
            volume = volume * inside.view(-1, *[1] * (2 - axis))
    return F.conv3d(volume, weight, stride=stride, groups=groups)


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(out, inputs, upstream) for out in (actual, expected)]
    torch.testing.assert_close(*gradients)


@wrapping
@pytest.mark.parametrize(
    ("kernel", "stride"),
    [
        *((k, (1, 1, 1)) for k in [(3, 3, 3), (1, 3, 3), (3, 1, 3), (3, 3, 1), (1, 1, 1)]),
        *((k, (1, 1, 1)) for k in [(1, 5, 3), (2, 2, 2), (3, 4, 1)]),
        ((2, 2, 2), (2, 2, 2)),
        ((3, 3, 3), (2, 2, 2)),
        ((3, 3, 3), (2, 4, 1)),
    ],
)
def test_submanifold_and_strided_convolutions_equal_conv3d(kernel, stride, wrap, device):
    x = random_features(random_voxels(wrap, device))
    layer = SparseConv(3, 5, kernel, stride).to(device, torch.float64)
    out = layer(x)
    weight = layer.weight.permute(2, 1, 0).unflatten(2, kernel)
    dense = dense_convolution(densify(x, SIZE), weight, kernel, stride, wrap)
    assert_same_with_gradients(
        out.features, features_at(dense, out.voxels), [x.features, layer.weight]
    )
    occupied = F.max_pool3d(densify(x, SIZE).abs().sum(1, keepdim=True), stride) > 0
    assert torch.equal(occupied[:, 0].nonzero()[:, 1:], out.voxels.coords)


@wrapping
@pytest.mark.parametrize("kernel", [(3, 3, 3), (1, 3, 2)])
def test_a_depthwise_convolution_equals_grouped_conv3d(kernel, wrap, device):
    x = random_features(random_voxels(wrap, device))
    layer = DepthwiseConv(3, kernel).to(device, torch.float64)
    weight = layer.weight.T.unflatten(1, kernel)[:, None]
    dense = dense_convolution(densify(x, SIZE), weight, kernel, 1, wrap, groups=3)
    assert_same_with_gradients(
        layer(x).features, features_at(dense, x.voxels), [x.features, layer.weight]
    )


@wrapping
@pytest.mark.parametrize("size", [2, 3])
def test_a_transposed_convolution_equals_conv_transpose3d(size, wrap, device):
    finer = random_voxels(wrap, device)
    x = random_features(finer.coarser((2, 2, 2))[0])
    layer = TransposedConv(3, 5, size).to(device, torch.float64)
    weight = layer.weight.permute(1, 2, 0).unflatten(2, (size,) * 3)
    dense = F.conv_transpose3d(densify(x, [n // 2 for n in SIZE]), weight, stride=2)
    if size == 3:  # index 0 is coordinate -1, which on a wrapped axis is the last
        dense = dense[:, :, 1:, :, 1:]
        spill = F.pad(dense[:, :, :, :1], (0, 0, SIZE[1] - 1, 0))
        dense = dense[:, :, :, 1:] + spill if wrap else dense[:, :, :, 1:]
    actual = layer(x, finer).features
    assert_same_with_gradients(actual, features_at(dense, finer), [x.features, layer.weight])


@pytest.mark.parametrize("period", [1, 2])
def test_a_kernel_longer_than_the_period_wraps_as_circular_padding_does(period):
    size = (4, period, 3)
    x = random_features(random_voxels(True, "cpu", size, density=0.7))
    layer = SparseConv(3, 2).double()
    weight = layer.weight.permute(2, 1, 0).unflatten(2, (3, 3, 3))
    dense = dense_convolution(densify(x, size), weight, (3, 3, 3), 1, wrap=True)
    assert_same_with_gradients(
        layer(x).features, features_at(dense, x.voxels), [x.features, layer.weight]
    )


def test_shifting_the_voxels_to_negative_coordinates_changes_no_output():
    x = random_features(random_voxels(False, "cpu"))
    shifted, _ = VoxelSet.of(x.voxels.frame, x.voxels.coords - 4)
    layer = SparseConv(3, 2, stride=2).double()
    torch.testing.assert_close(layer(SparseTensor(x.features, shifted)).features, layer(x).features)


def test_no_voxels_give_no_rows_and_a_zero_gradient():
    layer = SparseConv(3, 2).double()
    out = layer(random_features(random_voxels(False, "cpu", density=0))).features
    out.sum().backward()
    assert out.shape == (0, 2)
    assert not layer.weight.grad.any()


def test_autocast_computes_in_bfloat16(device):
    x = random_features(random_voxels(True, device))
    x = x.with_features(x.features.float())
    layer = SparseConv(3, 5).to(device)
    with torch.autocast(device, torch.bfloat16):
        half = layer(x).features
    half.sum().backward()
    assert (half.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(half.float(), layer(x).features, atol=0.02, rtol=0.02)


def test_a_map_is_built_once_for_each_level_and_shape(monkeypatch):
    built = []
    build = VoxelSet._build_map
    monkeypatch.setattr(VoxelSet, "_build_map", lambda *args: built.append(args) or build(*args))
    x = random_features(random_voxels(False, "cpu"))
    for _ in range(2):
        same = DepthwiseConv(3).double()(SparseConv(3, 3).double()(x))
        coarse = SparseConv(3, 3).double()(SparseConv(3, 3, 2, 2).double()(same))
        TransposedConv(3, 3).double()(coarse, x.voxels)
    assert len(built) == 3


def test_backward_keeps_only_the_input_and_the_weight():
    x = random_features(random_voxels(False, "cpu"))
    layer = SparseConv(3, 5).double()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        layer(x)
    assert saved == [x.features.numel(), layer.weight.numel()]
