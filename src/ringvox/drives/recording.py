"""One sensor's scans in order, with their times: a bag's topic, or a folder's similar files."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ringvox.drives.sweeps import MAX_SCAN_INTERVAL
from ringvox.errors import ConfigError, DataError
from ringvox.io.clouds import Cloud, is_bag, open_bag, read_cloud
from ringvox.io.clouds.cloud import MessageHeader, copy_name
from ringvox.io.pose_files import TIMES, read_rows

if TYPE_CHECKING:
    from ringvox.io.clouds.bags import Bag

Seconds = NDArray[np.float64]
"""(N,) times in seconds."""

_ASSUMED_PERIOD = 0.1  # seconds; nearly every spinning LiDAR's default
_MAX_ASSUMED_STEP = 10  # periods between two numbered files, so that assumed times have no gap
_MIN_PERIOD, _MAX_PERIOD = 0.005, 20  # seconds from one scan to the next
_MIN_UNIX_TIME, _MAX_UNIX_TIME = 1e9, 2**31 - 1  # seconds; ROS counts no further
_TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)
_MIN_RISING = 0.8  # fraction of times; a spreadsheet may have rounded the rest until they are equal
_MAX_BAG_OVERLAP = 0.1  # seconds, between two parts of a split bag
_SAMPLE_SCANS = 9
_INNER_FOLDERS = ("velodyne", "data", "seg")  # whose drive's other files lie a level up

_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
# The 2 of lidar2.
_SENSOR_NUMBER = re.compile(r"[a-z]{2}[-_]?([0-9]{1,2})(?![0-9]|\.[0-9])", re.IGNORECASE)
# 20231114_221359.900, at the end of a name.
_DATE = re.compile(r"(?<!\d)(20\d\d)" + 5 * r"\D?(\d\d)" + r"(?:\.(\d+)|\D?(\d{3,9}))?\D*$")
# 1700000000_050000000 or 12.05, at the end of a name.
_TWO_PART_STAMP = re.compile(r"(?<!\d)(\d{10}(?=[-_])|\d+(?=\.)).(\d+)\D*$")


@dataclass
class Recording:
    """One sensor's scans, numbered from 0: a list of files, or one topic of a list of bags."""

    paths: list[Path]  # the files, or the bags
    top: Path  # the highest folder in which to look for its times and poses
    bags: Sequence["Bag"] = ()
    topic: str = ""
    consulted: list[Path] = field(default_factory=list)  # the files of times and poses it has read
    notes: list[str] = field(default_factory=list)  # for the user

    def __len__(self) -> int:
        return int(self._bag_ends[-1]) if self.bags else len(self.paths)

    def __str__(self) -> str:
        first = self.paths[0]
        several = len(self.paths) > 1
        if self.bags:
            return f"{first} and on, {self.topic}" if several else f"{first}, {self.topic}"
        return str(first.parent if several else first)

    def path(self, number: int) -> Path:
        """Return the file or the bag that holds a scan."""
        return self.paths[self._bag_ends.searchsorted(number, "right") if self.bags else number]

    def source(self, number: int) -> str:
        """Name a scan in a message to the user."""
        if not self.bags:
            return str(self.paths[number])
        first = max(self._bag_ends[self._bag_ends <= number], default=0)
        return f"{self.path(number)}, message {number - first} of {self.topic}"

    def copy_name(self, number: int) -> str:
        """Return the file name of a scan's labelled copy."""
        return self._headers[number][0] if self.bags else copy_name(self.paths[number])

    def clouds(
        self, columns: str | None, numbers: Sequence[int]
    ) -> Iterator[tuple[int, Callable[[], Cloud]]]:
        """Yield each of the rising scan `numbers` with a function that reads its cloud, so that
        one bad scan does not end the iteration. `columns` is the value of `--columns`."""
        if not self.bags:
            return ((n, partial(read_cloud, self.paths[n], columns)) for n in numbers)
        wanted = set(numbers)
        readers = (read for bag in self.bags for read in bag.clouds(self.topic))
        return ((n, read) for n, read in enumerate(islice(readers, numbers[-1] + 1)) if n in wanted)

    def samples(self, columns: str | None, numbers: Sequence[int]) -> dict[int, Cloud]:
        """Read a few evenly spaced scans among `numbers`. A later pass reports any that fail."""
        indices = np.unique(np.linspace(0, len(numbers) - 1, _SAMPLE_SCANS).round().astype(int))
        clouds = {}
        for number, read in self.clouds(columns, [numbers[index] for index in indices]):
            with suppress(DataError):
                clouds[number] = read()
        return clouds

    @cached_property
    def times(self) -> Seconds | None:
        """Each scan's time, from its header, a file of times or its name; None if none has it."""
        if self.bags:
            stamps = np.array([header.stamp / 1e9 for _, header in self._headers])
            # Some drivers give every message the same stamp.
            return stamps if len(stamps) < 2 or np.median(np.diff(stamps)) else self.logged
        if len(self) > 1 and (
            path := self.file_beside(TIMES) or self.file_beside("timestamps.txt")
        ):
            self.consulted.append(path)
            try:
                return self._read_times(path)
            except DataError as error:  # it may be another recording's
                self.notes.append(f"{error} It is not used.")
        return _times_in_names(self.paths)

    @cached_property
    def seconds(self) -> Seconds:
        """Each scan's time; where `times` is None, assumed from its frame number at 10 Hz."""
        if self.times is not None:
            return self.times
        numbers = np.arange(len(self)) if self.frame_numbers is None else self.frame_numbers
        steps = np.diff(numbers, prepend=numbers[0]).clip(max=_MAX_ASSUMED_STEP)
        return steps.cumsum() * _ASSUMED_PERIOD

    @cached_property
    def logged(self) -> Seconds:
        """The time at which a bag's recorder received each scan."""
        return np.array([header.logged / 1e9 for _, header in self._headers])

    @cached_property
    def frame_ids(self) -> Counter[str]:
        """The number of a bag's scans that have each tf frame id."""
        return Counter(header.tf_frame for name, header in self._headers if name)

    @cached_property
    def frame_numbers(self) -> NDArray[np.int64] | None:
        """The counter in each file's name, or None if the names have none or hold stamps."""
        numbers = None if self.bags else _last_numbers(self.paths)
        if numbers is None or numbers[-1] >= _MIN_UNIX_TIME:
            return None
        return numbers.astype(np.int64) if _times_in_names(self.paths) is None else None

    def file_beside(self, name: str) -> Path | None:
        """Find a file of this name in the scans' folder, or in a folder above it up to `top`."""
        if self.bags:
            return None
        folder = self.paths[0].parent.absolute()
        top = self.top.absolute()
        if top.name in _INNER_FOLDERS:
            top = top.parent
        places = (each / name for each in (folder, *folder.parents) if each.is_relative_to(top))
        return next(filter(Path.is_file, places), None)

    def line_numbers(self, count: int, path: Path) -> NDArray[np.int64]:
        """Return each scan's line in a file of `count` lines: in order, or by its frame number."""
        if count == len(self):
            return np.arange(count)
        numbers = self.frame_numbers
        # Names that start at 1 may count lines, and not frames.
        if numbers is not None and numbers[0] != 1 and numbers[-1] < count:
            return numbers
        raise DataError(
            f"{path} has {count:,} lines, and {self} has {len(self):,} scans. "
            "Give one line for each."
        )

    def _read_times(self, path: Path) -> Seconds:
        rows = read_rows(path)
        seconds = to_seconds(rows)[self.line_numbers(len(rows), path)]
        if rows.shape[1] > 2 or not are_times(seconds):
            raise DataError(f"{path} does not have one rising time a line. Give seconds, like 0.1.")
        return seconds

    @cached_property
    def _headers(self) -> list[tuple[str, MessageHeader]]:
        """Each message's header, after the name of its labelled copy."""
        return [header for bag in self.bags for header in bag.headers(self.topic)]

    @cached_property
    def _bag_ends(self) -> NDArray[np.int64]:
        """The number of scans up to the end of each bag."""
        return np.cumsum([bag.clouds_by_topic[self.topic] for bag in self.bags])


