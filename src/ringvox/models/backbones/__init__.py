"""Networks from sparse voxels to features, and the head that classifies those."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.nn.linear import Linear
from ringvox.sparse import SparseTensor, VoxelSet, sample


class Backbone(nn.Module, ABC):
    """Its constructor takes the number of input channels first.

    `widths` has the channels that it gives at each stride. Stride 1 is the input's voxels, and
    each doubling is one `VoxelSet.coarser((2, 2, 2))`.
    """

    widths: Mapping[int, int]

    @abstractmethod
    def forward(self, x: SparseTensor) -> dict[int, Tensor]:
        """(voxels at that stride, its width) features, by stride."""


class LinearHead(nn.Module):
    """One linear layer on all the strides' features of a voxel, as the sum of a layer on each.

    A voxel reads a coarser stride trilinearly if it is to `interpolate`, or else from its ancestor.
    """

    def __init__(self, widths: Mapping[int, int], num_classes: int, interpolate: bool) -> None:
        super().__init__()
        self.interpolate = interpolate
        self.layers = nn.ModuleDict(
            {str(s): Linear(widths[s], num_classes, bias=s == min(widths)) for s in widths}
        )

    @uncompiled
    def forward(self, features: Mapping[int, Tensor], voxels: VoxelSet) -> Tensor:
        """(V, num_classes) logits of the `voxels` at stride 1."""
        if not self.interpolate:
            return self._from_ancestors(features, voxels, 1)
        parts, level, stride = [], voxels, 1
        for wanted in sorted(features):
            while stride < wanted:
                level, stride = level.coarser((2, 2, 2))[0], 2 * stride
            logits = self.layers[str(stride)](features[stride]).float()
            if stride > 1:
                logits = sample(
                    SparseTensor(logits, level),
                    voxels.frame,
                    voxels.coords / stride,
                    normalised=True,
                )
            parts.append(logits)
        return sum(parts[1:], parts[0])

    def _from_ancestors(
        self, features: Mapping[int, Tensor], voxels: VoxelSet, stride: int
    ) -> Tensor:
        parts = []
        if stride < max(features):
            coarser, parent = voxels.coarser((2, 2, 2))
            parts.append(
                self._from_ancestors(features, coarser, 2 * stride).index_select(0, parent)
            )
        if stride in features:
            parts.append(self.layers[str(stride)](features[stride]))
        return sum(parts[1:], parts[0])
