"""Compares each back end with `torch`, which test_convolution.py checks against dense conv3d."""

import copy
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg
from hypothesis import given, settings
from hypothesis import strategies as st

from ringvox import devices
from ringvox.errors import ConfigError
from ringvox.nn.sparse_layers import conv_norm
from ringvox.sparse import (
    Epilogue,
    KernelMap,
    SparseTensor,
    VoxelSet,
    convolve,
    sample,
    use_backend,
)
from ringvox.sparse.kernel_map import origin_key
from ringvox.sparse.norm import normalise
from ringvox.structures import Batch

GPU = "cuda" if torch.cuda.is_available() else "cpu"
MAPS = {
    "centred": lambda voxels: voxels.kernel_map((3, 3, 3)),
    "plane": lambda voxels: voxels.kernel_map((1, 3, 3)),
    "even": lambda voxels: voxels.kernel_map((2, 1, 2)),
    "strided": lambda voxels: voxels.kernel_map((2, 2, 2), (2, 2, 2)),
    "transposed": lambda voxels: voxels.kernel_map((3, 1, 3), (2, 2, 1)).transposed,
    # As many outputs as inputs, and an odd kernel whose middle is not the identity.
    "shuffled": lambda voxels: KernelMap(
        voxels.kernel_map((1, 3, 1)).sources.flip(1), len(voxels), centred=False
    ),
}


@pytest.fixture(params=["numba", "triton", "torchsparse"])
def backend(request, monkeypatch):
    """A back end's name, and the device to run it on."""
    if not find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    if GPU == "cpu":  # torchsparse asks for this when it is imported
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    return request.param, "cpu" if request.param == "numba" else GPU


def random_voxels(size, device, density=0.3):
    occupied = (torch.rand(2, *size) < density).nonzero().to(device)
    return VoxelSet.of(occupied[:, 0], occupied[:, 1:], (0, size[1], 0))[0]


def assert_agrees(name, kernel_map, channels, dtype=torch.float32):
    """Compare a back end's output, gradients and fused epilogue with torch's in float64.

    `channels` is (in, out), or (channels,) for a depth-wise convolution.
    """

    def draw(*shape):
        return torch.randn(shape, device=kernel_map.sources.device).to(dtype)

    inputs = draw(kernel_map.num_inputs, channels[0]), draw(len(kernel_map.sources), *channels)
    if len(channels) == 2 and channels[0] % 2:  # store taps innermost, as nn.Conv3d does
        inputs = inputs[0], inputs[1].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    upstream = draw(kernel_map.num_outputs, channels[-1])
    results = []
    statistics = [*draw(3, channels[-1]), draw(channels[-1]).abs()]
    for each, precision in ((name, dtype), ("torch", torch.float64)):
        use_backend(each)
        leaves = [tensor.to(precision).clone().requires_grad_() for tensor in inputs]
        out = convolve(*leaves, kernel_map)
        results.append([out, *torch.autograd.grad(out, leaves, upstream.to(precision))])
        with torch.no_grad():
            norm = [each.to(torch.promote_types(precision, torch.float32)) for each in statistics]
            epilogue = Epilogue(*norm, 0.5, upstream.to(precision), relu=True)
            results[-1].append(convolve(*leaves, kernel_map, epilogue))
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == dtype
        assert (actual - expected).abs().max() <= 16 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("kind", MAPS)
def test_convolution_agrees_with_torch_on_every_kind_of_map(backend, kind):
    name, device = backend
    assert_agrees(name, MAPS[kind](random_voxels((6, 8, 4), device)), (5, 19))
    assert_agrees(name, MAPS[kind](random_voxels((6, 8, 4), device)), (13,))


