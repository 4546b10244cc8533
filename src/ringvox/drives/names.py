"""What files' names and stamps tell: their order, their sensor and their times."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]

NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")

_NAMING_NUMBER = re.compile(r"[a-z]{2}[-_]?([0-9]{1,2})(?![0-9]|\.[0-9])", re.IGNORECASE)
_DATE = re.compile(r"(?<!\d)(20\d\d)" + 5 * r"\D?(\d\d)" + r"(?:\.(\d+)|\D?(\d{3,9}))?\D*$")
_TWO_PARTS = re.compile(r"(?<!\d)(\d{10}(?=[-_])|\d+(?=\.)).(\d+)\D*$")
_UNIX_TIMES = 1e9, 2**31 - 1  # seconds; ROS counts no further
_PERIODS = 0.005, 20  # seconds from one scan to the next


def are_times(seconds: Seconds) -> bool:
    """A spreadsheet may have rounded them until most are equal."""
    rising = (np.diff(seconds) > 0).sum() >= 0.8 * (len(seconds) - 1)
    return bool(rising and (np.abs(seconds) < _UNIX_TIMES[1]).all())


def are_counts(numbers: NDArray[np.float64]) -> bool:
    """Whether they look like frame numbers, and not like stamps."""
    near = len(numbers) < 2 or 0 < np.median(np.diff(numbers)) < _PERIODS[1]
    return bool(near and not (numbers % 1).any() and numbers.max() < _UNIX_TIMES[0])


def in_seconds(columns: NDArray[np.float64]) -> Seconds:
    """From (N, 1) stamps in seconds, or milli-, micro- or nanoseconds; or from (N, 2), which are
    seconds and nanoseconds, or a stamp and a frame number."""
    first, stamps = columns[:, 0], columns[:, -1]
    if columns.shape[1] > 1 and are_counts(stamps):
        stamps = first
    elif columns.shape[1] > 1 and not (columns % 1).any() and 1e6 < stamps.max() < 1e9:
        return first + stamps / 1e9
    units, interval = (1, 1e3, 1e6, 1e9), np.median(np.diff(stamps)) if len(stamps) > 1 else 0
    since_1970 = [unit for unit in units if _is_unix_time(stamps[0] / unit)]
    return stamps / [*since_1970, *(unit for unit in units if interval / unit < _PERIODS[1]), 1][0]


def times_in(paths: list[Path]) -> Seconds | None:
    """If each name ends in a date, or in a stamp that has decimals or counts from 1970."""
    seconds = _dates(paths)
    seconds = _two_part_stamps(paths) if seconds is None else seconds
    if seconds is None and (numbers := last_numbers(paths)) is not None:
        seconds = in_seconds(numbers[:, None])
        seconds = seconds if _is_unix_time(seconds[0]) else None
    return seconds if seconds is not None and are_times(seconds) else None


def last_numbers(paths: list[Path]) -> NDArray[np.float64] | None:
    """The last whole number in each name, if they rise. run1.000007 has 7."""
    found = [re.findall("[0-9]+", path.stem)[-1:] for path in paths]
    numbers = np.array(found, float).ravel() if all(found) else None
    return numbers if numbers is not None and (np.diff(numbers) > 0).all() else None


def in_order(paths: list[Path]) -> list[Path]:
    """By the numbers in their names. Unpadded nanoseconds do not sort as decimals do."""
    paths = sorted(paths, key=_natural_order)
    stamps = _two_part_stamps(paths)
    if stamps is None or len({_TWO_PARTS.sub("", path.stem) for path in paths}) > 1:
        return paths
    return [paths[place] for place in stamps.argsort(kind="stable")]


def by_sensor(paths: list[Path]) -> list[list[Path]]:
    """Names such as lidar1_000007 and lidar2_000007 are apart, but not scan_1 and scan_2."""
    columns = zip(*(_NAMING_NUMBER.findall(path.stem) for path in paths), strict=False)
    naming = [column for column in columns if 2 * len(set(column)) <= len(paths)]
    groups = defaultdict(list)
    for path, *names in zip(paths, *naming, strict=True):
        groups[tuple(names)].append(path)
    return list(groups.values())


def _two_part_stamps(paths: list[Path]) -> Seconds | None:
    """Their second parts may have lost zeros at either end. The steadier reading is right."""
    parts = [found.groups() for path in paths if (found := _TWO_PARTS.search(path.stem))]
    if len(parts) < max(len(paths), 2):
        return None
    unit = 10 ** max(len(fraction) for _, fraction in parts)
    decimal = np.array([float(f"{whole}.{fraction}") for whole, fraction in parts])
    counted = np.array([int(whole) + int(fraction) / unit for whole, fraction in parts])
    seconds = min(decimal, counted, key=lambda each: np.diff(np.sort(each)).std().round(6))
    return seconds if np.median(np.diff(np.sort(seconds))) >= _PERIODS[0] else None


def _dates(paths: list[Path]) -> Seconds | None:
    """Unix times, if each name ends like 20231114_221359.900. They are taken for UTC."""
    seconds = []
    for path in paths:
        if (found := _DATE.search(path.stem)) is None:
            return None
        year, month, day, hour, minute, second = map(int, found.groups()[:6])
        try:
            whole = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
        except ValueError:
            return None
        seconds.append(whole + float(f"0.{found[7] or found[8] or 0}"))
    return np.array(seconds) if (np.diff(seconds) >= _PERIODS[0]).all() else None


def _is_unix_time(seconds: float) -> bool:
    return _UNIX_TIMES[0] < seconds < _UNIX_TIMES[1]


def _natural_order(path: Path) -> list[str | Decimal]:
    return [Decimal(part) if n % 2 else part for n, part in enumerate(NUMBER.split(path.name))]
