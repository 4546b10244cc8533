"""Sparse convolution: voxel sets, the kernel maps between them, and the arithmetic."""

from ringvox.sparse.backends import Backend, convolve, use_backend
from ringvox.sparse.blend import blend_rows
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.keys import Shape
from ringvox.sparse.voxels import SparseTensor, VoxelSet

__all__ = [
    "Backend",
    "KernelMap",
    "Shape",
    "SparseTensor",
    "VoxelSet",
    "blend_rows",
    "convolve",
    "use_backend",
]
