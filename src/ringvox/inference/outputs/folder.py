"""A folder with a labelled copy or an occupancy grid for each scan. No input is ever changed."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import numpy as np

from ringvox.drives.drive import DriveScan, RecordedDrive
from ringvox.drives.recording import Recording
from ringvox.errors import ConfigError
from ringvox.inference.outputs import (
    CLASSES,
    GRID,
    class_table,
    colour_fields,
    label_fields,
    own_grid_path,
    voxel_file,
)
from ringvox.inference.outputs.poses import POSE_FILES, DrivePoses, pose_files_of, write_pose_files
from ringvox.inference.results import PointLabels, VoxelLabels
from ringvox.io.clouds import Cloud
from ringvox.io.clouds.cloud import copy_name, with_free_names
from ringvox.io.files import remove_temporaries, write_file
from ringvox.io.manifest import Facts, Manifest, agree, state_of
from ringvox.io.voxels import occupancy_bytes
from ringvox.options import plain
from ringvox.scans.conventions import mount_text
from ringvox.sensors import Conventions
from ringvox.structures import Grid, LabelSpace
from ringvox.task_names import TaskName, subfolder

GridFormat = Literal["npy", "ply"]


class FolderOutput:
    """Writes a file for each scan into a folder. A joint model fills the subfolders seg and occ.

    For each drive call `start`, then `write` for each scan that it `needs`, and then `end`. Call
    `finish` after the last drive.

    Args:
        spaces: The model's label space for each task.
        inputs: The folder under the manifest's for the copies of each file or bag.
        manifest: The manifest of the output folder.
        job: The checkpoint's digest and the options, as the manifest records them.
        overwrite: Replace the copies that another job wrote, if they are unedited.
        colour: Add the classes' colours to the copies.
        grid_format: The file format of occupancy grids.
    """

    def __init__(
        self,
        spaces: Mapping[TaskName, LabelSpace],
        inputs: Mapping[Path, Path],
        manifest: Manifest,
        job: Facts,
        overwrite: bool,
        colour: bool = False,
        grid_format: GridFormat = "npy",
    ) -> None:
        out = manifest.folder
        if out.exists() and not out.is_dir():
            raise ConfigError(f"{out} is a file. Give a folder as --out.")
        self._spaces = spaces
        self._subfolders = {path: folder.relative_to(out) for path, folder in inputs.items()}
        self._manifest = manifest
        self._run_facts = job
        self._colour = colour
        self._grid_format = grid_format
        self._task_folders = {task: out / subfolder(task, spaces) for task in spaces}
        self.paths = list(self._task_folders.values())

        self._unwritten_tables = {task: class_table(space) for task, space in spaces.items()}
        self._earlier = EarlierCopies(manifest, overwrite)
        for task, table in self._unwritten_tables.items():
            self._earlier.require_same_classes(self._task_folders[task] / CLASSES, table)
        replaced = {
            task_folder / folder / path.name
            for task_folder in self.paths
            for path, folder in self._subfolders.items()
        }
        self._earlier.require_one_model(job["checkpoint"], replaced)

        # The files that this run has read or written, which nothing may replace.
        self._protected = {_file_id(path) for path in inputs if os.access(path, os.F_OK)}
        self._folder_grid_used = False
        self._poses: list[DrivePoses] = []

    def start(self, drive: RecordedDrive) -> None:
        """Begin a drive. Raise if its copies would replace others unasked, or lie among them."""
        recording = drive.recording
        self._protected |= set(map(_file_id, recording.consulted))
        scans = {n: (recording.path(n), recording.copy_name(n)) for n in drive.wanted}
        places = recording.paths if recording.bags else [recording.paths[0].parent]
        self._begin(scans, places, drive.mount.conventions, drive)
        if len(recording) > 1:
            targets = {path for own in self._targets.values() for path in own.values()}
            self._shares_folder = self._earlier.stay_beside(targets, recording, self._job)

    def start_lone_scan(self, path: Path, conventions: Conventions) -> None:
        """Begin a single file that has no pose, in place of `start`. Its number is 0."""
        self._begin({0: (path, copy_name(path))}, [path.parent], conventions, None)

    def has_copy(self, path: Path) -> bool:
        """Whether any file stands where the results of a lone scan would go."""
        return any(each.exists() for each in self._files_for(path, copy_name(path)).values())

    def needs(self, number: int) -> bool:
        """Whether a scan is still to be written: no earlier run of the same job wrote its copy."""
        return number not in self._done

    def write(self, scan: DriveScan, result: PointLabels | VoxelLabels) -> None:
        """Write the files of one scan of a drive."""
        self.write_scan(scan.number, scan.cloud, result)

    def write_scan(self, number: int, cloud: Cloud, result: PointLabels | VoxelLabels) -> None:
        """Write a scan's labelled copy, its grid, or both."""
        targets = self._targets[number]
        for target in targets.values():
            if target.exists() and _file_id(target) in self._protected:
                raise ConfigError(f"{target} is an input, or another's copy. Give another --out.")
            self._manifest.claim(target, None, overwrite=True)  # raises if it is the user's
        contents: dict[TaskName, bytes] = {}
        if isinstance(result, PointLabels):
            contents["seg"] = self._labelled_copy(cloud, result)
        if isinstance(result, VoxelLabels):
            contents["occ"] = self._grid_file(cloud, result, targets["occ"])
        for task, target in targets.items():
            if task in self._unwritten_tables:
                write_file(self._task_folders[task] / CLASSES, self._unwritten_tables[task])
                del self._unwritten_tables[task]
            facts = self._scan_facts(number)
            temporary = self._manifest.stage(target, contents[task], self._job, **facts)
            self._protected.add(_file_id(temporary))
        self._outdated.discard(number)
        self._done.add(number)
        if not self._replacing:
            self._commit()

    def end(self) -> None:
        """End a drive or a lone scan. Its earlier copies are replaced together, or not at all."""
        first_copies = {n: next(iter(own.values())) for n, own in self._targets.items()}
        if self._outdated:
            self._manifest.discard()
            raise ConfigError(
                f"The earlier copies in {first_copies[min(self._outdated)].parent} are kept, since "
                f"{len(self._outdated):,} of their scans failed. Mend those, or give another --out."
            )
        drive = self._drive
        folders = {first_copies[number].parent for number in self._done}
        if drive and self._replacing and len(drive.recording) > 1 and not self._shares_folder:
            self._to_remove += pose_files_of(folders, self._manifest, self._is_protected)
        self._commit()
        if drive and folders and self._has_poses:
            copied = {n: path.parent for n, path in first_copies.items() if path.exists()}
            self._poses.append(DrivePoses(drive, copied, self._job, self._shares_folder))

    def finish(self, failed: int) -> list[str]:
        """Write each drive's poses and times, and return sentences that say where they are."""
        if not self._poses:
            return []
        return write_pose_files(self._poses, self._manifest, self._is_protected)

    def _begin(
        self,
        scans: Mapping[int, tuple[Path, str]],
        places: Sequence[Path],
        conventions: Conventions,
        drive: RecordedDrive | None,
    ) -> None:
        """Plan the files of one drive or lone scan, and find which of them an earlier run wrote.

        `scans` has each scan's input and the name of its copy, which a damaged message lacks.
        `places` are the bags, or the folder of the files.
        """
        manifest = self._manifest
        self._drive = drive
        self._has_poses = bool(drive and (drive.is_drive or drive.pose_source))
        self._conventions = conventions
        consulted = drive.recording.consulted if drive else []
        self._job = {
            **self._run_facts,
            "inputs": [manifest.relative(place) for place in places],
            "drive": bool(drive and drive.is_drive),
            "mount": plain(conventions),
            "beside": state_of(path for path in consulted if not manifest.facts_of(path)),
        }
        self._sources = {number: source for number, (source, _) in scans.items()}
        self._targets = {n: self._files_for(*scan) for n, scan in scans.items() if scan[1]}
        self._done: set[int] = set()
        self._outdated: set[int] = set()
        self._to_remove: list[Path] = []
        self._shares_folder = False
        for number, own in self._targets.items():
            if not any(path.exists() for path in own.values()):
                continue
            status = self._earlier.status(own.values(), {**self._job, **self._scan_facts(number)})
            if status == "done":
                self._done.add(number)
            elif status == "outdated":
                self._outdated.add(number)
        self._replacing = bool(self._outdated)  # if so, the new files wait until `end`

        paths = [path for own in self._targets.values() for path in own.values()]
        names = {*POSE_FILES, CLASSES, GRID}
        names |= {path.name for path in paths} | {own_grid_path(path).name for path in paths}
        for folder in {path.parent for path in paths}:
            remove_temporaries(folder, names)

    def _files_for(self, source: Path, name: str) -> dict[TaskName, Path]:
        """Return each task's output file for a scan of `source` whose copy has this `name`."""
        names = {"seg": name, "occ": f"{name}.{self._grid_format}"}
        place = self._subfolders[source]
        return {task: folder / place / names[task] for task, folder in self._task_folders.items()}

    def _scan_facts(self, number: int) -> Facts:
        """Return what the manifest records of a scan's input: its path, size and time."""
        source = self._sources[number]
        return {"source": self._manifest.relative(source), "state": state_of([source])}

    def _labelled_copy(self, cloud: Cloud, result: PointLabels) -> bytes:
        """Return the content of a cloud's file with the labels, and perhaps the colours, added."""
        space = self._spaces["seg"]
        added = label_fields(cloud, result)
        if self._colour and cloud.with_colours:
            cloud = cloud.with_colours(np.array(space.colours, np.uint8)[result.labels])
        elif self._colour:
            colours = colour_fields(space, result.labels, cloud.name.lower().endswith(".pcd"))
            added = {**with_free_names(colours, cloud), **added}
        return cloud.copy_with(added, mount_text(self._conventions))

    def _grid_file(self, cloud: Cloud, result: VoxelLabels, target: Path) -> bytes:
        """Return the content of a scan's grid file. For a .npy, also write where its grid lies."""
        occupancy, grid = result.occupancy, result.occupancy.grid
        if self._grid_format == "ply":
            centres = (occupancy.voxels.numpy() + 0.5) * grid.voxel_size + grid.origin
            labels = occupancy.labels.numpy()
            return voxel_file(target, self._spaces["occ"], grid.voxel_size, centres, labels)
        sensor_moves = bool(cloud.viewpoint) or self._has_poses
        result.notes.extend(self._describe_grid(grid, target, sensor_moves))
        return occupancy_bytes(occupancy)

    def _describe_grid(self, grid: Grid, target: Path, sensor_moves: bool) -> list[str]:
        """Write a grid's shape, origin and voxel size, and return any note for the user.

        The folder's grid.json is the first scan's. A scan whose grid differs gets its own file,
        provided that its sensor moves in the file's frame, or that this run has used grid.json.
        """
        shared = self._task_folders["occ"] / GRID
        text = json.dumps(asdict(grid)).encode()
        if not shared.exists():
            write_file(shared, text)
        if shared.read_bytes() == text:
            self._to_remove.append(own_grid_path(target))
            self._folder_grid_used = True
            return []
        if not (sensor_moves or self._folder_grid_used):
            raise ConfigError(f"{shared} places grids elsewhere than these. Give another --out.")
        self._manifest.stage(own_grid_path(target), text, self._job)
        return [f"its grid is placed by the .{GRID} beside it, and not by the folder's"]

    def _commit(self) -> None:
        self._manifest.commit(self._to_remove)
        self._to_remove = []

    def _is_protected(self, path: Path) -> bool:
        return _file_id(path) in self._protected


