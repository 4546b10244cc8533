"""Writing a labelled copy of each scan, without ever touching an input."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ringvox.drives.recorded import RecordedDrive, Step
from ringvox.errors import ConfigError
from ringvox.inference import pose_log
from ringvox.inference.pose_log import PoseLog
from ringvox.inference.predictor import PointLabels, VoxelLabels
from ringvox.inference.sidecars import (
    CLASSES,
    GRID,
    class_table,
    colours_of,
    grid_text,
    own_grid_path,
    voxel_file,
)
from ringvox.io.clouds import Cloud, find_clouds
from ringvox.io.clouds.cloud import Columns, with_free_names
from ringvox.io.files import remove_drafts, write_file
from ringvox.io.manifest import MANIFEST, Facts, Manifest, agree, made_within, state_of
from ringvox.io.voxel_rows import occupancy_bytes
from ringvox.options import plain
from ringvox.scans.conventions import mount_text
from ringvox.structures import Grid, LabelSpace
from ringvox.task_names import TaskName, subfolder

GridFormat = Literal["npy", "ply"]


def list_inputs(given: Sequence[Path], out: Path) -> tuple[dict[Path, Path], list[Path]]:
    """Each file or bag, with the folder for its copy; and the files that are not scans.

    A folder's contents keep their places.
    """
    inputs: dict[Path, Path] = {}
    left_out = []
    for path in given:
        found, others = find_clouds(path, skipped=[out])
        made = made_within(path)  # by an earlier run, of these very scans
        found = [each for each in found if each not in made]
        left_out += [each for each in others if each not in made and each.name != MANIFEST]
        inputs |= {
            file: out if file == path else out / file.parent.relative_to(path)
            for file in found or [path]  # which then fails
        }
    if len({folder / file.name for file, folder in inputs.items()}) < len(inputs):
        # Only their own folders tell namesakes apart.
        parents = {file: Path(os.path.normpath(file.absolute())).parent for file in inputs}
        shared = os.path.commonpath(list(parents.values()))
        inputs = {file: out / parent.relative_to(shared) for file, parent in parents.items()}
    return inputs, left_out


def label_fields(cloud: Cloud, result: PointLabels) -> Columns:
    added = with_free_names({"label": result.labels, "confidence": result.confidence}, cloud)
    if "label" not in added:
        result.notes.append(
            f"the new fields are {' and '.join(added)}, since a plain name was taken"
        )
    return added


class Copies:
    """A folder of labelled copies. A joint model fills a folder for each task, `seg` and `occ`.

    `inputs` has the folder for each file's or bag's copy. The `job` has the checkpoint and options.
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
        self.spaces, self.inputs, self.overwrite = spaces, inputs, overwrite
        self.colour, self.grid_format = colour, grid_format
        self._manifest, self._run = manifest, job
        self.out = out = manifest.folder
        if out.exists() and not out.is_dir():
            raise ConfigError(f"{out} is a file. Give a folder as --out.")
        self.protected = {_identity(path) for path in inputs if os.access(path, os.F_OK)}
        self.grid_matched = False
        self.folders = {task: out / subfolder(task, spaces) for task in spaces}
        self.unwritten_tables = {task: class_table(space) for task, space in spaces.items()}
        for task, table in self.unwritten_tables.items():
            # Earlier labels in the folder would be read by the new table, so not even on request.
            if (path := self.folders[task] / CLASSES).exists() and path.read_bytes() != table:
                raise ConfigError(f"{path} is another model's, or was edited. Give another --out.")
        listed = dict(manifest.files())
        self._earlier = {path: facts for path, facts in listed.items() if "source" in facts}
        if any("checkpoint" not in facts for facts in listed.values()):
            raise ConfigError(f"{out} holds what `densify` wrote. Give another --out.")
        homes = {
            own / folder.relative_to(out) / path.name
            for own in self.folders.values()
            for path, folder in inputs.items()
        }
        for path, facts in self._earlier.items():
            home = path.parent / Path(facts["source"]).name, path.parent.parent  # of a file or bag
            if facts["checkpoint"] != job["checkpoint"] and homes.isdisjoint(home):
                raise ConfigError(f"{path} is another model's, and would stay. Give another --out.")
        self._poses = PoseLog(manifest, lambda path: _identity(path) in self.protected)

    def __str__(self) -> str:
        return " and ".join(map(str, self.folders.values()))

    def start(self, drive: RecordedDrive) -> None:
        """Raise if its copies would lie among another drive's, or replace any unasked."""
        recording, manifest, self._drive = drive.recording, self._manifest, drive
        self.protected |= set(map(_identity, recording.consulted))
        places = recording.paths if recording.bags else [recording.paths[0].parent]
        self._job = {
            **self._run,
            "inputs": [*map(manifest.relative, places)],
            "drive": drive.is_drive,
            "mount": plain(drive.mount.conventions),
            "beside": state_of(p for p in recording.consulted if not manifest.facts_of(p)),
        }
        self._done, self._outdated, self._removed = set[int](), set[int](), list[Path]()
        targets = {n: self._targets(n).values() for n in drive.wanted if recording.copy_name(n)}
        for number, own in targets.items():
            self._compare_with_earlier(number, own)
        self._staging, paths = bool(self._outdated), {p for own in targets.values() for p in own}
        self._folders = {number: next(iter(own)).parent for number, own in targets.items()}
        names = {path.name for path in paths} | {own_grid_path(path).name for path in paths}
        for folder in {path.parent for path in paths}:
            remove_drafts(folder, {*names, *pose_log.NAMES, CLASSES, GRID})
        self._shared = len(recording) > 1 and self._shares_with_others(paths)

    def needs(self, number: int) -> bool:
        """Not if an earlier run of the same job wrote its copy."""
        return number not in self._done

    def write(self, step: Step, result: PointLabels | VoxelLabels) -> None:
        cloud, targets = step.cloud, self._targets(step.number)
        for target in targets.values():
            if target.exists() and _identity(target) in self.protected:
                raise ConfigError(f"{target} is an input, or another's copy. Give another --out.")
            self._manifest.claim(target, None, overwrite=True)
        contents: dict[TaskName, bytes] = {}
        if isinstance(result, PointLabels):
            contents["seg"] = self._copy(cloud, result)
        if isinstance(result, VoxelLabels):
            grid, voxels = result.occupancy.grid, result.occupancy.voxels.numpy()
            if self.grid_format == "ply":
                centres = (voxels + 0.5) * grid.voxel_size + grid.origin
                labels, space = result.occupancy.labels.numpy(), self.spaces["occ"]
                contents["occ"] = voxel_file(
                    targets["occ"], space, grid.voxel_size, centres, labels
                )
            else:
                moves = bool(cloud.viewpoint or self._drive.is_drive or self._drive.reading)
                result.notes.extend(self._write_grid(grid, targets["occ"], moves))
                contents["occ"] = occupancy_bytes(result.occupancy)
        for task, target in targets.items():
            if task in self.unwritten_tables:
                write_file(self.folders[task] / CLASSES, self.unwritten_tables[task])
                del self.unwritten_tables[task]
            draft = self._manifest.stage(
                target, contents[task], self._job, **self._facts(step.number)
            )
            self.protected.add(_identity(draft))
        self._outdated.discard(step.number)
        self._done.add(step.number)
        if not self._staging:
            self._commit()

    def end(self) -> None:
        """Earlier copies of a recording are replaced together, or not at all."""
        folders = {self._folders[number] for number in self._done}
        if self._outdated:
            self._manifest.discard()
            raise ConfigError(
                f"The earlier copies in {self._folders[min(self._outdated)]} are kept, since "
                f"{len(self._outdated):,} of their scans failed. Mend those, or give another --out."
            )
        if self._staging and len(self._drive.recording) > 1 and not self._shared:
            self._removed += self._poses.describing(folders)
        self._commit()
        if folders and (self._drive.is_drive or self._drive.reading):
            copied = {n: f for n, f in self._folders.items() if self._has_copy(n)}
            self._poses.add(self._drive, copied, self._job, self._shared)

    def finish(self, failed: int) -> list[str]:
        """Write each drive's poses and times. Returns what to tell of those."""
        return self._poses.write()

    def _compare_with_earlier(self, number: int, copies: Collection[Path]) -> None:
        """Note whether a scan's copies are done or outdated. Raise if they may not be replaced."""
        found = {path: facts for path in copies if (facts := self._manifest.facts_of(path))}
        wanted = {**self._job, **self._facts(number)} if found else {}
        if outdated := [path for path, facts in found.items() if not agree(facts, wanted)]:
            self._manifest.claim(outdated[0], None, self.overwrite)
            self._outdated.add(number)
        elif len(found) == len(copies) and not self.overwrite:
            self._done.add(number)

    def _has_copy(self, number: int) -> bool:
        return next(iter(self._targets(number).values())).exists()

    def _commit(self) -> None:
        self._manifest.commit(self._removed)
        self._removed = []

    def _shares_with_others(self, targets: set[Path]) -> bool:
        """Whether other copies stay in its folders. They may be of the same input folder's other
        files, by the same model."""
        manifest, recording, shares = self._manifest, self._drive.recording, False
        folders = {path.parent for path in targets}
        own = set(map(manifest.relative, recording.paths))
        for path, facts in self._earlier.items():
            if path.parent in folders and path not in targets:
                beside = facts["inputs"] == self._job["inputs"] and facts["source"] not in own
                beside = beside and (self.out / facts["source"]).exists()
                if facts["checkpoint"] != self._job["checkpoint"] or (
                    not beside and (facts["drive"] or self._drive.is_drive)
                ):
                    raise ConfigError(
                        f"{path} is of another drive, cut or model, and would stay among "
                        f"the copies of {recording}. Give another --out."
                    )
                shares = shares or facts["drive"]
        return shares

    def _facts(self, number: int) -> Facts:
        source = self._drive.recording.path(number)
        return {"source": self._manifest.relative(source), "state": state_of([source])}

    def _targets(self, number: int) -> dict[TaskName, Path]:
        recording = self._drive.recording
        place, name = self.inputs[recording.path(number)], recording.copy_name(number)
        names = {"seg": name, "occ": f"{name}.{self.grid_format}"}
        return {t: own / place.relative_to(self.out) / names[t] for t, own in self.folders.items()}

    def _copy(self, cloud: Cloud, result: PointLabels) -> bytes:
        added, space = label_fields(cloud, result), self.spaces["seg"]
        if self.colour and cloud.with_colours:
            cloud = cloud.with_colours(np.array(space.colours, np.uint8)[result.labels])
        elif self.colour:
            colours = colours_of(space, result.labels, cloud.name.lower().endswith(".pcd"))
            added = {**with_free_names(colours, cloud), **added}
        return cloud.copy_with(added, mount_text(self._drive.mount.conventions))

    def _write_grid(self, grid: Grid, target: Path, moves: bool) -> list[str]:
        """grid.json is the first scan's. Another's may differ if its sensor `moves`: in the file's
        frame, or from one drive's mount to another's."""
        shared, own, text = self.folders["occ"] / GRID, own_grid_path(target), grid_text(grid)
        if not shared.exists():
            write_file(shared, text)
        if shared.read_bytes() == text:
            self._removed.append(own)
            self.grid_matched = True
            return []
        if not (moves or self.grid_matched):
            raise ConfigError(f"{shared} places grids elsewhere than these. Give another --out.")
        self._manifest.stage(own, text, self._job)
        return [f"its grid is placed by the .{GRID} beside it, and not by the folder's"]


def _identity(path: Path) -> tuple[int, int]:
    state = path.stat()
    return state.st_dev, state.st_ino
