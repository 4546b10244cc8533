"""One sensor's scans in order: a topic of bags, or the files in a folder that are named alike."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ringvox.drives import names
from ringvox.drives.names import Seconds
from ringvox.drives.timeline import LONGEST_INTERVAL
from ringvox.errors import ConfigError, DataError
from ringvox.io.clouds import Cloud, is_bag, open_bag, read_cloud
from ringvox.io.clouds.cloud import MessageHeader, copy_name
from ringvox.io.pose_files import TIMES, read_rows

if TYPE_CHECKING:
    from ringvox.io.clouds.bags import Bag

_ASSUMED_PERIOD = 0.1  # seconds; nearly every spinning LiDAR's default
_SAMPLES = 9  # scans from all along it, which stand for the rest
_INNER_FOLDERS = ("velodyne", "data", "seg")  # whose drive's other files lie a level up


@dataclass
class Recording:
    paths: list[Path]  # the files, or the bags
    top: Path  # the highest folder whose files may describe it
    bags: Sequence["Bag"] = ()
    topic: str = ""
    consulted: list[Path] = field(default_factory=list)  # the text files that were looked at
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return int(self._ends[-1]) if self.bags else len(self.paths)

    def __str__(self) -> str:
        if self.bags:
            return f"{self.paths[0]}{' and on' * bool(self.paths[1:])}, {self.topic}"
        return str(self.paths[0].parent if self.paths[1:] else self.paths[0])

    def path(self, number: int) -> Path:
        return self.paths[self._ends.searchsorted(number, "right") if self.bags else number]

    def source(self, number: int) -> str:
        """A scan, for messages."""
        if not self.bags:
            return str(self.paths[number])
        first = max(self._ends[self._ends <= number], default=0)
        return f"{self.path(number)}, message {number - first} of {self.topic}"

    def copy_name(self, number: int) -> str:
        return self._headers[number][0] if self.bags else copy_name(self.paths[number])

    def clouds(
        self, columns: str | None, numbers: Sequence[int]
    ) -> Iterator[tuple[int, Callable[[], Cloud]]]:
        """For each of the rising `numbers`, a call that reads that scan, so each fails alone."""
        if not self.bags:
            return ((n, partial(read_cloud, self.paths[n], columns)) for n in numbers)
        reads, wanted = (read for bag in self.bags for read in bag.clouds(self.topic)), set(numbers)
        return (each for each in enumerate(islice(reads, numbers[-1] + 1)) if each[0] in wanted)

    def readable(self, columns: str | None, numbers: Sequence[int]) -> Iterator[tuple[int, Cloud]]:
        """Faults are left for the pass that reports them."""
        for number, read in self.clouds(columns, numbers):
            with suppress(DataError):
                yield number, read()

    def samples(self, columns: str | None, numbers: Sequence[int]) -> dict[int, Cloud]:
        places = np.unique(np.linspace(0, len(numbers) - 1, _SAMPLES).round().astype(int))
        return dict(self.readable(columns, [numbers[place] for place in places]))

    @cached_property
    def times(self) -> Seconds | None:
        """Of each scan, if they are known. Some drivers give every message the same stamp."""
        if self.bags:
            stamps = np.array([envelope.stamp / 1e9 for _, envelope in self._headers])
            return stamps if len(stamps) < 2 or np.median(np.diff(stamps)) else self.logged
        if self.paths[1:] and (path := self.beside(TIMES) or self.beside("timestamps.txt")):
            self.consulted.append(path)
            try:
                return self._read_times(path)
            except DataError as error:  # it may be another recording's
                self.notes.append(f"{error} It is not used.")
        return names.times_in(self.paths)

    @cached_property
    def seconds(self) -> Seconds:
        """Its `times`, or else those of a usual sensor, with a few missing scans but no gap."""
        if self.times is not None:
            return self.times
        numbers = np.arange(len(self)) if self.frame_numbers is None else self.frame_numbers
        return np.diff(numbers, prepend=numbers[0]).clip(max=10).cumsum() * _ASSUMED_PERIOD

    @cached_property
    def logged(self) -> Seconds:
        """When a bag's recorder got each scan."""
        return np.array([envelope.logged / 1e9 for _, envelope in self._headers])

    @cached_property
    def frames(self) -> Counter[str]:
        """Those that a bag's messages name."""
        return Counter(envelope.tf_frame for name, envelope in self._headers if name)

    @cached_property
    def frame_numbers(self) -> NDArray[np.int64] | None:
        """Those in the files' names, if they have any."""
        numbers = None if self.bags else names.last_numbers(self.paths)
        if numbers is None or numbers[-1] >= 1e9 or names.times_in(self.paths) is not None:
            return None
        return numbers.astype(np.int64)

    def beside(self, name: str) -> Path | None:
        """A file of this name in its folder, or in one above it."""
        folder, top = self.paths[0].parent.absolute(), self.top.absolute()
        top = top.parent if top.name in _INNER_FOLDERS else top
        places = (each / name for each in (folder, *folder.parents) if each.is_relative_to(top))
        return None if self.bags else next(filter(Path.is_file, places), None)

    def lines(self, count: int, path: Path) -> NDArray[np.int64]:
        """Of a file's `count` lines, that of each scan: in order, or else by the scans' numbers."""
        numbers = self.frame_numbers
        if count == len(self):
            return np.arange(count)
        # Names that start at 1 may count lines, and not frames.
        if numbers is not None and numbers[0] != 1 and numbers[-1] < count:
            return numbers
        raise DataError(
            f"{path} has {count:,} lines, and {self} has {len(self):,} scans. "
            "Give one line for each."
        )

    def _read_times(self, path: Path) -> Seconds:
        rows = read_rows(path)
        seconds = names.in_seconds(rows)[self.lines(len(rows), path)]
        if rows.shape[1] > 2 or not names.are_times(seconds):
            raise DataError(f"{path} does not have one rising time a line. Give seconds, like 0.1.")
        return seconds

    @cached_property
    def _headers(self) -> list[tuple[str, MessageHeader]]:
        return [header for bag in self.bags for header in bag.headers(self.topic)]

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum([bag.clouds_by_topic[self.topic] for bag in self.bags])


