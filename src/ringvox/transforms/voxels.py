"""Moving and mixing frames together with their occupancy."""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ringvox.geometry import rotate_z
from ringvox.structures import FREE, NOISE, Frame, Grid, Occupancy, Scan
from ringvox.transforms.points import in_sector

_columns = cache(Grid.columns)


def move(
    frame: Frame, degrees: float = 0, flip: bool = False, step: tuple[int, ...] = (0, 0, 0)
) -> Frame:
    """Flip y, rotate anticlockwise, then shift by whole voxels: points, cameras and labels.

    Each column of voxels takes the labels of the one that it came from, so nothing piles up or
    tears. What comes in from beyond the grid is noise, and its points are left out.
    """
    assert frame.occupancy is not None
    grid, yaw, labels = frame.occupancy.grid, math.radians(degrees), frame.occupancy.dense()
    shift, (nx, ny, nz), rise = torch.tensor(step) * grid.voxel_size, grid.shape, step[2]

    def motion(xyz: Tensor) -> Tensor:
        return rotate_z(xyz, yaw, flip) + shift

    # A rotation after a flip is its own inverse.
    x, y, _ = grid.locate(rotate_z(_columns(grid) - shift, yaw if flip else -yaw, flip)).unbind(1)
    known = (x >= 0) & (x < nx) & (y >= 0) & (y < ny)
    moved = labels.view(-1, nz).index_select(0, (x * ny + y) * known)
    moved = moved.index_fill_(0, (~known).nonzero()[:, 0], NOISE)
    if rise:
        moved = torch.nn.functional.pad(
            moved, (rise, -rise) if abs(rise) < nz else (nz, -nz), value=NOISE
        )

    frame, before = frame.moved(motion, frame.occupancy), frame.scan.xyz
    if degrees % 90 or rise or not known.all():  # else the grid maps onto itself
        before, after = grid.locate(before), grid.locate(frame.scan.xyz)
        was_inside, is_inside = grid.contains(before), grid.contains(after)
        frame = replace(frame, scan=frame.scan.select(was_inside | ~is_inside))
    if degrees % 90:  # voxels no longer meet one to one, so each return takes its label along
        rows = (was_inside & is_inside).nonzero()[:, 0]
        own = labels.view(-1)[grid.flatten(before)[rows]]
        rows, own = rows[own != FREE], own[own != FREE]
        moved.view(-1)[grid.flatten(after)[rows]] = own
    return frame.with_labels(Occupancy.from_dense(grid, moved))


def sector_mix(frame: Frame, other: Frame, start: float) -> Frame:
    """With the points and voxels of `other` in the 180 degrees from `start` radians."""
    assert frame.occupancy is not None and other.occupancy is not None
    grid, ours, theirs = frame.occupancy.grid, frame.scan, other.scan

    def swapped(xyz: Tensor) -> Tensor:
        """By whole columns, so that each point stays with its voxel."""
        return in_sector(grid.centres(grid.locate(xyz)), start, 180)

    scan = Scan.merge([ours.select(~swapped(ours.xyz)), theirs.select(swapped(theirs.xyz))])
    columns = swapped(_columns(grid)).view(*grid.shape[:2], 1)
    labels = torch.where(columns, other.occupancy.dense(), frame.occupancy.dense())
    return replace(frame, scan=scan, occupancy=Occupancy.from_dense(grid, labels))


def cropped_to_grid(frame: Frame) -> Frame:
    """Without the points that are beside the grid, seen from above."""
    assert frame.occupancy is not None
    grid = frame.occupancy.grid
    columns = grid.locate(frame.scan.xyz) * torch.tensor([1, 1, 0])
    return replace(frame, scan=frame.scan.select(grid.contains(columns)))
