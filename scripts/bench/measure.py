"""Clocks, memory, frames and the check of agreement, for every section."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ringvox.datasets import READERS, SAMPLE, Reader, resolve_root
from ringvox.devices import keep_freed_memory
from ringvox.errors import RingvoxError
from ringvox.sparse import Backend, VoxelSet, use_backend
from ringvox.sparse.choice import using_backend
from ringvox.structures import Scan
from ringvox.training.run.machine import cpu_has_bf16

Row = dict[str, str]


@dataclass(frozen=True)
class Bench:
    data: str | None
    device: str
    threads: int
    seconds: float
    models: Sequence[str]

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16] if self.on_gpu or cpu_has_bf16() else [torch.float32]

    def prepare(self) -> None:
        """Set this process up as training would."""
        torch.set_num_threads(self.threads)
        torch.manual_seed(0)
        keep_freed_memory()

    def autocast(self, dtype: torch.dtype) -> torch.autocast:
        kind = torch.device(self.device).type
        return torch.autocast(kind, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def backends(self, dtype: torch.dtype) -> list[Backend]:
        """Those that can run here, the default first."""
        names: list[Backend] = ["triton", "torch"] if self.on_gpu else ["torch"]
        if not self.on_gpu and dtype == torch.float32:
            names.insert(0, "numba")
        if find_spec("torchsparse"):
            answer = patch("torch.cuda.get_device_capability", lambda: (8, 0))  # asked on import
            with nullcontext() if self.on_gpu else answer:
                use_backend("torchsparse")
            names.append("torchsparse")
        use_backend("auto")
        return names

    def root(self, benchmark: str) -> Path:
        folder = "semantickitti" if benchmark.startswith("semantickitti") else "nuscenes"
        return Path(self.data, folder) if self.data else resolve_root(SAMPLE, READERS[benchmark])

    def reader(self, benchmark: str, **options: Any) -> Reader:
        return READERS[benchmark](self.root(benchmark), "val", **options)

    def scan(self) -> Scan:
        reader = self.reader("semantickitti")
        return reader.scan(reader.frame_ids[0]).map(lambda column: column.to(self.device))

    def voxels(self, copies: int = 1) -> VoxelSet:
        """Copies of that scan at 5 cm, with no coordinate negative, which spconv needs."""
        coords = (self.scan().xyz / 0.05).floor().long()
        frame = torch.arange(copies, device=self.device).repeat_interleave(len(coords))
        return VoxelSet.of(frame, (coords - coords.amin(0) // 16 * 16).repeat(copies, 1))[0]

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def race(self, runners: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
        """Each one's median seconds. They take turns, so that they meet the same conditions."""
        times: dict[str, list[float]] = {name: [] for name in runners}
        while min(map(len, times.values())) < 2 or max(map(sum, times.values())) < self.seconds:
            for name, run in runners.items():
                start = self.now()
                run()
                times[name].append(self.now() - start)
        return {name: statistics.median(each) for name, each in times.items()}

    def dense_rate(self, dtype: torch.dtype | None = None) -> float:
        """FLOPs a second in a large matrix product; by default in the dtype that recipes use."""
        size, usual = (8192, torch.bfloat16) if self.on_gpu else (2048, torch.float32)
        square = torch.randn(size, size, device=self.device, dtype=dtype or usual)
        square @ square
        return 2 * size**3 / self.race({"": lambda: square @ square})[""]

    def peak_bytes(self) -> int:
        if self.on_gpu:
            return torch.cuda.max_memory_allocated()
        return peak_resident_bytes()


def count_flops(job: Callable[[], Any]) -> int:
    """Of its matrix products, convolutions and attention. A multiply-add is two, and a sparse
    convolution has one product for each pair of voxels."""
    aten = torch.ops.aten
    unknown = {
        aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1],
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: (
            4 * q.numel() * k[-2]
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, k, *__, **___: (
            10 * q.numel() * k[-2]
        ),
    }
    with using_backend("torch"), FlopCounterMode(display=False, custom_mapping=unknown) as counter:
        job()
    return counter.get_total_flops()


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that the peak memory is this call's own. A spawned process would inherit this one's."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("forkserver"), _forking_loaders
    ) as pool:
        return pool.submit(function, *args).result()


def _forking_loaders() -> None:
    """As in a process that a user starts."""
    multiprocessing.set_start_method(None, force=True)


def require_agreement(
    name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype
) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-30)
        if not error < (1e-3 if dtype == torch.float32 else 0.1):
            raise RingvoxError(f"{name} disagrees by {error:.1e}, so its time would mean nothing.")


def beside(seconds: Mapping[str, float]) -> Row:
    """Each in milliseconds, and as a multiple of the first."""
    unit = next(iter(seconds.values()))
    return {
        name: f"{1000 * value:,.{1 if value < 0.1 else 0}f} ms ({value / unit:.2f}x)"
        for name, value in seconds.items()
    }
