"""PLY files, in ascii and binary.

A labelled copy is the file's own bytes with properties inserted, because trimesh's exporter would
round the coordinates to float32 and drop the other elements.
"""

import re
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from trimesh.exchange.ply import load_ply

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import (
    Cloud,
    Columns,
    Marks,
    columns_of,
    mark_lines,
    marks_in,
    mount_in,
    records_of,
    remark_lines,
    remarks_in,
    write_lines_with,
)

# The vertices must be the first element. The groups are (1) the header up to their last property,
# (2) their number, (3) the rest of the header, and (4) its line ending.
_HEADER = re.compile(
    rb"(ply\s(?:(?!element).*\n)*element +vertex +(\d+)\s*?\n"
    rb"(?:(?:property +(?!list)|comment).*\n)*)"
    rb"((?:(?!property)(?:.*\n)*?)??end_header *(\r?\n))"
)
_LONGEST_HEADER = 1 << 16  # bytes
_NUMPY_NAMES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}
_TYPES = {"uint8": "uchar", "float32": "float", "float64": "double"}


def read(path: Path) -> Cloud:
    """Read the vertices of a PLY file, with any comments that ringvox wrote."""
    with path.open("rb") as file:
        header = _HEADER.match(file.read(_LONGEST_HEADER))
    if header is None:
        raise DataError(f"{path} does not start with plain vertices. Save it as a point cloud.")
    count = int(header[2])
    remarks = remarks_in(header[0])
    if not remarks:  # ringvox's own maps may be of any size
        require_scan_size(path, count)
    content = path.read_bytes()
    alone = BytesIO(_vertices_alone(header, content[header.end() :]))
    vertices = load_ply(alone, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
    data = vertices.get("data", np.zeros(0, list(vertices["properties"].items())))
    columns = (
        {n: c.ravel() for n, c in data.items()} if isinstance(data, dict) else columns_of(data)
    )
    lengths = {len(column) for column in columns.values()}
    if columns.keys() != vertices["properties"].keys() or lengths != {count}:
        raise DataError(
            f"{path} is cut short: it lacks some of its {count:,} vertices. Copy it again."
        )
    write = partial(_write, header, content, columns)
    marks, mount = marks_in(header[0]), mount_in(header[0])
    return Cloud(str(path), path.name, columns, write, marks=marks, remarks=remarks, mount=mount)


def write_new(
    columns: Columns, remarks: Sequence[str], file: BinaryIO, added: Columns, marks: Marks
) -> None:
    """Write a new binary PLY of `columns` and `added`, with `remarks` in its header."""
    every = {**columns, **added}
    lines = [b"ply", b"format binary_little_endian 1.0", *remark_lines("comment", remarks)]
    lines += [*mark_lines("comment", added, marks), b"element vertex %d" % len(every["x"])]
    file.writelines(line + b"\n" for line in [*lines, *_properties(every), b"end_header"])
    file.write(records_of(every).tobytes())


def _properties(columns: Columns) -> list[bytes]:
    return [f"property {_TYPES[c.dtype.name]} {name}".encode() for name, c in columns.items()]


def _vertices_alone(header: re.Match, body: bytes) -> bytes:
    """Cut a PLY down to its vertices, since trimesh fails on some other elements of PCL's."""
    lines = [line for line in header[1].splitlines() if not line.startswith((b"comment", b"obj_"))]
    if re.search(rb"format +ascii", header[1]):
        body = b"\n".join(body.splitlines()[: int(header[2])])
    else:
        kinds = [line.split()[1].decode() for line in lines if line.startswith(b"property")]
        size = sum(np.dtype(_NUMPY_NAMES.get(kind, kind)).itemsize for kind in kinds)
        body = body[: size * int(header[2])]
    return b"\n".join([*lines, b"end_header", body])


def _write(
    header: re.Match,
    content: bytes,
    columns: Columns,
    file: BinaryIO,
    added: Columns,
    marks: Marks,
) -> None:
    """Write the labelled copy: the original's bytes, with `added` appended to each vertex."""
    start, _, rest_of_header, newline = header.groups()
    count = int(header[2])
    body = content[header.end() :]
    lines_of_marks = b"".join(line + newline for line in mark_lines("comment", added, marks))
    file.write(re.sub(rb"(?m)^(?=element)", lines_of_marks, start, count=1))
    file.write(b"".join(line + newline for line in _properties(added)) + rest_of_header)
    if re.search(rb"format +ascii", start):
        lines = body.splitlines(keepends=True)
        write_lines_with(file, lines[:count], added, newline)
        file.writelines(lines[count:])
    else:
        order = ">" if re.search(rb"format +binary_big", start) else "<"
        ordered = {name: c.astype(order + c.dtype.str[1:]) for name, c in added.items()}
        file.write(records_of({**columns, **ordered}).tobytes())
        file.write(body[sum(column.nbytes for column in columns.values()) :])
