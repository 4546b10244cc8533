"""Sparse convolution: voxel sets, the kernel maps between them, and the arithmetic."""

from ringvox.sparse.autograd import Epilogue
from ringvox.sparse.backends import convolve
from ringvox.sparse.choice import Backend, use_backend
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.keys import Shape
from ringvox.sparse.sampling import sample
from ringvox.sparse.voxels import SparseTensor, VoxelSet

__all__ = [
    "Backend",
    "Epilogue",
    "KernelMap",
    "Shape",
    "SparseTensor",
    "VoxelSet",
    "convolve",
    "sample",
    "use_backend",
]
