"""The double nested autoencoder, which turns RAPiD rows into a voxel feature.

rows (N, k) -> slots (V, l, d) -> bottleneck (V, l, d') -> slots (V, l, d) -> rows (N, k)
            outer            inner                     inner              outer
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ringvox.models.rapid_seg.class_aware_loss import class_aware_contrast
from ringvox.models.rapid_seg.voxel_set_attention import VoxelSetAttention, VoxelSetDecoder
from ringvox.nn.linear import Linear
from ringvox.nn.sparse_layers import DepthwiseConv
from ringvox.sparse import Epilogue, SparseTensor, VoxelSet


@dataclass(frozen=True)
class AutoencoderOptions:
    """The nested autoencoder's sizes and training.

    Args:
        slots: l, the number of learned codes.
        widths: d, a middle width, and the bottleneck's d'.
        share: The share of all training steps on which it trains alone, first.
        freeze: Freeze it after that. Otherwise it goes on with R-RAPiD-Seg, under both losses.
        contrast: The weight of the class-aware term.
        anchors: The most voxels of a scan that the class-aware term samples.
        decoded_points: The most points of a batch that the reconstruction term samples.
    """

    slots: int = 8
    widths: tuple[int, int, int] = (64, 40, 16)
    share: float = 0.05
    freeze: bool = True
    contrast: float = 0.1
    anchors: int = 4096
    decoded_points: int = 65536


class NestedAutoencoder(nn.Module):
    def __init__(self, k: int, options: AutoencoderOptions) -> None:
        super().__init__()
        self.options = options
        wide, middle, narrow = options.widths
        self.outer_encoder = VoxelSetAttention(k, wide, options.slots)
        self.narrow_first = nn.Linear(wide, middle)
        self.narrow_second = Linear(middle, narrow)
        self.exchange_first = DepthwiseConv(options.slots * narrow)
        self.exchange_second = DepthwiseConv(options.slots * narrow)
        self.widen = nn.Sequential(nn.Linear(narrow, middle), nn.ReLU(), nn.Linear(middle, wide))
        self.outer_decoder = VoxelSetDecoder(k, wide)

    def bottleneck(self, rows: Tensor, voxel: Tensor, voxels: VoxelSet) -> Tensor:
        """(V, l, d') from (N, k) rows in [0, 1] and each point's `voxel` (N,)."""
        slots = self.outer_encoder.projected_slots(
            _centred(rows), voxel, len(voxels), self.narrow_first
        )
        slots = self.narrow_second(slots.relu_())
        # The feed-forward block, which passes information between neighbouring voxels.
        hidden = self.exchange_first(SparseTensor(slots.flatten(1), voxels), Epilogue(relu=True))
        exchanged = self.exchange_second(hidden, Epilogue(residual=slots.flatten(1)))
        return exchanged.features.view_as(slots)

    def forward(self, rows: Tensor, voxel: Tensor, voxels: VoxelSet) -> Tensor:
        """The voxel feature, (V, d')."""
        return self.bottleneck(rows, voxel, voxels).mean(1)

    def losses(
        self, rows: Tensor, voxel: Tensor, voxels: VoxelSet, voxel_labels: Tensor
    ) -> dict[str, Tensor]:
        # Many points may share a voxel, whose gradient is a long sum.
        bottleneck = self.bottleneck(rows, voxel, voxels).float()
        sampled = torch.randperm(len(rows), device=rows.device)[: self.options.decoded_points]
        wanted = _centred(rows[sampled])
        restored = self.outer_decoder(
            wanted, self.widen(bottleneck.index_select(0, voxel[sampled]))
        )
        error = F.mse_loss(restored.float(), wanted, reduction="sum") / max(wanted.numel(), 1)
        contrast = class_aware_contrast(
            bottleneck.mean(1), voxel_labels, voxels.frame, self.options.anchors
        )
        return {"reconstruction": error, "contrast": self.options.contrast * contrast}


def _centred(rows: Tensor) -> Tensor:
    return 4 * rows - 2
