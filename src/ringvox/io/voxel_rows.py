"""Occupancy as OpenOccupancy and SurroundOcc store it: a .npy row for each occupied voxel."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ringvox.errors import DataError
from ringvox.io.binary import require_file
from ringvox.io.documents import map_npy
from ringvox.io.files import npy_bytes, write_file
from ringvox.structures import NOISE, LabelSpace, Occupancy

Axes = Literal["zyx", "xyz"]
"""The order of a row's indices."""


def read_occupancy(
    path: Path, remedy: str, label_space: LabelSpace, axes: Axes = "zyx"
) -> Occupancy:
    """Read rows of three indices, perhaps a velocity, and the class, where class 0 is noise."""
    grid = label_space.grid
    assert grid is not None
    require_file(path, remedy)
    rows = map_npy(path, remedy)
    if not rows.size:
        rows = np.zeros((0, 4))
    if rows.ndim == 1 and rows.dtype.kind in "iuf":
        raise DataError(f"{path} has been flattened: it is one row, not 4 or 7 columns. {remedy}")
    if rows.ndim != 2 or rows.shape[1] not in (4, 7) or rows.dtype.kind not in "iuf":
        raise DataError(f"{path} holds {rows.dtype} {rows.shape}, not 4 or 7 columns. {remedy}")
    rows = rows[:, [*map(axes.index, "xyz"), -1]]
    if not ((rows >= 0) & (rows < np.array([*grid.shape, len(label_space.names)]))).all():
        sizes = tuple(grid.shape["xyz".index(axis)] for axis in axes)
        raise DataError(
            f"{path} does not hold ({', '.join(axes)}, class) rows within {sizes} and classes up "
            f"to {label_space.num_classes}; its axes are swapped, or it is another benchmark's. "
            f"OpenOccupancy's rows start with z, and SurroundOcc's with x. {remedy}"
        )
    columns = torch.from_numpy(rows.astype(np.int64))
    labels = columns[:, 3].masked_fill(columns[:, 3] == 0, NOISE)
    return Occupancy.by_majority(grid, columns[:, :3], labels)


def write_occupancy(path: Path, occupancy: Occupancy, axes: Axes = "zyx") -> None:
    write_file(path, occupancy_bytes(occupancy, axes))


def occupancy_bytes(occupancy: Occupancy, axes: Axes = "zyx") -> bytes:
    classes = occupancy.labels.masked_fill(occupancy.labels == NOISE, 0)
    indices = (occupancy.voxels[:, "xyz".index(axis)] for axis in axes)
    return npy_bytes(torch.column_stack([*indices, classes]).short().cpu().numpy())
