"""The class table, and for occupancy the grid, that go beside labelled scans or in them."""

import csv
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.label_spaces import own_classes
from ringvox.errors import DataError
from ringvox.io.clouds import Cloud, new_cloud
from ringvox.io.clouds.cloud import Columns, colour_columns
from ringvox.io.documents import as_cell, from_cell, read_json
from ringvox.structures import Grid, LabelSpace

CLASSES, GRID = "classes.csv", "grid.json"

_VOXEL_SIZE = "voxel_size "
_FLOAT32_VOXELS = 2**16  # from the origin; beyond them its steps would show
_UNREADABLE = KeyError, ValueError, TypeError, AttributeError, csv.Error


def class_table(label_space: LabelSpace) -> bytes:
    names = ["free" if label_space.grid else "unlabelled", *label_space.names[1:]]
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(["id", "name", "colour", "training_ids"])
    for label, (name, colour) in enumerate(zip(names, label_space.colours, strict=True)):
        raw_ids = " ".join(map(str, label_space.raw_ids[label]))
        table.writerow([label, as_cell(name), f"#{bytes(colour).hex()}", raw_ids])
    return text.getvalue().encode()


def grid_text(grid: Grid) -> bytes:
    return json.dumps(asdict(grid)).encode()


def own_grid_path(voxels: Path) -> Path:
    """For a file of voxels that its folder's grid does not place."""
    return voxels.with_suffix(f".{GRID}")


def remarks_on(label_space: LabelSpace, voxel_size: float | None = None) -> list[str]:
    """What lets a bag's topic, or a file of voxels, be read without anything beside it."""
    size = [f"{_VOXEL_SIZE}{voxel_size}"] if voxel_size else []
    return [*size, *class_table(label_space).decode().splitlines()]


def voxel_size_of(cloud: Cloud) -> float | None:
    """If its points are the centres of voxels."""
    with suppress(IndexError, ValueError):
        if cloud.remarks[0].startswith(_VOXEL_SIZE):
            return float(cloud.remarks[0].split()[1])
    return None


def voxel_file(
    path: Path,
    label_space: LabelSpace,
    voxel_size: float,
    centres: NDArray,
    labels: NDArray,
    confidence: NDArray | None = None,
) -> bytes:
    """A .ply or .pcd with a coloured point at each of the (M, 3) `centres`."""
    near = np.abs(centres).max(initial=0) < _FLOAT32_VOXELS * voxel_size
    columns = dict(zip("xyz", centres.T.astype("<f4" if near else "<f8"), strict=True))
    columns |= colours_of(label_space, labels, packed=path.suffix.lower() == ".pcd")
    added = {"label": labels.astype(np.uint8)} | (
        {} if confidence is None else {"confidence": confidence}
    )
    return new_cloud(path, columns, added, remarks_on(label_space, voxel_size))


def colours_of(label_space: LabelSpace, labels: NDArray, packed: bool) -> Columns:
    palette = colour_columns(np.array(label_space.colours, np.uint8), packed)
    return {name: column[labels] for name, column in palette.items()}


def classes_for(cloud: Cloud, path: Path) -> LabelSpace | None:
    """Those that the cloud names, or else those beside its file."""
    if not cloud.remarks:
        return classes_beside(path)
    try:
        return _parse_classes(cloud.remarks[voxel_size_of(cloud) is not None :])
    except _UNREADABLE:
        raise DataError(f"{path} has a damaged table of classes. Label the scans again.") from None


def classes_beside(path: Path) -> LabelSpace | None:
    """From the nearest folder above `path` that has a class table."""
    folder = next((up for up in path.absolute().parents if (up / CLASSES).is_file()), None)
    if folder is None:
        return None
    try:
        lines = (folder / CLASSES).read_text(encoding="utf-8-sig").strip().splitlines()
        label_space = _parse_classes(lines)
        if placing := next(filter(Path.is_file, [own_grid_path(path), folder / GRID]), None):
            grid = read_json(placing)
            (nx, ny, nz), (x, y, z) = map(int, grid["shape"]), map(float, grid["origin"])
            box = Grid((nx, ny, nz), (x, y, z), float(grid["voxel_size"]))
            return replace(label_space, grid=box)
    except _UNREADABLE:
        raise DataError(
            f"{folder / CLASSES}, or the grid beside it, cannot be read. It must be UTF-8 with "
            "commas: the line id,name,colour,training_ids and then lines like 1,car,#6496f5,10 252."
        ) from None
    return label_space


def with_written_ids(label_space: LabelSpace) -> LabelSpace:
    """For labels as ringvox writes them, and not as the training files had them."""
    return replace(label_space, raw_ids=tuple((n,) for n in range(len(label_space.names))))


def _parse_classes(text: Sequence[str]) -> LabelSpace:
    header, *lines = text
    dialect = csv.Sniffer().sniff(header, ",;\t")  # a spreadsheet may have saved it
    keys = [key.strip().lower() for key in next(csv.reader([header], dialect))]
    table = csv.DictReader(lines, keys, dialect=dialect, doublequote=True)
    rows = {int(row["id"]): row for row in table if row["id"].strip()}
    names = [from_cell(rows[label]["name"].strip()) for label in range(1, len(rows))]
    codes = (bytes.fromhex(rows[n]["colour"].strip().lstrip("#")) for n in range(len(rows)))
    raw_ids = (tuple(map(int, rows[n]["training_ids"].split())) for n in range(len(rows)))
    colours = tuple((r, g, b) for r, g, b in codes)
    return replace(own_classes(names, fewest=1), colours=colours, raw_ids=tuple(raw_ids))
