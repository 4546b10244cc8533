"""The dense backbone, which runs on the whole volume between GRP and the head."""

from itertools import pairwise

from torch import nn

from ringvox.devices import uncompiled
from ringvox.models.pvp.pd_conv import DenseLayer, PDResidual, Stacking
from ringvox.sparse import SparseTensor


class DenseEncoder(nn.Module):
    """A 3D ResNet of PD-Convs with a feature pyramid. Each stage but the first halves the grid.

    The input and the output have the same cells, and `widths[0]` channels.
    """

    def __init__(
        self, widths: tuple[int, ...], blocks: int, depth: int, stacking: Stacking
    ) -> None:
        super().__init__()
        strided = [DenseLayer(*channels, (3, 3, 3), stride=2) for channels in pairwise(widths)]
        self.stages = nn.ModuleList()
        for downsample, width in zip([nn.Identity(), *strided], widths, strict=True):
            residuals = (PDResidual(DenseLayer, width, stacking, depth) for _ in range(blocks))
            self.stages.append(nn.Sequential(downsample, *residuals))
        self.laterals = nn.ModuleList(DenseLayer(width, widths[0], (1, 1, 1)) for width in widths)
        self.smooth = PDResidual(DenseLayer, widths[0], stacking, depth=1)

    @uncompiled
    def forward(self, cells: SparseTensor) -> SparseTensor:
        levels = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            cells = stage(cells)
            levels.append(lateral(cells))
        # From the coarsest level down, each cell adds the features of its parent.
        merged = levels.pop()
        for finer in reversed(levels):
            _, parent = finer.voxels.coarser((2, 2, 2))
            merged = finer.with_features(finer.features + merged.features.index_select(0, parent))
        return self.smooth(merged)
