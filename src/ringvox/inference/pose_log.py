"""The poses and times that go beside a drive's labelled copies."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ringvox.datasets.own.playback import Playback, Step
from ringvox.io.files import write_file, writing_to
from ringvox.io.pose_files import MAP_POSES, POSES, TIMES, is_our_text, rows_text

NAMES = TIMES, MAP_POSES, POSES  # the last says that the drive is finished


class PoseLog:
    """A line for each scan of a recording, even if it could not be read."""

    def __init__(self, playback: Playback) -> None:
        recording = playback.recording
        self._wanted = playback.is_drive or bool(playback.known)
        self._timed, self._in_map = (
            bool(recording.bag) or recording.times is not None,
            playback.in_map,
        )
        self._times = np.full(len(recording), np.nan)
        self._poses = np.full((1 + self._in_map, len(recording), 12), np.nan)
        self.folder: Path | None = None  # of its copies, once there is one

    def add(self, step: Step) -> None:
        self._times[step.number] = step.fix.time
        for poses, pose in zip(self._poses, (step.fix.pose, step.in_map), strict=False):
            poses[step.number] = np.nan if pose is None else pose[:3].ravel()

    def texts(self) -> dict[str, bytes]:
        """By their files' names."""
        if not self._wanted or self.folder is None or np.isnan(self._poses).all():
            return {}
        read = np.flatnonzero(np.isfinite(self._times))
        times = np.interp(np.arange(len(self._times)), read, self._times[read])
        rows = {TIMES: times[:, None], MAP_POSES: self._poses[-1], POSES: self._poses[0]}
        had = {TIMES: self._timed, MAP_POSES: self._in_map, POSES: True}
        return {name: rows_text(rows[name]) for name in NAMES if had[name]}


def texts_in(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in NAMES if (folder / name).is_file()}


def clear(folder: Path, is_input: Callable[[Path], bool]) -> None:
    """Remove its poses and times, if ringvox wrote them and this run has not read them."""
    texts = texts_in(folder)
    if all(is_our_text(text) and not is_input(folder / name) for name, text in texts.items()):
        with writing_to(folder):
            for name in reversed(texts):
                (folder / name).unlink()


def write_if_free(folder: Path, texts: dict[str, bytes]) -> bool:
    if texts_in(folder).items() <= texts.items():
        for name, text in texts.items():
            write_file(folder / name, text)
    return texts_in(folder) == texts
