"""Helpers for any file: atomic writes, errors with a remedy, and ringvox's cache folder."""

import errno
import hashlib
import os
import stat
from collections.abc import Container, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import DataError, WriteError

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG  # the error numbers that mean no room


def cache_folder() -> Path:
    """Return the folder for files that ringvox can make again, by default ~/.cache/ringvox."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ringvox"


def require_file(path: Path, remedy: str) -> int:
    """Return a file's size in bytes. If it is missing, raise an error that ends with `remedy`."""
    try:
        status = path.stat()
    except PermissionError:
        raise DataError(f"{path} cannot be read. Check its folders' permissions.") from None
    except (OSError, ValueError):
        status = None
    if status is None or not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is missing. {remedy}")
    return status.st_size


def draft_of(path: Path) -> Path:
    """Name the hidden temporary file that this process writes before renaming it to `path`."""
    return path.with_name(f".{path.name}.{os.getpid()}.part")


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` if the `with` block succeeds.

    A `durable` file is flushed to the disk first, so that a power cut leaves the old or the new.
    """
    temporary = draft_of(path)
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn any `OSError` inside the `with` block into a short `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        full = error.errno in DISK_FULL
        remedy = "Make room, and run the command again." if full else "Choose another place."
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


def write_file(path: Path, content: bytes | str) -> None:
    """Write a file atomically, creating its folder if needed."""
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def npy_bytes(array: NDArray) -> bytes:
    """Encode an array as a .npy file in memory, since `np.save` can overlook a full disk."""
    content = BytesIO()
    np.save(content, array)
    return content.getvalue()


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's contents, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_temporaries(folder: Path, of: Container[str] | None = None) -> None:
    """Delete the temporary files that a killed process left in `folder`.

    `of` limits this to those of the files with these names. None may still be in use.
    """
    for temporary in folder.glob(".*.part"):
        if of is None or temporary.name[1:].rsplit(".", 2)[0] in of:
            temporary.unlink()


def readable(name: str) -> str:
    """Make a file name safe to print, by escaping any bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
