"""Where ringvox keeps what it can make again, and how a file is replaced safely."""

import errno
import hashlib
import os
from collections.abc import Container, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from ringvox.errors import WriteError

DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ringvox"


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.part")


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and not before.

    A `durable` one is on the disk by then, so that a power cut leaves the old file or the new.
    """
    draft = draft_of(path)
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Inside it, the system's errors become a short one that names `path`."""
    try:
        yield
    except OSError as error:
        full = error.errno in DISK_FULL
        remedy = "Make room, and run the command again." if full else "Choose another place."
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from None


def write_file(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def npy_bytes(array: NDArray) -> bytes:
    np.save(content := BytesIO(), array)  # straight to a file, numpy can overlook a full disk
    return content.getvalue()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_drafts(folder: Path, of: Container[str] | None = None) -> None:
    """Those that a killed process left, `of` these files or of any. None may be in use."""
    for draft in folder.glob(".*.part"):
        if of is None or draft.name[1:].rsplit(".", 2)[0] in of:
            draft.unlink()


def readable(name: str) -> str:
    """A file's name need not be UTF-8. Its other bytes become escapes, for text that must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
