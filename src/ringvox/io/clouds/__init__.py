"""Finding, reading and writing users' point clouds: arrays, PCD, PLY, LAS and ROS bags."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ringvox.errors import DataError
from ringvox.io.clouds.cloud import Cloud, Columns, explaining

if TYPE_CHECKING:  # importing it needs the `scans` extra
    from ringvox.io.clouds.bags import Bag

__all__ = ["SUFFIXES", "Cloud", "find_clouds", "is_bag", "new_cloud", "open_bag", "read_cloud"]

# The module of this package that reads each suffix. It is imported only when it is needed.
SUFFIXES = {
    **dict.fromkeys([".bin", ".npy"], "arrays"),
    **dict.fromkeys([".las", ".laz"], "las"),
    **dict.fromkeys([".bag", ".db3", ".mcap"], "bags"),
    ".pcd": "pcd",
    ".ply": "ply",
}
_EXPORT_AGAIN = "Export it again from the program that made it."
_NAMES_SHOWN = 3


def is_bag(path: Path) -> bool:
    """Check whether `path` is a bag file, perhaps compressed, or the folder of a ROS 2 bag."""
    if path.is_dir():
        files = (file for file in path.glob("[!.]*") if file.is_file())
        return os.access(path / "metadata.yaml", os.R_OK) and any(map(is_bag, files))
    return SUFFIXES.get(Path(path.name.lower().removesuffix(".zstd")).suffix) == "bags"


def find_clouds(path: Path, skipped: Iterable[Path] = ()) -> tuple[list[Path], list[Path]]:
    """List the scan files and bags anywhere under `path`, and separately all other files there.

    Hidden files and `skipped` folders are in neither list. A `path` that is not a readable folder
    is returned as the only scan.
    """
    if not os.access(path, os.R_OK | os.X_OK) or not path.is_dir():
        return [path], []
    visited = {os.path.realpath(each) for each in (path, *skipped)}
    clouds: list[Path] = []
    others: list[Path] = []
    entries = sorted(path.glob("[!.]*"))
    if is_bag(path):
        clouds.append(path)
        entries = _outside_the_bag(entries, path / "metadata.yaml")
    for entry in entries:
        if entry.is_dir():
            if os.path.realpath(entry) not in visited:  # a link may lead back up
                inner_clouds, inner_others = find_clouds(entry, map(Path, visited))
                clouds += inner_clouds
                others += inner_others
        elif entry.suffix.lower() in SUFFIXES or is_bag(entry):
            clouds.append(entry)
        else:
            others.append(entry)
    return clouds, others


def _outside_the_bag(entries: list[Path], metadata: Path) -> list[Path]:
    """Filter a ROS 2 bag folder's entries, dropping `metadata` and the bag files that it lists."""
    text = metadata.read_bytes()
    parts = {e for e in entries if e.is_file() and is_bag(e) and os.fsencode(e.name) in text}
    return [entry for entry in entries if entry != metadata and entry not in parts]


def left_out_notes(paths: Iterable[Path], reason: str = "not a scan format") -> list[str]:
    """Describe the files that were left out for a `reason`, in one line for each suffix."""
    by_suffix = defaultdict(list)
    for path in paths:
        by_suffix[path.suffix.lower()].append(str(path))
    notes = []
    for names in by_suffix.values():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        notes.append(f"Left out ({reason}): {', '.join(names[:_NAMES_SHOWN])}{more}")
    return notes


@contextmanager
def open_bag(path: Path) -> Iterator["Bag"]:
    """Open a ROS 1 or ROS 2 bag for the length of a `with` block."""
    with ExitStack() as stack:
        with explaining(path, "cannot be read", _EXPORT_AGAIN):
            bag = import_module(f"{__name__}.{_module_for(path)}").Bag(path, stack)
        yield bag


def read_cloud(path: Path, columns: str | None = None) -> Cloud:
    """Read a scan file, or the first scan of a bag. `columns` names a bare array's columns."""
    with explaining(path, "cannot be read", _EXPORT_AGAIN):
        if is_bag(path):
            with open_bag(path) as bag:
                topic = next(iter(bag.cloud_topics(None)))
                read_first = next(bag.clouds(topic))
                return read_first()
        read = import_module(f"{__name__}.{_module_for(path)}").read
    with explaining(path, f"cannot be read as {path.suffix[1:].upper()}", _EXPORT_AGAIN):
        return read(path, columns) if _module_for(path) == "arrays" else read(path)


def new_cloud(path: Path, columns: Columns, added: Columns, remarks: Sequence[str]) -> bytes:
    """Return the bytes of a new .pcd or .ply, whose header marks `added` as ringvox's fields."""
    with explaining(path, "cannot be written", "Choose another format."):
        write = import_module(f"{__name__}.{SUFFIXES[path.suffix.lower()]}").write_new
    return Cloud(str(path), path.name, columns, partial(write, columns, remarks)).copy_with(added)


def _module_for(path: Path) -> str:
    """Name the module that reads `path`, or raise if it is not a scan file or a bag."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path.")
    if is_bag(path):
        return "bags"
    if path.is_dir():
        os.scandir(path).close()  # raises if the folder only seems empty because it is unreadable
        raise DataError(f"{path} holds no scan files. Give one of: {', '.join(SUFFIXES)}.")
    if path.suffix.lower() not in SUFFIXES:
        raise DataError(f"{path} is not a scan file. Give one of: {', '.join(SUFFIXES)}.")
    return SUFFIXES[path.suffix.lower()]
