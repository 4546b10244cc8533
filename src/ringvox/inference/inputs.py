"""What `label` and `densify` share: checking their options, and walking through a user's scans."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar

import numpy as np
from tqdm import tqdm

from ringvox.drives.drive import DriveOptions, DriveScan, RecordedDrive
from ringvox.drives.recording import Recording, group_files, open_recordings, require_bag_for_topic
from ringvox.errors import ConfigError, DataError, RingvoxError
from ringvox.io.clouds import is_bag
from ringvox.pipeline import ahead
from ringvox.sensors import Axis, Conventions, Sensor

_Job = TypeVar("_Job")

_MOST_SHOWN = 3  # errors of one bag, and breaks of one drive

_INTEGER_OPTIONS = ("every", "sweeps")
_FLOAT_OPTIONS = ("start", "end", "height", "intensity_max", "voxel_size")
_VECTOR_LENGTHS = {"extrinsic": 6, "tilt": 3, "origin": 3, "range": None}  # None is any length


class ScanOptions(TypedDict, total=False):
    """The options that say how a user's scans are read. `ringvox.label` describes each."""

    topic: str | None
    poses: str | Path | None
    extrinsic: Sequence[float] | None
    start: float | None
    end: float | None
    every: int | None
    height: float | None
    forward: Axis | None
    up: Axis | None
    tilt: Sequence[float] | None
    units: Literal["m", "cm", "mm", "ft"] | None
    origin: Sequence[float] | None
    intensity_max: float | None
    intensity_field: str | None
    ring_field: str | None
    columns: str | None


def checked_scan_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every one of the `ScanOptions` by name, checked; None where it is not given."""
    if unknown := given.keys() - ScanOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    return {name: checked_option(name, given.get(name)) for name in ScanOptions.__annotations__}


def checked_option(name: str, value: Any) -> Any:
    """Convert an option's value to the type that the command line gives it, or raise.

    A Python call and the same command thus record the same job in a manifest.
    """
    if value is None:
        return None
    if name in _INTEGER_OPTIONS:
        if isinstance(value, Integral):
            return int(value)
        wanted = "a whole number"
    elif name in _FLOAT_OPTIONS:
        if isinstance(value, Real):
            return float(value)
        wanted = "a number"
    elif name in _VECTOR_LENGTHS:
        numbers, length = np.array(value, object).ravel(), _VECTOR_LENGTHS[name]
        if length in (None, len(numbers)) and all(isinstance(each, Real) for each in numbers):
            return tuple(map(float, numbers))
        wanted = f"{length} numbers" if length else "numbers"
    else:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        wanted = "a string"
    raise ConfigError(f"--{name} is {value!r}. Give {wanted}.")


def require_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    """Raise if an option is given, and is not one of its `choices`."""
    if value is not None and value not in list(choices):
        raise ConfigError(f"--{name} is {value!r}. Give one of: {', '.join(choices)}.")


def counted(count: int, noun: str) -> str:
    """Return a count with its noun for a message, such as `1 scan` or `1,200 scans`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


