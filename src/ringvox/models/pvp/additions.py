"""What our head sees that the paper's does not. With all of it off, the model is PVP alone."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from ringvox.models.pvp.returns import LAYERS, Returns
from ringvox.models.pvp.track import Track
from ringvox.structures import Grid, Scan


@dataclass(frozen=True)
class Additions:
    """Each is the option of `PVP` that has its name."""

    fine_features: bool = False
    returns_around: bool = False
    return_spreads: tuple[int, ...] = ()
    line_of_travel: bool = False

    @property
    def block_channels(self) -> int:
        columns = LAYERS * len(self.return_spreads)
        return columns + self.line_of_travel * (Track.CHANNELS + bool(columns))

    @property
    def voxel_channels(self) -> int:
        return self.block_channels + self.returns_around * Returns.CHANNELS


class ScanFeatures:
    """What the additions read from one frame's points, past the backbone."""

    def __init__(self, additions: Additions, scan: Scan, grid: Grid) -> None:
        self.additions = additions
        if additions.returns_around or additions.return_spreads:
            self.returns = Returns(scan.xyz, grid, additions.return_spreads)
        if additions.line_of_travel:
            self.track = Track(scan)

    def of_blocks(self, centres: Tensor) -> list[Tensor]:
        """`block_channels` columns in all, for (Q, 3) positions."""
        additions = self.additions
        parts = [self.track.describe(centres)] if additions.line_of_travel else []
        if additions.line_of_travel and additions.return_spreads:
            parts.append(rise := self.track.rise(centres)[:, None])
            centres = centres + pad(rise, (2, 0))
        if additions.return_spreads:
            parts.append(self.returns.columns(centres).mul_(3))
        return parts

    def of_voxels(self, centres: Tensor, voxels: Tensor) -> list[Tensor]:
        """`voxel_channels` columns in all, for (Q, 3) voxels and their centres."""
        around = [self.returns.around(voxels)] if self.additions.returns_around else []
        return [*self.of_blocks(centres), *around]
