"""Occupancy as OpenOccupancy stores it: a .npy row for each voxel that is not free."""

from pathlib import Path

import numpy as np
import torch

from ringvox.errors import DataError
from ringvox.io.binary import require_file
from ringvox.io.documents import map_npy
from ringvox.io.files import npy_bytes, write_file
from ringvox.structures import NOISE, LabelSpace, Occupancy


def read_occupancy(path: Path, remedy: str, label_space: LabelSpace) -> Occupancy:
    """Read rows of (z, y, x, class) or (z, y, x, vx, vy, vz, class), where class 0 is noise."""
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
    rows = rows[:, [2, 1, 0, -1]]
    if not ((rows >= 0) & (rows < np.array([*grid.shape, len(label_space.names)]))).all():
        raise DataError(
            f"{path} does not hold (z, y, x, class) rows within {grid.shape[::-1]} and classes "
            f"up to {label_space.num_classes}; its axes are swapped, or it is another benchmark's, "
            f"such as SurroundOcc's. {remedy}"
        )
    columns = torch.from_numpy(rows.astype(np.int64))
    labels = columns[:, 3].masked_fill(columns[:, 3] == 0, NOISE)
    return Occupancy.by_majority(grid, columns[:, :3], labels)


def write_occupancy(path: Path, occupancy: Occupancy) -> None:
    write_file(path, occupancy_bytes(occupancy))


def occupancy_bytes(occupancy: Occupancy) -> bytes:
    classes = occupancy.labels.masked_fill(occupancy.labels == NOISE, 0)
    return npy_bytes(torch.column_stack([occupancy.voxels.flip(1), classes]).short().cpu().numpy())
