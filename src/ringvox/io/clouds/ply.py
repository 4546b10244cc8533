"""PLY. The copy is the file's own bytes with more properties put in, since trimesh's exporter
would round coordinates to float32 and drop the other elements."""

import re
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from trimesh.exchange.ply import load_ply

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import Cloud, Columns, columns_of, records_of

# The header up to the last property of the vertices, which must come first; then the rest of it.
_HEADER = re.compile(
    rb"(ply\s(?:(?!element).*\n)*element +vertex +(\d+)\s*?\n"
    rb"(?:(?:property +(?!list)|comment).*\n)*)"
    rb"((?:(?!property)(?:.*\n)*?)??end_header *(\r?\n))"
)
_TYPES = {"uint8": "uchar", "float32": "float"}


def read(path: Path) -> Cloud:
    with path.open("rb") as file:
        header = _HEADER.match(file.read(1 << 16))
    if header is None:
        raise DataError(f"{path} does not start with plain vertices. Save it as a point cloud.")
    count = int(header[2])
    require_scan_size(path, count)
    content = path.read_bytes()
    vertices = load_ply(BytesIO(content), skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
    data = vertices.get("data", np.zeros(0, list(vertices["properties"].items())))
    columns = (
        {n: c.ravel() for n, c in data.items()} if isinstance(data, dict) else columns_of(data)
    )
    if columns.keys() != vertices["properties"].keys() or {len(c) for c in columns.values()} != {
        count
    }:
        raise DataError(f"{path} lacks some of its {count:,} vertices. Save or copy it again.")
    return Cloud(str(path), path.name, columns, partial(_write, header, content, columns))


def _write(
    header: re.Match, content: bytes, columns: Columns, file: BinaryIO, added: Columns
) -> None:
    start, count, newline, body = header[1], int(header[2]), header[4], content[header.end() :]
    properties = (f"property {_TYPES[c.dtype.name]} {name}".encode() for name, c in added.items())
    file.write(start + b"".join(line + newline for line in properties) + header[3])
    if re.search(rb"format +ascii", start):
        lines = body.splitlines(keepends=True)
        for line, *values in zip(lines, *added.values(), strict=False):
            file.write(b" ".join([line.rstrip(), *(str(v).encode() for v in values)]) + newline)
        file.writelines(lines[count:])
    else:
        order = ">" if re.search(rb"format +binary_big", start) else "<"
        ordered = {name: c.astype(order + c.dtype.str[1:]) for name, c in added.items()}
        file.write(records_of({**columns, **ordered}).tobytes())
        file.write(body[sum(column.nbytes for column in columns.values()) :])
