"""Compiles every Triton kernel without a GPU. Usage: compile_kernels.py ARCHITECTURE, such as 80"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ringvox.sparse import Epilogue, VoxelSet
from ringvox.sparse.backends.triton_backend import (
    convolution,
    launch,
    maps,
    neighbours,
    norm,
    sampling,
)


def compile_only(kernel, grid, *args, **options):
    """Launch on a driver that only records, and compare our remembered launch with Triton's own.

    Half-precision products must also use tensor cores and load ahead.
    """
    for _ in range(2):
        launch(kernel, grid, *args, **options)
    compiled = kernel.run(*args, grid=grid, warmup=False, **options)
    ours, tritons = launches[-2:]
    assert ours[:6] == tritons[:6]  # the grid, the stream and the compiled form
    assert all(a is b or a == b for a, b in zip(ours[9:], tritons[9:], strict=True))
    assert compiled.asm["cubin"] and compiled.metadata.shared < 100_000  # a GeForce's limit
    if options.get("INS", 1) > 1 and args[0].itemsize == 2:
        assert "mma" in compiled.asm["ptx"] and "cp.async" in compiled.asm["ptx"]
    print(kernel.__name__)


target = GPUTarget("cuda", int(sys.argv[1]), 32)
launches = []
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: -1,  # that of a CPU tensor
        get_current_stream=lambda _: 7,
        launcher_cls=lambda *_: lambda *args: launches.append(args),
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 10**6},
            load_binary=lambda _, binary, *__: (None, hash(binary), 0, 0, 1024),
        ),
    )
)
torch.cuda.device = nullcontext
for module in (convolution, maps, neighbours, norm, sampling):
    module.launch = compile_only

voxels = VoxelSet.full(1, (4, 4, 4), (0, 4, 0), torch.device("cpu"))
kernel_map = voxels.kernel_map((3, 3, 3))
rows = torch.ones(64, 256, dtype=torch.bfloat16)
epilogue = Epilogue(*torch.ones(4, 256), 1e-5, rows, True)
maps.find_around(voxels.keys, voxels.periods, voxels.frame, voxels.coords, (3, 3, 3))
for weight in (rows.new_ones(27, 256, 256), rows.new_ones(27, 256)):
    convolution.convolve(rows, weight, kernel_map, epilogue)
    convolution.weight_gradient(rows, rows, kernel_map, weight.float())
for count in (None, torch.tensor(60, dtype=torch.int32)):
    sums = norm.moments(rows, epilogue.mean, count)
    norm.normalise_by(rows, sums, epilogue, 0.1, torch.tensor(0), count)
    backward = rows, rows, sums, epilogue, 1, count
    norm.input_gradients(*backward, norm.gradient_sums(*backward))
for other in (
    rows.half(),
    rows.flatten()[1:-255].view(63, 256),
    rows[:48],
):  # dtype, alignment, size
    norm.moments(other, epilogue.mean, None)
sampling.Interpolate.apply(
    rows.requires_grad_(), kernel_map.sources[:8], torch.ones(64, 3), True
).sum().backward()
neighbours.nearest(
    torch.ones(64, 4).double(), voxels.frame, voxels.frame, 10, torch.ones(1).double()
)
