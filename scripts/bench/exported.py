"""Times the file of `ringvox export` in onnxruntime, against ringvox's own forward pass."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import ringvox
from calls import fitted
from measure import Bench, Row, in_new_process, times_and_ratios
from ringvox.errors import ConfigError
from ringvox.models import RapidSeg
from ringvox.structures import Batch

# What a user's new process does. It imports neither torch nor ringvox.
_COLD_START = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
session, inputs = onnxruntime.InferenceSession(sys.argv[1], options), dict(numpy.load(sys.argv[2]))
for _ in range(5):
    session.run(None, inputs)
    print(flush=True)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def onnx(bench: Bench) -> Iterator[Row]:
    """One scan through ringvox's network and through its ONNX file, on the CPU under Linux."""
    for name in bench.models:
        try:
            yield {"model": name} | in_new_process(_time_file, bench, name)
        except ConfigError as error:  # it has no ONNX form
            print(f"{name}: {error}", file=sys.stderr)


def _time_file(bench: Bench, name: str) -> Row:
    from ringvox.inference.export.tracing import session_of  # the other sections need no extra

    with fitted(bench, name) as (checkpoint, folder, _):
        predictor = ringvox.load(checkpoint, "cpu")
        for part in predictor.network.modules():
            if isinstance(part, RapidSeg):
                part.predict_with_ring = True  # as in the file
        *_, space = predictor.label_spaces.values()
        reader = bench.reader(space.benchmark, sweeps=0)
        frame_id = reader.frame_ids[-1]
        exported = ringvox.export(checkpoint, folder / "model.onnx")

        scan = reader.scan(frame_id)
        inputs = {"points": np.column_stack([scan.xyz, scan.reflectivity]), "ring": scan.ring}
        inputs = {name: np.asarray(inputs[name]) for name in exported.inputs}
        session = session_of(exported.path.read_bytes())
        runners = {
            "ringvox": partial(predictor.forward, Batch.collate([reader.frame(frame_id, False)])),
            "ONNX": partial(session.run, None, inputs),
        }
        for run in 2 * list(runners.values()):  # to compile the kernels, and set up the memory
            run()
        row = times_and_ratios(bench.median_seconds(runners))

        np.savez(folder / "inputs.npz", **inputs)
        seconds, peak = _cold_start(exported.path, folder / "inputs.npz", bench.threads)
        return row | {
            "first label, cold": f"{1000 * seconds:,.0f} ms",
            "peak GB": f"{peak / 1e9:.1f}",
            "file MB": f"{exported.path.stat().st_size / 1e6:.0f}",
        }


def _cold_start(*args: Path | int) -> tuple[float, int]:
    """Return the seconds until a new process has its first labels, and its peak bytes."""
    command = [sys.executable, "-c", _COLD_START, *map(str, args)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.readline()
        seconds = time.perf_counter() - start
        return seconds, 1024 * int(process.stdout.read())
