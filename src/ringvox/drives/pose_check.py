"""Tests candidate poses against the scans all along a drive, and chooses the best candidate."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.drives.mount import Vector
from ringvox.drives.odometry import TRAFFIC_HEADROOM, Submap
from ringvox.drives.range_image import (
    GROSS_VIOLATION,
    LOW_VIOLATION,
    MAX_VIOLATION,
    MIN_POINTS,
    RangeImage,
)
from ringvox.drives.recording import Seconds
from ringvox.errors import DataError
from ringvox.geometry import Pose
from ringvox.io.clouds import Cloud
from ringvox.scans.conventions import AXES, sampled_xyz
from ringvox.sensors import Conventions

Poses = NDArray[np.float64]
"""(N, 4, 4) poses in metres. A pose that is not known is NaN."""

JUMP_CAUSE = "its pose does not fit the scan before"

# Motions, as `RangeImage.motion_size` measures them: about metres, outdoors.
_KEYFRAME_MOTION = 3.0
_NOTICEABLE_MOTION = 0.5
_MOTION_PER_DRIFT = 20  # a pose may be off by a twentieth of the motion, besides
_KEYFRAME_LIFE = 20  # scans, since the surroundings change even at rest
_SCANS_BEFORE_JUMP = 3  # a jump among a drive's first scans is a misfit
_SCANS_AFTER_JUMP = 2  # and so is a jump that fewer scans than this follow
_VIOLATION_DECAY = 0.95  # per scan, of the violation that passes without ICP

_MIN_COVERAGE = 0.95  # scans with a pose, as a fraction of the fullest candidate's
_CLEARLY_WORSE = 1.5  # times the best candidate's mean violation
# Drops in `RangeImage.off_centre_score`, when scans are moved from a map's frame to their poses.
_MIN_CENTRING = -0.1
_MIN_MEAN_CENTRING = 0.02


@dataclass(frozen=True, eq=False)
class PoseCandidate:
    """One way to read a file or a bag's topic as the poses of a recording's scans."""

    source: str  # for messages
    poses: Poses  # of the sensor in a world frame, for each scan of the recording
    declared: bool = True  # the input says so; False for a guess, which the scans must confirm
    in_map: bool | None = None  # whether the scans are stored in the world frame; None if unknown
    times: Seconds | None = None  # of the scans, if only the poses have them
    world: str = ""  # a bag's frame id for the world frame
    sensor: str = ""  # a bag's frame id for the frame that moves
    in_tf: bool = False  # whether the bag's /tf has these very poses
    clock_offset: float = 0.0  # seconds by which the poses' clock is ahead of the scans'


class _PosedScan(NamedTuple):
    number: int
    image: RangeImage
    pose: Pose


class PoseCheck:
    """Tests one series of poses, scan by scan in order. `up` is the expected up direction.

    Each scan is tested against a keyframe, so that small errors add up. Poses may jump once in a
    while, as when odometry restarts, if they fit before and after. Any other misfit rejects them.
    """

    def __init__(self, up: Vector) -> None:
        self.jumps: list[int] = []  # the numbers of the scans that do not follow the one before
        self._up = up
        self._usual_violation = LOW_VIOLATION  # which passes without ICP; traffic raises it
        self._violations: list[float] = []
        self._votes = 0  # noticeable motions that fit, less those that do not
        self._keyframe: _PosedScan | None = None
        self._previous: _PosedScan | None = None
        self._scans_since_keyframe = 0
        self._scans_since_jump = 0
        self._last_jump: tuple[int, int] | None = None
        self._misfit: tuple[int, int] | None = None

    def add(self, number: int, image: RangeImage, pose: Pose) -> bool:
        """Test the next scan's pose, in any fixed frame. Return False if the scans refute it."""
        if len(image.xyz) < MIN_POINTS:
            return True
        keyframe, previous = self._keyframe, self._previous
        self._previous = current = _PosedScan(number, image, pose)
        if keyframe is None or previous is None:
            self._keyframe = current
            return True

        motion = np.linalg.inv(keyframe.pose) @ pose
        last_motion = np.linalg.inv(previous.pose) @ pose
        violation = keyframe.image.violation(image, motion)
        size = image.motion_size(motion)
        # No traffic changes a view this much from one scan to the next.
        lost = (
            violation > GROSS_VIOLATION
            and size < _KEYFRAME_MOTION
            and previous.image.violation(image, last_motion) > GROSS_VIOLATION
        )
        fits = violation < self._usual_violation or not (
            lost or self._icp_refutes(keyframe.image, image, motion, violation)
        )
        self._violations.append(violation)
        self._usual_violation = max(LOW_VIOLATION, _VIOLATION_DECAY * self._usual_violation)
        if size > _NOTICEABLE_MOTION:
            self._votes += 1 if violation < MAX_VIOLATION else -1
        self._scans_since_keyframe += 1
        self._scans_since_jump += 1

        if not fits:
            sudden = lost or previous is keyframe
            if not sudden:
                last_violation = previous.image.violation(image, last_motion)
                sudden = self._icp_refutes(previous.image, image, last_motion, last_violation)
            self._add_jump(keyframe.number, previous.number, number, sudden)
        if not fits or size > _KEYFRAME_MOTION or self._scans_since_keyframe >= _KEYFRAME_LIFE:
            self._keyframe = current
            self._scans_since_keyframe = 0
        return fits

    def misfit(self, finished: bool) -> tuple[int, int] | None:
        """Return the first and last scan number of the first interval that rejects the poses.
        Once the drive is `finished`, a jump at its very end counts too."""
        if not self._misfit and finished and self._scans_since_jump < _SCANS_AFTER_JUMP:
            return self._last_jump
        return self._misfit

    @property
    def confirmed(self) -> bool:
        """True if the scans show the motion that the poses claim, and do not merely allow it."""
        return self._votes > 0

    @property
    def mean_violation(self) -> float:
        return float(np.nan_to_num(self._violations or [0], nan=MAX_VIOLATION).mean())

    def _add_jump(self, keyframe: int, previous: int, number: int, sudden: bool) -> None:
        """Record a pose that does not fit. It rejects the series unless it is an isolated jump."""
        if self._last_jump and self._scans_since_jump < _KEYFRAME_LIFE:
            self._misfit = self._misfit or (self._last_jump[0], number)
        elif not sudden or self._scans_since_jump < _SCANS_BEFORE_JUMP:
            self._misfit = self._misfit or (keyframe, number)
        self._last_jump = previous, number
        self._scans_since_jump = 0
        self.jumps.append(number)

    def _icp_refutes(
        self, earlier: RangeImage, image: RangeImage, motion: Pose, violation: float
    ) -> bool:
        """Return whether ICP finds a clearly better motion between two scans. Traffic violates
        free space too, so a high `violation` alone does not show that `motion` is wrong."""
        if violation < self._usual_violation:
            return False
        submap = Submap(earlier, self._up)
        shifts = () if violation < MAX_VIOLATION else submap.shifted_guesses()
        found, least = submap.search(image, chain([motion, motion], shifts), LOW_VIOLATION / 2)
        if math.isnan(violation):
            is_better = least < MAX_VIOLATION and image.constrains_motion
        else:
            is_better = violation > min(2 * least + LOW_VIOLATION, GROSS_VIOLATION)
        correction = image.motion_size(np.linalg.inv(motion) @ found)
        drift = min(image.motion_size(found), image.motion_size(motion)) / _MOTION_PER_DRIFT
        if is_better and correction > _NOTICEABLE_MOTION + drift:
            return True
        if violation < MAX_VIOLATION:
            self._usual_violation = min(MAX_VIOLATION, TRAFFIC_HEADROOM * violation)
        return False