@contextmanager
def open_recordings(
    group: list[Path], top: Path | None = None, topic: str | None = None
) -> Iterator[list[Recording]]:
    """Open a group from `group_files`: one recording of files, or one for each topic of bags."""
    if not is_bag(group[0]):
        yield [Recording(group, top or group[0].parent)]
        return
    with ExitStack() as stack:
        bags = [stack.enter_context(open_bag(path)) for path in group]
        fullest = max(bags, key=lambda bag: len(bag.clouds_by_topic))
        yield [Recording(group, group[0], bags, name) for name in fullest.cloud_topics(topic)]


def require_bag_for_topic(groups: list[list[Path]], topic: str | None) -> None:
    if topic and not any(is_bag(group[0]) for group in groups):
        raise ConfigError("--topic is only for bags. Leave it out.")


def group_files(paths: Iterable[Path], wants_one: bool = False) -> list[list[Path]]:
    """Group paths into recordings, each in order: a folder's files whose names differ only in a
    counter or stamp, and the parts of a split ROS 1 bag.

    With `wants_one`, a folder's files of one type are grouped even if no two names are alike.
    """
    alike: dict[object, list[Path]] = defaultdict(list)
    for path in paths:
        is_ros2_bag = is_bag(path) and path.suffix.lower() != ".bag"
        alike[path if is_ros2_bag else (path.parent, _NUMBER.sub("0", path.name))].append(path)
    lone = [group[0] for group in alike.values() if len(group) == 1 and not is_bag(group[0])]
    if wants_one and len(lone) == len(alike) and len({(p.parent, p.suffix) for p in lone}) == 1:
        return [_in_order(lone)]
    groups = []
    for group in alike.values():
        groups += _split_at_gaps(group) if is_bag(group[0]) else _split_by_sensor(group)
    return [_in_order(group) for group in groups]


