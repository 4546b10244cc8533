"""What `label` writes: a folder of copies, an MCAP or a map.

This module has the parts that they share, above all the class table and the grid's description,
which `show` and `densify` read back.
"""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.label_spaces import own_classes
from ringvox.errors import DataError
from ringvox.inference.results import PointLabels
from ringvox.io.clouds import Cloud, new_cloud
from ringvox.io.clouds.cloud import Columns, colour_columns, with_free_names
from ringvox.io.documents import as_cell, from_cell, read_json
from ringvox.io.manifest import Facts, Manifest
from ringvox.structures import Grid, LabelSpace

CLASSES = "classes.csv"
GRID = "grid.json"

_VOXEL_SIZE = "voxel_size "  # starts the first header comment of a file of voxels
_FLOAT32_VOXELS = 2**16  # further from the origin than this, float32 rounds centres visibly
_PARSING_ERRORS = KeyError, ValueError, TypeError, AttributeError, csv.Error


class OutputManifest(Manifest):
    """A manifest that hashes each earlier file only once, unless the file changes meanwhile."""

    def __init__(self, folder: Path, name: str = "") -> None:
        super().__init__(folder, name)
        self._hashed: dict[tuple[Path, int, int, int], Facts | None] = {}

    def facts_of(self, path: Path) -> Facts | None:
        if not path.is_file():
            return None
        state = path.stat()
        key = path, state.st_ino, state.st_size, state.st_ctime_ns
        if key not in self._hashed:
            self._hashed[key] = super().facts_of(path)
        return self._hashed[key]


def label_fields(cloud: Cloud, result: PointLabels) -> Columns:
    """Return the `label` and `confidence` columns, renamed if the cloud has such fields already."""
    added = with_free_names({"label": result.labels, "confidence": result.confidence}, cloud)
    if "label" not in added:
        result.notes.append(
            f"the new fields are {' and '.join(added)}, since a plain name was taken"
        )
    return added


def colour_fields(label_space: LabelSpace, labels: NDArray, packed: bool) -> Columns:
    """Return the colours of (N,) class ids: `packed` into `rgb`, or as `red`, `green`, `blue`."""
    palette = colour_columns(np.array(label_space.colours, np.uint8), packed)
    return {name: column[labels] for name, column in palette.items()}


def voxel_file(
    path: Path,
    label_space: LabelSpace,
    voxel_size: float,
    centres: NDArray,
    labels: NDArray,
    confidence: NDArray | None = None,
) -> bytes:
    """Return the content of a .ply or .pcd with a coloured point at each of (M, 3) `centres`."""
    near = np.abs(centres).max(initial=0) < _FLOAT32_VOXELS * voxel_size
    columns = dict(zip("xyz", centres.T.astype("<f4" if near else "<f8"), strict=True))
    columns |= colour_fields(label_space, labels, packed=path.suffix.lower() == ".pcd")
    added = {"label": labels.astype(np.uint8)}
    if confidence is not None:
        added["confidence"] = confidence
    return new_cloud(path, columns, added, header_comments(label_space, voxel_size))


def class_table(label_space: LabelSpace) -> bytes:
    """Return the content of classes.csv: each id's name, colour, and ids in the training files."""
    names = ["free" if label_space.grid else "unlabelled", *label_space.names[1:]]
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["id", "name", "colour", "training_ids"])
    for label, (name, colour) in enumerate(zip(names, label_space.colours, strict=True)):
        raw_ids = " ".join(map(str, label_space.raw_ids[label]))
        table.writerow([label, as_cell(name), f"#{bytes(colour).hex()}", raw_ids])
    return text.getvalue().encode()


def header_comments(label_space: LabelSpace, voxel_size: float | None = None) -> list[str]:
    """Return the lines that make a voxel file or a bag's topic self-describing.

    They are the voxel size, if there is one, and then the class table.
    """
    size = [f"{_VOXEL_SIZE}{voxel_size}"] if voxel_size else []
    return [*size, *class_table(label_space).decode().splitlines()]


def voxel_size_of(cloud: Cloud) -> float | None:
    """Return the voxel size in a cloud's header comments; None if its points are not voxels."""
    with suppress(IndexError, ValueError):
        if cloud.remarks[0].startswith(_VOXEL_SIZE):
            return float(cloud.remarks[0].split()[1])
    return None


def own_grid_path(voxels: Path) -> Path:
    """Return where a voxel file's grid is described, if it differs from the folder's grid.json."""
    return voxels.with_suffix(f".{GRID}")


def class_table_folder(path: Path) -> Path | None:
    """Return the nearest folder above `path` that has a classes.csv."""
    return next((up for up in path.absolute().parents if (up / CLASSES).is_file()), None)


def classes_for(cloud: Cloud, path: Path) -> LabelSpace | None:
    """Read a labelled cloud's classes from its header comments, or else from classes.csv."""
    if not cloud.remarks:
        return classes_beside(path)
    lines = cloud.remarks if voxel_size_of(cloud) is None else cloud.remarks[1:]
    try:
        return _parse_classes(lines)
    except _PARSING_ERRORS:
        raise DataError(f"{path} has a damaged table of classes. Label the scans again.") from None


def classes_beside(path: Path) -> LabelSpace | None:
    """Read the nearest classes.csv above a file, with the file's grid if one is described."""
    folder = class_table_folder(path)
    if folder is None:
        return None
    try:
        lines = (folder / CLASSES).read_text(encoding="utf-8-sig").strip().splitlines()
        label_space = _parse_classes(lines)
        if grid_path := next(filter(Path.is_file, [own_grid_path(path), folder / GRID]), None):
            stored = read_json(grid_path)
            nx, ny, nz = map(int, stored["shape"])
            x, y, z = map(float, stored["origin"])
            grid = Grid((nx, ny, nz), (x, y, z), float(stored["voxel_size"]))
            return replace(label_space, grid=grid)
    except _PARSING_ERRORS:
        raise DataError(
            f"{folder / CLASSES}, or the grid beside it, cannot be read. It must be UTF-8 with "
            "commas: the line id,name,colour,training_ids and then lines like 1,car,#6496f5,10 252."
        ) from None
    return label_space


def with_written_ids(label_space: LabelSpace) -> LabelSpace:
    """Return the label space for reading the ids that ringvox writes, not the training files'."""
    return replace(label_space, raw_ids=tuple((n,) for n in range(len(label_space.names))))


def _parse_classes(text: Sequence[str]) -> LabelSpace:
    """Parse the lines of a class table, which a spreadsheet may have saved in its own dialect."""
    header, *lines = text
    dialect = csv.Sniffer().sniff(header, ",;\t")
    keys = [key.strip().lower() for key in next(csv.reader([header], dialect))]
    table = csv.DictReader(lines, keys, dialect=dialect, doublequote=True)
    by_id = {int(row["id"]): row for row in table if row["id"].strip()}
    rows = [by_id[label] for label in range(len(by_id))]
    names = [from_cell(row["name"].strip()) for row in rows[1:]]
    codes = (bytes.fromhex(row["colour"].strip().lstrip("#")) for row in rows)
    colours = tuple((r, g, b) for r, g, b in codes)
    raw_ids = tuple(tuple(map(int, row["training_ids"].split())) for row in rows)
    return replace(own_classes(names, fewest=1), colours=colours, raw_ids=raw_ids)
