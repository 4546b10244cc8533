"""PCD files, in the encodings ascii, binary and binary_compressed.

pypcd4 cuts a field's name at a bracket or a #, so it is given numbers in place of the names.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from math import isfinite
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pypcd4 import Encoding, MetaData, PointCloud

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import (
    Cloud,
    Columns,
    Marks,
    columns_of,
    distinctly_named,
    mark_lines,
    marks_in,
    mount_in,
    records_of,
    remark_lines,
    remarks_in,
    require_few_values,
    write_lines_with,
)

_LAST_LINE = re.compile(rb"^[ \t]*DATA[ \t]+\w+.*\n?", re.MULTILINE)
_LONGEST_HEADER = 1 << 16  # bytes
_BEST_COMPRESSION = 100  # a header that implies more is wrong, since LZF reaches at most 88
_AT_ORIGIN = (0, 0, 0, 1, 0, 0, 0)  # the default VIEWPOINT


@dataclass(frozen=True)
class Header:
    """The parsed header of a PCD file."""

    layout: MetaData  # pypcd4's header, in which the fields are named 0, 1, 2, ...
    names: list[str]  # the fields' real names
    comments: list[bytes]


def read(path: Path) -> Cloud:
    """Read a PCD file, with its VIEWPOINT and any comments that ringvox wrote."""
    with path.open("rb") as file:
        start = file.read(_LONGEST_HEADER)
        if (last := _LAST_LINE.search(start)) is None:
            raise DataError(f"{path} has no PCD header that ends in DATA. Export it again as PCD.")
        header = _header(path, start[: last.end()].removeprefix(BOM_UTF8))
        body = start[last.end() :] + file.read()
    named = []
    for key, column in columns_of(_records(path, header.layout, body)).items():
        number, _, part = key.partition("__")
        name = header.names[int(number)]
        named.append((f"{name}_{part}" if part else name, column))
    columns = distinctly_named(named)
    comments = b"\n".join(header.comments)
    pose = header.layout.viewpoint
    has_viewpoint = pose != _AT_ORIGIN and all(map(isfinite, pose)) and any(pose[3:])
    return Cloud(
        str(path),
        path.name,
        columns,
        partial(_write, header, columns, body),
        viewpoint=pose if has_viewpoint else None,
        marks=marks_in(comments),
        mount=mount_in(comments),
        remarks=remarks_in(comments),
    )


def write_new(
    columns: Columns, remarks: Sequence[str], file: BinaryIO, added: Columns, marks: Marks
) -> None:
    """Write a new binary PCD of `columns` and `added`, with `remarks` in its header."""
    count = len(next(iter(columns.values())))
    empty = MetaData(
        fields=(), size=(), type=(), count=(), points=count, width=count, data=Encoding.BINARY
    )
    header = Header(empty, [], remark_lines("#", remarks))
    _write(_extended(header, columns), columns, b"", file, added, marks)


def _header(path: Path, text: bytes) -> Header:
    """Parse and check a PCD header, filling in the lines that older versions lack."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    words = (line.decode(errors="surrogateescape").split() for line in lines)
    entries = {key: values for key, *values in words if not key.startswith("#")}
    names = entries.get("FIELDS", entries.get("COLUMNS", []))
    entries.setdefault("COUNT", ["1"] * len(names))
    for key in ("SIZE", "TYPE", "COUNT"):
        if not names or len(entries.get(key, ())) != len(names):
            raise DataError(
                f"{path} has {len(names)} FIELDS, but {len(entries.get(key, ()))} values on its "
                f"{key} line. Give each field one there."
            )
    require_few_values(path, sum(abs(int(count)) for count in entries["COUNT"]))
    stored = [index for index, count in enumerate(entries["COUNT"]) if int(count)]
    entries |= {key: [entries[key][n] for n in stored] for key in ("SIZE", "TYPE", "COUNT")}
    entries |= {"FIELDS": _numbers(stored), "VERSION": ["0.7"]}  # older versions only lack lines
    if "POINTS" not in entries:
        raise DataError(f"{path} has no POINTS line. Add one to its header.")
    entries.setdefault("WIDTH", entries["POINTS"])
    layout = MetaData.parse_header([" ".join([key, *each]) for key, each in entries.items()])
    comments = [line for line in lines if line.startswith(b"#")]
    if not remarks_in(b"\n".join(comments)):  # ringvox's own maps may be of any size
        require_scan_size(path, layout.points)
    return Header(layout, [names[index] for index in stored], comments)


def _numbers(fields: Sequence[object]) -> list[str]:
    return [str(number) for number in range(len(fields))]


def _records(path: Path, layout: MetaData, body: bytes) -> np.ndarray:
    """Decode a PCD's body as a structured array, after checking its size against the header."""
    dtype = layout.build_dtype()
    points = layout.points
    if not points:
        return np.zeros(0, dtype)
    if layout.data == Encoding.ASCII:  # read here, since pypcd4 takes only single spaces
        rows = _rows(body)
        if len(rows) != points:
            raise DataError(
                f"{path} has {len(rows):,} points, but its header says {points:,}. "
                "Copy it again if it is cut short, or else correct POINTS."
            )
        return np.loadtxt(rows, dtype, ndmin=1)
    size = points * dtype.itemsize
    whole = False
    if layout.data == Encoding.BINARY:
        surplus = body[size:].strip(b"\0")  # PCL pads its files with zeros
        whole = size <= len(body) and len(surplus) < dtype.itemsize
    elif len(body) >= 8:  # a compressed body starts with its two sizes, as uint32
        packed, unpacked = np.frombuffer(body, "<u4", 2).tolist()
        whole = packed <= len(body) - 8 and unpacked == size <= packed * _BEST_COMPRESSION
    if not whole:
        raise DataError(
            f"{path} does not hold just the {points:,} points that its header declares. "
            "Copy it again if it is cut short, or else correct the header."
        )
    return PointCloud.from_fileobj(BytesIO(layout.compose_header().encode() + body)).pc_data


def _rows(body: bytes) -> list[bytes]:
    """Split an ascii body into its rows, without comments or blank lines."""
    return [row for line in body.splitlines() if (row := line.partition(b"#")[0]).strip()]


def _extended(header: Header, added: Columns) -> Header:
    """Return `header` with a field appended for each of the `added` columns."""
    names = [*header.names, *added]
    layout = header.layout
    layout = layout.derive(
        fields=tuple(_numbers(names)),
        size=(*layout.size, *(column.itemsize for column in added.values())),
        type=(*layout.type, *(column.dtype.kind.upper() for column in added.values())),
        count=(*layout.count, *(1 for _ in added)),
    )
    return Header(layout, names, header.comments)


def _write(
    header: Header, columns: Columns, body: bytes, file: BinaryIO, added: Columns, marks: Marks
) -> None:
    """Write the labelled copy in the original's encoding, keeping its comments."""
    header = _extended(header, added)
    content = BytesIO()
    layout, comments = header.layout, header.comments
    if layout.data == Encoding.ASCII:
        content.write(layout.compose_header().encode())
        write_lines_with(content, _rows(body), added, b"\n")
        comments = [*comments, *re.findall(rb"#[^\r\n]*", body)]
    else:
        records = records_of({**columns, **added}).view(layout.build_dtype())
        PointCloud(layout, records).save(content, layout.data)
    file.writelines(line + b"\n" for line in [*comments, *mark_lines("#", added, marks)])
    fields = " ".join(["FIELDS", *header.names]).encode(errors="surrogateescape")
    file.write(re.sub(rb"FIELDS.*", lambda _: fields, content.getvalue(), count=1))
