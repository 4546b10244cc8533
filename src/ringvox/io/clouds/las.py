"""LAS and LAZ files. A copy has its labels as extra bytes, and keeps its classification."""

from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import laspy
import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError
from ringvox.io.binary import require_scan_size
from ringvox.io.clouds.cloud import MARK, MOUNT, Cloud, Columns, Marks, copy_name

_WITH_COLOURS = {0: 2, 1: 3, 4: 5, 6: 7, 9: 10}  # each point format without RGB, to its twin with
_BEST_COMPRESSION = 1000  # a header that implies more is wrong; real scans shrink about tenfold
_INTENSITY_BITS = 16
_TO_16_BITS = np.uint16(257)  # scales 0-255 to 0-65535


def read(path: Path) -> Cloud:
    """Read a LAS or LAZ file, after checking that it can hold the points that it declares."""
    with laspy.open(path) as file:
        header = file.header
        count = header.point_count
        compressed = header.are_points_compressed
        require_scan_size(path, count)
        if compressed and not laspy.LazBackend.detect_available():
            raise ModuleNotFoundError(name="lazrs")
        room = path.stat().st_size - header.offset_to_point_data
        if count * header.point_format.size > room * (_BEST_COMPRESSION if compressed else 1):
            raise DataError(
                f"{path} is cut short: it lacks some of its {count:,} points. Copy it again."
            )
        las = file.read()
    return _cloud(path, *_with_all_extra_bytes(las), compressed)


def _cloud(path: Path, las: laspy.LasData, descriptors: list[Any], compressed: bool) -> Cloud:
    # X, Y and Z are the stored integers, and x, y and z their values.
    names = [n.lower() if n in ("X", "Y", "Z") else n for n in las.point_format.dimension_names]
    columns = {name: np.array(las[name]) for name in names}
    notes = ((each.name, each.description) for each in las.point_format.extra_dimensions)
    marks = {name: note.split()[-1] for name, note in notes if note.startswith(MARK)}
    mount = "".join(each.record_data.decode("latin-1") for each in las.vlrs.get_by_id(MOUNT)[-1:])
    write = partial(_write, las, descriptors, compressed)

    def coloured(colours: NDArray[np.uint8]) -> Cloud:
        wider = laspy.convert(las, point_format_id=_WITH_COLOURS[las.point_format.id])
        wider.red, wider.green, wider.blue = colours.T * _TO_16_BITS
        return _cloud(path, wider, descriptors, compressed)

    with_colours = coloured if las.point_format.id in _WITH_COLOURS else None
    return Cloud(
        str(path),
        copy_name(path),
        columns,
        write,
        intensity_bits=_INTENSITY_BITS,
        marks=marks,
        mount=mount,
        with_colours=with_colours,
    )


def _with_all_extra_bytes(las: laspy.LasData) -> tuple[laspy.LasData, list[Any]]:
    """Return `las` with all of its extra-bytes fields, and the descriptor of each.

    A file may describe those fields in several records, of which laspy reads only the first.
    """
    size = las.point_format.size
    layout = laspy.PointFormat(las.point_format.id)
    descriptors = []
    for table in las.vlrs.get("ExtraBytesVlr"):
        for struct, field in zip(
            table.extra_bytes_structs, table.type_of_extra_dims(), strict=True
        ):
            if layout.size < size and field.name not in layout.dimension_names:
                layout.add_extra_dimension(field)
                descriptors.append(struct)
    if rest := size - layout.size:
        layout.add_extra_dimension(laspy.ExtraBytesParams("ExtraBytes", f"{rest}u1"))
    header = las.header
    header.point_format = layout
    points = laspy.PackedPointRecord(las.points.array.view(layout.dtype()), layout)
    return laspy.LasData(header, points), descriptors


def _write(
    las: laspy.LasData,
    descriptors: list[Any],
    compressed: bool,
    file: BinaryIO,
    added: Columns,
    marks: Marks,
) -> None:
    """Write the labelled copy, with the `added` columns as extra bytes."""
    for records in (las.vlrs, las.evlrs or []):  # COPC's index fits only the original file
        records[:] = [record for record in records if record.user_id != "copc"]
    note = f"{MARK} {marks.checksum}"
    if marks.mount:
        las.vlrs.append(laspy.VLR(MOUNT, 1, "", marks.mount.encode()))
    las.add_extra_dims([laspy.ExtraBytesParams(name, c.dtype, note) for name, c in added.items()])
    # laspy has just rewritten the earlier fields' descriptors without their no-data values.
    las.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[: len(descriptors)] = descriptors
    for name, column in added.items():
        las[name] = column
    las.write(file, do_compress=compressed)
