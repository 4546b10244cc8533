"""Sparse convolution: voxel sets, the kernel maps between them, and the arithmetic."""

from ringvox.sparse.blend import blend_rows
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.torch_backend import convolve
from ringvox.sparse.voxels import Shape, SparseTensor, VoxelSet

__all__ = ["KernelMap", "Shape", "SparseTensor", "VoxelSet", "blend_rows", "convolve"]