def test_convolution_agrees_with_torch_when_the_pairs_are_split_among_programs(backend):
    name, device = backend
    assert_agrees(name, random_voxels((14, 12, 8), device).kernel_map((3, 3, 1)), (16, 24))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_wide_layers_agree_with_torch_in_each_precision(backend, dtype):
    name, device = backend
    if (name, device, dtype) == ("triton", "cpu", torch.bfloat16):
        pytest.skip("Triton's interpreter has no working bfloat16")
    assert_agrees(name, random_voxels((6, 8, 4), device).kernel_map((1, 3, 1)), (96, 48), dtype)


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(list(MAPS)), st.integers(1, 3))
def test_numba_agrees_with_torch_for_any_width_and_number_of_threads(ins, outs, kind, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        assert_agrees("numba", MAPS[kind](random_voxels((30, 16, 10), "cpu")), (ins, outs))


@pytest.mark.parametrize("build", [small_rapid_seg, small_pvp])
def test_a_whole_network_has_the_same_loss_and_gradients_as_on_torch(backend, build):
    name, device = backend
    if (name, device) == ("triton", "cpu"):
        pytest.skip("too slow in Triton's interpreter")
    network = build().to(device)
    batch = Batch.collate([occupancy_frame(2000)]).to(device)
    losses, gradients = [], []
    for each in (name, "torch"):
        use_backend(each)
        torch.manual_seed(0)
        network.zero_grad()
        loss = sum(network.losses(batch).values())
        loss.backward()
        losses.append(loss)
        trained = [weight for weight in network.parameters() if weight.grad is not None]
        gradients.append(torch.cat([weight.grad.flatten() for weight in trained]))
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-4)
    actual, expected = gradients
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("name", ["numba", "torch", "triton"])
@given(
    st.tuples(*[st.integers(1, 4)] * 3),
    st.tuples(*[st.sampled_from([0, 1, 2, 6])] * 3),
)
@settings(max_examples=10)
def test_kernel_maps_equal_lookups_in_a_dictionary(name, kernel, periods):
    device = GPU if name == "triton" else "cpu"
    coords = torch.randint(-6, 6, (150, 3), device=device)
    voxels, _ = VoxelSet.of(torch.randint(2, (150,), device=device), coords, periods)
    places = torch.column_stack([voxels.frame, voxels.coords]).tolist()
    row_of = {tuple(place): row for row, place in enumerate(places)}

    def find(frame, *xyz):
        return row_of.get(
            (frame, *(v % p if p else v for v, p in zip(xyz, periods, strict=True))), -1
        )

    steps = (torch.ones(kernel).nonzero() - (torch.tensor(kernel) - 1) // 2).tolist()
    expected = torch.tensor(
        [[find(f, x + a, y + b, z + c) for f, x, y, z in places] for a, b, c in steps]
    ).to(device)
    use_backend(name)
    order = torch.randperm(len(voxels))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "HOST_DEVICES", {"cpu"} if name == "numba" else set())
        assert torch.equal(voxels.kernel_map(kernel).sources, expected)
        assert torch.equal(
            voxels.around(voxels.frame[order], voxels.coords[order], kernel), expected[:, order]
        )


def test_pairs_are_listed_by_tap_and_then_by_output_row():
    sources = torch.tensor([[2, -1, 0], [-1, -1, -1], [-1, 3, 1]], dtype=torch.int32)
    inputs, outputs, counts = KernelMap(sources, 4, centred=False).pairs
    assert (inputs.tolist(), outputs.tolist(), counts) == ([2, 0, 3, 1], [0, 2, 1, 2], [2, 0, 2])


def test_triton_tiles_skip_many_taps_because_their_rows_are_sorted():
    maps = pytest.importorskip("ringvox.sparse.backends.triton_backend.maps")
    kernel_map = random_voxels((60, 60, 20), GPU, density=0.04).kernel_map((3, 3, 3))
    unsorted = (kernel_map.sources[:, :4096] >= 0).view(27, -1, maps.TILE).any(2).sum(0)
    assert maps.tiles(kernel_map)[:, 28 * maps.TILE].float().mean() < 0.6 * unsorted.float().mean()


