"""Each back end against `torch`, which test_convolution.py holds equal to dense convolution."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg
from hypothesis import given
from hypothesis import strategies as st

from ringvox import devices
from ringvox.errors import ConfigError
from ringvox.sparse import KernelMap, VoxelSet, convolve, use_backend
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
    """Its name, and the device to run it on."""
    if not find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    if GPU == "cpu":  # torchsparse asks when it is imported
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    return request.param, "cpu" if request.param == "numba" else GPU


def random_voxels(size, device, density=0.3):
    occupied = (torch.rand(2, *size) < density).nonzero().to(device)
    return VoxelSet.of(occupied[:, 0], occupied[:, 1:], (0, size[1], 0))[0]


def assert_agrees(name, kernel_map, channels, dtype=torch.float32):
    def draw(*shape):
        return torch.randn(shape, device=kernel_map.sources.device).to(dtype)

    inputs = draw(kernel_map.num_inputs, channels[0]), draw(len(kernel_map.sources), *channels)
    upstream, results = draw(kernel_map.num_outputs, channels[1]), []
    for each, precision in ((name, dtype), ("torch", torch.float64)):
        use_backend(each)
        leaves = [tensor.to(precision).clone().requires_grad_() for tensor in inputs]
        out = convolve(*leaves, kernel_map)
        results.append([out, *torch.autograd.grad(out, leaves, upstream.to(precision))])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == dtype
        assert (actual - expected).abs().max() <= 16 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("kind", MAPS)
def test_every_kind_of_map(backend, kind):
    name, device = backend
    assert_agrees(name, MAPS[kind](random_voxels((6, 8, 4), device)), (5, 19))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_wide_layers_in_each_precision(backend, dtype):
    name, device = backend
    if (name, device, dtype) == ("triton", "cpu", torch.bfloat16):
        pytest.skip("Triton's interpreter has no working bfloat16")
    assert_agrees(name, random_voxels((6, 8, 4), device).kernel_map((1, 3, 1)), (96, 48), dtype)


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from(list(MAPS)), st.integers(1, 3))
def test_numba_on_any_width_and_over_blocks_and_threads(ins, outs, kind, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        assert_agrees("numba", MAPS[kind](random_voxels((30, 16, 10), "cpu")), (ins, outs))


@pytest.mark.parametrize("build", [small_rapid_seg, small_pvp])
def test_a_network_gives_the_same_losses_and_gradients(backend, build):
    name, device = backend
    if (name, device) == ("triton", "cpu"):
        pytest.skip("too slow in Triton's interpreter")
    network, batch = build().to(device), Batch.collate([occupancy_frame(2000)]).to(device)
    results = []
    for each in (name, "torch"):
        use_backend(each)
        torch.manual_seed(0)
        network.zero_grad()
        loss = sum(network.losses(batch).values())
        loss.backward()
        results.append(
            (
                loss,
                torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None]),
            )
        )
    torch.testing.assert_close(results[0][0], results[1][0], atol=1e-4, rtol=1e-4)
    assert (results[0][1] - results[1][1]).norm() < 0.01 * results[1][1].norm()


@given(
    st.tuples(*[st.integers(1, 4)] * 3),
    st.tuples(*[st.sampled_from([0, 1, 2, 6])] * 3),
    st.booleans(),
)
def test_maps_equal_a_dictionary_s_on_host_and_device(kernel, periods, on_host):
    coords = torch.randint(-6, 6, (150, 3))
    voxels, _ = VoxelSet.of(torch.randint(2, (150,)), coords, periods)
    places = torch.column_stack([voxels.frame, voxels.coords]).tolist()
    row_of = {tuple(place): row for row, place in enumerate(places)}

    def find(frame, *xyz):
        return row_of.get(
            (frame, *(v % p if p else v for v, p in zip(xyz, periods, strict=True))), -1
        )

    steps = (torch.ones(kernel).nonzero() - (torch.tensor(kernel) - 1) // 2).tolist()
    expected = torch.tensor(
        [[find(f, x + a, y + b, z + c) for f, x, y, z in places] for a, b, c in steps]
    )
    order = torch.randperm(len(voxels))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "HOST_DEVICES", {"cpu"} if on_host else set())
        assert torch.equal(voxels.kernel_map(kernel).sources, expected)
        assert torch.equal(
            voxels.around(voxels.frame[order], voxels.coords[order], kernel), expected[:, order]
        )


def test_sorted_tiles_skip_taps():
    tiles = pytest.importorskip("ringvox.sparse.triton_backend").tiles
    kernel_map = random_voxels((60, 60, 20), "cpu", density=0.04).kernel_map((3, 3, 3))
    unsorted = (kernel_map.sources[:, :4096] >= 0).view(27, -1, 64).any(2).float().mean()
    assert tiles(kernel_map).active.float().mean() < 0.5 * unsorted


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from ringvox.sparse import triton_backend as backend

for kernel in (backend.convolve_tiles, backend.correlate_tiles):
    assert kernel.do_not_specialize == ["rows"]
    for dtype, architecture in (("bf16", 80), ("bf16", 90), ("fp16", 90), ("fp32", 80)):
        fixed = backend.sizes(27, 256, 256, int(dtype[2:]) // 8)
        last = "*fp32" if kernel is backend.correlate_tiles else "*" + dtype
        types = ["*" + dtype, "*" + dtype, last, "*i32", "*i64", "*i8", "i32"]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(fixed), strict=True))
        source = triton.compiler.ASTSource(kernel, signature, fixed)
        compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
        assert compiled.asm["cubin"] and ("mma" in compiled.asm["ptx"]) == (dtype != "fp32")
        assert compiled.metadata.shared < 100_000
"""


def test_the_triton_kernels_compile_to_tensor_core_code_for_sm_80_and_sm_90(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_an_absent_torchsparse_points_to_its_guide(monkeypatch, ringvox):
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
