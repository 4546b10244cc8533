"""The same U-Net with the same weights, on spconv's or spconv-triton's maps and convolutions."""

import copy
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ringvox.nn.sparse_layers import SparseConv, TransposedConv
from ringvox.sparse import Shape, SparseTensor, VoxelSet, keys
from ringvox.sparse.choice import using_backend


def installed(on_gpu: bool) -> dict[str, ModuleType]:
    names = [name for name in ("spconv", "spconv_triton")[: 1 + on_gpu] if find_spec(name)]
    if names and not on_gpu:  # its backward asks for a CUDA stream
        import_module("spconv.pytorch.ops").get_current_stream = lambda: 0
    return {name: import_module(f"{name}.pytorch") for name in names}


def twin_of(unet: nn.Module, library: ModuleType) -> nn.Module:
    twin = copy.deepcopy(unet)
    for parent in list(twin.modules()):
        for name, child in parent.named_children():
            if isinstance(child, SparseConv | TransposedConv):
                setattr(parent, name, _Layer(child, library))
    return twin


def run(twin: nn.Module, library: ModuleType, features: Tensor, voxels: VoxelSet) -> Tensor:
    """With torch's own norms, as the library's users have."""
    with using_backend("torch"):
        return twin(SparseTensor(features, _Level(_tensor(library, features, voxels))))


def submanifold(library: ModuleType, voxels: VoxelSet, like: Tensor) -> Callable:
    """A 3x3x3 `convolve` for weights `like` this one, with the library's map at hand."""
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
    """Stands in for a `VoxelSet`."""

    def __init__(self, tensor: Any, depth: int = 0) -> None:
        self.tensor, self.depth = tensor, depth
        self.above: _Level | None = None

    def coarser(self, stride: Shape) -> tuple["_Level", Tensor]:
        fine, coarse = self.tensor.indices.long(), self.above.tensor.indices.long()
        known, rows = keys.pack(coarse[:, 0], coarse[:, 1:], (0, 0, 0)).sort()
        wanted = keys.pack(fine[:, 0], fine[:, 1:] // 2, (0, 0, 0))
        return self.above, rows[torch.searchsorted(known, wanted)]


class _Layer(nn.Module):
    def __init__(self, ours: SparseConv | TransposedConv, library: ModuleType) -> None:
        super().__init__()
        sizes, self.strided = (*ours.weight.shape[1:], ours.kernel), ours.stride != (1, 1, 1)
        if isinstance(ours, TransposedConv):
            self.conv = library.SparseInverseConv3d(*sizes, indice_key="", bias=False)
        elif self.strided:
            self.conv = library.SparseConv3d(*sizes, ours.stride, bias=False)
        else:
            self.conv = library.SubMConv3d(*sizes, bias=False)
        weight = ours.weight.detach().permute(2, 0, 1).unflatten(1, ours.kernel)
        self.conv.weight = nn.Parameter(weight.contiguous())

    def forward(self, x: SparseTensor, finer: _Level | None = None) -> SparseTensor:
        level = finer or x.voxels
        self.conv.indice_key = f"{'down' if self.strided else 'same'}{level.depth}"
        result = self.conv(x.voxels.tensor.replace_feature(x.features))
        if self.strided and finer is None:
            level.above = _Level(result, level.depth + 1)
            level = level.above
        level.tensor = result  # which carries the maps built so far
        return SparseTensor(result.features, level)
