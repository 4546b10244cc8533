"""Writing a labelled copy of each scan, without ever touching an input."""

import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from ringvox.datasets.own.playback import Playback, Step
from ringvox.errors import ConfigError
from ringvox.inference.predictor import PointLabels, VoxelLabels
from ringvox.inference.sidecars import (
    CLASSES,
    GRID,
    class_table,
    colours_of,
    grid_text,
    is_our_copy,
    own_grid_path,
    signed,
    voxel_file,
)
from ringvox.io.clouds import Cloud, find_clouds
from ringvox.io.clouds.cloud import Columns, with_free_names
from ringvox.io.files import write_file
from ringvox.io.pose_files import POSES, TIMES, is_our_text, rows_text
from ringvox.io.voxel_rows import occupancy_bytes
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
        left_out += others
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


@dataclass
class _PoseLog:
    timed: bool
    folder: Path  # of its copies
    rows: array = field(default_factory=lambda: array("d"))  # the time, and 12 numbers, a scan


class Copies:
    """A folder of them. A joint model fills a folder for each task, `seg` and `occ`.

    `inputs` has the folder for each file's or bag's copy."""

    def __init__(
        self,
        spaces: Mapping[TaskName, LabelSpace],
        inputs: Mapping[Path, Path],
        out: Path,
        overwrite: bool,
        colour: bool = False,
        grid_format: GridFormat = "npy",
    ) -> None:
        self.spaces, self.inputs, self.out, self.overwrite = spaces, inputs, out, overwrite
        self.colour, self.grid_format = colour, grid_format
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
        self._logs: list[_PoseLog] = []

    def __str__(self) -> str:
        return " and ".join(map(str, self.folders.values()))

    def start(self, playback: Playback) -> None:
        recording = playback.recording
        self._place = self.inputs[recording.paths[0]].relative_to(self.out)
        self._log = _PoseLog(bool(recording.bag) or recording.times is not None, self.out)
        self._logs += [self._log] * (playback.is_drive or bool(playback.known))
        self._count = len(recording)
        self.protected |= set(map(_identity, recording.consulted))

    def expect(self, step: Step) -> None:
        """Note the scan's pose, and raise if its copy may not be written."""
        log, targets = self._log, list(self._targets(step.cloud).values())
        log.folder = targets[0].parent
        if not log.rows:
            log.rows.extend([np.nan] * 13 * self._count)
        pose = np.full(12, np.nan) if step.fix.pose is None else step.fix.pose[:3].ravel()
        log.rows[13 * step.number : 13 * step.number + 13] = array("d", [step.fix.time, *pose])
        for target in targets:
            self._require_free(target)

    def write(self, step: Step, result: PointLabels | VoxelLabels) -> None:
        cloud, targets = step.cloud, self._targets(step.cloud)
        contents: dict[TaskName, bytes] = {}
        if isinstance(result, PointLabels):
            contents["seg"] = self._copy(cloud, result)
        if isinstance(result, VoxelLabels):
            grid, voxels = result.occupancy.grid, result.occupancy.voxels.numpy()
            if self.grid_format == "ply":
                centres = (voxels + 0.5) * grid.voxel_size + grid.origin
                parts = (
                    self.spaces["occ"],
                    grid.voxel_size,
                    centres,
                    result.occupancy.labels.numpy(),
                )
                contents["occ"] = voxel_file(targets["occ"], *parts)
            else:
                moves = bool(cloud.viewpoint) or step.in_map is not None
                result.notes.extend(self._write_grid(grid, targets["occ"], moves))
                contents["occ"] = signed(occupancy_bytes(result.occupancy))
        for task, target in targets.items():
            if task in self.unwritten_tables:
                write_file(self.folders[task] / CLASSES, self.unwritten_tables[task])
                del self.unwritten_tables[task]
            write_file(target, contents[task])
            self.protected.add(_identity(target))

    def finish(self) -> list[str]:
        """Write each drive's poses and times. Returns what to tell of those."""
        lines, logs = [], [log for log in self._logs if log.rows]
        for log in logs:
            folder, rows = log.folder if logs[1:] else self.out, np.reshape(log.rows, (-1, 13))
            texts = {folder / POSES: rows_text(rows[:, 1:])}
            texts |= {folder / TIMES: rows_text(rows[:, :1])} if log.timed else {}
            if sum(other.folder == log.folder for other in logs) > 1:
                lines.append(f"{log.folder} has several drives' copies, so it gets no {POSES}.")
            elif taken := [path for path, text in texts.items() if not self._may_hold(path, text)]:
                lines.append(f"{taken[0]} is left as it was, so it is not this run's.")
            else:
                for path, text in texts.items():
                    write_file(path, text)
                lines.append(f"The poses are in {folder / POSES}.")
        return list(dict.fromkeys(lines))

    def _may_hold(self, path: Path, text: bytes) -> bool:
        if not path.exists() or (old := path.read_bytes()) == text:
            return True
        return self.overwrite and is_our_text(old) and _identity(path) not in self.protected

    def _targets(self, cloud: Cloud) -> dict[TaskName, Path]:
        names = {"seg": cloud.name, "occ": f"{cloud.name}.{self.grid_format}"}
        return {task: own / self._place / names[task] for task, own in self.folders.items()}

    def _copy(self, cloud: Cloud, result: PointLabels) -> bytes:
        added, space = label_fields(cloud, result), self.spaces["seg"]
        if self.colour and cloud.with_colours:
            cloud = cloud.with_colours(np.array(space.colours, np.uint8)[result.labels])
        elif self.colour:
            colours = colours_of(space, result.labels, cloud.name.lower().endswith(".pcd"))
            added = {**with_free_names(colours, cloud), **added}
        return cloud.copy_with(added)

    def _write_grid(self, grid: Grid, target: Path, moves: bool) -> list[str]:
        """grid.json is the first scan's. Another's differs if its sensor `moves` in the file's
        frame, or is mounted otherwise."""
        shared, own, text = self.folders["occ"] / GRID, own_grid_path(target), grid_text(grid)
        if not shared.exists():
            write_file(shared, text)
        if shared.read_bytes() == text:
            own.unlink(missing_ok=True)
            self.grid_matched = True
            return []
        if not (moves or self.grid_matched):
            raise ConfigError(f"{shared} places grids elsewhere than these. Give another --out.")
        write_file(own, text)
        return [f"its grid is placed by the .{GRID} beside it, and not by the folder's"]

    def _require_free(self, target: Path) -> None:
        if not target.exists():
            return
        if _identity(target) in self.protected:
            raise ConfigError(f"{target} is an input, or another's copy. Give another --out.")
        if not is_our_copy(target):
            raise ConfigError(
                f"{target} exists, and is not a labelled copy as ringvox wrote it. "
                "Move it, or give another --out."
            )
        if not self.overwrite:
            raise ConfigError(f"{target} already exists. Give another --out, or --overwrite.")


def _identity(path: Path) -> tuple[int, int]:
    state = path.stat()
    return state.st_dev, state.st_ino
