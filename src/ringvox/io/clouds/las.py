"""LAS and LAZ. Labels become extra bytes; the classification field is left as it is."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

import laspy
import numpy as np

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import Cloud, Columns


def read(path: Path) -> Cloud:
    with laspy.open(path) as file:
        count, compressed = file.header.point_count, file.header.are_points_compressed
        require_scan_size(path, count)
        if compressed and not laspy.LazBackend.detect_available():
            raise ModuleNotFoundError(name="lazrs")
        las = file.read()
    if len(las.points) != count:
        raise DataError(f"{path} lacks some of its {count:,} points. Save or copy it again.")
    # X, Y and Z are the stored integers, and x, y and z their values.
    names = [name.lower() if name in "XYZ" else name for name in las.point_format.dimension_names]
    columns = {name: np.array(las[name]) for name in names}
    return Cloud(str(path), path.name, columns, partial(_write, las, compressed), intensity_bits=16)


def _write(las: laspy.LasData, compressed: bool, file: BinaryIO, added: Columns) -> None:
    described = [each for vlr in las.vlrs.get("ExtraBytesVlr") for each in vlr.extra_bytes_structs]
    las.add_extra_dims([laspy.ExtraBytesParams(name, c.dtype) for name, c in added.items()])
    # laspy describes the earlier ones anew, without their no-data values.
    las.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[: len(described)] = described
    for name, column in added.items():
        las[name] = column
    las.write(file, do_compress=compressed)
