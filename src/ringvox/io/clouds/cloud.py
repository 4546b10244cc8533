"""`Cloud`, which the reader of every format returns, and the helpers that the formats share.

`ringvox label` writes a labelled copy of each scan: the same file with fields added, and with
comments in its header that say which fields those are.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError, RingvoxError

Columns = Mapping[str, NDArray]
"""A cloud's fields by name, each an (N,) array."""

# Each comment that ringvox puts in a file's header starts with one of these.
MARK = "ringvox added"  # then the name of an added field, and the checksum of all fields
MOUNT = "ringvox mount"  # then the mount and units that the scan was read with, as JSON
_REMARK = "ringvox says"  # then a line about the contents, such as the voxel size or a class

_MOST_VALUES = 4096  # per point; PCL's longest descriptor has 1,960


class Marks(NamedTuple):
    """The values that ringvox records in the header of a labelled copy."""

    checksum: str  # of all the copy's fields, which shows whether it was edited later
    mount: str = ""  # the mount and units as JSON; empty if they are as in training


@dataclass(frozen=True)
class MessageHeader:
    """The times and coordinate frame of one point cloud message in a bag."""

    stamp: int  # nanoseconds, by the sensor's clock
    logged: int  # nanoseconds, by the recorder's clock
    frame: str  # the name of the points' coordinate frame
    rows: int = 1  # the height of an organised cloud

    @property
    def tf_frame(self) -> str:
        """The frame's name as /tf spells it, without a leading slash."""
        return self.frame.lstrip("/")


@dataclass(frozen=True)
class Cloud:
    """A point cloud as its file stores it, with the means to write a labelled copy.

    Attributes:
        source: The file or bag message that it came from, for error messages.
        name: The relative path of its labelled copy. That of a bag's message includes folders.
        columns: Every field, under the file's own names and in its own units.
        write_with: Writes the labelled copy, given a file, the added columns and the marks.
        intensity_bits: The width of the intensity field, if the format fixes it.
        viewpoint: The sensor's position and quaternion (w first), if a PCD states them.
        bare: Whether the file is an array that names no columns, so that their names are guesses.
        marks: The fields that ringvox added to this file, each with the file's checksum then.
        remarks: The lines in which a map, voxel file or bag of ringvox's describes its contents.
        mount: The mount and units that this file was labelled with, as JSON; or empty.
        envelope: The message's times and frame, if the cloud came from a bag.
        with_colours: Returns the cloud with (N, 3) RGB set. Only a format that cannot take
            colours as added columns has this.
    """

    source: str
    name: str
    columns: Columns
    write_with: Callable[[BinaryIO, Columns, Marks], None]
    intensity_bits: int | None = None
    viewpoint: tuple[float, ...] | None = None
    bare: bool = False
    marks: Mapping[str, str] = field(default_factory=dict)
    remarks: Sequence[str] = ()
    mount: str = ""
    envelope: MessageHeader | None = None
    with_colours: Callable[[NDArray[np.uint8]], "Cloud"] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def predicted(self) -> list[str]:
        """The names of the fields that ringvox added.

        Other programs may drop the header's marks, so the fields' names and types count too.
        """
        last = [(name, column.dtype.str[1:]) for name, column in self.columns.items()][-2:]
        added = set(self.marks)
        if last == [("label", "u1"), ("confidence", "f4")]:
            added |= {"label", "confidence"}
        return [name for name in self.columns if name in added or "ringvox_" in name]

    @property
    def is_unedited_copy(self) -> bool:
        """True for a labelled copy whose values are still those that ringvox wrote."""
        return bool(self.marks) and _checksum(self.columns) in self.marks.values()

    def copy_with(self, added: Columns, mount: str = "") -> bytes:
        """Return the bytes of the labelled copy: the original file plus the `added` columns."""
        content = BytesIO()  # a library that writes straight to a file may hide a full disk
        with explaining(self.source, "cannot be copied", "Convert it to another format."):
            self.write_with(content, added, Marks(_checksum({**self.columns, **added}), mount))
        return content.getvalue()


@contextmanager
def explaining(source: object, failure: str, remedy: str) -> Iterator[None]:
    """Turn any error that a format's library raises in the `with` block into a `DataError`."""
    try:
        yield
    except RingvoxError:
        raise
    except ModuleNotFoundError as error:
        raise DataError(
            f"{source} needs {error.name}. Install the extra: pip install 'ringvox[scans]'"
        ) from None
    except PermissionError:
        raise DataError(f"{source} may not be read by this user. Change its mode.") from None
    except Exception as error:
        cause = str(error).partition("\n")[0][:120].rstrip(".") or type(error).__name__
        raise DataError(f"{source} {failure} ({cause}). {remedy}") from None