def _split_at_gaps(bags: list[Path]) -> list[list[Path]]:
    """Split bags into groups in which each bag starts as the one before it ends."""
    if len(bags) == 1:
        return [bags]
    groups: list[list[Path]] = []
    last_end = np.nan
    for path in _in_order(bags):
        start = end = np.nan
        with suppress(DataError), open_bag(path) as bag:
            start, end = bag.span
        if not -_MAX_BAG_OVERLAP < start - last_end < MAX_SCAN_INTERVAL:
            groups.append([])
        groups[-1].append(path)
        last_end = end
    return groups


def _split_by_sensor(paths: list[Path]) -> list[list[Path]]:
    """Separate lidar1_000007 from lidar2_000007, but not scan_1 from scan_2: a number names a
    sensor only if its values repeat."""
    columns = zip(*(_SENSOR_NUMBER.findall(path.stem) for path in paths), strict=False)
    repeating = [column for column in columns if 2 * len(set(column)) <= len(paths)]
    groups = defaultdict(list)
    for path, *sensor in zip(paths, *repeating, strict=True):
        groups[tuple(sensor)].append(path)
    return list(groups.values())


def _in_order(paths: list[Path]) -> list[Path]:
    """Sort files by the numbers in their names, or by their stamps if nothing else differs, since
    unpadded nanoseconds do not sort as decimals do."""
    paths = sorted(paths, key=_natural_sort_key)
    stamps = _two_part_stamps(paths)
    if stamps is None or len({_TWO_PART_STAMP.sub("", path.stem) for path in paths}) > 1:
        return paths
    return [paths[index] for index in stamps.argsort(kind="stable")]


def _natural_sort_key(path: Path) -> list[str | Decimal]:
    return [Decimal(part) if n % 2 else part for n, part in enumerate(_NUMBER.split(path.name))]


