"""Writing a labelled copy of each scan, without ever touching an input."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ringvox.errors import ConfigError, DataError
from ringvox.inference.predictor import PointLabels, Predictor, VoxelLabels
from ringvox.inference.sidecars import CLASSES, GRID, class_table, grid_text, own_grid_path
from ringvox.io.clouds import Cloud, find_clouds, read_cloud
from ringvox.io.clouds.cloud import MARK, Columns
from ringvox.io.files import write_file
from ringvox.io.voxel_rows import occupancy_bytes
from ringvox.sensors import Conventions
from ringvox.structures import Grid, TaskName, subfolder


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


class Labeller:
    """A joint model fills a folder for each task, `seg` and `occ`."""

    def __init__(
        self,
        predictor: Predictor,
        conventions: Conventions,
        inputs: Sequence[Path],
        out: Path,
        overwrite: bool,
    ) -> None:
        self.predictor, self.conventions, self.overwrite = predictor, conventions, overwrite
        if out.exists() and not out.is_dir():
            raise ConfigError(f"{out} is a file. Give a folder as --out.")
        self.protected = {_identity(path) for path in inputs if os.access(path, os.F_OK)}
        self.out = out
        self.grid_matched = False
        spaces = predictor.label_spaces
        self.folders = {task: out / subfolder(task, spaces) for task in spaces}
        self.unwritten_tables = {task: class_table(space) for task, space in spaces.items()}
        for task, table in self.unwritten_tables.items():
            # Earlier labels in the folder would be read by the new table, so not even on request.
            if (path := self.folders[task] / CLASSES).exists() and path.read_bytes() != table:
                raise ConfigError(f"{path} is another model's, or was edited. Give another --out.")

    def label(self, cloud: Cloud, folder: Path) -> list[str]:
        """Write the cloud's copy. Returns what was inferred."""
        place, names = folder.relative_to(self.out), {"seg": cloud.name, "occ": f"{cloud.name}.npy"}
        targets = {task: own / place / names[task] for task, own in self.folders.items()}
        for target in targets.values():
            self._require_free(target)
        result = self.predictor.predict_cloud(cloud, self.conventions)
        notes = result.notes
        contents: dict[TaskName, bytes] = {}
        if isinstance(result, PointLabels):
            added: Columns = {"label": result.labels, "confidence": result.confidence}
            while {name.lower() for name in cloud.columns} & added.keys():
                added = {f"ringvox_{name}": column for name, column in added.items()}
            if "label" not in added:
                notes.append(
                    f"the new fields are {' and '.join(added)}, since a plain name was taken"
                )
            contents["seg"] = cloud.copy_with(added)
        if isinstance(result, VoxelLabels):
            notes += self._write_grid(result.occupancy.grid, targets["occ"], cloud)
            contents["occ"] = _signed(occupancy_bytes(result.occupancy))
        for task, target in targets.items():
            if task in self.unwritten_tables:
                write_file(self.folders[task] / CLASSES, self.unwritten_tables[task])
                del self.unwritten_tables[task]
            write_file(target, contents[task])
            self.protected.add(_identity(target))
        return notes

    def _write_grid(self, grid: Grid, target: Path, cloud: Cloud) -> list[str]:
        """grid.json is the first scan's. Only a VIEWPOINT makes another's differ."""
        shared, own, text = self.folders["occ"] / GRID, own_grid_path(target), grid_text(grid)
        if not shared.exists():
            write_file(shared, text)
        if shared.read_bytes() == text:
            own.unlink(missing_ok=True)
            self.grid_matched = True
            return []
        if not (cloud.viewpoint or self.grid_matched):
            raise ConfigError(f"{shared} places grids elsewhere than these. Give another --out.")
        write_file(own, text)
        return [f"its grid is placed by the .{GRID} beside it, and not by the folder's"]

    def _require_free(self, target: Path) -> None:
        if not target.exists():
            return
        if _identity(target) in self.protected:
            raise ConfigError(f"{target} is an input, or another's copy. Give another --out.")
        if not self._is_our_copy(target):
            raise ConfigError(
                f"{target} exists, and is not a labelled copy as ringvox wrote it. "
                "Move it, or give another --out."
            )
        if not self.overwrite:
            raise ConfigError(f"{target} already exists. Give another --out, or --overwrite.")

    def _is_our_copy(self, path: Path) -> bool:
        """An edited copy holds the user's work."""
        with suppress(DataError):
            if path.suffix != ".npy":
                return read_cloud(path).is_unedited_copy
            content = path.read_bytes()
            return content == _signed(content[: -len(_signed(b""))])
        return False


def _signed(npy: bytes) -> bytes:
    """The mark follows the rows, where no reader of .npy looks."""
    return npy + f"{MARK} {zlib.crc32(npy):08x}".encode()


def _identity(path: Path) -> tuple[int, int]:
    state = path.stat()
    return state.st_dev, state.st_ino