class EarlierCopies:
    """The copies that earlier runs left in an output folder, and the checks against them.

    The checks keep a folder from mixing two models, or two drives in one place.
    """

    def __init__(self, manifest: Manifest, overwrite: bool) -> None:
        self._manifest = manifest
        self._overwrite = overwrite
        self._files = dict(manifest.files())
        self._copies = {path: facts for path, facts in self._files.items() if "source" in facts}

    @staticmethod
    def require_same_classes(path: Path, table: bytes) -> None:
        """Raise if the class table at `path` differs: earlier labels would be read by a new one."""
        if path.exists() and path.read_bytes() != table:
            raise ConfigError(f"{path} is another model's, or was edited. Give another --out.")

    def require_one_model(self, checkpoint: str, replaced: set[Path]) -> None:
        """Raise if the folder holds the files of `densify`, or another model's that would stay.

        `replaced` has the name of each of this run's inputs, in the folder of its copies.
        """
        if any("checkpoint" not in facts for facts in self._files.values()):
            folder = self._manifest.folder
            raise ConfigError(f"{folder} holds what `densify` wrote. Give another --out.")
        for path, facts in self._copies.items():
            as_file = path.parent / Path(facts["source"]).name
            as_bag = path.parent.parent  # a bag's copies are BAG/TOPIC/NAME
            if facts["checkpoint"] != checkpoint and replaced.isdisjoint([as_file, as_bag]):
                raise ConfigError(f"{path} is another model's, and would stay. Give another --out.")

    def status(self, files: Collection[Path], wanted: Facts) -> Literal["done", "outdated", "due"]:
        """Compare one scan's output files with the facts that this run would record for them.

        They are `done` if all agree, `outdated` if one is another job's, and otherwise `due` to be
        written. Outdated files raise an error unless they may be overwritten.
        """
        found = {path: facts for path in files if (facts := self._manifest.facts_of(path))}
        if outdated := [path for path, facts in found.items() if not agree(facts, wanted)]:
            self._manifest.claim(outdated[0], None, self._overwrite)
            return "outdated"
        return "done" if len(found) == len(files) and not self._overwrite else "due"

    def stay_beside(self, targets: set[Path], recording: Recording, job: Facts) -> bool:
        """Whether another drive's copies stay in the folders of a recording's `targets`.

        That is allowed only if the same model made them of other files in the same input folder.
        Any other drive's or model's copy raises an error.
        """
        folders = {path.parent for path in targets}
        own_sources = set(map(self._manifest.relative, recording.paths))
        another_drive_stays = False
        for path, facts in self._copies.items():
            if path.parent not in folders or path in targets:
                continue
            is_of_neighbour = (
                facts["inputs"] == job["inputs"]
                and facts["source"] not in own_sources
                and (self._manifest.folder / facts["source"]).exists()
            )
            mixes_drives = (facts["drive"] or job["drive"]) and not is_of_neighbour
            if facts["checkpoint"] != job["checkpoint"] or mixes_drives:
                raise ConfigError(
                    f"{path} is of another drive, cut or model, and would stay among "
                    f"the copies of {recording}. Give another --out."
                )
            another_drive_stays = another_drive_stays or facts["drive"]
        return another_drive_stays


def _file_id(path: Path) -> tuple[int, int]:
    """Return a file's device and inode, which are the same through any link to it."""
    state = path.stat()
    return state.st_dev, state.st_ino
