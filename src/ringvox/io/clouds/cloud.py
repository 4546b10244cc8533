"""What every format's reader gives."""

from collections.abc import Callable, Mapping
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
    return {name: records[name] for name in records.dtype.names or ()}


def records_of(columns: Columns) -> NDArray:
    """Packed, in the columns' own dtypes."""
    return np.rec.fromarrays(
        list(columns.values()), dtype=[(n, c.dtype) for n, c in columns.items()]
    )
