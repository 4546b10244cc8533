"""Compiles every Triton kernel for a GPU that is not here: compile_kernels.py ARCHITECTURE"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ringvox.sparse import Epilogue, VoxelSet
from ringvox.sparse.fused import blend, convolution, maps, neighbours, norm


def compile_only(kernel, grid, *args, **fixed):
    compiled = kernel.warmup(*args, grid=grid, **fixed)
    assert compiled.asm["cubin"] and compiled.metadata.shared < 100_000  # all that a GeForce has
    if fixed.get("INS", 1) > 1 and args[0].itemsize == 2:
        assert "mma" in compiled.asm["ptx"] and "cp.async" in compiled.asm["ptx"]
    print(kernel.__name__)


target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target, get_current_device=int, get_current_stream=int
    )
)
for module in (blend, convolution, maps, neighbours, norm):
    module.launch = compile_only

voxels = VoxelSet.full(1, (4, 4, 4), (0, 4, 0), torch.device("cpu"))
kernel_map, rows = voxels.kernel_map((3, 3, 3)), torch.ones(64, 256, dtype=torch.bfloat16)
steps = Epilogue(*torch.ones(4, 256), 1e-5, rows, True)
maps.find_around(voxels.keys, voxels.periods, voxels.frame, voxels.coords, (3, 3, 3), 18)
for weight in (rows.new_ones(27, 256, 256), rows.new_ones(27, 256)):
    convolution.convolve(rows, weight, kernel_map, steps)
    convolution.correlate(rows, rows, kernel_map, weight.float())
sums = norm.moments(rows, steps.mean)
norm.normalise_by(rows, sums, steps, 0.1, torch.tensor(0))
norm.input_gradients(rows, rows, sums, steps, 1, norm.gradient_sums(rows, rows, sums, steps, 1))
blend.Blend.apply(
    rows.requires_grad_(), kernel_map.sources[:8], torch.ones(64, 3), True
).sum().backward()
neighbours.nearest(
    torch.ones(64, 4).double(), voxels.frame, voxels.frame, 10, torch.ones(1).double()
)
