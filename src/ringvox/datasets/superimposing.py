"""Occupancy labels from labelled scans and their poses, without boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.visibility import mark_rays
from ringvox.geometry import apply_pose, moved
from ringvox.structures import NOISE, Grid, Occupancy

# Metres around the sensor: ahead, and to the side. A model labels returns from mirrors and roof
# racks as it would anything else, so they must all go.
_ANY_VEHICLE = (2.7, 1.7)


@dataclass(frozen=True)
class Source:
    """A scan without the ego vehicle."""

    xyz: Tensor  # (N, 3)
    labels: Tensor  # (N,) uint8, with NOISE for an ignored point
    moving: Tensor  # (N,) bool
    sensor: tuple[float, ...] = (0, 0, 0)  # where its rays start

    @classmethod
    def of(cls, xyz: Tensor, labels: Tensor, moving: Tensor, kept: Tensor) -> "Source":
        return cls(xyz[kept], labels.byte().masked_fill(labels == 0, NOISE)[kept], moving[kept])


class Superimposed(NamedTuple):
    occupancy: Occupancy
    # (X, Y, Z) each: the voxels that the first scan hits, those that its rays reach, and those
    # that any scan's do.
    hit: NDArray[np.bool_]
    in_view: NDArray[np.bool_]
    seen: NDArray[np.bool_]


def beyond_vehicle(
    xyz: Tensor, forward: str, half_size: tuple[float, float] = _ANY_VEHICLE
) -> Tensor:
    """(N,) for (N, 3) points around a level sensor."""
    along, across = half_size[:: 1 if forward == "x" else -1]
    return (xyz[:, 0].abs() > along) | (xyz[:, 1].abs() > across)


def superimpose(
    grid: Grid, sources: Sequence[Source], moves: NDArray[np.float64], unsure: bool = False
) -> Superimposed:
    """`moves` (N, 4, 4) lead into the grid's frame. The first source alone gives what is moving.

    If `unsure`, those points only may be: the other scans' stay, unless more scans see through
    their voxel than have a return there."""
    hits = []
    for source, move in zip(sources, moves, strict=True):
        located = grid.locate(apply_pose(move, source.xyz))
        inside = grid.contains(located)
        hits.append((grid.flatten(located)[inside], source.labels[inside], source.moving[inside]))
    doubted = torch.cat([offsets[moving & unsure] for offsets, _, moving in hits]).unique()
    steps = grid.flatten(torch.cartesian_prod(*[torch.arange(-1, 2)] * 3))
    around = (doubted[:, None] + steps).clamp(0, grid.size - 1).numpy()

    seen, balance = np.zeros(grid.shape, bool), np.zeros(len(doubted), int)
    first: list[NDArray[np.bool_]] = []
    for order, (source, move) in enumerate(zip(sources, moves, strict=True)):
        hit = np.zeros(grid.shape, bool)
        hit.ravel()[hits[order][0].numpy()] = True
        reached, ends = hit.copy(), apply_pose(move, source.xyz).numpy()
        mark_rays(reached, grid, moved(move, np.array(source.sensor)), ends)
        seen |= reached
        # A ray may graze a surface, so a return in the next voxel excuses it.
        through = reached.ravel()[doubted.numpy()] & ~hit.ravel()[around].any(1)
        balance += hit.ravel()[doubted.numpy()].astype(int) - through
        first = first or [hit, reached]

    standing = torch.zeros(grid.size, dtype=torch.bool)
    standing[doubted[torch.from_numpy(balance > 0)]] = True
    offsets, labels, moving = map(torch.cat, zip(*hits, strict=True))
    kept = ~moving | standing[offsets]
    kept[: len(hits[0][0])] = True
    occupancy = Occupancy.by_majority(grid, grid.unflatten(offsets[kept]), labels[kept].long())
    return Superimposed(occupancy, first[0], first[1], seen)
