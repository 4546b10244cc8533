"""The files of poses and times that go beside a drive's labelled copies."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from ringvox.drives.drive import RecordedDrive
from ringvox.io.manifest import Facts, Manifest
from ringvox.io.pose_files import MAP_POSES, POSES, TIMES, rows_text

POSE_FILES = TIMES, MAP_POSES, POSES


class DrivePoses:
    """The contents of one drive's files of poses and times, which wait for the end of the run.

    Args:
        folders: The folder of each scan's copy, by the scan's number.
        job: The facts that the manifest records for the drive.
        shared: An earlier run left another drive's copies in those folders.
    """

    def __init__(
        self, drive: RecordedDrive, folders: Mapping[int, Path], job: Facts, shared: bool
    ) -> None:
        self.job = job
        self.shared = shared
        self.whole = _contents(drive, list(folders))
        self.by_folder = {
            folder: _contents(drive, [number for number in folders if folders[number] == folder])
            for folder in dict.fromkeys(folders.values())
        }


def write_pose_files(
    drives: Sequence[DrivePoses], manifest: Manifest, is_input: Callable[[Path], bool]
) -> list[str]:
    """Write poses and times beside each drive's copies, and return sentences for the user.

    A run of one drive also gets them at the top of the output folder.
    """
    drive_counts = Counter[Path]()
    planned = []  # a folder, its files' contents, their job, and the folders that they describe
    for drive in drives:
        for folder, contents in drive.by_folder.items():
            drive_counts[folder] += 2 if drive.shared else 1
            planned.append((folder, contents, drive.job, [folder]))
    one_drive = len(drives) == 1 and not drives[0].shared
    if one_drive and manifest.folder not in drive_counts:
        planned.append((manifest.folder, drives[0].whole, drives[0].job, list(drives[0].by_folder)))

    notes: list[str] = []
    for folder, contents, job, described in planned:
        if drive_counts[folder] > 1:
            notes.append(f"{folder} has several drives' copies, so it gets no {POSES}.")
            continue
        names = [manifest.relative(each) for each in described]
        earlier = _replaceable_files(folder, manifest, is_input)
        # The files at the top may describe other copies, which lie at the top too.
        of_top_copies = any(_described_by(path, manifest) == ["."] for path in earlier or ())
        if earlier is None or (of_top_copies and names != ["."]):
            notes.append(f"{folder} keeps the other poses or times that it had.")
            continue
        for name, content in contents.items():
            manifest.stage(folder / name, content, job, of=names)
        manifest.commit(earlier)
        if one_drive and notes and POSES in notes[-1]:
            notes.pop()  # one place is enough to name
        notes.append(f"The poses are in {folder / POSES}.")
    return list(dict.fromkeys(notes))


def pose_files_of(
    folders: Collection[Path], manifest: Manifest, is_input: Callable[[Path], bool]
) -> list[Path]:
    """Find an earlier run's files of poses and times that describe the copies in `folders`."""
    names = set(map(manifest.relative, folders))
    return [
        path
        for folder in {*folders, manifest.folder}
        for path in _replaceable_files(folder, manifest, is_input) or ()
        if names.intersection(_described_by(path, manifest))
    ]


def _replaceable_files(
    folder: Path, manifest: Manifest, is_input: Callable[[Path], bool]
) -> list[Path] | None:
    """List a folder's pose files; None if one is the user's, is edited, or is this run's input."""
    files = [folder / name for name in POSE_FILES if (folder / name).exists()]
    return files if all(manifest.facts_of(path) and not is_input(path) for path in files) else None


def _described_by(path: Path, manifest: Manifest) -> list[str]:
    """Return the folders, relative to the output, whose copies an earlier pose file describes."""
    return (manifest.facts_of(path) or {}).get("of", [])


def _contents(drive: RecordedDrive, numbers: Sequence[int]) -> dict[str, bytes]:
    """Return the content of each file by its name, with a line for each of these scans."""
    rows = {}
    if drive.recording.times is not None:
        rows[TIMES] = drive.recording.times[numbers, None]
    if drive.in_map:
        rows[MAP_POSES] = drive.sensor_poses(numbers, in_world=True)[:, :3].reshape(-1, 12)
    rows[POSES] = drive.sensor_poses(numbers)[:, :3].reshape(-1, 12)
    return {name: rows_text(each) for name, each in rows.items()}
