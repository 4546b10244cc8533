"""Times what `ringvox label` adds to the forward passes on a drive whose poses it estimates.

The drive is DATA/drive, or else the sample's three scans.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ringvox
from measure import Bench, Row
from ringvox.datasets import SAMPLE, SemanticKittiReader, resolve_root
from ringvox.inference.predictor import Predictor

# Each column's arguments of `ringvox.label`, as file names in a temporary folder.
_OUTPUTS = {
    "folder": {"out": "out"},
    "MCAP": {"out": "out.mcap"},
    "MCAP and map": {"out": "out.mcap", "map": "map.ply"},
}


def drive(bench: Bench) -> Iterator[Row]:
    """The time that `label` adds to each scan of a drive, for the --models that are checkpoints."""
    scans = Path(bench.data or "", "drive")
    if not (bench.data and scans.exists()):
        scans = resolve_root(SAMPLE, SemanticKittiReader) / "sequences/08/velodyne"
    for checkpoint in (name for name in bench.models if Path(name).is_file()):
        predictor = ringvox.load(checkpoint, bench.device)
        _time_label(bench, predictor, scans, _OUTPUTS["MCAP and map"])  # compile the kernels
        row = {"model": checkpoint}
        for column, outputs in _OUTPUTS.items():
            total, passes = _time_label(bench, predictor, scans, outputs)
            row.setdefault("forward", f"{1000 * sum(passes) / len(passes):,.0f} ms")
            added = total - sum(passes)
            row[column] = f"+{1000 * added / len(passes):,.0f} ms ({added / sum(passes):.0%})"
        yield row


def _time_label(
    bench: Bench, predictor: Predictor, scans: Path, outputs: dict[str, str]
) -> tuple[float, list[float]]:
    """Label the drive. Return the seconds of the whole call, and those of each forward pass."""
    passes = []
    forward = predictor.forward

    def timed_forward(batch: Any) -> Any:
        start = bench.now()
        result = forward(batch)
        passes.append(bench.now() - start)
        return result

    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        patch.object(predictor, "forward", timed_forward),
    ):
        paths = {argument: Path(folder, name) for argument, name in outputs.items()}
        start = bench.now()
        result = ringvox.label(predictor, scans, poses="estimate", **paths)
        assert not result.failed, result.failed
        return bench.now() - start, passes