class Verdict(NamedTuple):
    """The pose candidate that fits the scans best, if any does, and where the others fail."""

    best: PoseCandidate | None
    jumps: list[int]  # the numbers of the scans at which the best poses start a new part
    misfits: dict[PoseCandidate, tuple[int, int]]  # as `PoseCheck.misfit` gives them


def choose_candidate(
    candidates: list[PoseCandidate],
    scans: Iterable[tuple[int, Cloud, RangeImage]],
    conventions: Conventions,
) -> Verdict:
    """Test all pose candidates in one pass over the numbered clouds and their range images.

    Choose the first that fits, unless another covers more scans, jumps less or fits clearly better.
    """
    if not candidates:
        return Verdict(None, [], {})
    checks = {each: PoseCheck(AXES[conventions.up]) for each in candidates}
    coverage = Counter[PoseCandidate]()
    alive = candidates
    for number, cloud, as_stored in scans:
        for each in alive:
            pose = each.poses[number]
            if np.isfinite(pose).all():
                image = range_image_of(cloud, conventions, pose) if each.in_map else as_stored
                checks[each].add(number, image, pose)
                coverage[each] += 1
        alive = [each for each in alive if not checks[each].misfit(finished=False)]
        if not alive:
            break

    misfits = {each: span for each in candidates if (span := checks[each].misfit(finished=True))}
    fitting = [each for each in candidates if each not in misfits]
    finalists = [each for each in fitting if checks[each].confirmed]
    if not finalists:  # the scans cannot tell, as in a tunnel
        finalists = [each for each in fitting if each.declared and coverage[each]]
    if not finalists:
        return Verdict(None, [], misfits)
    most_scans = max(coverage[each] for each in finalists)
    finalists = [each for each in finalists if coverage[each] >= _MIN_COVERAGE * most_scans]
    fewest_jumps = min(len(checks[each].jumps) for each in finalists)
    finalists = [each for each in finalists if len(checks[each].jumps) == fewest_jumps]
    least_violation = min(checks[each].mean_violation for each in finalists)
    limit = _CLEARLY_WORSE * least_violation + LOW_VIOLATION / 10
    best = next(each for each in finalists if checks[each].mean_violation <= limit)
    return Verdict(best, checks[best].jumps, misfits)