def group_files(paths: Iterable[Path], wants_one: bool = False) -> list[list[Path]]:
    """Together, in order: a folder's files whose names differ only in counting, and the parts of a
    ROS 1 bag that was split. If the caller `wants_one`, lone files of one type are put together."""
    groups = defaultdict(list)
    for path in paths:
        whole = is_bag(path) and path.suffix.lower() != ".bag"
        groups[path if whole else (path.parent, names.NUMBER.sub("0", path.name))].append(path)
    lone = [group[0] for group in groups.values() if len(group) == 1 and not is_bag(group[0])]
    if wants_one and len(lone) == len(groups) and len({(p.parent, p.suffix) for p in lone}) == 1:
        return [names.in_order(lone)]
    parted = ((_joined if is_bag(each[0]) else names.by_sensor)(each) for each in groups.values())
    return [names.in_order(part) for parts in parted for part in parts]


def _joined(bags: list[Path]) -> list[list[Path]]:
    """The bags in groups, in which each starts as the one before it ends."""
    if len(bags) == 1:
        return [bags]
    groups, last_end = list[list[Path]](), np.nan
    for path in names.in_order(bags):
        start = end = np.nan
        with suppress(DataError), open_bag(path) as bag:
            start, end = bag.span
        if not -LONGEST_INTERVAL / 20 < start - last_end < LONGEST_INTERVAL:
            groups.append([])
        groups[-1].append(path)
        last_end = end
    return groups


def require_bag_for_topic(groups: list[list[Path]], topic: str | None) -> None:
    if topic and not any(is_bag(group[0]) for group in groups):
        raise ConfigError("--topic is only for bags. Leave it out.")


@contextmanager
def open_recordings(
    group: list[Path], top: Path | None = None, topic: str | None = None
) -> Iterator[list[Recording]]:
    """That of the files, or one for each topic of the bags."""
    if not is_bag(group[0]):
        yield [Recording(group, top or group[0].parent)]
        return
    with ExitStack() as stack:
        bags = [stack.enter_context(open_bag(path)) for path in group]
        fullest = max(bags, key=lambda bag: len(bag.clouds_by_topic))
        yield [Recording(group, group[0], bags, name) for name in fullest.cloud_topics(topic)]