def copy_name(path: Path) -> str:
    """Name the labelled copy of a scan file.

    A bare array's copy is a PCD. A COPC file's copy is plain LAZ, so it gets a second .laz.
    """
    name = path.name.lower()
    if name.endswith((".bin", ".npy")):
        return f"{path.name}.pcd"
    if name.endswith(".copc.laz"):
        return f"{path.name}.laz"
    return path.name


def mark_lines(comment: str, added: Columns, marks: Marks) -> list[bytes]:
    """Make the header lines that list the `added` fields, each starting with `comment`."""
    lines = [f"{MARK} {name} {marks.checksum}" for name in added]
    if marks.mount:
        lines.append(f"{MOUNT} {marks.mount}")
    return [f"{comment} {line}".encode() for line in lines]


def mount_in(header: bytes) -> str:
    """Find the mount that a header records for its latest labels, as JSON; or an empty string."""
    return "".join(re.findall(rf"{MOUNT} ([^\r\n]*)", header.decode("latin-1"))[-1:])


def marks_in(header: bytes) -> dict[str, str]:
    """Find the fields that a header says ringvox added, each with its checksum."""
    return dict(re.findall(rf"{MARK} (\w+) (\w+)", header.decode("latin-1")))


def remark_lines(comment: str, remarks: Iterable[str]) -> list[bytes]:
    """Encode `remarks` as header lines, each starting with `comment`."""
    return [f"{comment} {_REMARK} {quote(remark, ' ,#')}".encode() for remark in remarks]


def remarks_in(header: bytes) -> list[str]:
    """Decode the remarks that ringvox wrote in a header."""
    return [*map(unquote, re.findall(rf"{_REMARK} ([^\r\n]*)", header.decode("latin-1")))]


def colour_columns(colours: NDArray[np.uint8], packed: bool) -> Columns:
    """Turn (N, 3) RGB into one `packed` field, as in PCD and ROS, or into three, as in PLY."""
    if packed:
        return {"rgb": colours @ np.array([1 << 16, 1 << 8, 1], "<u4")}
    return dict(zip(("red", "green", "blue"), colours.T, strict=True))


def with_free_names(added: Columns, cloud: Cloud) -> Columns:
    """Prefix the `added` columns with `ringvox_` until none has the name of a cloud's field."""
    while {name.lower() for name in cloud.columns} & added.keys():
        added = {f"ringvox_{name}": column for name, column in added.items()}
    return added


def require_few_values(source: object, values: int) -> None:
    """Raise if a header declares absurdly many values per point, before any are allocated."""
    if values > _MOST_VALUES:
        raise DataError(
            f"{source} declares {values:,} values for each point, which no scan has. Export it "
            "again, with only the fields that you need."
        )


def columns_of(records: NDArray) -> Columns:
    """Split a structured array into columns. A vector field becomes `name_0`, `name_1`, ..."""
    return {
        "_".join([name, *map(str, part)]): records[name][:, *part]
        for name in records.dtype.names or ()
        for part in np.ndindex(records.dtype[name].shape)
    }


def distinctly_named(columns: Iterable[tuple[str, NDArray]]) -> Columns:
    """Collect named columns, and append its position to any name that is empty or repeated."""
    named: dict[str, NDArray] = {}
    for name, column in columns:
        while name in named or not name:
            name = f"{name}_{len(named)}"
        named[name] = column
    return named


def write_lines_with(file: BinaryIO, lines: Iterable[bytes], added: Columns, end: bytes) -> None:
    """Write each line of a text file unchanged, followed by its point's `added` values."""
    for line, *values in zip(lines, *added.values(), strict=True):
        file.write(b" ".join([line.rstrip(), *(str(value).encode() for value in values)]) + end)


def records_of(columns: Columns) -> NDArray:
    """Pack columns into a structured array without padding, keeping each one's dtype."""
    return np.rec.fromarrays(
        list(columns.values()), dtype=[(n, c.dtype) for n, c in columns.items()]
    )


def has_return(xyz: NDArray) -> NDArray[np.bool_]:
    """Mask the (N, 3) points that are real returns. Drivers store a miss as NaN or as zeros."""
    return np.isfinite(xyz).all(1) & xyz.any(1)


def _checksum(columns: Columns) -> str:
    total = 0
    for column in columns.values():
        total = zlib.crc32(column.astype(column.dtype.newbyteorder("<")).tobytes(), total)
    return f"{total:08x}"
