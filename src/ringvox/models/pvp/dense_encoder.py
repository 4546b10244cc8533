"""The dense backbone: a 3D ResNet of PD-Convs with a feature pyramid."""

from itertools import pairwise

from torch import nn

from ringvox.devices import uncompiled
from ringvox.models.pvp.pd_conv import DenseLayer, PDResidual, Stacking
from ringvox.sparse import SparseTensor


class DenseEncoder(nn.Module):
    """From widths[0] to `out_channels` on the same cells; each later stage halves the size."""

    def __init__(
        self,
        widths: tuple[int, ...],
        out_channels: int,
        blocks: int,
        depth: int,
        stacking: Stacking,
    ) -> None:
        super().__init__()
        downs = [
            nn.Identity(),
            *(DenseLayer(a, b, (3, 3, 3), stride=2) for a, b in pairwise(widths)),
        ]
        self.stages = nn.ModuleList(
            nn.Sequential(
                down, *(PDResidual(DenseLayer, width, stacking, depth) for _ in range(blocks))
            )
            for down, width in zip(downs, widths, strict=True)
        )
        self.laterals = nn.ModuleList(
            DenseLayer(width, out_channels, (1, 1, 1)) for width in widths
        )
        self.smooth = PDResidual(DenseLayer, out_channels, stacking, depth=1)

    @uncompiled
    def forward(self, cells: SparseTensor) -> SparseTensor:
        levels = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            cells = stage(cells)
            levels.append(lateral(cells))
        merged = levels.pop()
        for finer in reversed(levels):
            parent = finer.voxels.coarser((2, 2, 2))[1]
            merged = finer.with_features(finer.features + merged.features.index_select(0, parent))
        return self.smooth(merged)
