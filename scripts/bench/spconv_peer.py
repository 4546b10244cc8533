"""Runs ringvox's U-Net, with its weights, on the maps and kernels of spconv or spconv-triton."""

import copy
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from measure import using_backend
from ringvox.nn.sparse_layers import SparseConv, TransposedConv
from ringvox.sparse import Shape, SparseTensor, VoxelSet
from ringvox.sparse.kernel_map import pack
from ringvox.sparse.norm import normalise


def installed(on_gpu: bool) -> dict[str, ModuleType]:
    """Import those of the two libraries that are installed and run on this device."""
    wanted = ["spconv", "spconv_triton"] if on_gpu else ["spconv"]
    names = [name for name in wanted if find_spec(name)]
    if names and not on_gpu:  # spconv's backward asks for a CUDA stream
        import_module("spconv.pytorch.ops").get_current_stream = lambda: 0
    return {name: import_module(f"{name}.pytorch") for name in names}


def converted(unet: nn.Module, library: ModuleType) -> nn.Module:
    """Copy a U-Net, replacing each sparse convolution by the library's with the same weights."""
    network = copy.deepcopy(unet)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, SparseConv | TransposedConv):
                setattr(parent, name, _Layer(child, library))
    return network


def run(network: Callable, library: ModuleType, features: Tensor, voxels: VoxelSet) -> Tensor:
    """Run a `converted` network. It uses torch's own batch norms, as the library's users do."""
    with using_backend("torch"):
        return network(SparseTensor(features, _Level(_tensor(library, features, voxels))))


def submanifold(library: ModuleType, voxels: VoxelSet, like: Tensor) -> Callable:
    """Return the library's 3x3x3 convolution for weights shaped `like`, with its map built."""
    conv = library.SubMConv3d(*like.shape[1:], 3, bias=False, indice_key="same").to(like)
    mapped = conv(_tensor(library, like.new_zeros(len(voxels), like.shape[1]), voxels))

    def convolve(features: Tensor, weight: Tensor, _: object) -> Tensor:
        theirs = {"weight": weight.permute(2, 0, 1).unflatten(1, (3, 3, 3)).contiguous()}
        return torch.func.functional_call(
            conv, theirs, (mapped.replace_feature(features),)
        ).features

    return convolve


def _tensor(library: ModuleType, features: Tensor, voxels: VoxelSet) -> Any:
    indices = torch.column_stack([voxels.frame, voxels.coords]).int()
    shape = (voxels.coords.amax(0) // 16 * 16 + 16).tolist()
    return library.SparseConvTensor(features, indices, shape, int(voxels.frame[-1]) + 1)


class _Level:
    """A stand-in for a `VoxelSet`, which holds the library's sparse tensor at one resolution."""

    count = None  # it has no padding

    def __init__(self, tensor: Any, depth: int = 0) -> None:
        self.tensor = tensor
        self.depth = depth
        self.next_level: _Level | None = None

    def coarser(self, stride: Shape) -> tuple["_Level", Tensor]:
        fine, coarse = self.tensor.indices.long(), self.next_level.tensor.indices.long()
        known, rows = pack(coarse[:, 0], coarse[:, 1:], (0, 0, 0)).sort()
        wanted = pack(fine[:, 0], fine[:, 1:] // 2, (0, 0, 0))
        return self.next_level, rows[torch.searchsorted(known, wanted)]


class _Layer(nn.Module):
    """The library's convolution, behind the interface of a `SparseConv` or `TransposedConv`."""

    def __init__(self, ours: SparseConv | TransposedConv, library: ModuleType) -> None:
        super().__init__()
        sizes = *ours.weight.shape[1:], ours.kernel
        self.strided = ours.stride != (1, 1, 1)
        if isinstance(ours, TransposedConv):
            self.conv = library.SparseInverseConv3d(*sizes, indice_key="", bias=False)
        elif self.strided:
            self.conv = library.SparseConv3d(*sizes, ours.stride, bias=False)
        else:
            self.conv = library.SubMConv3d(*sizes, bias=False)
        weight = ours.weight.detach().permute(2, 0, 1).unflatten(1, ours.kernel)
        self.conv.weight = nn.Parameter(weight.contiguous())

    def forward(self, x: SparseTensor, *others: Any) -> SparseTensor:
        *finers, (norm, residual, relu) = others
        finer = finers[0] if finers else None
        level = finer or x.voxels
        self.conv.indice_key = f"{'down' if self.strided else 'same'}{level.depth}"
        result = self.conv(x.voxels.tensor.replace_feature(x.features))
        if self.strided and finer is None:
            level.next_level = _Level(result, level.depth + 1)
            level = level.next_level
        level.tensor = result  # it carries the maps built so far
        return SparseTensor(normalise(norm, result.features, residual, relu), level)
