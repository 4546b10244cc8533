"""Occupancy files: a .npy row for each occupied voxel, or an .npz of dense arrays.

OpenOccupancy and SurroundOcc store rows, and Occ3D stores dense arrays.
"""

import zipfile
import zlib
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.io.documents import map_npy
from ringvox.io.files import npy_bytes, require_file, write_file
from ringvox.structures import NOISE, Grid, LabelSpace, Occupancy

Axes = Literal["zyx", "xyz"]
"""The order of a row's voxel indices: OpenOccupancy's, or SurroundOcc's."""

_UNREADABLE = (
    OSError, ValueError, EOFError, MemoryError, OverflowError, RuntimeError, TokenError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip
# An .npz is not unpacked if an array in it is larger than these allow.
_MOST_BYTES_PER_VOXEL = 64
_MOST_HEADER_BYTES = 2**16


def read_occupancy(
    path: Path, remedy: str, label_space: LabelSpace, axes: Axes = "zyx"
) -> Occupancy:
    """Read a .npy of occupied voxels, on the grid of `label_space`.

    A row has three voxel indices in the order `axes`, perhaps three velocities, and a class, where
    0 means noise. Rows that share a voxel are settled by majority.
    """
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
    """Write a .npy with an int16 row of three indices and a class for each occupied voxel."""
    write_file(path, occupancy_bytes(occupancy, axes))


def occupancy_bytes(occupancy: Occupancy, axes: Axes = "zyx") -> bytes:
    """Encode the occupied voxels as a .npy of (M, 4) int16: indices, then class (0 is noise)."""
    classes = occupancy.labels.masked_fill(occupancy.labels == NOISE, 0)
    indices = (occupancy.voxels[:, "xyz".index(axis)] for axis in axes)
    return npy_bytes(torch.column_stack([*indices, classes]).short().cpu().numpy())


def read_grids(
    path: Path, limits: Mapping[str, int], grid: Grid, remedy: str
) -> list[NDArray[np.uint8]]:
    """Read (X, Y, Z) uint8 arrays from an .npz, in the order of `limits`.

    `limits` maps each array's name to the largest integer that it may hold. A name such as
    "arr_0 or pred" stands for the first of those that the file has.
    """
    require_file(path, remedy)
    try:
        with zipfile.ZipFile(path) as archive:
            held = [name.removesuffix(".npy") for name in archive.namelist()]
            stored = [_stored_name(name, archive) for name in limits]
            if None in stored:
                missing = list(limits)[stored.index(None)]
                raise DataError(f"{path} has no array {missing}, but {held[:5]}. {remedy}")
            largest = max(each.file_size for each in archive.infolist())
            if largest > _MOST_BYTES_PER_VOXEL * grid.size + _MOST_HEADER_BYTES:
                raise DataError(f"{path} is too large for {grid.shape} voxels. {remedy}")
            arrays = [np.lib.format.read_array(archive.open(str(name))) for name in stored]
    except _UNREADABLE:
        raise DataError(f"{path} is damaged, or is not an .npz of numbers. {remedy}") from None
    for array, (name, limit) in zip(arrays, limits.items(), strict=True):
        kinds = "iufb" if limit == 1 else "iuf"  # only a mask may be boolean
        if array.shape != grid.shape or array.dtype.kind not in kinds:
            raise DataError(
                f"{path} has {name} as {array.dtype} {array.shape}, not as numbers on "
                f"{grid.shape} voxels. {remedy}"
            )
        if not 0 <= array.min() <= array.max() <= limit or (array != array.astype(np.uint8)).any():
            raise DataError(f"{path} has values in {name} besides 0 to {limit}. {remedy}")
    return [array.astype(np.uint8) for array in arrays]


def _stored_name(name: str, archive: zipfile.ZipFile) -> str | None:
    candidates = (f"{each}.npy" for each in name.split(" or "))
    return next((each for each in candidates if each in archive.namelist()), None)


def npz_bytes(*unnamed: NDArray, **named: Any) -> bytes:
    """Encode arrays as a compressed .npz file in memory."""
    content = BytesIO()
    np.savez_compressed(content, *unnamed, **named)
    return content.getvalue()
