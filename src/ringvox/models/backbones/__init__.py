"""The base class of RAPiD-Seg's backbones, and the linear head that classifies their features."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.nn.sparse_layers import Linear
from ringvox.sparse import Downsampling, SparseTensor, VoxelSet, sample


class Backbone(nn.Module, ABC):
    """The base class of networks that turn sparse voxels into features at one or more strides.

    A subclass's constructor takes the number of input channels first. It sets `widths`, the number
    of output channels at each stride. Stride 1 is the input's voxels, and each doubling of the
    stride is one `VoxelSet.coarser((2, 2, 2))`.
    """

    widths: Mapping[int, int]
    steps: Sequence[Downsampling] = ()  # to the levels that are found ahead, all at one wait
    takes_padding = False  # whether it needs no other level or size, and heeds `VoxelSet.count`

    @abstractmethod
    def forward(self, x: SparseTensor) -> dict[int, Tensor]:
        """Return features by stride. Each is (voxels at that stride, `widths[stride]`)."""


class LinearHead(nn.Module):
    """A linear classifier on a backbone's features at all strides, as a sum of one layer for each.

    With `interpolate`, a voxel reads the coarser strides trilinearly. Without it, a voxel reads the
    coarse voxel that contains it.
    """

    def __init__(self, widths: Mapping[int, int], num_classes: int, interpolate: bool) -> None:
        super().__init__()
        self.interpolate = interpolate
        self.layers = nn.ModuleDict(
            {str(s): Linear(widths[s], num_classes, bias=s == min(widths)) for s in widths}
        )

    @uncompiled
    def forward(self, features: Mapping[int, Tensor], voxels: VoxelSet) -> Tensor:
        """Return (V, num_classes) logits for the `voxels` at stride 1, from features by stride."""
        if not self.interpolate:
            return self._from_ancestors(features, voxels, 1)
        parts = []
        level = voxels
        stride = 1
        for feature_stride in sorted(features):
            while stride < feature_stride:
                level = level.strided((2, 2, 2))
                stride *= 2
            logits = self.layers[str(stride)](features[stride]).float()
            if stride > 1:
                coarse = SparseTensor(logits, level)
                logits = sample(coarse, voxels.frame, voxels.coords / stride, normalised=True)
            parts.append(logits)
        return sum(parts[1:], parts[0])

    def _from_ancestors(
        self, features: Mapping[int, Tensor], voxels: VoxelSet, stride: int
    ) -> Tensor:
        """Sum the logits of the `voxels` at `stride` and of the coarser voxels that hold them."""
        parts = []
        if stride < max(features):
            coarser, parent = voxels.coarser((2, 2, 2))
            parts.append(
                self._from_ancestors(features, coarser, 2 * stride).index_select(0, parent)
            )
        if stride in features:
            parts.append(self.layers[str(stride)](features[stride]))
        return sum(parts[1:], parts[0])
