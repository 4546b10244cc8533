"""Sparse tensors, and their convolution on the back end that is in use."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringvox.devices import uncompiled
from ringvox.sparse.backends import NO_EPILOGUE, Convolve, Epilogue, torch_backend
from ringvox.sparse.choice import backend_for, load_convolution
from ringvox.sparse.kernel_map import KernelMap, Shape
from ringvox.sparse.norm import BatchNormStep
from ringvox.sparse.voxels import VoxelSet

Finish = Epilogue | BatchNormStep
"""The steps that follow a convolution. Only a `BatchNormStep` can use the batch's statistics."""


@dataclass(frozen=True)
class SparseTensor:
    """A row of features for each voxel of a `VoxelSet`, in that set's order."""

    features: Tensor  # (V, C)
    voxels: VoxelSet

    def with_features(self, features: Tensor) -> "SparseTensor":
        return SparseTensor(features, self.voxels)

    def convolved(
        self, weight: Tensor, kernel: Shape, stride: Shape, epilogue: Finish = NO_EPILOGUE
    ) -> "SparseTensor":
        """Convolve onto the same voxels at stride 1, and else onto `voxels.coarser(stride)`."""
        kernel_map = self.voxels.kernel_map(kernel, stride)
        return self.convolved_onto(self.voxels.strided(stride), kernel_map, weight, epilogue)

    def convolved_onto(
        self, voxels: VoxelSet, kernel_map: KernelMap, weight: Tensor, epilogue: Finish
    ) -> "SparseTensor":
        """Convolve along a kernel map whose outputs are `voxels`."""
        features = convolve(self.features, weight, kernel_map, epilogue, voxels.count)
        return SparseTensor(features, voxels)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        assert other.voxels is self.voxels
        return self.with_features(self.features + other.features)


@uncompiled
def convolve(
    features: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    epilogue: Finish = NO_EPILOGUE,
    count: Tensor | None = None,
) -> Tensor:
    """Convolve (V_in, C_in) features along a kernel map, and return (V_out, C_out).

    `weight` is (taps, C_in, C_out), or (taps, C) for a depth-wise convolution. Under autocast, the
    product is computed in the autocast dtype. `count` is the output voxels' `VoxelSet.count`.
    """
    shape = weight.shape
    taps = kernel_map.sources.shape[0]
    # The kernels check no bounds, and would read past the end.
    if (shape[0], *features.shape) != (taps, kernel_map.num_inputs, shape[1]):
        raise ValueError(
            f"Features {tuple(features.shape)} and a weight {tuple(shape)} do not fit each "
            f"other and a map of {taps} taps on {kernel_map.num_inputs} voxels."
        )
    device = "cuda" if features.is_cuda else features.device.type
    if torch.is_autocast_enabled(device) and features.dtype != torch.get_autocast_dtype(device):
        features = features.to(torch.get_autocast_dtype(device))
    features = features.contiguous()

    if torch.compiler.is_exporting():
        convolution: Convolve = torch_backend.convolve_every_tap
    elif kernel_map.num_inputs and kernel_map.num_outputs:
        convolution = load_convolution(backend_for(features))
    else:  # only the torch back end takes an empty map
        convolution = torch_backend.KERNELS
    if isinstance(epilogue, BatchNormStep):
        return epilogue.after_convolution(convolution, features, weight, kernel_map, count)
    epilogue.require_fit(kernel_map.num_outputs, shape[-1])
    return convolution(features, weight, kernel_map, epilogue)
