"""The double nested autoencoder, which turns RAPiD rows into a voxel feature.

rows (N, k) -> slots (V, l, d) -> bottleneck (V, l, d') -> slots (V, l, d) -> rows (N, k)
            outer            inner                     inner              outer

A batch has N points in V voxels, and each voxel has l slots.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ringvox.models.rapid_seg.class_aware_loss import class_aware_contrast
from ringvox.models.rapid_seg.voxel_set_attention import VoxelSetAttention, VoxelSetDecoder
from ringvox.nn.sparse_layers import DepthwiseConv, Linear
from ringvox.sparse import Epilogue, SparseTensor, VoxelSet


@dataclass(frozen=True)
class AutoencoderOptions:
    """The nested autoencoder's sizes and training options.

    Args:
        slots: The number of learned codes, l, each of which gives a voxel one slot.
        widths: The width of a slot, d; a middle width; and the bottleneck's width, d'.
        share: The fraction of all training steps that go to the autoencoder stage, the first.
        freeze: Freeze the autoencoder after its stage. Otherwise the ring stage trains it too,
            with both the autoencoder's losses and the segmentation losses.
        weight: The weight of the autoencoder's losses in the ring stage, if it is not frozen.
        contrast: The weight of the class-aware contrastive loss.
        anchors: The most voxels of a scan that the contrastive loss samples.
        decoded_points: The most points of a batch that the reconstruction loss samples.
    """

    slots: int = 8
    widths: tuple[int, int, int] = (64, 40, 16)
    share: float = 0.04
    freeze: bool = True
    weight: float = 1.0
    contrast: float = 0.1
    anchors: int = 4096
    decoded_points: int = 65536


class NestedAutoencoder(nn.Module):
    """Embeds the points' RAPiD rows, of k distances each, as one feature for each voxel.

    The outer autoencoder is voxel set attention. The inner one narrows the slots, passes
    information between neighbouring voxels, and widens the slots again.
    """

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
        """Encode (N, k) rows in [0, 1] as (V, l, d') slots. `voxel` (N,) is each point's voxel."""
        slots = self.outer_encoder.projected_slots(
            _centred(rows), voxel, len(voxels), self.narrow_first
        )
        slots = self.narrow_second(slots.relu_())
        # The feed-forward block, which passes information between neighbouring voxels.
        hidden = self.exchange_first(SparseTensor(slots.flatten(1), voxels), Epilogue(relu=True))
        exchanged = self.exchange_second(hidden, Epilogue(residual=slots.flatten(1)))
        return exchanged.features.view_as(slots)

    def forward(self, rows: Tensor, voxel: Tensor, voxels: VoxelSet) -> Tensor:
        """Embed (N, k) rows as a (V, d') voxel feature, the mean of the bottleneck's slots."""
        return self.bottleneck(rows, voxel, voxels).mean(1)

    def losses(
        self, row_sets: Sequence[Tensor], voxel: Tensor, voxels: VoxelSet, voxel_labels: Tensor
    ) -> dict[str, Tensor]:
        """Return the reconstruction loss and the weighted class-aware loss, by name.

        Each is the mean over `row_sets`, which are (N, k) RAPiD rows of the same points, such as
        their ring rows and their class rows. `voxel` is (N,), and `voxel_labels` is (V,).
        """
        errors, contrasts = [], []
        for rows in row_sets:
            # In float32, since a voxel's gradient is a long sum over its points.
            bottleneck = self.bottleneck(rows, voxel, voxels).float()
            errors.append(self._reconstruction_error(rows, voxel, bottleneck))
            contrast = class_aware_contrast(
                bottleneck.mean(1), voxel_labels, voxels.frame, self.options.anchors
            )
            contrasts.append(self.options.contrast * contrast)
        return {
            "reconstruction": torch.stack(errors).mean(),
            "contrast": torch.stack(contrasts).mean(),
        }

    def _reconstruction_error(self, rows: Tensor, voxel: Tensor, bottleneck: Tensor) -> Tensor:
        """Decode a random sample of the (N, k) rows, and return their mean squared error."""
        sampled = torch.randperm(len(rows), device=rows.device)[: self.options.decoded_points]
        target = _centred(rows[sampled])
        slots = self.widen(bottleneck.index_select(0, voxel[sampled]))
        decoded = self.outer_decoder(target, slots)
        return F.mse_loss(decoded.float(), target, reduction="sum") / max(target.numel(), 1)


def _centred(rows: Tensor) -> Tensor:
    """Map values from [0, 1] onto [-2, 2]."""
    return 4 * rows - 2
