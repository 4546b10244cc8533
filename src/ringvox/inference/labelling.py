"""Writing a labelled copy of each scan, without ever touching an input."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ringvox.datasets.own.playback import Playback, Step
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
    is_our_copy,
    own_grid_path,
    signed,
    voxel_file,
)
from ringvox.io.clouds import Cloud, find_clouds
from ringvox.io.clouds.cloud import Columns, with_free_names
from ringvox.io.files import write_file
from ringvox.io.pose_files import POSES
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
        self._logs: list[PoseLog] = []
        # The poses at the top may only repeat those that lie beside their copies.
        top = pose_log.texts_in(out) if out.is_dir() else {}
        below = (path.parent for path in (out.glob(f"*/**/{POSES}") if top else ()))
        self._top_repeats = any(pose_log.texts_in(folder) == top for folder in below)

    def __str__(self) -> str:
        return " and ".join(map(str, self.folders.values()))

    def start(self, playback: Playback) -> None:
        recording = playback.recording
        self._place = self.inputs[recording.paths[0]].relative_to(self.out)
        self._log, self._playback = PoseLog(playback), playback
        if len(recording) > 1 or playback.known:
            self._logs.append(self._log)
        self.protected |= set(map(_identity, recording.consulted))

    def expect(self, step: Step) -> None:
        """Note the scan's pose, and raise if its copy may not be written."""
        self._log.add(step)
        first, *others = self._targets(step.cloud).values()
        if (
            first.exists()
            and not self.overwrite
            and self._log.folder is None
            and is_our_copy(first)
        ):
            self._log.folder = first.parent  # an interrupted run is being finished
        for target in (first, *others):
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
                labels, space = result.occupancy.labels.numpy(), self.spaces["occ"]
                contents["occ"] = voxel_file(
                    targets["occ"], space, grid.voxel_size, centres, labels
                )
            else:
                moves = bool(cloud.viewpoint or self._playback.is_drive or self._playback.known)
                result.notes.extend(self._write_grid(grid, targets["occ"], moves))
                contents["occ"] = signed(occupancy_bytes(result.occupancy))
        if self._log.folder is None:
            self._begin(next(iter(targets.values())))
        for task, target in targets.items():
            if task in self.unwritten_tables:
                write_file(self.folders[task] / CLASSES, self.unwritten_tables[task])
                del self.unwritten_tables[task]
            write_file(target, contents[task])
            self.protected.add(_identity(target))

    def finish(self) -> list[str]:
        """Write each drive's poses and times. Returns what to tell of those."""
        logs = [(log.folder, texts) for log in self._logs if log.folder and (texts := log.texts())]
        folders, lines = [folder for folder, _ in logs], []
        for folder, texts in logs:
            if folders.count(folder) > 1:
                lines.append(f"{folder} has several drives' copies, so it gets no {POSES}.")
                continue
            places = list(dict.fromkeys([folder, *[self.out] * (len(logs) == 1)]))
            written = [place for place in places if pose_log.write_if_free(place, texts)]
            lines += [f"The poses are in {place / POSES}." for place in written[-1:]]
            left = (place for place in places if place not in written)
            lines += [f"{place} keeps the other poses or times that it had." for place in left]
        return list(dict.fromkeys(lines))

    def _begin(self, target: Path) -> None:
        """Before a recording's first copy. Poses go once the copies that they describe do."""
        self._log.folder = folder = target.parent
        if self._logs[-1:] != [self._log]:
            return
        alone = not any(folder.glob(f"*{target.suffix}"))
        stale = [folder] * (self.overwrite and (target.exists() or alone))
        for each in stale + [self.out] * self._top_repeats:
            pose_log.clear(each, lambda path: _identity(path) in self.protected)
        self._top_repeats = False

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
        """grid.json is the first scan's. Another's may differ if its sensor `moves`: in the file's
        frame, or from one drive's mount to another's."""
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
