"""What `label` and `densify` share: the options for a user's sensor, and telling of its drives."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from tqdm import tqdm

from ringvox.drives.recorded import DriveOptions, RecordedDrive, Step
from ringvox.errors import DataError, RingvoxError
from ringvox.options import with_tuples
from ringvox.sensors import UNITS, Axis, Conventions

_SHOWN = 3  # of one bag's faults, and of a drive's breaks


def add_drive_options(parser: ArgumentParser, defaults: str) -> None:
    add = parser.add_argument_group("a drive").add_argument
    add("--topic", help="of a bag; by default every topic of point clouds")
    add(
        "--poses",
        metavar="FILE|TOPIC|estimate|none",
        help="by default /tf, odometry or poses.txt if they fit the scans, or else estimated",
    )
    add(
        "--extrinsic",
        type=float,
        nargs=6,
        metavar=("X", "Y", "Z", "ROLL", "PITCH", "YAW"),
        help="the LiDAR in the IMU or vehicle whose poses those are, in metres and degrees",
    )
    add("--start", type=float, help="seconds from the first scan")
    add("--end", type=float, help="the same")
    add("--every", type=int, metavar="N", help="take every Nth scan")
    add = parser.add_argument_group(
        f"the sensor's conventions; by default, {defaults}"
    ).add_argument
    add("--height", type=float, help="of the origin above the road, in metres")
    add("--forward", choices=get_args(Axis), help="the axis that points ahead")
    add("--up", choices=get_args(Axis), help="the axis that points up")
    add(
        "--tilt", type=float, nargs=3, metavar=("ROLL", "PITCH", "YAW"), help="of those, in degrees"
    )
    add("--units", choices=UNITS)
    add("--origin", type=float, nargs=3, metavar=("X", "Y", "Z"), help="where the sensor is")
    add("--intensity_max", type=float, help="the value that is full reflectivity")
    add("--intensity_field", help="its name, or `none`")
    add("--ring_field", help="its name, or `none` to recover the rings")
    add("--columns", help="of a bare array, in order, such as x,y,z,_,intensity")


def typed_conventions(options: Namespace) -> dict[str, Any]:
    values = ((field.name, getattr(options, field.name)) for field in fields(Conventions))
    return with_tuples({name: value for name, value in values if value is not None})


def drive_options(options: Namespace) -> DriveOptions:
    return DriveOptions(**{each.name: getattr(options, each.name) for each in fields(DriveOptions)})


def with_axes_joined(args: list[str]) -> list[str]:
    """argparse would take the -z of `--up -z` for an option."""
    words: list[str] = []
    for word in args:
        joined = words[-1:] in (["--up"], ["--forward"]) and word in get_args(Axis)
        words.append(f"{words.pop()}={word}" if joined else word)
    return words


class Progress:
    """A bar, and above it what is inferred and what fails."""

    def __init__(self, bar: tqdm) -> None:
        self.bar, self.faults, self._said = bar, Counter[Path](), set[str]()

    @contextmanager
    def carrying_on(self, *paths: Path, stops: bool = False) -> Iterator[None]:
        """A fault inside it is counted against these inputs; unless it `stops` at any that is
        not theirs, such as a full disk."""
        try:
            yield
        except (RingvoxError, OSError) as error:
            if isinstance(error, BrokenPipeError) or (stops and not isinstance(error, DataError)):
                raise
            self.faults.update(paths)
            if self.faults[paths[0]] <= _SHOWN and str(error) not in self._said:
                self._said.add(str(error))
                self.bar.write(f"error: {error}", sys.stderr)

    def steps(self, drive: RecordedDrive, numbers: Sequence[int], *facts: str) -> Iterator[Step]:
        """Those of these scans that can be read, after what is known of the drive."""
        recording = drive.recording
        if told := " ".join(filter(None, [*drive.notes, *facts])):
            count = len(drive.wanted)
            self.bar.write(f"{recording}: {count:,} scan{'s' * (count != 1)}. {told}")
        self.bar.total = (
            (self.bar.total or 0) + len(numbers) - len(recording) * (not recording.bags)
        )
        breaks = [(number, fix) for number, fix in drive.fixes.items() if fix.break_cause]
        for number, fix in breaks[:_SHOWN]:
            effect = "stands alone" if fix.pose is None else "starts afresh"
            self.bar.write(f"{recording.source(number)} {effect}, since {fix.break_cause}.")
        if breaks[_SHOWN:]:
            self.bar.write(f"{recording} breaks {len(breaks):,} times in all.")
        for number, read in drive.steps(numbers) if numbers else ():
            step = None
            with self.carrying_on(recording.path(number)):
                step = read()
            yield from filter(None, [step])
            self.bar.update()
        if (failed := self.faults[recording.paths[0]]) > _SHOWN:
            self.bar.write(f"{recording.paths[0]}: {failed:,} messages failed in all.", sys.stderr)

    def say_once(self, source: str, notes: list[str]) -> None:
        if (text := "; ".join(notes)) not in self._said:
            self._said.add(text)
            self.bar.write(f"{source}, and those like it: {text}.")
