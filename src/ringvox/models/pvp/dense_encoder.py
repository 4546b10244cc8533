"""The dense backbone, which runs on the whole volume between GRP and the head."""

from functools import partial
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.models.pvp.pd_conv import DenseLayer, PDResidual, Shortcut, Stacking
from ringvox.sparse import SparseTensor, VoxelSet, sample

Upsampling = Literal["trilinear", "nearest"]


class DenseEncoder(nn.Module):
    """A 3D ResNet with a feature pyramid. Each stage but the first halves the grid.

    The input has `widths[0]` channels. The output has the same cells, and `pyramid_width` channels.
    """

    def __init__(
        self,
        widths: tuple[int, ...],
        pyramid_width: int,
        upsampling: Upsampling,
        blocks: int,
        depth: int,
        stacking: Stacking,
        shortcut: Shortcut,
    ) -> None:
        super().__init__()
        self.upsampling = upsampling
        block = partial(PDResidual, DenseLayer, stacking=stacking, shortcut=shortcut)
        strided = [DenseLayer(*channels, (3, 3, 3), stride=2) for channels in pairwise(widths)]
        self.stages = nn.ModuleList()
        for downsample, width in zip([nn.Identity(), *strided], widths, strict=True):
            residuals = (block(width, depth=depth) for _ in range(blocks))
            self.stages.append(nn.Sequential(downsample, *residuals))
        self.laterals = nn.ModuleList(DenseLayer(each, pyramid_width, (1, 1, 1)) for each in widths)
        self.smooth = block(pyramid_width, depth=1)

    @uncompiled
    def forward(self, cells: SparseTensor) -> SparseTensor:
        levels = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            cells = stage(cells)
            levels.append(lateral(cells))
        # From the coarsest level down, each level adds the features of the one above.
        merged = levels.pop()
        for finer in reversed(levels):
            merged = finer.with_features(finer.features + self._upsampled(merged, finer.voxels))
        return self.smooth(merged)

    def _upsampled(self, coarse: SparseTensor, cells: VoxelSet) -> Tensor:
        """Return the (V, C) features of a level at the V `cells` of the next finer one."""
        if self.upsampling == "nearest":
            _, parent = cells.coarser((2, 2, 2))
            return coarse.features.index_select(0, parent)
        # The strided convolution centred coarse cell i on fine cell 2i.
        features = sample(coarse, cells.frame, cells.coords / 2, normalised=True)
        return features.to(coarse.features.dtype)
