"""The class table, and for occupancy the grid, that are written beside labelled scans."""

import csv
import io
import json
from dataclasses import asdict, replace
from pathlib import Path

from ringvox.datasets.label_spaces import own_classes
from ringvox.errors import DataError
from ringvox.io.documents import as_cell, from_cell, read_json
from ringvox.structures import Grid, LabelSpace

CLASSES, GRID = "classes.csv", "grid.json"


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


def classes_beside(path: Path) -> LabelSpace | None:
    """From the nearest folder above `path` that has a class table."""
    folder = next((up for up in path.absolute().parents if (up / CLASSES).is_file()), None)
    if folder is None:
        return None
    try:
        header, *lines = (folder / CLASSES).read_text(encoding="utf-8-sig").strip().splitlines()
        dialect = csv.Sniffer().sniff(header, ",;\t")  # a spreadsheet may have saved it
        keys = [key.strip().lower() for key in next(csv.reader([header], dialect))]
        table = csv.DictReader(lines, keys, dialect=dialect, doublequote=True)
        rows = {int(row["id"]): row for row in table if row["id"].strip()}
        names = [from_cell(rows[label]["name"].strip()) for label in range(1, len(rows))]
        codes = (bytes.fromhex(rows[n]["colour"].strip().lstrip("#")) for n in range(len(rows)))
        label_space = replace(own_classes(names), colours=tuple((r, g, b) for r, g, b in codes))
        raw_ids = (tuple(map(int, rows[n]["training_ids"].split())) for n in range(len(rows)))
        label_space = replace(label_space, raw_ids=tuple(raw_ids))
        if placing := next(filter(Path.is_file, [own_grid_path(path), folder / GRID]), None):
            grid = read_json(placing)
            (nx, ny, nz), (x, y, z) = map(int, grid["shape"]), map(float, grid["origin"])
            box = Grid((nx, ny, nz), (x, y, z), float(grid["voxel_size"]))
            return replace(label_space, grid=box)
    except (KeyError, ValueError, TypeError, AttributeError, csv.Error):
        raise DataError(
            f"{folder / CLASSES}, or the grid beside it, cannot be read. It must be UTF-8 with "
            "commas: the line id,name,colour,training_ids and then lines like 1,car,#6496f5,10 252."
        ) from None
    return label_space
