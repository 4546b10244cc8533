"""What `label` and `densify` share: the options for a user's sensor, and telling of its drives."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from tqdm import tqdm

from ringvox.datasets.own.playback import Fault, Playback, Step
from ringvox.errors import DataError, RingvoxError
from ringvox.sensors import UNITS, Axis, Conventions

_SHOWN = 3  # of one bag's faults, and of a drive's breaks


def add_drive_options(parser: ArgumentParser, defaults: str) -> None:
    parser.add_argument("--topic", help="of a bag; by default every topic of point clouds")
    parser.add_argument(
        "--poses",
        metavar="FILE|TOPIC|estimate|none",
        help="KITTI's or TUM's format; by default /tf, odometry or poses.txt, or else estimated",
    )
    add = parser.add_argument_group(
        f"the sensor's conventions; by default, {defaults}"
    ).add_argument
    add("--height", type=float, help="of the origin above the road, in metres")
    add("--forward", choices=get_args(Axis), help="the axis that points ahead")
    add("--up", choices=get_args(Axis), help="the axis that points up")
    add("--units", choices=UNITS)
    add("--origin", type=float, nargs=3, metavar=("X", "Y", "Z"), help="where the sensor is")
    add("--intensity_max", type=float, help="the value that is full reflectivity")
    add("--intensity_field", help="its name, or `none`")
    add("--ring_field", help="its name, or `none` to recover the rings")
    add("--columns", help="of a bare array, in order, such as x,y,z,_,intensity")


def typed_conventions(options: Namespace) -> dict[str, Any]:
    values = ((field.name, getattr(options, field.name)) for field in fields(Conventions))
    return {name: value for name, value in values if value is not None}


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
            if self.faults[paths[0]] <= _SHOWN:
                self.bar.write(f"error: {error}", sys.stderr)

    def steps(self, playback: Playback, *facts: str) -> Iterator[Step]:
        """Its scans that can be read, after what is known of the drive."""
        recording, breaks = playback.recording, 0
        if told := " ".join(filter(None, [*playback.notes, *facts])):
            count = len(recording)
            self.bar.write(f"{recording}: {count:,} scan{'s' * (count != 1)}. {told}")
        if recording.bag:
            self.bar.total = (self.bar.total or 0) + len(recording)
        for each in playback:
            if isinstance(each, Fault):
                with self.carrying_on(recording.path(each.number)):
                    raise each.error
            else:
                if (cause := each.fix.break_cause) and (breaks := breaks + 1) <= _SHOWN:
                    effect = "stands alone" if each.fix.pose is None else "starts afresh"
                    self.bar.write(f"{each.cloud.source} {effect}, since {cause}.")
                yield each
            self.bar.update()
        if breaks > _SHOWN:
            self.bar.write(f"{recording} starts afresh {breaks:,} times in all.")
        if (failed := self.faults[recording.paths[0]]) > _SHOWN:
            self.bar.write(f"{recording.paths[0]}: {failed:,} messages failed in all.", sys.stderr)

    def say_once(self, source: str, notes: list[str]) -> None:
        if (text := "; ".join(notes)) not in self._said:
            self._said.add(text)
            self.bar.write(f"{source}, and those like it: {text}.")
