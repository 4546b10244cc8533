"""What a dataset's folder offers to the commands."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ringvox.datasets.findings import Findings
from ringvox.datasets.reader import Reader


@dataclass(frozen=True)
class Dataset:
    name: str
    readers: tuple[type[Reader], ...]  # one for each benchmark
    splits: tuple[str, ...]  # the official names
    find: Callable[[Path], Path | None]  # its own level at or near a root, if it is there
    check: Callable[[Path, str | None], Findings]  # that level, and any occupancy root
    # From a benchmark, root, split and folder: how many frames, and each one's voxels as written.
    densify: Callable[[type[Reader], str, str, Path], tuple[int, Iterator[int]]]
    write_sample: Callable[[Path], None]  # whose root is then the subfolder `name`
