"""Occupancy labels made by superimposing labelled scans, without object boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.geometry import apply_pose, moved
from ringvox.jit import cached_jit
from ringvox.structures import NOISE, Grid, Occupancy

# Half the length and half the width, in metres, of a box around the sensor that holds any car. A
# model labels returns from mirrors and roof racks as it would anything else, so they must all go.
_ANY_VEHICLE = (2.7, 1.7)
_INSET = 1e-6  # voxels; keeps a ray that is clipped to the grid strictly inside it


@dataclass(frozen=True)
class Source:
    """A labelled scan to be superimposed, in its own frame and without the ego vehicle."""

    xyz: Tensor  # (N, 3)
    labels: Tensor  # (N,) uint8, with NOISE for an ignored point
    moving: Tensor  # (N,) bool
    sensor: tuple[float, ...] = (0, 0, 0)  # where its rays start

    @classmethod
    def of(cls, xyz: Tensor, labels: Tensor, moving: Tensor, kept: Tensor) -> "Source":
        """Build one from the points in the (N,) mask `kept`. The label 0 becomes noise."""
        return cls(xyz[kept], labels.byte().masked_fill(labels == 0, NOISE)[kept], moving[kept])


class Superimposed(NamedTuple):
    """The occupancy of some superimposed scans, and (X, Y, Z) masks of what their rays reach."""

    occupancy: Occupancy
    hit: NDArray[np.bool_]  # voxels that hold a point of the first scan
    in_view: NDArray[np.bool_]  # voxels that the first scan's rays reach
    seen: NDArray[np.bool_]  # voxels that any scan's rays reach


def beyond_vehicle(
    xyz: Tensor, forward: str, half_size: tuple[float, float] = _ANY_VEHICLE
) -> Tensor:
    """Return an (N,) mask of the (N, 3) points of a level sensor that are off the ego vehicle.

    `forward` is "x" or "y", and `half_size` is half the vehicle's length and width in metres.
    """
    half_x, half_y = half_size if forward == "x" else half_size[::-1]
    return (xyz[:, 0].abs() > half_x) | (xyz[:, 1].abs() > half_y)


def superimpose(
    grid: Grid, sources: Sequence[Source], poses: NDArray[np.float64], unsure: bool = False
) -> Superimposed:
    """Give each voxel the commonest label of the points that fall into it.

    Args:
        grid: The grid to fill.
        sources: The frame's own scan, then the others. The others' moving points are left out.
        poses: (N, 4, 4) from each scan's frame to the grid's.
        unsure: Points marked as moving only may be. The other scans' are then kept where more
            scans have a return in the voxel than see through it.
    """
    hits = []  # for each scan: the voxel offsets, labels and moving flags of its points in the grid
    for source, pose in zip(sources, poses, strict=True):
        voxels = grid.locate(apply_pose(pose, source.xyz))
        inside = grid.contains(voxels)
        hits.append((grid.flatten(voxels)[inside], source.labels[inside], source.moving[inside]))
    offsets, labels, moving = map(torch.cat, zip(*hits, strict=True))
    doubted = offsets[moving & unsure].unique().numpy()
    neighbour_steps = grid.flatten(torch.cartesian_prod(*[torch.arange(-1, 2)] * 3)).numpy()
    neighbours = (doubted[:, None] + neighbour_steps).clip(0, grid.size - 1)

    seen = np.zeros(grid.shape, bool)
    votes = np.zeros(len(doubted), int)  # scans that hit a doubted voxel, less those that pass it
    for number, (source, pose) in enumerate(zip(sources, poses, strict=True)):
        hit = np.zeros(grid.shape, bool)
        hit.ravel()[hits[number][0].numpy()] = True
        reached = hit.copy()
        ends = apply_pose(pose, source.xyz).numpy()
        mark_rays(reached, grid, moved(pose, np.array(source.sensor)), ends)
        seen |= reached
        # A ray may graze a surface, so it does not count if a neighbouring voxel has a return.
        seen_through = reached.ravel()[doubted] & ~hit.ravel()[neighbours].any(1)
        votes += hit.ravel()[doubted].astype(int) - seen_through
        if number == 0:
            first_hit, first_reached = hit, reached

    static = torch.zeros(grid.size, dtype=torch.bool)
    static[torch.from_numpy(doubted[votes > 0])] = True
    kept = ~moving | static[offsets]
    kept[: len(hits[0][0])] = True  # all points of the frame's own scan
    occupancy = Occupancy.by_majority(grid, grid.unflatten(offsets[kept]), labels[kept].long())
    return Superimposed(occupancy, first_hit, first_reached, seen)


def mark_rays(seen: NDArray[np.bool_], grid: Grid, sensor: NDArray, ends: NDArray) -> None:
    """Set the voxels of `seen` (X, Y, Z) that lie between `sensor` (3,) and `ends` (N, 3)."""
    origin = np.array(grid.origin)
    _march(seen, (sensor - origin) / grid.voxel_size, (ends - origin) / grid.voxel_size)


@cached_jit(error_model="numpy")
def _march(seen: NDArray[np.bool_], start: NDArray, ends: NDArray) -> None:
    """Mark each ray in steps of one voxel along its longest axis. Lengths are in voxels.

    Unlike RayIoU's exact traversal, this may miss a voxel whose corner the ray only grazes.
    """
    for ray in range(len(ends)):
        enter, leave = 0.0, 1.0  # the fractions of the ray between which it is in the grid
        steps = 1.0
        for axis in range(3):
            length = ends[ray, axis] - start[axis]
            near = (_INSET - start[axis]) / length
            far = (seen.shape[axis] - _INSET - start[axis]) / length
            enter, leave = max(enter, min(near, far)), min(leave, max(near, far))
            steps = max(steps, abs(length))
        if not enter < leave:
            continue
        dx, dy, dz = ends[ray, 0] - start[0], ends[ray, 1] - start[1], ends[ray, 2] - start[2]
        for step in range(int((leave - enter) * steps) + 1):
            along = enter + step / steps
            x, y, z = start[0] + along * dx, start[1] + along * dy, start[2] + along * dz
            seen[int(x), int(y), int(z)] = True
