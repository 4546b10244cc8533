"""What every format's reader gives."""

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

MARK = "ringvox added"
"""How a copy's header names each of our fields. The checksum of all its values follows."""

REMARK, MOUNT = "ringvox says", "ringvox mount"

_MOST_VALUES = 4096  # a point; PCL's longest descriptor has 1,960


class Marks(NamedTuple):
    """What a copy's header says of it."""

    checksum: str
    mount: str = ""  # as `mount_text` gives it


@dataclass(frozen=True)
class MessageHeader:
    """What a bag says of a message, besides its points."""

    stamp: int  # nanoseconds, by the sensor's clock
    logged: int  # the same, by the recorder's
    frame: str
    rows: int = 1  # of an organised cloud

    @property
    def tf_frame(self) -> str:
        """As /tf has it, to which a leading slash means nothing."""
        return self.frame.lstrip("/")


@dataclass(frozen=True)
class Cloud:
    source: str  # for messages
    name: str  # of its labelled copy; a bag's has folders in it
    columns: Columns  # (N,) each, by the file's own names
    write_with: Callable[[BinaryIO, Columns, Marks], None]  # the copy, with more columns
    intensity_bits: int | None = None  # if the format says how wide intensity is
    viewpoint: tuple[float, ...] | None = None  # the sensor's position and quaternion, w first
    bare: bool = False  # the columns' names are only the usual ones for an array
    marks: Mapping[str, str] = field(default_factory=dict)  # by our fields, the checksum
    remarks: Sequence[str] = ()  # what a file of voxels, or a bag, of ours says of its contents
    mount: str = ""  # as a copy's `Marks` have it
    envelope: MessageHeader | None = None
    # If its format has a place for (N, 3) colours that they cannot simply be added to.
    with_colours: Callable[[NDArray[np.uint8]], "Cloud"] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    @property
    def predicted(self) -> list[str]:
        """The fields that ringvox added. Other programs may drop the marks, but keep the fields."""
        last = [(name, column.dtype.str[1:]) for name, column in self.columns.items()][-2:]
        unmarked = ["label", "confidence"] * (last == [("label", "u1"), ("confidence", "f4")])
        return [n for n in self.columns if n in (*self.marks, *unmarked) or "ringvox_" in n]

    @property
    def is_unedited_copy(self) -> bool:
        return bool(self.marks) and checksum_of(self.columns) in self.marks.values()

    def copy_with(self, added: Columns, mount: str = "") -> bytes:
        content = BytesIO()  # straight to a file, a writer may hide a full disk
        with explaining(self.source, "cannot be copied", "Convert it to another format."):
            self.write_with(content, added, Marks(checksum_of({**self.columns, **added}), mount))
        return content.getvalue()


@contextmanager
def explaining(source: object, failure: str, remedy: str) -> Iterator[None]:
    """Inside it, whatever a format's library raises becomes a short error."""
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
    """A bare array's copy is a PCD. Other programs would take one with COPC's ending for COPC."""
    name = path.name.lower()
    return (
        path.name + ".pcd" * name.endswith((".bin", ".npy")) + ".laz" * name.endswith(".copc.laz")
    )


def mark_lines(comment: str, added: Columns, marks: Marks) -> list[bytes]:
    lines = [f"{MARK} {name} {marks.checksum}" for name in added]
    lines += [f"{MOUNT} {marks.mount}"] * bool(marks.mount)
    return [f"{comment} {line}".encode() for line in lines]


def mount_in(header: bytes) -> str:
    """That of its latest labels."""
    return "".join(re.findall(rf"{MOUNT} ([^\r\n]*)", header.decode("latin-1"))[-1:])


def marks_in(header: bytes) -> dict[str, str]:
    return dict(re.findall(rf"{MARK} (\w+) (\w+)", header.decode("latin-1")))


def remark_lines(comment: str, remarks: Iterable[str]) -> list[bytes]:
    return [f"{comment} {REMARK} {quote(remark, ' ,#')}".encode() for remark in remarks]


def remarks_in(header: bytes) -> list[str]:
    return [*map(unquote, re.findall(rf"{REMARK} ([^\r\n]*)", header.decode("latin-1")))]


def colour_columns(colours: NDArray[np.uint8], packed: bool) -> Columns:
    """For (N, 3) RGB. PCD and ROS have them `packed` into one number, and PLY has a field each."""
    if packed:
        return {"rgb": colours @ np.array([1 << 16, 1 << 8, 1], "<u4")}
    return dict(zip(("red", "green", "blue"), colours.T, strict=True))


def with_free_names(added: Columns, cloud: Cloud) -> Columns:
    while {name.lower() for name in cloud.columns} & added.keys():
        added = {f"ringvox_{name}": column for name, column in added.items()}
    return added


def require_few_values(source: object, values: int) -> None:
    if values > _MOST_VALUES:
        raise DataError(
            f"{source} declares {values:,} values for each point, which no scan has. Export it "
            "again, with only the fields that you need."
        )


def columns_of(records: NDArray) -> Columns:
    """A field of several values becomes `name_0`, `name_1` and so on."""
    return {
        "_".join([name, *map(str, part)]): records[name][:, *part]
        for name in records.dtype.names or ()
        for part in np.ndindex(records.dtype[name].shape)
    }


def distinctly_named(columns: Iterable[tuple[str, NDArray]]) -> Columns:
    """A name that is taken gets its place after it. Padding is all called `_`."""
    named: dict[str, NDArray] = {}
    for name, column in columns:
        while name in named or not name:
            name = f"{name}_{len(named)}"
        named[name] = column
    return named


def write_lines_with(file: BinaryIO, lines: Iterable[bytes], added: Columns, end: bytes) -> None:
    """Rows of text as they are, so that no digit is lost, each with its values of `added`."""
    for line, *values in zip(lines, *added.values(), strict=True):
        file.write(b" ".join([line.rstrip(), *(str(value).encode() for value in values)]) + end)


def records_of(columns: Columns) -> NDArray:
    """Packed, in the columns' own dtypes."""
    return np.rec.fromarrays(
        list(columns.values()), dtype=[(n, c.dtype) for n, c in columns.items()]
    )


def has_return(xyz: NDArray) -> NDArray[np.bool_]:
    """(N,) for (N, 3) rows. Drivers mark a beam that met nothing with NaN or with zeros."""
    return np.isfinite(xyz).all(1) & xyz.any(1)


def checksum_of(columns: Columns) -> str:
    total = 0
    for column in columns.values():
        total = zlib.crc32(column.astype(column.dtype.newbyteorder("<")).tobytes(), total)
    return f"{total:08x}"
