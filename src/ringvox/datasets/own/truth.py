"""Where a user's scan has its true labels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.datasets.own.fields import find_field, usual_fields, varies
from ringvox.errors import DataError
from ringvox.io.binary import read_ids
from ringvox.io.clouds import Cloud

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


def _usual_field(cloud: Cloud) -> str | None:
    own = [name for name in usual_fields(cloud, _USUAL) if name not in cloud.predicted]
    filled = [name for name in own if varies(cloud.columns[name])]  # every LAS has a classification
    if cloud.predicted and not filled:
        ours = [name for name in cloud.predicted if name.endswith("label")] or cloud.predicted
        raise DataError(
            f"{cloud.source} has no labels but those that ringvox predicted. Once you have "
            f"corrected them, name their field: --data.label_field {ours[-1]}"
        )
    if len(filled) > 1 and set(usual_fields(cloud, ["confidence"])) - set(cloud.predicted):
        raise DataError(
            f"{cloud.source} has both {filled[0]} and {filled[1]}, and a confidence, so one may be "
            "a prediction. Name the true one with --data.label_field."
        )
    return next(iter(filled or own), None)
