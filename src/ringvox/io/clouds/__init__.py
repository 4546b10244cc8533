"""Point clouds as people save them. Each format is read by its own established library."""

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

if TYPE_CHECKING:  # it needs the extra
    from ringvox.io.clouds.bags import Bag

__all__ = ["SUFFIXES", "Cloud", "find_clouds", "is_bag", "new_cloud", "open_bag", "read_cloud"]

# Each suffix's module.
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
    """A ROS 2 bag may be a folder, and its files may be compressed."""
    if path.is_dir():
        files = (file for file in path.glob("[!.]*") if file.is_file())
        return os.access(path / "metadata.yaml", os.R_OK) and any(map(is_bag, files))
    return SUFFIXES.get(Path(path.name.lower().removesuffix(".zstd")).suffix) == "bags"


def find_clouds(path: Path, skipped: Iterable[Path] = ()) -> tuple[list[Path], list[Path]]:
    """`path` itself, or the scan files and bags anywhere under it; and the other files there.

    Hidden ones are in neither list.
    """
    if not os.access(path, os.R_OK | os.X_OK) or not path.is_dir():
        return [path], []
    bag, passed = is_bag(path), {os.path.realpath(each) for each in (path, *skipped)}
    clouds, others = [path] * bag, list[Path]()
    listed = (path / "metadata.yaml").read_bytes() if bag else b""
    for entry in sorted(path.glob("[!.]*")):
        in_bag = bag and entry.is_file() and is_bag(entry) and os.fsencode(entry.name) in listed
        if in_bag or (bag and entry.name == "metadata.yaml"):
            continue
        if not entry.is_dir():
            is_scan = entry.suffix.lower() in SUFFIXES or is_bag(entry)
            (clouds if is_scan else others).append(entry)
        elif os.path.realpath(entry) not in passed:  # a link may lead back up
            inner = find_clouds(entry, map(Path, passed))
            clouds, others = clouds + inner[0], others + inner[1]
    return clouds, others


def left_out_notes(paths: Iterable[Path], reason: str = "not a scan format") -> list[str]:
    """A line for each suffix."""
    by_suffix = defaultdict(list)
    for path in paths:
        by_suffix[path.suffix.lower()].append(str(path))
    return [
        f"Left out ({reason}): {', '.join(names[:_NAMES_SHOWN])}"
        + f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
        for names in by_suffix.values()
    ]


@contextmanager
def open_bag(path: Path) -> Iterator["Bag"]:
    with ExitStack() as stack:
        with explaining(path, "cannot be read", _EXPORT_AGAIN):
            bag = import_module(f"{__name__}.{_kind(path)}").Bag(path, stack)
        yield bag


def read_cloud(path: Path, columns: str | None = None) -> Cloud:
    """A file's, or a bag's first. `columns` names those of a bare array."""
    with explaining(path, "cannot be read", _EXPORT_AGAIN):
        if is_bag(path):
            with open_bag(path) as bag:
                return next(bag.clouds(next(iter(bag.cloud_topics(None)))))()
        read = import_module(f"{__name__}.{_kind(path)}").read
    with explaining(path, f"cannot be read as {path.suffix[1:].upper()}", _EXPORT_AGAIN):
        return read(path, columns) if _kind(path) == "arrays" else read(path)


def new_cloud(path: Path, columns: Columns, added: Columns, remarks: Sequence[str]) -> bytes:
    """The contents of a .pcd or .ply, in which the `added` columns are marked as ours."""
    with explaining(path, "cannot be written", "Choose another format."):
        write = import_module(f"{__name__}.{SUFFIXES[path.suffix.lower()]}").write_new
    return Cloud(str(path), path.name, columns, partial(write, columns, remarks)).copy_with(added)


def _kind(path: Path) -> str:
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path.")
    if is_bag(path):
        return "bags"
    if path.is_dir():
        os.scandir(path).close()  # which raises if that is why none were found
        raise DataError(f"{path} holds no scan files. Give one of: {', '.join(SUFFIXES)}.")
    if path.suffix.lower() not in SUFFIXES:
        raise DataError(f"{path} is not a scan file. Give one of: {', '.join(SUFFIXES)}.")
    return SUFFIXES[path.suffix.lower()]
