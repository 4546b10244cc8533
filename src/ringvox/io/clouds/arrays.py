"""Bare arrays: KITTI's and nuScenes' .bin, and .npy. Their labelled copies are PCD files."""

import re
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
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
from ringvox.io.widths import MAX_WIDTH, are_other_numbers, in_words, likely_width

_SAVE_ROWS = "Save one row for each point: x, y, z and intensity."


def read(path: Path, columns: str | None) -> Cloud:
    if path.suffix.lower() == ".npy":
        return cloud_of(map_npy(path, _SAVE_ROWS), str(path), copy_name(path), columns)
    rows = _read_bin(path, len(_names(columns)))
    ringed = rows.shape[1] == 5 and _are_rings(rows[:, 4])
    return cloud_of(rows, str(path), copy_name(path), columns, ringed)


def cloud_of(
    values: NDArray, source: str, name: str, columns: str | None, ringed: bool = False
) -> Cloud:
    """From named fields, or from rows, whose fifth column is the ring if they are `ringed`."""
    fields, names = [values.dtype[n] for n in values.dtype.names or ()], _names(columns)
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
        raise DataError(_other_width(source, width, len(names)))
    usual = ["x", "y", "z", "intensity", *["ring"] * ringed][:width]
    usual += [f"column_{number}" for number in range(len(usual), width)]
    named = zip(names or usual, np.array(values).reshape(-1, width).T, strict=True)
    return as_pcd(source, name, distinctly_named(named), bare=not names)


def as_pcd(source: str, name: str, columns: Columns, bare: bool = False) -> Cloud:
    """A cloud whose copy is a PCD, which has neither booleans, half floats nor spaces in names."""
    wider = {"b1": "u1", "f2": "<f4"}
    storable = distinctly_named(
        (
            "_".join(n.split()),
            c.astype(wider.get(c.dtype.str[1:], f"<{c.dtype.str[1:]}"), copy=False),
        )
        for n, c in columns.items()
    )
    return Cloud(source, name, storable, partial(_write, storable), bare=bare)


def _write(columns: Columns, file: BinaryIO, added: Columns, marks: Marks) -> None:
    from ringvox.io.clouds import pcd

    pcd.write_new(columns, (), file, added, marks)


def _names(columns: str | None) -> list[str]:
    return re.findall(r"[^\s,\[\]]+", columns or "")


def _read_bin(path: Path, stated: int) -> NDArray:
    """(N, width). The file does not say how wide it is, so its values must."""
    size = path.stat().st_size
    require_scan_size(path, size // (4 * max(stated, 5)))
    floats = np.fromfile(path, "<f4")
    if are_other_numbers(floats):
        raise DataError(
            f"{path} does not hold float32, as a .bin must. If it is a scan, save it as .npy."
        )
    width = likely_width(floats)
    if width and 0 < stated <= MAX_WIDTH and width != stated and size % (4 * width) == 0:
        raise DataError(f"{_other_width(path, width, stated)} If it has {stated}, save it as .npy.")
    if not (stated or width):
        fitting = [n for n in (4, 5) if size % (4 * n) == 0]
        if np.count_nonzero(np.nan_to_num(floats)) >= 200 or not fitting:
            raise DataError(
                f"{path} does not show how many floats a point has. "
                "Name them in order with --columns, between commas."
            )
        width = fitting[-1 if _are_rings(floats[4::5]) else 0]  # of a few points
    width = stated or width or 4
    if size % (4 * width):
        raise DataError(
            f"{path} ends part way through a point of {in_words(width)} floats, so it is cut short "
            "or has a header. Copy it again, or save it as .npy."
        )
    return floats.reshape(-1, width)


def _are_rings(column: NDArray) -> bool:
    return bool(np.isin(column, np.arange(256)).all())


def _other_width(source: object, width: int, stated: int) -> str:
    return (
        f"{source} has {in_words(width)} values a point, but {stated} columns were named, here or "
        f"in the checkpoint's training. Name all {width} in order with --columns."
    )
