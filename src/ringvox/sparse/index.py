"""A batch with its voxels found, and its padding to the fixed sizes that a CUDA graph needs.

Padding is one more frame after the batch's last, whose points all lie at its origin, in one voxel
that fills every spare row. Whatever keeps a batch's frames apart therefore keeps it out too. Only
batch norms and losses mix frames: a norm reads `VoxelSet.count`, and the points have no label.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringvox.sparse.kernel_map import origin_key
from ringvox.sparse.voxels import Downsampling, VoxelSet, linked
from ringvox.structures import Batch, Occupancy, Scan


@dataclass(frozen=True)
class IndexedBatch:
    """The result of a network's index phase, from which the size of every later tensor follows.

    Attributes:
        batch: The N points, and the true occupancy if there is any.
        voxels: The V finest voxels.
        voxel: (N,) each point's row in `voxels`, or V for a point outside the network's grid.
        steps: The steps from `voxels` to each of the network's coarser levels, in turn.
        per_point: Other (N, C) values that do not depend on the weights, by name.
    """

    batch: Batch
    voxels: VoxelSet
    voxel: Tensor
    steps: Sequence[Downsampling] = ()
    per_point: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def levels(self) -> list[VoxelSet]:
        """The voxels of every level, from the finest."""
        return list(accumulate(self.steps, VoxelSet.level, initial=self.voxels))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of points, and then of each level's voxels."""
        return len(self.voxel), *map(len, self.levels)

    def padded(self, bucket: Sequence[int]) -> dict[str, Tensor]:
        """Return all the tensors by name, padded to a `bucket` of sizes that exceed `sizes`."""
        batch = self.batch
        points, *rows_by_level = bucket
        columns = {name: each for name, each in vars(batch.points).items() if each is not None}
        tensors = {
            name: _padded(each, points) for name, each in (columns | {**self.per_point}).items()
        }
        tensors["frame_index"] = _padded(batch.frame_index, points, len(batch))
        tensors["voxel"] = _padded(self.voxel, points, len(self.voxels))
        for number, (level, rows) in enumerate(zip(self.levels, rows_by_level, strict=True)):
            tensors[f"keys_{number}"] = _padded(level.keys, rows, origin_key(len(batch)))
            tensors[f"count_{number}"] = level.keys.new_full((), len(level), dtype=torch.int32)
        for number, truth in enumerate(batch.occupancy or ()):
            if truth is not None:
                tensors[f"occupancy_{number}"] = truth.dense()
        return tensors

    def holding(self, tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild this with the tensors that `padded` gave, for it or for another batch like it.

        The result's batch has no `sizes`, since they differ from one such batch to the next.
        """
        periods = accumulate(
            self.steps, lambda x, step: step.periods(x), initial=self.voxels.periods
        )
        levels = [
            VoxelSet(tensors[f"keys_{number}"], each, tensors[f"count_{number}"])
            for number, each in enumerate(periods)
        ]
        occupancy = tuple(
            truth and Occupancy.from_dense(truth.grid, tensors[f"occupancy_{number}"])
            for number, truth in enumerate(self.batch.occupancy or ())
        )
        points = Scan(
            **{name: tensors[name] for name in vars(self.batch.points) if name in tensors}
        )
        batch = Batch(
            ("",) * len(self.batch), (), points, tensors["frame_index"], occupancy or None
        )
        return replace(
            self,
            batch=batch,
            voxels=linked(levels, self.steps),
            voxel=tensors["voxel"],
            per_point={name: tensors[name] for name in self.per_point},
        )


def _padded(values: Tensor, rows: int, fill: int = 0) -> Tensor:
    """Lengthen the first axis to `rows`. `pad` would round a key, since it takes a float."""
    spare = rows - len(values)
    if not fill:
        return pad(values, (0, 0) * (values.dim() - 1) + (0, spare))
    return torch.cat([values, values.new_full((spare,), fill)])
