"""Voxels in a box, as spconv keeps them."""

from typing import Self

from torch import Tensor

from ringvox.devices import constant
from ringvox.sparse.keys import Shape
from ringvox.sparse.voxels import VoxelSet
from ringvox.structures import MAX_FRAMES


class TrimmedVoxels(VoxelSet):
    """Each frame has a box from 0 to its row of `lengths`. A stride divides those and rounds down,
    so the voxels of a last, partial layer have no parent."""

    def __init__(self, keys: Tensor, lengths: Tensor) -> None:
        super().__init__(keys, (0, 0, 0))
        self.lengths = lengths

    @classmethod
    def like(cls, voxels: VoxelSet) -> Self:
        """In the smallest boxes that hold them."""
        frames = voxels.frame[:, None].expand(-1, 3)
        ends = voxels.coords.new_zeros(MAX_FRAMES, 3)
        return cls(voxels.keys, ends.scatter_reduce_(0, frames, voxels.coords + 1, "amax"))

    def coarser(self, stride: Shape) -> tuple[VoxelSet, Tensor]:
        """A voxel without a parent has -1."""
        if stride not in self._coarser:
            whole, parent = super().coarser(stride)
            lengths = self.lengths // constant(stride, self.lengths)
            kept = (whole.coords < lengths[whole.frame]).all(1)
            rows = (kept.cumsum(0) - 1).where(kept, -1)
            self._coarser[stride] = TrimmedVoxels(whole.keys[kept], lengths), rows[parent]
        return self._coarser[stride]
