"""One sensor's scans in order: a bag's topic, or the files in a folder that are named alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.own.scan_names import (
    NUMBER,
    SHORTEST_PERIOD,
    are_times,
    by_sensor,
    dates_in,
    in_seconds,
    is_unix_time,
    natural_order,
)
from ringvox.errors import ConfigError, DataError
from ringvox.io.clouds import Cloud, is_bag, open_bag, read_cloud
from ringvox.io.pose_files import TIMES, read_rows

if TYPE_CHECKING:
    from ringvox.io.clouds.bags import Bag

_ASSUMED_PERIOD = 0.1  # seconds; nearly every spinning LiDAR's default
_MOST_SKIPPED = 10  # frame numbers from one file to the next, as a rule
_INNER_FOLDERS = ("velodyne", "seg")  # whose drive's other files lie a level up


@dataclass
class Recording:
    paths: list[Path]  # the files, or the one bag
    top: Path  # the highest folder whose files may describe it
    bag: "Bag | None" = None
    topic: str = ""
    consulted: list[Path] = field(default_factory=list)  # the text files that were looked at
    notes: list[str] = field(default_factory=list)
    times: NDArray[np.float64] | None = None  # (N,) seconds, of files that tell them

    def __post_init__(self) -> None:
        if self.paths[1:] and (path := self.beside(TIMES)):
            self.consulted.append(path)
            try:
                self.times = self._read_times(path)
            except DataError as error:  # it may be another recording's
                self.notes.append(f"{error} It is not used.")
        if self.times is None and not self.bag:
            self.times = dates_in(self.paths)
        if self.times is None and self._numbers is not None:
            seconds = in_seconds(self._numbers)
            stamped = (self._numbers % 1).any() or is_unix_time(seconds[0])
            self.times = seconds if stamped and are_times(seconds) else None

    def __len__(self) -> int:
        return self.bag.cloud_topics(self.topic)[self.topic] if self.bag else len(self.paths)

    def __str__(self) -> str:
        if self.bag:
            return f"{self.paths[0]}, {self.topic}"
        return str(self.paths[0].parent if self.paths[1:] else self.paths[0])

    def path(self, number: int) -> Path:
        return self.paths[0 if self.bag else number]

    def clouds(self, columns: str | None) -> Iterator[Callable[[], Cloud]]:
        if self.bag:
            return self.bag.clouds(self.topic)
        return (partial(read_cloud, path, columns) for path in self.paths)

    def time(self, number: int, read: Callable[[], Cloud]) -> float:
        """In seconds. Only a bag's message has to be read for it."""
        if self.bag is None:
            return float((self.assumed_times if self.times is None else self.times)[number])
        envelope = read().envelope
        assert envelope is not None
        return (envelope.stamp if self._stamped else envelope.logged) / 1e9

    def readable(self, columns: str | None) -> Iterator[tuple[int, float, Callable[[], Cloud]]]:
        """Each scan's number and time. Faults are left for the pass that reports them."""
        with suppress(DataError):
            for number, read in enumerate(self.clouds(columns)):
                try:
                    time = self.time(number, read)
                except DataError:
                    continue
                yield number, time, read

    def beside(self, name: str) -> Path | None:
        """A file of this name in its folder, or in one above it."""
        if self.bag:
            return None
        folder, top = self.paths[0].parent.absolute(), self.top.absolute()
        top = top.parent if top.name in _INNER_FOLDERS else top
        places = (each / name for each in (folder, *folder.parents) if each.is_relative_to(top))
        return next(filter(Path.is_file, places), None)

    def rows_for_scans(self, rows: NDArray, path: Path) -> NDArray:
        """Of a file's lines, that of each scan: in order, or else by the scans' numbers."""
        if len(rows) == len(self):
            return rows
        numbers = self._frame_numbers
        if numbers is not None and numbers[0] != 1 and numbers.max() < len(rows):  # 1 may be line 1
            return rows[numbers]
        raise DataError(
            f"{path} has {len(rows):,} lines, and {self} has {len(self):,} scans. "
            "Give one line for each."
        )

    def _read_times(self, path: Path) -> NDArray[np.float64]:
        rows = self.rows_for_scans(read_rows(path), path)
        if rows.shape[1] > 1 or not are_times(seconds := in_seconds(rows[:, 0])):
            raise DataError(
                f"{path} does not have one rising number a line. Give seconds, like 0.1."
            )
        return seconds

    @cached_property
    def assumed_times(self) -> NDArray[np.float64]:
        numbers = self._frame_numbers
        if numbers is None or len(numbers) < 2 or np.median(np.diff(numbers)) > _MOST_SKIPPED:
            numbers = np.arange(len(self))
        return (numbers - numbers[0]) * _ASSUMED_PERIOD

    @cached_property
    def _numbers(self) -> NDArray[np.float64] | None:
        """The last in each file's name, if they rise. run1.000007 has the number 7."""
        found = [NUMBER.findall(path.stem) for path in self.paths]
        if self.bag or not all(found):
            return None
        numbers = np.array([float(each[-1]) for each in found])
        if np.ptp(numbers) < SHORTEST_PERIOD * (len(numbers) - 1):
            numbers = np.array([float(each[-1].rpartition(".")[2]) for each in found])
        return numbers if (np.diff(numbers) > 0).all() else None

    @cached_property
    def _frame_numbers(self) -> NDArray[np.int64] | None:
        numbers = self._numbers
        whole = numbers is not None and numbers[-1] < 1e9 and not (numbers % 1).any()
        return numbers.astype(np.int64) if whole and numbers is not None else None

    @cached_property
    def _stamped(self) -> bool:
        """Some drivers give every message the same stamp."""
        stamps = set()
        with suppress(DataError):
            for _, read in zip(range(3), self.clouds(None), strict=False):
                stamps.add((envelope := read().envelope) and envelope.stamp)
            return len(stamps) > 1 or len(self) == 1
        return True


def group_files(paths: Iterable[Path], wants_one: bool = False) -> list[list[Path]]:
    """Each bag alone; and together, in the order of their numbers, a folder's files whose names
    differ only in counting. If the caller `wants_one`, lone files of one type are put together."""
    groups = defaultdict(list)
    for path in paths:
        groups[path if is_bag(path) else (path.parent, NUMBER.sub("0", path.name))].append(path)
    lone = [group[0] for group in groups.values() if len(group) == 1 and not is_bag(group[0])]
    alike = len(lone) == len(groups) and len({(path.parent, path.suffix) for path in lone}) == 1
    parted = (part for group in groups.values() for part in by_sensor(group))
    return [sorted(part, key=natural_order) for part in ([lone] if wants_one and alike else parted)]


def require_bag_for_topic(groups: list[list[Path]], topic: str | None) -> None:
    if topic and not any(is_bag(group[0]) for group in groups):
        raise ConfigError("--topic is only for bags. Leave it out.")


@contextmanager
def open_recordings(
    group: list[Path], top: Path | None = None, topic: str | None = None
) -> Iterator[list[Recording]]:
    """That of the files, or one for each of a bag's topics."""
    if not is_bag(group[0]):
        yield [Recording(group, top or group[0].parent)]
        return
    with open_bag(group[0]) as bag:
        yield [Recording(group, group[0], bag, name) for name in bag.cloud_topics(topic)]
