"""Occupancy as Occ3D stores it: an .npz of arrays that have a value for every voxel."""

import zipfile
import zlib
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.io.binary import require_file
from ringvox.structures import Grid

_UNREADABLE = (
    OSError, ValueError, EOFError, MemoryError, OverflowError, RuntimeError, TokenError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip
_HEADER = 2**16  # bytes; the most that an array may take besides its values


def read_grids(
    path: Path, limits: Mapping[str, int], grid: Grid, remedy: str
) -> list[NDArray[np.uint8]]:
    """The (X, Y, Z) array of each name, whose values must be whole, and from 0 to its limit."""
    require_file(path, remedy)
    try:
        with zipfile.ZipFile(path) as archive:
            held = [name.removesuffix(".npy") for name in archive.namelist()]
            if missing := [name for name in limits if f"{name}.npy" not in archive.namelist()]:
                raise DataError(f"{path} has no array {missing[0]}, but {held[:5]}. {remedy}")
            if max(each.file_size for each in archive.infolist()) > 64 * grid.size + _HEADER:
                raise DataError(f"{path} is too large for {grid.shape} voxels. {remedy}")
            arrays = [np.lib.format.read_array(archive.open(f"{name}.npy")) for name in limits]
    except _UNREADABLE:
        raise DataError(f"{path} is damaged, or is not an .npz of numbers. {remedy}") from None
    for array, (name, limit) in zip(arrays, limits.items(), strict=True):
        if array.shape != grid.shape or array.dtype.kind not in "iuf" + "b" * (limit == 1):
            raise DataError(
                f"{path} has {name} as {array.dtype} {array.shape}, not as numbers on "
                f"{grid.shape} voxels. {remedy}"
            )
        if not 0 <= array.min() <= array.max() <= limit or (array != array.astype(np.uint8)).any():
            raise DataError(f"{path} has values in {name} besides 0 to {limit}. {remedy}")
    return [array.astype(np.uint8) for array in arrays]


def npz_bytes(*unnamed: NDArray, **named: Any) -> bytes:
    np.savez_compressed(content := BytesIO(), *unnamed, **named)
    return content.getvalue()
