"""Where a user's scan has its true labels."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.errors import DataError
from ringvox.io.binary import read_ids
from ringvox.io.clouds import Cloud
from ringvox.scans.fields import find_field, usual_fields
from ringvox.scans.plausibility import FEW, varies
from ringvox.sensors import Conventions
from ringvox.structures import LabelSpace

_USUAL = ("label", "labels", "class", "classification")


class Truth(NamedTuple):
    ids: NDArray  # (N,) as the file has them; NaN is no label
    field: str | None  # None for a .label file


def label_file(scan: Path, root: Path) -> Path | None:
    """Beside it; or as SemanticKITTI has it, in a labels/ beside its folder."""
    places = [scan.with_suffix(".label")]
    if scan.parent.name == "velodyne" or root not in (scan.parent, scan.parent.parent):
        places.append(scan.parent.parent / "labels" / places[0].name)
    return next(filter(Path.exists, places), None)


def read_truth(cloud: Cloud, given: str | None, file: Path | None) -> Truth:
    """From the `given` field, or the `file`, or a usual field that ringvox did not write."""
    field = find_field(cloud, given, ()) if given or file else _usual_field(cloud)
    if field is not None:
        return Truth(cloud.columns[field], field)
    scan = Path(cloud.source)
    remedy = f"Put uint32 ids there, or name a field of {scan.name} with --data.label_field."
    ids = read_ids(file or scan.with_suffix(".label"), "<u4", scan, len(cloud), remedy)
    return Truth(ids.astype(np.uint16), None)


def without_labels(cloud: Cloud, truth: Truth, conventions: Conventions) -> Cloud:
    """Without any field that holds them, under whichever name or numbers."""
    telling = [truth.field, *_fields_telling(cloud, truth.ids)]
    for option in ("intensity_field", "ring_field"):
        if (name := getattr(conventions, option)) and name in telling:
            raise DataError(
                f"{cloud.source} has its labels in {name}, so that cannot be an input too. "
                f"Give another --{option}, or `none` there."
            )
    kept = {name: column for name, column in cloud.columns.items() if name not in telling}
    aside = ", apart from the labels in its column `intensity`," * ("intensity" in telling)
    return replace(cloud, source=cloud.source + aside, columns=kept)


def classes_of(cloud: Cloud, truth: Truth, label_space: LabelSpace) -> Tensor:
    if truth.ids.ndim > 1:
        raise DataError(f"{cloud.source} has several values in {truth.field}. Name another.")
    classes = label_space.classes_of(truth.ids)
    classes[torch.from_numpy(np.isnan(truth.ids))] = 0
    if len(unknown := np.unique(truth.ids[classes.numpy() < 0])):
        ignored = [*label_space.raw_ids[0], *map(int, unknown[np.isfinite(unknown)][:20])]
        remedy = f'Give it a class in --data.classes, or ignore it: --data.ignored "{ignored}"'
        if (unknown != unknown.round()).any() or np.isinf(unknown).any():
            remedy = "Ids are whole numbers; name their field with --data.label_field."
        raise DataError(
            f"{cloud.source} has the label {unknown[0]:.10g} in {truth.field or 'its .label'}, "
            f"which no class has. {remedy}"
        )
    return classes


def _fields_telling(cloud: Cloud, ids: NDArray) -> list[str]:
    """Those that are ids too, with one value for each of the (N,) `ids`."""
    if ids.ndim > 1 or len(ids) < FEW:
        return []
    _, first, numbered = np.unique(ids, return_index=True, return_inverse=True)
    return [
        name
        for name, column in cloud.columns.items()
        if len(values := np.unique(column[first])) > 1
        and (values == np.round(values * 1.0)).all()
        and np.array_equal(column[first][numbered], column)
    ]


def _usual_field(cloud: Cloud) -> str | None:
    """Other programs drop a copy's marks, and may rename, retype or drop its fields."""
    source, predicted = cloud.source, cloud.predicted
    own = [name for name in usual_fields(cloud, _USUAL) if name not in predicted]
    filled = [name for name in own if varies(cloud.columns[name])]  # every LAS has a classification
    if predicted and not filled:
        ours = [name for name in predicted if name.endswith("label")] or predicted
        whose = "ringvox predicted" if cloud.marks else "look like ringvox's predictions"
        raise DataError(
            f"{source} has no labels but those that {whose}. If they are corrected, or your own, "
            f"name their field: --data.label_field {ours[-1]}"
        )
    if filled[:1] and filled[0] in usual_fields(cloud, ["label"]):
        beside = [*filled[1:], *usual_fields(cloud, ["confidence"])]
        if beside := [name for name in beside if name not in predicted]:
            raise DataError(
                f"{source} has {beside[0]} as well as {filled[0]}, so that may be a prediction. "
                "Name the field of the true labels with --data.label_field."
            )
    return next(iter(filled or own), None)


def read_any_labels(
    cloud: Cloud, given: str | None, file: Path | None
) -> tuple[Truth, bool] | None:
    """The true ones, or failing those a model's, if any; and whether they are a model's."""
    predicted = [name for name in cloud.predicted if name.endswith("label")]
    own = [name for name in usual_fields(cloud, _USUAL) if name not in cloud.predicted]
    if predicted and not (given or file or any(varies(cloud.columns[name]) for name in own)):
        given = predicted[-1]
    if not (given or file or any(cloud.columns[name].any() for name in own)):
        return None
    truth = read_truth(cloud, given, file)
    renamed = truth.field in usual_fields(cloud, ["label"]) and not predicted
    return truth, truth.field in predicted or (
        renamed and bool(usual_fields(cloud, ["confidence"]))
    )
