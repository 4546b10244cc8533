"""Times `ringvox label` on a drive whose poses it estimates.

The drive is DATA/drive, or else the sample's three scans.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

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
    """`label` on a drive, in ms a scan, for the --models that are checkpoints."""
    for checkpoint in (name for name in bench.models if Path(name).is_file()):
        predictor = ringvox.load(checkpoint, bench.device)
        runners = {
            name: partial(label_drive, bench, predictor, **_OUTPUTS[name]) for name in _OUTPUTS
        }
        scans = runners["MCAP and map"]()  # which compiles the kernels
        seconds = bench.median_seconds(runners)
        yield {"model": checkpoint} | {
            n: f"{1000 * each / scans:,.0f}" for n, each in seconds.items()
        }


def label_drive(bench: Bench, predictor: Predictor, **outputs: Any) -> int:
    """Label the drive into files of these names in a temporary folder, and count its scans."""
    scans = Path(bench.data or "", "drive")
    if not (bench.data and scans.exists()):
        scans = resolve_root(SAMPLE, SemanticKittiReader) / "sequences/08/velodyne"
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        paths: dict[str, Any] = {option: Path(folder, name) for option, name in outputs.items()}
        sweeps = predictor.spec.inputs.sweeps if predictor.spec.inputs.cameras else None
        result = ringvox.label(predictor, scans, poses="estimate", sweeps=sweeps, **paths)
    assert not result.failed, result.failed
    return result.labelled
