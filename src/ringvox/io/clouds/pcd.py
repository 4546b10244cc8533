"""PCD: ascii, binary and binary_compressed.

pypcd4 is given numbers for the fields' names, since it cuts a name at a bracket or a #.
"""

import re
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pypcd4 import Encoding, MetaData, PointCloud

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import Cloud, Columns, columns_of, records_of, write_lines_with


def read(path: Path) -> Cloud:
    with path.open("rb") as file:
        entries: dict[str, list[str]] = {}
        for line in islice(file, 100):
            key, *values = line.decode("utf-8-sig", "surrogateescape").split() or ["#"]
            entries[key] = values
            if key == "DATA":
                break
        names = entries["FIELDS"]
        entries = {"COUNT": ["1"] * len(names)} | entries | {"FIELDS": _numbers(names)}
        if {len(entries[key]) for key in ("SIZE", "TYPE", "COUNT")} != {len(names)}:
            raise DataError(f"{path} has not one SIZE and TYPE for each of its FIELDS. Mend them.")
        header = MetaData.parse_header([" ".join([key, *each]) for key, each in entries.items()])
        require_scan_size(path, header.points)
        body = file.read()
    records = _records(header, body)
    if len(records) != header.points:
        raise DataError(
            f"{path} has {len(records):,} points, but its header says {header.points:,}. "
            "Save or copy it again."
        )
    columns = {}
    for key, column in columns_of(records).items():
        number, _, part = key.partition("__")
        name = names[int(number)] + f"_{part}" * bool(part)
        columns[f"{name}_{number}" if name in columns else name] = column  # padding is all `_`
    return Cloud(str(path), path.name, columns, partial(_write, header, names, columns, body))


def write_new(file: BinaryIO, columns: Columns) -> None:
    count = len(next(iter(columns.values())))
    bare = MetaData(
        fields=(), size=(), type=(), count=(), points=count, width=count, data=Encoding.BINARY
    )
    storable = {"_".join(name.split()): c.astype(_storable(c.dtype)) for name, c in columns.items()}
    _write(bare, [], {}, b"", file, storable)


def _numbers(names: Sequence[str]) -> list[str]:
    return [str(number) for number in range(len(names))]


def _records(header: MetaData, body: bytes) -> np.ndarray:
    if not header.points:
        return np.zeros(0, header.build_dtype())
    if header.data == Encoding.ASCII:  # pypcd4 takes only single spaces
        return np.loadtxt(BytesIO(body), header.build_dtype(), ndmin=1)
    return PointCloud.from_fileobj(BytesIO(header.compose_header().encode() + body)).pc_data


def _storable(dtype: np.dtype) -> str:
    """PCD is little-endian, and has neither booleans nor half floats."""
    return {"b1": "u1", "f2": "<f4"}.get(dtype.str[1:], f"<{dtype.str[1:]}")


def _write(
    header: MetaData,
    names: list[str],
    columns: Columns,
    body: bytes,
    file: BinaryIO,
    added: Columns,
) -> None:
    names = [*names, *added]
    header = header.derive(
        fields=tuple(_numbers(names)),
        size=(*header.size, *(column.itemsize for column in added.values())),
        type=(*header.type, *(column.dtype.kind.upper() for column in added.values())),
        count=(*header.count, *(1 for _ in added)),
    )
    content = BytesIO()
    if header.data == Encoding.ASCII:
        content.write(header.compose_header().encode())
        write_lines_with(
            content, [line for line in body.splitlines() if line.strip()], added, b"\n"
        )
    else:
        records = records_of({**columns, **added}).view(header.build_dtype())
        PointCloud(header, records).save(content, header.data)
    fields = " ".join(["FIELDS", *names]).encode(errors="surrogateescape")
    file.write(re.sub(rb"FIELDS.*", lambda _: fields, content.getvalue(), count=1))