def are_times(seconds: Seconds) -> bool:
    """Return whether values could be scans' times: most of them rise, and all fit a ROS stamp."""
    rising = (np.diff(seconds) > 0).sum() >= _MIN_RISING * (len(seconds) - 1)
    return bool(rising and (np.abs(seconds) < _MAX_UNIX_TIME).all())


def are_frame_numbers(values: NDArray[np.float64]) -> bool:
    """Return whether (N,) values look like a counter, and not like stamps."""
    small_steps = len(values) < 2 or 0 < np.median(np.diff(values)) < _MAX_PERIOD
    return bool(small_steps and not (values % 1).any() and values.max() < _MIN_UNIX_TIME)


def to_seconds(columns: NDArray[np.float64]) -> Seconds:
    """Convert stamps to seconds. One column is in seconds, or milli-, micro- or nanoseconds. Two
    columns are seconds and nanoseconds, or a stamp and a frame number in either order."""
    first, stamps = columns[:, 0], columns[:, -1]
    if columns.shape[1] > 1:
        if are_frame_numbers(stamps):
            stamps = first
        elif not (columns % 1).any() and 1e6 < stamps.max() < 1e9:  # nanoseconds within a second
            return first + stamps / 1e9
    for ticks in _TICKS_PER_SECOND:
        if _is_unix_time(stamps[0] / ticks):
            return stamps / ticks
    interval = np.median(np.diff(stamps)) if len(stamps) > 1 else 0
    return stamps / next((t for t in _TICKS_PER_SECOND if interval / t < _MAX_PERIOD), 1)


def _times_in_names(paths: list[Path]) -> Seconds | None:
    """Return files' times if each name ends in a date, a stamp with decimals or a Unix time."""
    seconds = _dates(paths)
    if seconds is None:
        seconds = _two_part_stamps(paths)
    if seconds is None and (numbers := _last_numbers(paths)) is not None:
        seconds = to_seconds(numbers[:, None])
        if not _is_unix_time(seconds[0]):
            return None
    return seconds if seconds is not None and are_times(seconds) else None


def _last_numbers(paths: list[Path]) -> NDArray[np.float64] | None:
    """Return the last whole number in each name, if they rise. run1.000007.bin has 7."""
    found = [re.findall("[0-9]+", path.stem) for path in paths]
    if not all(found):
        return None
    numbers = np.array([each[-1] for each in found], float)
    return numbers if (np.diff(numbers) > 0).all() else None


def _two_part_stamps(paths: list[Path]) -> Seconds | None:
    """Return files' times if each name ends in seconds and a fraction. A fraction may have lost
    its leading or its trailing zeros, so take whichever reading gives steadier intervals."""
    parts = [match.groups() for path in paths if (match := _TWO_PART_STAMP.search(path.stem))]
    if len(parts) < max(len(paths), 2):
        return None
    ticks = 10 ** max(len(fraction) for _, fraction in parts)
    as_decimals = np.array([float(f"{whole}.{fraction}") for whole, fraction in parts])
    as_ticks = np.array([int(whole) + int(fraction) / ticks for whole, fraction in parts])
    seconds = min(as_decimals, as_ticks, key=lambda each: np.diff(np.sort(each)).std().round(6))
    return seconds if np.median(np.diff(np.sort(seconds))) >= _MIN_PERIOD else None


def _dates(paths: list[Path]) -> Seconds | None:
    """Return Unix times if each name ends in a date like 20231114_221359.900, taken as UTC."""
    seconds = []
    for path in paths:
        if (match := _DATE.search(path.stem)) is None:
            return None
        year, month, day, hour, minute, second = map(int, match.groups()[:6])
        try:
            whole = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
        except ValueError:
            return None
        seconds.append(whole + float(f"0.{match[7] or match[8] or 0}"))
    return np.array(seconds) if (np.diff(seconds) >= _MIN_PERIOD).all() else None


def _is_unix_time(seconds: float) -> bool:
    return _MIN_UNIX_TIME < seconds < _MAX_UNIX_TIME
