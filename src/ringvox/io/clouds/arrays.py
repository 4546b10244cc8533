"""Bare arrays: KITTI's and nuScenes' .bin, and .npy. Their labelled copies are PCD files."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import Cloud, Columns, columns_of


def read(path: Path) -> Cloud:
    values = np.load(path, mmap_mode="r") if path.suffix.lower() == ".npy" else _read_bin(path)
    if values.dtype.names and all(values.dtype[n].base.kind in "fiub" for n in values.dtype.names):
        require_scan_size(path, values.size)
        columns = columns_of(np.array(values).reshape(-1))
    elif values.ndim in (2, 3) and 3 <= values.shape[-1] <= 16 and values.dtype.kind in "fiu":
        require_scan_size(path, values.size // values.shape[-1])
        rows = np.array(values).reshape(-1, values.shape[-1])
        columns = named_columns(rows, ringed=path.suffix.lower() == ".bin")
    else:
        raise DataError(
            f"{path} holds {values.dtype} {values.shape}. "
            "Save one row for each point: x, y, z and intensity."
        )
    return Cloud(str(path), f"{path.name}.pcd", columns, partial(write_as_pcd, columns))


def named_columns(points: NDArray, ringed: bool = False) -> Columns:
    """x, y, z and intensity, then the ring if they are `ringed`, as nuScenes' are."""
    names = ["x", "y", "z", "intensity", *["ring"] * ringed]
    names += [f"column_{number}" for number in range(len(names), points.shape[1])]
    return dict(zip(names, points.T, strict=False))


def write_as_pcd(columns: Columns, file: BinaryIO, added: Columns) -> None:
    from ringvox.io.clouds import pcd

    pcd.write_new(file, {**columns, **added})


def _read_bin(path: Path) -> NDArray:
    """The file does not say whether a point has four floats or five."""
    size = path.stat().st_size
    require_scan_size(path, size // 20)
    floats = np.fromfile(path, "<f4")
    if size % 20 == 0:
        five = floats.reshape(-1, 5)
        if path.name.endswith(".pcd.bin") or (size and _is_whole(five[:, 4]) and five.any()):
            return five
    if size % 16 or (floats[3::4] < 0).any():  # in any other layout, coordinates fall there
        raise DataError(
            f"{path} is truncated, or is neither KITTI's four float32 a point nor nuScenes' five. "
            "Copy it again, or save it as .npy."
        )
    return floats.reshape(-1, 4)


def _is_whole(column: NDArray) -> bool:
    return bool(np.isin(column, np.arange(256)).all())
