"""The dense backbone: a 3D ResNet of PD-Convs with a feature pyramid."""

from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from ringvox.models.pvp.pd_conv import DenseLayer, PDResidual, Stacking


class DenseEncoder(nn.Module):
    """(B, widths[0], R, A, Z) to (B, out_channels, R, A, Z); each later stage halves the size."""

    def __init__(
        self,
        widths: tuple[int, ...],
        out_channels: int,
        blocks: int,
        depth: int,
        stacking: Stacking,
        wraps: bool,
    ) -> None:
        super().__init__()
        layer = partial(DenseLayer, wraps=wraps)
        downs = [nn.Identity(), *(layer(a, b, (3, 3, 3), stride=2) for a, b in pairwise(widths))]
        self.stages = nn.ModuleList(
            nn.Sequential(down, *(PDResidual(layer, width, stacking, depth) for _ in range(blocks)))
            for down, width in zip(downs, widths, strict=True)
        )
        self.laterals = nn.ModuleList(layer(width, out_channels, (1, 1, 1)) for width in widths)
        self.smooth = PDResidual(layer, out_channels, stacking, depth=1)

    def forward(self, volume: Tensor) -> Tensor:
        levels = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            volume = stage(volume)
            levels.append(lateral(volume))
        merged = levels.pop()
        for finer in reversed(levels):
            # Nearest-neighbour upsampling reads no cell across the seam, so it needs no wrapping.
            doubled = nn.functional.interpolate(merged, scale_factor=2.0)
            merged = finer + doubled[:, :, : finer.shape[2], :, : finer.shape[4]]
        return self.smooth(merged)