def with_storage_frames(
    candidates: list[PoseCandidate], samples: Mapping[int, Cloud], conventions: Conventions
) -> Iterator[PoseCandidate]:
    """Yield each candidate with `in_map` decided: False, True or both in turn. True is offered
    only if the sample clouds centre on the candidate's poses better than on their origin."""
    as_stored = {}
    if any(each.in_map is not False for each in candidates):
        for number, cloud in samples.items():
            image = range_image_of(replace(cloud, viewpoint=None), conventions)
            if len(image.xyz) >= MIN_POINTS:
                as_stored[number] = image

    def centres_the_scans(poses: Poses) -> bool:
        drops = [
            image.off_centre_score
            - range_image_of(samples[number], conventions, poses[number]).off_centre_score
            for number, image in as_stored.items()
            if np.isfinite(poses[number]).all()
        ]
        if not drops:
            return False
        return min(drops) > _MIN_CENTRING and float(np.mean(drops)) > _MIN_MEAN_CENTRING

    centring = [c for c in candidates if c.in_map is not False and centres_the_scans(c.poses)]
    for each in candidates:
        if not each.in_map:
            yield replace(each, in_map=False, declared=each.declared and not centring)
        if each in centring:
            yield replace(each, in_map=True)


def range_image_of(
    cloud: Cloud, conventions: Conventions, map_from_sensor: Pose | None = None
) -> RangeImage:
    """Build a cloud's range image. `map_from_sensor` is for a cloud stored in a map's frame.
    A cloud without positions gives an empty image, and is reported when it is labelled."""
    with suppress(DataError):
        return RangeImage(sampled_xyz(cloud, conventions, map_from_sensor))
    return RangeImage(np.zeros((0, 3)))
