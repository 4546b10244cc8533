"""What files' names and stamps tell: their order, their sensor and their times."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
SHORTEST_PERIOD = 0.005  # seconds

_NAMING_NUMBER = re.compile(r"[a-z]{2}[-_]?([0-9]{1,2})(?![0-9]|\.[0-9])", re.IGNORECASE)
_DATE = re.compile(r"(?<!\d)(20\d\d)" + 5 * r"\D?(\d\d)" + r"(?:\.(\d+)|\D?(\d{3,9}))?\D*$")
_FIRST_UNIX, _LAST_UNIX = 1e9, 2**31 - 1  # seconds; ROS counts no further
_LONGEST_PERIOD = 20  # seconds; whole numbers that are further apart are in a smaller unit


def are_times(seconds: NDArray[np.float64]) -> bool:
    """A spreadsheet may have rounded them until most are equal."""
    rising = (np.diff(seconds) > 0).sum() >= 0.8 * (len(seconds) - 1)
    return bool(rising and (np.abs(seconds) < _LAST_UNIX).all())


def is_unix_time(seconds: float) -> bool:
    return _FIRST_UNIX < seconds < _LAST_UNIX


def in_seconds(stamps: NDArray[np.float64]) -> NDArray[np.float64]:
    """They may also be counted in milli-, micro- or nanoseconds, since 1970 or any other time."""
    units = 1, 1e3, 1e6, 1e9
    unit = next((unit for unit in units if is_unix_time(stamps[0] / unit)), None)
    if unit is None and len(stamps) > 1 and not (stamps % 1).any():
        interval = np.median(np.diff(stamps))
        unit = next((unit for unit in units if interval / unit < _LONGEST_PERIOD), None)
    return stamps / (unit or 1)


def dates_in(paths: list[Path]) -> NDArray[np.float64] | None:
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
    return np.array(seconds) if (np.diff(seconds) >= SHORTEST_PERIOD).all() else None


def by_sensor(paths: list[Path]) -> list[list[Path]]:
    """Names such as lidar1_000007 and lidar2_000007 are apart, but not scan_1 and scan_2."""
    columns = zip(*(_NAMING_NUMBER.findall(path.stem) for path in paths), strict=False)
    naming = [column for column in columns if 2 * len(set(column)) <= len(paths)]
    groups = defaultdict(list)
    for path, *names in zip(paths, *naming, strict=True):
        groups[tuple(names)].append(path)
    return list(groups.values())


def natural_order(path: Path) -> list[str | Decimal]:
    return [Decimal(part) if n % 2 else part for n, part in enumerate(NUMBER.split(path.name))]
