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
    """The (X, Y, Z) array of each name, whose values must be whole, and from 0 to its limit.

    A name like "arr_0 or pred" stands for the first of those that the file has.
    """
    require_file(path, remedy)
    try:
        with zipfile.ZipFile(path) as archive:
            held = [name.removesuffix(".npy") for name in archive.namelist()]
            stored = [_stored_name(name, archive) for name in limits]
            if None in stored:
                missing = list(limits)[stored.index(None)]
                raise DataError(f"{path} has no array {missing}, but {held[:5]}. {remedy}")
            if max(each.file_size for each in archive.infolist()) > 64 * grid.size + _HEADER:
                raise DataError(f"{path} is too large for {grid.shape} voxels. {remedy}")
            arrays = [np.lib.format.read_array(archive.open(str(name))) for name in stored]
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


def _stored_name(name: str, archive: zipfile.ZipFile) -> str | None:
    candidates = (f"{each}.npy" for each in name.split(" or "))
    return next((each for each in candidates if each in archive.namelist()), None)


def npz_bytes(*unnamed: NDArray, **named: Any) -> bytes:
    np.savez_compressed(content := BytesIO(), *unnamed, **named)
    return content.getvalue()
