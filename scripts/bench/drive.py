"""`ringvox label` on a drive, beside the time that its network takes.

The drive is DATA/drive, or else the sample's three scans. Its poses are estimated.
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
from ringvox.cli import main
from ringvox.datasets import SAMPLE, SemanticKittiReader, resolve_root
from ringvox.inference.predictor import Predictor

_OUTPUTS = {
    "folder": ["--out={}/out"],
    "MCAP": ["--out={}/out.mcap"],
    "MCAP and map": ["--out={}/out.mcap", "--map={}/map.ply"],
}


def drive(bench: Bench) -> Iterator[Row]:
    """What `label` adds to a scan, for the --models that are checkpoints."""
    scans = Path(bench.data or "", "drive")
    if not (bench.data and scans.exists()):
        scans = resolve_root(SAMPLE, SemanticKittiReader) / "sequences/08/velodyne"
    for checkpoint in (name for name in bench.models if Path(name).is_file()):
        predictor, row = ringvox.load(checkpoint, bench.device), {"model": checkpoint}
        _label(bench, predictor, scans, _OUTPUTS["MCAP and map"])  # which compiles the kernels
        for name, options in _OUTPUTS.items():
            whole, passes = _label(bench, predictor, scans, options)
            row.setdefault("forward", f"{1000 * sum(passes) / len(passes):,.0f} ms")
            added = whole - sum(passes)
            row[name] = f"+{1000 * added / len(passes):,.0f} ms ({added / sum(passes):.0%})"
        yield row


def _label(
    bench: Bench, predictor: Predictor, scans: Path, options: list[str]
) -> tuple[float, list[float]]:
    """The command's seconds, with its model already loaded; and those of each forward pass."""
    passes, forward = [], predictor.forward

    def timed(batch: Any) -> Any:
        start, result = bench.now(), forward(batch)
        passes.append(bench.now() - start)
        return result

    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        patch.object(predictor, "forward", timed),
        patch("ringvox.cli.label.load", lambda *_: predictor),
    ):
        start = bench.now()
        main(["label", "", str(scans), "--poses=estimate", *(o.format(folder) for o in options)])
        return bench.now() - start, passes
