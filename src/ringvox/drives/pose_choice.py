"""Which reading of a recording's poses the scans bear out."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ringvox.drives.pose_check import PoseCheck
from ringvox.drives.readings import Reading
from ringvox.drives.view import CLEAR, FEWEST_POINTS, View
from ringvox.errors import DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.scans.conventions import AXES, sampled_xyz
from ringvox.sensors import Conventions


class Choice(NamedTuple):
    """The reading that the scans bear out, if any, and where they refute the others."""

    reading: Reading | None
    jumps: list[int]  # the scans at which its poses start afresh
    misfits: dict[Reading, tuple[int, int]]  # the first stretch of scans that refutes each other


def view_of(cloud: Cloud, conventions: Conventions, in_map: Pose | None = None) -> View:
    """A cloud's view. It is empty if the cloud has no positions, which is reported later."""
    with suppress(DataError):
        return View(sampled_xyz(cloud, conventions, in_map))
    return View(np.zeros((0, 3)))


def with_storage(
    readings: list[Reading], samples: Mapping[int, Cloud], conventions: Conventions
) -> Iterator[Reading]:
    """The readings with `in_map` set. It may be true if the scans look taken from the poses."""
    samples = samples if any(each.in_map is not False for each in readings) else {}
    stored = {n: view_of(replace(c, viewpoint=None), conventions) for n, c in samples.items()}
    stored = {n: view for n, view in stored.items() if len(view.xyz) >= FEWEST_POINTS}

    def look_taken_from(reading: Reading) -> bool:
        gains = [
            view.off_centre - view_of(samples[n], conventions, reading.poses[n]).off_centre
            for n, view in stored.items()
            if np.isfinite(reading.poses[n]).all()
        ]
        return bool(gains) and min(gains) > -0.1 and float(np.mean(gains)) > 0.02

    in_map = {each: each.in_map is not False and look_taken_from(each) for each in readings}
    for each, may_be in in_map.items():
        if not each.in_map:
            yield replace(each, in_map=False, stated=each.stated and not any(in_map.values()))
        if may_be:
            yield replace(each, in_map=True)


def choose(
    readings: list[Reading], clouds: Iterable[tuple[int, Cloud]], conventions: Conventions
) -> Choice:
    """The first that fits, unless another is clearly better. All are tested in one pass."""
    checks = {each: PoseCheck(AXES[conventions.up]) for each in readings}
    placed, standing = dict.fromkeys(readings, 0), readings
    for number, cloud in clouds if readings else ():
        stored = view_of(cloud, conventions)
        for each in standing:
            if np.isfinite(pose := each.poses[number]).all():
                view = view_of(cloud, conventions, pose) if each.in_map else stored
                checks[each].add(number, view, pose)
                placed[each] += 1
        if not (standing := [each for each in standing if not checks[each].misfit(False)]):
            break
    misfits = {each: found for each in readings if (found := checks[each].misfit(True))}
    left = [each for each in readings if each not in misfits]
    left = [r for r in left if checks[r].confirmed] or [r for r in left if r.stated and placed[r]]
    if not left:
        return Choice(None, [], misfits)
    left = [r for r in left if placed[r] >= 0.95 * max(map(placed.__getitem__, left))]
    left = [r for r in left if len(checks[r].jumps) == min(len(checks[o].jumps) for o in left)]
    limit = 1.5 * min(checks[each].mean_conflict for each in left) + CLEAR / 10
    best = next(each for each in left if checks[each].mean_conflict <= limit)
    return Choice(best, checks[best].jumps, misfits)
