"""Networks from sparse voxels to features, and the head that classifies those."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.sparse import SparseTensor, VoxelSet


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
    """One linear layer on all the strides' features of a voxel, as the sum of a layer on each."""

    def __init__(self, widths: Mapping[int, int], num_classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleDict(
            {str(s): nn.Linear(widths[s], num_classes, bias=s == min(widths)) for s in widths}
        )

    @uncompiled
    def forward(self, features: Mapping[int, Tensor], voxels: VoxelSet, stride: int = 1) -> Tensor:
        """(V, num_classes) logits of the `voxels` at `stride`."""
        parts = []
        if stride < max(features):
            coarser, parent = voxels.coarser((2, 2, 2))
            parts.append(self.forward(features, coarser, 2 * stride).index_select(0, parent))
        if stride in features:
            parts.append(self.layers[str(stride)](features[stride]))
        return sum(parts[1:], parts[0])
