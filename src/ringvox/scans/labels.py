"""Reads the labels of a user's scan, and keeps them apart from its inputs and from predictions."""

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
from ringvox.scans.fields import find_field, matching_fields
from ringvox.scans.plausibility import MIN_POINTS_TO_JUDGE, varies
from ringvox.sensors import Conventions
from ringvox.structures import LabelSpace

_LABEL_NAMES = ("label", "labels", "class", "classification")
_MAX_IDS_SHOWN = 20  # in an error


class RawLabels(NamedTuple):
    """A scan's label ids as its file stores them, and the field that they are from."""

    ids: NDArray  # (N,); NaN means no label
    field: str | None  # None for a .label file


def label_file(scan: Path, root: Path) -> Path | None:
    """Find a scan's .label file: beside it, or as in SemanticKITTI in a sibling folder labels/."""
    places = [scan.with_suffix(".label")]
    if scan.parent.name == "velodyne" or root not in (scan.parent, scan.parent.parent):
        places.append(scan.parent.parent / "labels" / places[0].name)
    return next(filter(Path.exists, places), None)


def read_truth(cloud: Cloud, stated: str | None, file: Path | None) -> RawLabels:
    """Read a scan's true labels from the `stated` field, or else from its .label `file`, or else
    from a field with a usual name that ringvox did not write."""
    field = find_field(cloud, stated) if stated or file else _true_label_field(cloud)
    if field is not None:
        return RawLabels(cloud.columns[field], field)
    scan = Path(cloud.source)
    remedy = f"Put uint32 ids there, or name a field of {scan.name} with --data.label_field."
    ids = read_ids(file or scan.with_suffix(".label"), "<u4", scan, len(cloud), remedy)
    return RawLabels(ids.astype(np.uint16), None)


def read_any_labels(
    cloud: Cloud, stated: str | None, file: Path | None
) -> tuple[RawLabels, bool] | None:
    """Read a scan's true labels, or failing those a model's predictions. Return them with whether
    they are predictions, or return None if the scan has neither."""
    predicted = _predicted_label_fields(cloud)
    if not stated and not file:
        own = [cloud.columns[name] for name in _own_label_fields(cloud)]
        if predicted and not any(varies(column) for column in own):
            stated = predicted[-1]
        elif not any(column.any() for column in own):
            return None
    labels = read_truth(cloud, stated, file)
    if predicted:
        return labels, labels.field in predicted
    # Another program may have saved a labelled copy again, without ringvox's marks.
    has_confidence = bool(matching_fields(cloud, ["confidence"]))
    return labels, has_confidence and labels.field in matching_fields(cloud, ["label"])


def without_labels(cloud: Cloud, labels: RawLabels, conventions: Conventions) -> Cloud:
    """Drop every field that holds the labels, even renamed or renumbered, so that none can be
    read as the intensity or the rings."""
    leaking = [labels.field, *_fields_determined_by(cloud, labels.ids)]
    for option in ("intensity_field", "ring_field"):
        if (name := getattr(conventions, option)) and name in leaking:
            raise DataError(
                f"{cloud.source} has its labels in {name}, so that cannot be an input too. "
                f"Give another --{option}, or `none` there."
            )
    source = cloud.source
    if "intensity" in leaking:
        source += ", apart from the labels in its column `intensity`,"
    kept = {name: column for name, column in cloud.columns.items() if name not in leaking}
    return replace(cloud, source=source, columns=kept)


def classes_of(cloud: Cloud, labels: RawLabels, label_space: LabelSpace) -> Tensor:
    """Map a scan's raw label ids to (N,) classes, with NaN as class 0. Raise on an unknown id."""
    if labels.ids.ndim > 1:
        raise DataError(f"{cloud.source} has several values in {labels.field}. Name another.")
    classes = label_space.classes_of(labels.ids)
    classes[torch.from_numpy(np.isnan(labels.ids))] = 0
    unknown = np.unique(labels.ids[classes.numpy() < 0])
    if not len(unknown):
        return classes
    if (unknown != unknown.round()).any() or np.isinf(unknown).any():
        remedy = "Ids are whole numbers; name their field with --data.label_field."
    else:
        ignored = [*label_space.raw_ids[0], *map(int, unknown[:_MAX_IDS_SHOWN])]
        remedy = f'Give it a class in --data.classes, or ignore it: --data.ignored "{ignored}"'
    raise DataError(
        f"{cloud.source} has the label {unknown[0]:.10g} in {labels.field or 'its .label'}, "
        f"which no class has. {remedy}"
    )


def _fields_determined_by(cloud: Cloud, ids: NDArray) -> list[str]:
    """List the fields of whole numbers that are a non-constant function of the (N,) label ids."""
    if ids.ndim > 1 or len(ids) < MIN_POINTS_TO_JUDGE:
        return []
    _, first_rows, indices = np.unique(ids, return_index=True, return_inverse=True)
    names = []
    for name, column in cloud.columns.items():
        per_id = column[first_rows]
        are_ids = len(np.unique(per_id)) > 1 and (per_id == np.round(per_id * 1.0)).all()
        if are_ids and np.array_equal(per_id[indices], column):
            names.append(name)
    return names


def _predicted_label_fields(cloud: Cloud) -> list[str]:
    return [name for name in cloud.predicted if name.endswith("label")]


def _own_label_fields(cloud: Cloud) -> list[str]:
    """List the fields that are named like labels, and that ringvox did not write."""
    return [name for name in matching_fields(cloud, _LABEL_NAMES) if name not in cloud.predicted]


def _true_label_field(cloud: Cloud) -> str | None:
    """Find the field of true labels by its name. Raise if it may hold predictions, since other
    programs drop a labelled copy's marks, and may rename, retype or drop its fields."""
    own = _own_label_fields(cloud)
    filled = [name for name in own if varies(cloud.columns[name])]  # every LAS has a classification
    if cloud.predicted and not filled:
        ours = _predicted_label_fields(cloud) or cloud.predicted
        whose = "ringvox predicted" if cloud.marks else "look like ringvox's predictions"
        raise DataError(
            f"{cloud.source} has no labels but those that {whose}. If they are corrected, or your "
            f"own, name their field: --data.label_field {ours[-1]}"
        )
    if filled and filled[0] in matching_fields(cloud, ["label"]):
        for other in [*filled[1:], *matching_fields(cloud, ["confidence"])]:
            if other not in cloud.predicted:
                raise DataError(
                    f"{cloud.source} has {other} as well as {filled[0]}, so that may be a "
                    "prediction. Name the field of the true labels with --data.label_field."
                )
    return next(iter(filled or own), None)
