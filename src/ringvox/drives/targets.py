"""The classes and the grid of the labels that `densify` makes of a user's drive."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets import READERS, SemanticKittiReader
from ringvox.datasets.label_spaces import own_classes
from ringvox.datasets.own.densified import BENCHMARK
from ringvox.drives.densify import Target, movable_classes
from ringvox.drives.ground import Vector, find_ground
from ringvox.drives.view import Points
from ringvox.errors import ConfigError
from ringvox.structures import Grid, LabelSpace

COMPLETION = "semantickitti-completion"

_ALL_ROUND = (-51.2, -51.2, -3.0, 51.2, 51.2, 3.4)  # metres around SemanticKITTI's sensor
_MOST_VOXELS = 2**28


def target_for(
    points: LabelSpace | None,
    movable: Collection[str] | None,
    benchmark: str | None,
    extent: Sequence[float] | None,
    voxel_size: float | None,
) -> Target:
    """For scans with the classes of `points`, if any. The other arguments are the options."""
    names = points.names[1:] if points else ("occupied",)
    if unknown := set(movable or ()).difference(names if points else ()):
        remedy = (
            f"Give --movable some of: {', '.join(names)}." if points else "Leave out --movable."
        )
        raise ConfigError(f"There is no class {min(unknown)}. {remedy}")
    on_kitti = not points or names == SemanticKittiReader.label_space.names[1:]
    reader = READERS[benchmark or (COMPLETION if on_kitti else "openoccupancy")]
    space, grid = reader.label_space, reader.label_space.grid
    assert grid is not None
    usual = _ALL_ROUND if on_kitti and not benchmark else (*grid.origin, *grid.far_corner)
    if extent or voxel_size is not None or usual is _ALL_ROUND:
        grid = _grid(extent or usual, grid.voxel_size if voxel_size is None else voxel_size, usual)
    # With the benchmark's own classes if they are these, so that its models keep their heads.
    if names != space.names[1 : len(names) + 1]:
        own = own_classes(names, grid, fewest=1)
        space = replace(own, colours=(points or own).colours, grid_from_lidar=space.grid_from_lidar)
    space = replace(space, grid=grid, benchmark=BENCHMARK, absent_scores_zero=False)
    movable = (movable_classes(points) if movable is None else movable) if points else None
    return Target(space, reader.sensor, movable, marks_unseen=benchmark in (None, COMPLETION))


def have_raw_ids(space: LabelSpace, scans: Iterable[tuple[Points, NDArray]], up: Vector) -> bool:
    """Whether scans' (N,) ids mean what a benchmark's do: then the ground has its classes."""
    is_ground = [bool(re.search("road|drive|parking|sidewalk|terrain", n)) for n in space.names]
    right = wrong = 0
    for xyz, ids in scans:
        if ground := find_ground(xyz, up):
            classes = space.classes_of(ids[~ground.is_under(xyz)]).numpy()
            right += (found := np.take(is_ground, classes[classes > 0])).sum()
            wrong += (~found).sum() + (classes < 0).sum()
    return right > wrong


def _grid(extent: Sequence[float], size: float, usual: Sequence[float]) -> Grid:
    """Its sides are whole multiples of four voxels, for networks that halve them."""
    if len(extent) == 1:
        extent = -extent[0], -extent[0], usual[2], extent[0], extent[0], usual[5]
    sides = np.subtract(extent[3:], extent[:3]) if len(extent) == 6 else np.zeros(3)
    if not (0 < size < np.inf and (sides > 0).all() and np.prod(sides / size) < _MOST_VOXELS):
        raise ConfigError(
            "Give --range one distance, or the lowest x, y and z and then the highest; and a "
            f"--voxel_size above 0 that makes under {_MOST_VOXELS:,} voxels."
        )
    nx, ny, nz = (4 * np.ceil((sides / size / 4).round(6))).astype(int).tolist()
    return Grid((nx, ny, nz), (extent[0], extent[1], extent[2]), size)
