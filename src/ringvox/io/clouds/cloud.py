"""What every format's reader gives."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

Columns = Mapping[str, NDArray]


@dataclass(frozen=True)
class Cloud:
    source: str  # for messages
    name: str  # of its labelled copy; a bag's has folders in it
    columns: Columns  # (N,) each, by the file's own names
    write_with: Callable[[BinaryIO, Columns], None]  # writes the copy, with more columns
    intensity_bits: int | None = None  # if the format says how wide intensity is


def columns_of(records: NDArray) -> Columns:
    """A field of several values becomes `name_0`, `name_1` and so on."""
    return {
        "_".join([name, *map(str, part)]): records[name][:, *part]
        for name in records.dtype.names or ()
        for part in np.ndindex(records.dtype[name].shape)
    }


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
