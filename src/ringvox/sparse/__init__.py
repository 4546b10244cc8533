"""Sparse convolution, batch norm and trilinear sampling on the occupied voxels of a batch."""

from ringvox.sparse.backends import Epilogue
from ringvox.sparse.choice import Backend, use_backend
from ringvox.sparse.convolution import SparseTensor, convolve
from ringvox.sparse.index import IndexedBatch
from ringvox.sparse.kernel_map import KernelMap, Shape
from ringvox.sparse.sampling import sample
from ringvox.sparse.voxels import Downsampling, VoxelSet

__all__ = [
    "Backend",
    "Downsampling",
    "Epilogue",
    "IndexedBatch",
    "KernelMap",
    "Shape",
    "SparseTensor",
    "VoxelSet",
    "convolve",
    "sample",
    "use_backend",
]