class ScanWalker:
    """Groups a user's files into drives, goes through their scans, and reports what fails.

    Args:
        paths: The scan files and bags.
        options: The result of `checked_scan_options`.
        one_drive: Put files together even if their names do not show that they are one drive.

    Attributes:
        groups: The paths, with those of one sensor's drive together and in order.
        stated: The fields of `Conventions` that the user gave.
        pose_file: The file that `poses` names, if it names one.
        failed: The first error message of each input that has had one.
        failures: The number of errors of each input. A bag may have one for each message.
    """

    def __init__(self, paths: Iterable[Path], options: Mapping[str, Any], one_drive: bool) -> None:
        self._topic = options["topic"]
        self.stated = _given_fields(Conventions, options)
        given = _given_fields(DriveOptions, options)
        self.drive_options = DriveOptions(**given) if given else None
        self.pose_file = self.drive_options.pose_file if self.drive_options else None
        paths = list(paths)
        if len(paths) == 1:
            self.groups = [paths]
        else:
            self.groups = group_files(paths, one_drive or self.pose_file is not None)
        if self._topic:
            require_bag_for_topic(self.groups, self._topic)
        self.failed: dict[Path, str] = {}
        self.failures = Counter[Path]()
        self._said: set[str] = set()

    def progress_bar(self, activity: str, unit: str = "it") -> tqdm:
        """Start the bar that counts the scans. Walk through them inside its `with` block."""
        files = sum(not is_bag(path) for group in self.groups for path in group)
        self.bar = tqdm(desc=activity, total=files, unit=unit, leave=False, disable=None)
        return self.bar

    def open(self, group: list[Path], top: Path | None) -> AbstractContextManager[list[Recording]]:
        """Open a group: files as one recording, and bags as one for each topic that is wanted.

        `top` is the highest folder in which to look for the files of poses and times.
        """
        return open_recordings(group, top, self._topic)

    def drive(
        self,
        recording: Recording,
        sensor: Sensor,
        conventions: Conventions,
        stated: Collection[str] | None,
    ) -> RecordedDrive:
        """Find a recording's poses and mount. The arguments are those of `RecordedDrive`."""
        options = self.drive_options or DriveOptions()
        return RecordedDrive(recording, sensor, conventions, stated, options)

    def scans(self, drive: RecordedDrive, numbers: Sequence[int]) -> Iterator[DriveScan]:
        """Print what is known of a drive, and then yield those of these scans that can be read."""
        for number, read in self.walk(drive, numbers, lambda _, read: read):
            scan = None
            with self.catching_errors(drive.recording.path(number)):
                scan = read()
            if scan is not None:
                yield scan

    def walk(
        self,
        drive: RecordedDrive,
        numbers: Sequence[int],
        begin: Callable[[int, Callable[[], DriveScan]], _Job],
        in_flight: int = 0,
        note: str = "",
    ) -> Iterator[tuple[int, _Job]]:
        """Print what is known of a drive, and then yield each scan's number and job in order.

        `begin(number, read)` makes the job, up to `in_flight` scans before it is yielded.
        """
        recording = drive.recording
        self._describe(drive, note)
        counted_already = 0 if recording.bags else len(recording)
        self.bar.total = (self.bar.total or 0) + len(numbers) - counted_already
        readers = drive.scan_readers(numbers) if numbers else ()
        for job in ahead(((number, begin(number, read)) for number, read in readers), in_flight):
            yield job
            self.bar.update()
        path = recording.paths[0]
        if self.failures[path] > _MOST_SHOWN:
            self.bar.write(f"{path}: {self.failures[path]:,} messages failed in all.", sys.stderr)

    @contextmanager
    def catching_errors(self, *paths: Path, only_data: bool = False) -> Iterator[None]:
        """Catch an error, print it, and count it against these inputs, so that the run goes on.

        With `only_data`, an error that is not the input's fault, such as a full disk, is raised.
        """
        try:
            yield
        except (RingvoxError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            if only_data and not isinstance(error, DataError):
                raise
            self.failures.update(paths)
            for path in paths:
                self.failed.setdefault(path, str(error))
            if self.failures[paths[0]] <= _MOST_SHOWN and str(error) not in self._said:
                self._said.add(str(error))
                self.bar.write(f"error: {error}", sys.stderr)

    def say_once(self, source: str, notes: list[str]) -> None:
        """Print what was inferred about a scan, unless an earlier scan had the same notes."""
        text = "; ".join(notes)
        if text not in self._said:
            self._said.add(text)
            self.bar.write(f"{source}, and those like it: {text}.")

    def _describe(self, drive: RecordedDrive, note: str) -> None:
        """Print where a drive's poses and mount come from, and where it breaks."""
        recording = drive.recording
        if notes := " ".join(filter(None, [*drive.notes, note])):
            self.bar.write(f"{recording}: {counted(len(drive.wanted), 'scan')}. {notes}")
        breaks = [(n, stamped) for n, stamped in drive.stamped_poses.items() if stamped.break_cause]
        for number, stamped in breaks[:_MOST_SHOWN]:
            effect = "stands alone" if stamped.pose is None else "starts a new segment"
            self.bar.write(f"{recording.source(number)} {effect}, since {stamped.break_cause}.")
        if len(breaks) > _MOST_SHOWN:
            self.bar.write(f"{recording} breaks {len(breaks):,} times in all.")


def _given_fields(group: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are fields of the dataclass `group`, and are not None."""
    return {f.name: options[f.name] for f in fields(group) if options[f.name] is not None}