@pytest.mark.parametrize("normalised", [False, True])
def test_sampling_equals_brute_force_trilinear_interpolation(backend, normalised):
    name, device = backend
    voxels = random_voxels((6, 8, 5), device, density=0.5)
    features = torch.randn(len(voxels), 37, device=device, requires_grad=True)
    chosen = torch.randint(len(voxels), (300,), device=device).sort().values
    frame = voxels.frame[chosen]
    position = voxels.coords[chosen] + torch.rand(300, 3).to(device) - 0.5
    use_backend(name)
    actual = sample(SparseTensor(features, voxels), frame, position, normalised)
    gaps = (position[:, None] - voxels.coords).abs()
    gaps[..., 1] = gaps[..., 1].minimum(8 - gaps[..., 1])
    weights = (1 - gaps).clamp(min=0).prod(2) * (frame[:, None] == voxels.frame)
    expected = (weights / weights.sum(1, keepdim=True) if normalised else weights) @ features
    upstream = torch.randn_like(expected)
    both = [(y, torch.autograd.grad(y, features, upstream)) for y in (actual, expected)]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("channels", "residual", "relu"), [(5, False, False), (24, False, True), (160, True, True)]
)
def test_the_triton_norm_equals_batch_norm(channels, residual, relu):
    pytest.importorskip("triton")
    use_backend("triton")
    inputs = (3 * torch.randn(2, 300, channels, device=GPU) + 2).requires_grad_()
    norm = torch.nn.BatchNorm1d(channels, device=GPU)
    for weight in norm.parameters():
        weight.data.normal_()
    reference = copy.deepcopy(norm)
    upstream = torch.randn_like(inputs[0])
    expected = reference(inputs[0])
    if residual:
        expected = expected + inputs[1]
    outputs = (
        normalise(norm, inputs[0], inputs[1] if residual else None, relu),
        expected.relu() if relu else expected,
    )
    both = [
        (y, torch.autograd.grad(y, [inputs, *own.parameters()], upstream), own.state_dict())
        for y, own in zip(outputs, (norm, reference), strict=True)
    ]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", [0, 70])
def test_a_triton_convolution_and_norm_in_one_node_equal_the_two_apart(padding):
    pytest.importorskip("triton")
    voxels = random_voxels((6, 8, 4), GPU)
    real = len(voxels)
    keys = torch.cat([voxels.keys, voxels.keys.new_full((padding,), origin_key(2))])
    count = keys.new_full((), real, dtype=torch.int32) if padding else None
    inputs = torch.randn(3, len(keys), 8, device=GPU)
    layer = conv_norm(8, 8, (1, 3, 1)).to(GPU)
    results = []
    for name, each in (("triton", VoxelSet(keys, voxels.periods, count)), ("torch", voxels)):
        use_backend(name)
        own = copy.deepcopy(layer)
        features, residual, upstream = (rows[: len(each)].requires_grad_() for rows in inputs)
        output = own(SparseTensor(features, each), residual).features
        grads = torch.autograd.grad(output, [features, residual, *own.parameters()], upstream)
        assert not any(rows[real:].any() for rows in (output, *grads[:2]))
        results.append(
            [output[:real], grads[0][:real], grads[1][:real], grads[2:], own.state_dict()]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_triton_norm_keeps_the_variance_of_a_channel_with_a_large_mean():
    pytest.importorskip("triton")
    use_backend("triton")
    norm = torch.nn.BatchNorm1d(4, device=GPU)
    rows = 1000 + torch.randn(2000, 4, device=GPU) / 10
    norm.running_mean += 999
    assert normalise(norm, rows).std(0).tolist() == pytest.approx([1] * 4, abs=0.01)


@pytest.mark.skipif(GPU == "cuda", reason="the other tests compile them")
def test_the_triton_kernels_compile_to_pipelined_tensor_core_code_for_an_a100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "80"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {"_convolve", "_gradient_parts", "_normalise", "_search"} < set(result.stdout.split())


def test_a_missing_or_unknown_back_end_is_refused_with_a_remedy(monkeypatch, ringvox):
    for name in [name for name in sys.modules if "torchsparse" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torchsparse", None)
    with pytest.raises(SystemExit, match="mit-han-lab/torchsparse#installation"):
        ringvox("fit", "-c", "seg/sample", "--sparse_backend=torchsparse")
    with pytest.raises(ConfigError, match="no back end spconv"):
        use_backend("spconv")


@pytest.mark.parametrize(("more_rows", "taps", "channels"), [(-1, 27, 4), (0, 8, 4), (0, 27, 9)])
def test_shapes_that_do_not_fit_never_reach_a_kernel(more_rows, taps, channels):
    kernel_map = random_voxels((6, 8, 4), "cpu").kernel_map((3, 3, 3))
    features = torch.zeros(kernel_map.num_inputs + more_rows, 4)
    with pytest.raises(ValueError, match="do not fit"):
        convolve(features, torch.zeros(taps, channels, 5), kernel_map)
