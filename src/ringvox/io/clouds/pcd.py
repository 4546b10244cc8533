"""PCD: ascii, binary and binary_compressed."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pypcd4 import Encoding, MetaData, PointCloud

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import Cloud, Columns, columns_of, records_of


def read(path: Path) -> Cloud:
    with path.open("rb") as file:
        lines: list[str] = []
        for line in islice(file, 100):
            lines.append(line.decode("utf-8-sig").strip())
            if lines[-1].startswith("DATA"):
                break
        header = MetaData.parse_header(lines)
        require_scan_size(path, header.points)
        if header.data == Encoding.ASCII and header.points:  # pypcd4 takes only single spaces
            records = np.loadtxt(file, header.build_dtype(), ndmin=1)
        else:
            file.seek(0)
            records = (
                PointCloud.from_fileobj(file).pc_data
                if header.points
                else np.zeros(0, header.build_dtype())
            )
    if len(records) != header.points:
        raise DataError(
            f"{path} has {len(records):,} points, but its header says {header.points:,}. "
            "Save or copy it again."
        )
    columns = columns_of(records)
    return Cloud(str(path), path.name, columns, partial(_write, header, columns))


def write_new(file: BinaryIO, columns: Columns) -> None:
    count = len(next(iter(columns.values())))
    bare = MetaData(
        fields=(), size=(), type=(), count=(), points=count, width=count, data=Encoding.BINARY
    )
    storable = {
        "_".join(name.split()): column.astype(_storable(column.dtype))
        for name, column in columns.items()
    }
    _write(bare, {}, file, storable)


def _storable(dtype: np.dtype) -> str:
    """PCD is little-endian, and has neither booleans nor half floats."""
    return {"b1": "u1", "f2": "<f4"}.get(dtype.str[1:], f"<{dtype.str[1:]}")


def _write(header: MetaData, columns: Columns, file: BinaryIO, added: Columns) -> None:
    header = header.derive(
        fields=(*header.fields, *added),
        size=(*header.size, *(column.itemsize for column in added.values())),
        type=(*header.type, *(column.dtype.kind.upper() for column in added.values())),
        count=(*header.count, *(1 for _ in added)),
    )
    records = records_of({**columns, **added})
    if header.data == Encoding.ASCII:  # pypcd4 would round to ten decimals
        file.write(header.compose_header().encode())
        np.savetxt(file, records, "%s")
    else:
        PointCloud(header, records).save(file, header.data)
