"""Bare arrays, which name no columns: .bin files of float32, and .npy. Their copies are PCD."""

import re
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.io.binary import MAX_WIDTH, in_words, is_not_float32, likely_width, require_scan_size
from ringvox.io.clouds.cloud import (
    Cloud,
    Columns,
    Marks,
    columns_of,
    copy_name,
    distinctly_named,
    require_few_values,
)
from ringvox.io.documents import map_npy

_SAVE_ROWS = "Save one row for each point: x, y, z and intensity."
_FEW_VALUES = 200  # a file with fewer non-zero floats may be taken as 4 or 5 wide by its size
_MOST_RINGS = 256
_WIDER_IN_PCD = {"b1": "u1", "f2": "<f4"}  # PCD has neither booleans nor half floats


def read(path: Path, columns: str | None) -> Cloud:
    """Read a .bin or .npy scan. `columns` names its columns, as in "x,y,z,intensity"."""
    if path.suffix.lower() == ".npy":
        return cloud_of(map_npy(path, _SAVE_ROWS), str(path), copy_name(path), columns)
    rows = _read_bin(path, len(_names(columns)))
    has_rings = rows.shape[1] == 5 and _are_rings(rows[:, 4])
    return cloud_of(rows, str(path), copy_name(path), columns, has_rings)


def cloud_of(
    values: NDArray, source: str, name: str, columns: str | None, has_rings: bool = False
) -> Cloud:
    """Make a cloud from a structured array, or from (N, C) or (H, W, C) rows of numbers.

    Unless `columns` names them, the columns of rows are x, y, z, intensity and, with `has_rings`,
    the ring.
    """
    fields = [values.dtype[field] for field in values.dtype.names or ()]
    names = _names(columns)
    if not all(each.base.kind in "fiub" for each in fields):
        raise DataError(f"{source} has a field that is not numbers. Save it without that field.")
    if fields:
        require_scan_size(source, values.size)
        require_few_values(source, sum(each.itemsize // each.base.itemsize for each in fields))
        return as_pcd(source, name, columns_of(np.array(values).reshape(-1)))
    width = values.shape[-1] if values.ndim in (2, 3) and values.dtype.kind in "fiu" else 0
    if not 3 <= width <= max(MAX_WIDTH, len(names)):
        raise DataError(f"{source} holds {values.dtype} {values.shape}. {_SAVE_ROWS}")
    require_scan_size(source, values.size // width)
    if names and len(names) != width:
        raise DataError(_width_mismatch(source, width, len(names)))
    usual = ["x", "y", "z", "intensity", "ring"][: min(width, 5 if has_rings else 4)]
    usual += [f"column_{number}" for number in range(len(usual), width)]
    named = zip(names or usual, np.array(values).reshape(-1, width).T, strict=True)
    return as_pcd(source, name, distinctly_named(named), bare=not names)


def as_pcd(source: str, name: str, columns: Columns, bare: bool = False) -> Cloud:
    """Make a cloud whose labelled copy is a PCD, adapting its names and dtypes to that format."""
    converted = []
    for field, column in columns.items():
        code = column.dtype.str[1:]
        dtype = _WIDER_IN_PCD.get(code, f"<{code}")
        converted.append(("_".join(field.split()), column.astype(dtype, copy=False)))
    storable = distinctly_named(converted)
    return Cloud(source, name, storable, partial(_write, storable), bare=bare)


def _write(columns: Columns, file: BinaryIO, added: Columns, marks: Marks) -> None:
    from ringvox.io.clouds.pcd import write_new  # only writing needs the `scans` extra

    write_new(columns, (), file, added, marks)


def _names(columns: str | None) -> list[str]:
    return re.findall(r"[^\s,\[\]]+", columns or "")


def _read_bin(path: Path, stated: int) -> NDArray:
    """Read a .bin as (N, width), checking the `stated` width or, if that is 0, guessing it."""
    size = path.stat().st_size
    require_scan_size(path, size // (4 * max(stated, 5)))
    floats = np.fromfile(path, "<f4")
    if is_not_float32(floats):
        raise DataError(
            f"{path} does not hold float32, as a .bin must. If it is a scan, save it as .npy."
        )
    width = likely_width(floats)
    if width and 0 < stated <= MAX_WIDTH and width != stated and size % (4 * width) == 0:
        raise DataError(
            f"{_width_mismatch(path, width, stated)} If it has {stated}, save it as .npy."
        )
    if not (stated or width):
        fitting = [n for n in (4, 5) if size % (4 * n) == 0]
        if np.count_nonzero(np.nan_to_num(floats)) >= _FEW_VALUES or not fitting:
            raise DataError(
                f"{path} does not show how many floats a point has. "
                "Name them in order with --columns, between commas."
            )
        width = max(fitting) if _are_rings(floats[4::5]) else min(fitting)
    width = stated or width or 4
    if size % (4 * width):
        raise DataError(
            f"{path} ends part way through a point of {in_words(width)} floats, so it is cut short "
            "or has a header. Copy it again, or save it as .npy."
        )
    return floats.reshape(-1, width)


def _are_rings(column: NDArray) -> bool:
    return bool(np.isin(column, np.arange(_MOST_RINGS)).all())


def _width_mismatch(source: object, width: int, stated: int) -> str:
    return (
        f"{source} has {in_words(width)} values a point, but {stated} columns were named, here or "
        f"in the checkpoint's training. Name all {width} in order with --columns."
    )
