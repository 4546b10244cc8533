"""Writing a labelled copy of each scan, without ever touching an input."""

import os
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path

from ringvox.errors import ConfigError
from ringvox.inference.predictor import PointLabels, Predictor
from ringvox.inference.sidecars import sidecars
from ringvox.io.clouds import Cloud, find_clouds, read_clouds
from ringvox.io.clouds.cloud import Columns
from ringvox.io.files import write_file
from ringvox.io.voxel_rows import write_occupancy
from ringvox.sensors import Conventions


def list_inputs(given: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Each file or bag, and the folder for its copy. A folder's contents keep their places."""
    inputs: dict[Path, Path] = {}
    for path in given:
        found = list(find_clouds(path, skipped=[out.resolve()])) or [path]  # which then fails
        inputs |= {
            file: out if file == path else out / file.parent.relative_to(path) for file in found
        }
    if len({folder / file.name for file, folder in inputs.items()}) < len(inputs):
        # Only their own folders tell namesakes apart.
        parents = {file: Path(os.path.normpath(file.absolute())).parent for file in inputs}
        shared = os.path.commonpath(list(parents.values()))
        inputs = {file: out / parent.relative_to(shared) for file, parent in parents.items()}
    return inputs


class Labeller:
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
        self.protected = {_identity(path) for path in inputs if path.exists()}
        self.sidecars = {out / name: text for name, text in sidecars(predictor.label_space).items()}
        self.used_before = all(path.exists() for path in self.sidecars)
        for path, text in self.sidecars.items():
            # Earlier labels in the folder would be read by the new table, so not even on request.
            if path.exists() and path.read_bytes() != text:
                raise ConfigError(f"{path} is another model's, or was edited. Give another --out.")

    def label(self, cloud: Cloud, folder: Path) -> Iterator[str]:
        """Write the cloud's copy, and yield what was inferred."""
        target = folder / cloud.name
        if self.predictor.label_space.grid is not None:
            target = target.with_name(f"{target.name}.npy")
        if target.exists() and _identity(target) in self.protected:
            raise ConfigError(f"{target} is an input, or another's copy. Give another --out.")
        if target.exists() and not self._is_a_copy(target):
            raise ConfigError(f"{target} exists, and is not a labelled copy. Give another --out.")
        if target.exists() and not self.overwrite:
            raise ConfigError(f"{target} already exists. Give another --out, or --overwrite.")
        result = self.predictor.predict_columns(
            cloud.columns, self.conventions, cloud.source, cloud.intensity_bits
        )
        yield from result.notes
        while self.sidecars:
            path, text = next(iter(self.sidecars.items()))
            write_file(path, text)
            del self.sidecars[path]
        if isinstance(result, PointLabels):
            added: Columns = {"label": result.labels, "confidence": result.confidence}
            while {name.lower() for name in cloud.columns} & added.keys():
                added = {f"ringvox_{name}": column for name, column in added.items()}
            if "label" not in added:
                yield f"the new fields are {' and '.join(added)}, since a plain name was taken"
            cloud.write_with(content := BytesIO(), added)  # a writer may hide a full disk
            write_file(target, content.getvalue())
        else:
            write_occupancy(target, result.occupancy)
        self.protected.add(_identity(target))

    def _is_a_copy(self, path: Path) -> bool:
        if not self.used_before or path.suffix == ".npy":
            return self.used_before
        return any(name.endswith("confidence") for name in next(read_clouds(path)).columns)


def _identity(path: Path) -> tuple[int, int]:
    state = path.stat()
    return state.st_dev, state.st_ino
