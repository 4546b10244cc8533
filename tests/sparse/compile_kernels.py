"""Compiles every Triton kernel without a GPU. Usage: compile_kernels.py ARCHITECTURE, such as 80"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ringvox.sparse import Epilogue, VoxelSet
from ringvox.sparse.backends.triton_backend import convolution, maps, neighbours, norm, sampling


def compile_only(kernel, grid, *args, **options):
    """Stand in for `launch`. Half-precision products must use tensor cores and load ahead."""
    compiled = kernel.warmup(*args, grid=grid, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared < 100_000  # a GeForce's limit
    if options.get("INS", 1) > 1 and args[0].itemsize == 2:
        assert "mma" in compiled.asm["ptx"] and "cp.async" in compiled.asm["ptx"]
    print(kernel.__name__)


target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target, get_current_device=int, get_current_stream=int
    )
)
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
sums = norm.moments(rows, epilogue.mean)
norm.normalise_by(rows, sums, epilogue, 0.1, torch.tensor(0))
norm.input_gradients(
    rows, rows, sums, epilogue, 1, norm.gradient_sums(rows, rows, sums, epilogue, 1)
)
sampling.Interpolate.apply(
    rows.requires_grad_(), kernel_map.sources[:8], torch.ones(64, 3), True
).sum().backward()
neighbours.nearest(
    torch.ones(64, 4).double(), voxels.frame, voxels.frame, 10, torch.ones(1).double()
)
