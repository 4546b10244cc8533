"""Point clouds as people save them. Each format is read by its own established library."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

from ringvox.errors import DataError, RingvoxError
from ringvox.io.clouds.cloud import Cloud

__all__ = ["SUFFIXES", "Cloud", "find_clouds", "is_bag", "read_clouds"]

# Each suffix's module.
SUFFIXES = {
    **dict.fromkeys([".bin", ".npy"], "arrays"),
    **dict.fromkeys([".las", ".laz"], "las"),
    **dict.fromkeys([".bag", ".db3", ".mcap"], "bags"),
    ".pcd": "pcd",
    ".ply": "ply",
}


def is_bag(path: Path) -> bool:
    """A ROS 2 bag may be a folder."""
    if path.is_dir():
        return (path / "metadata.yaml").is_file() and any(map(is_bag, path.glob("[!.]*.*")))
    return SUFFIXES.get(path.suffix.lower()) == "bags"


def find_clouds(path: Path, skipped: Iterable[Path] = ()) -> Iterator[Path]:
    """`path` itself, or the files and bags anywhere under it, other than hidden ones."""
    if not path.is_dir() or is_bag(path):
        yield path
        return
    skipped = {path.resolve(), *skipped}  # a link may lead back up
    for entry in sorted(path.glob("[!.]*")):
        if entry.resolve() not in skipped and (entry.is_dir() or entry.suffix.lower() in SUFFIXES):
            yield from find_clouds(entry, skipped)


def read_clouds(path: Path, topic: str | None = None) -> Iterator[Cloud]:
    """A file's one cloud, or a bag's, a message at a time."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Check the path.")
    kind = "bags" if is_bag(path) else SUFFIXES.get(path.suffix.lower())
    if kind is None and path.is_dir():
        raise DataError(f"{path} holds no scan files. Give a folder of them, or the files.")
    if kind is None:
        raise DataError(f"{path} is not a scan file. Give one of: {', '.join(SUFFIXES)}.")
    try:
        module = import_module(f"{__name__}.{kind}")
        yield from module.read(path, topic) if kind == "bags" else [module.read(path)]
    except ModuleNotFoundError as error:
        raise DataError(
            f"Reading {path} needs {error.name}. Install the extra: pip install 'ringvox[scans]'"
        ) from None
    except RingvoxError:
        raise
    except Exception as error:  # each library has its own
        cause = str(error).partition("\n")[0][:120] or type(error).__name__
        raise DataError(f"{path} cannot be read ({cause}). Save or copy it again.") from None
