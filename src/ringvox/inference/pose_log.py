"""The poses and times that go beside a drive's labelled copies."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ringvox.drives.recorded import RecordedDrive
from ringvox.io.manifest import Facts, Manifest
from ringvox.io.pose_files import MAP_POSES, POSES, TIMES, rows_text

NAMES = TIMES, MAP_POSES, POSES


class _Log(NamedTuple):
    folder: Path
    texts: dict[str, bytes]  # by their files' names
    job: Facts
    of: list[Path]  # the folders whose copies it describes


class PoseLog:
    """A run's files of poses and times: beside each drive's copies, and a lone drive's on top."""

    def __init__(self, manifest: Manifest, is_input: Callable[[Path], bool]) -> None:
        self._manifest, self._is_input = manifest, is_input
        self._logs: list[_Log] = []
        self._tops: list[_Log] = []
        self._drives = Counter[Path]()

    def add(
        self, drive: RecordedDrive, folders: Mapping[int, Path], job: Facts, shared: bool
    ) -> None:
        """`folders` has that of each scan's copy, which may be `shared` with an earlier drive."""
        own = list(dict.fromkeys(folders.values()))
        for folder in own:
            texts = _texts(drive, [number for number in folders if folders[number] == folder])
            self._logs.append(_Log(folder, texts, job, [folder]))
            self._drives[folder] += 1 + shared
        self._tops.append(_Log(self._manifest.folder, _texts(drive, list(folders)), job, own))

    def describing(self, folders: Collection[Path]) -> list[Path]:
        """Our files of an earlier run that describe the copies in these folders."""
        manifest, names = self._manifest, set(map(self._manifest.relative, folders))
        files = (path for each in {*folders, manifest.folder} for path in self._ours_in(each) or ())
        return [path for path in files if names.intersection(self._described_by(path))]

    def write(self) -> list[str]:
        """Returns what to tell of them."""
        manifest, lines = self._manifest, []
        alone = len(self._tops) == 1 and max(self._drives.values()) == 1
        for log in self._logs + self._tops * (alone and manifest.folder not in self._drives):
            if self._drives[log.folder] > 1:
                lines.append(f"{log.folder} has several drives' copies, so it gets no {POSES}.")
                continue
            earlier, of = self._ours_in(log.folder), [*map(manifest.relative, log.of)]
            # At the top, they may describe copies that lie there.
            if earlier is None or (of != ["."] and ["."] in map(self._described_by, earlier)):
                lines.append(f"{log.folder} keeps the other poses or times that it had.")
                continue
            for name, text in log.texts.items():
                manifest.stage(log.folder / name, text, log.job, of=of)
            manifest.commit(earlier)
            lines = lines[: -1 if alone and lines and POSES in lines[-1] else None]
            lines.append(f"The poses are in {log.folder / POSES}.")
        return list(dict.fromkeys(lines))

    def _ours_in(self, folder: Path) -> list[Path] | None:
        """None if any of them is the user's, was edited, or was read by this run."""
        files = [folder / name for name in NAMES if (folder / name).exists()]
        ours = all(self._manifest.facts_of(path) and not self._is_input(path) for path in files)
        return files if ours else None

    def _described_by(self, path: Path) -> list[str]:
        return (self._manifest.facts_of(path) or {}).get("of", [])


def _texts(drive: RecordedDrive, numbers: Sequence[int]) -> dict[str, bytes]:
    times, rows = drive.recording.times, {}
    if times is not None:
        rows[TIMES] = times[numbers, None]
    for name in [MAP_POSES] * drive.in_map + [POSES]:
        rows[name] = drive.sensor_poses(numbers, given=name == MAP_POSES)[:, :3].reshape(-1, 12)
    return {name: rows_text(each) for name, each in rows.items()}
