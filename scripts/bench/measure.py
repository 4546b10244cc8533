"""Timing, memory, test frames and agreement checks that all the benchmark's sections share."""

import io
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import yaml
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ringvox.checkpoint.spec import ModelSpec
from ringvox.cli import main
from ringvox.datasets import READERS, SAMPLE, Reader, resolve_root
from ringvox.devices import keep_freed_memory
from ringvox.errors import RingvoxError
from ringvox.models import Network
from ringvox.sparse import Backend, VoxelSet, use_backend
from ringvox.structures import LabelSpace, Scan
from ringvox.training.run.machine import cpu_has_bf16

Row = dict[str, str]  # one row of a printed table, by column heading


@dataclass(frozen=True)
class Bench:
    """The benchmark's command-line options, with the frames and clocks that they select."""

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
        """The dtypes to time: float32, and then bfloat16 if the device has it."""
        return [torch.float32, torch.bfloat16] if self.on_gpu or cpu_has_bf16() else [torch.float32]

    def prepare(self) -> None:
        """Set this process's threads, seed and allocator as `ringvox fit` would."""
        torch.set_num_threads(self.threads)
        torch.manual_seed(0)
        keep_freed_memory()

    def autocast(self, dtype: torch.dtype) -> torch.autocast:
        kind = torch.device(self.device).type
        return torch.autocast(
            kind, None if dtype == torch.float32 else dtype, dtype != torch.float32
        )

    def backends(self, dtype: torch.dtype) -> list[Backend]:
        """Return the sparse back ends that can run here in `dtype`, the default first."""
        names: list[Backend] = ["triton", "torch"] if self.on_gpu else ["torch"]
        if not self.on_gpu and dtype == torch.float32:
            names.insert(0, "numba")
        if find_spec("torchsparse"):
            # torchsparse asks for the GPU's capability when it is imported.
            answer = patch("torch.cuda.get_device_capability", lambda: (8, 0))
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
        """Return the first validation scan of SemanticKITTI, on the device."""
        reader = self.reader("semantickitti")
        return reader.scan(reader.frame_ids[0]).map(lambda column: column.to(self.device))

    def voxels(self, copies: int = 1) -> VoxelSet:
        """Voxelise a batch of copies of `scan()` at 5 cm. spconv needs non-negative coordinates."""
        coords = (self.scan().xyz / 0.05).floor().long()
        frame = torch.arange(copies, device=self.device).repeat_interleave(len(coords))
        return VoxelSet.of(frame, (coords - coords.amin(0) // 16 * 16).repeat(copies, 1))[0]

    def now(self) -> float:
        """Return the time in seconds, after the GPU has finished its queue."""
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def median_seconds(self, runners: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
        """Time each runner at least twice. They take turns, so that they meet the same load."""
        times: dict[str, list[float]] = {name: [] for name in runners}
        while min(map(len, times.values())) < 2 or max(map(sum, times.values())) < self.seconds:
            for name, run in runners.items():
                start = self.now()
                run()
                times[name].append(self.now() - start)
        return {name: statistics.median(each) for name, each in times.items()}

    def dense_flops_per_second(self, dtype: torch.dtype | None = None) -> float:
        """Return the FLOP/s of the fastest large matrix product, by default in training's dtype."""
        size = 8192 if self.on_gpu else 2048
        usual = torch.bfloat16 if self.on_gpu else torch.float32
        square = torch.randn(size, size, device=self.device, dtype=dtype or usual)
        products = {"BLAS": lambda: square @ square}
        if (
            not self.on_gpu
            and square.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
        ):
            blocked = square.to_mkldnn()  # on AMD's CPUs, torch's BLAS has half of oneDNN's speed
            products["oneDNN"] = lambda: torch.nn.functional.linear(blocked, blocked)
        for product in products.values():  # warm up
            product()
        return 2 * size**3 / min(self.median_seconds(products).values())

    def peak_bytes(self) -> int:
        if self.on_gpu:
            return torch.cuda.max_memory_allocated()
        return peak_resident_bytes()


def recipe_config(recipe: str, *options: str) -> dict[str, Any]:
    """Return the options that `ringvox fit -c RECIPE OPTIONS` would train with."""
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main(["fit", "-c", recipe, *options, "--print_config"])
    return yaml.safe_load(printed.getvalue())


def recipe_network(recipe: str, label_space: LabelSpace, *options: str) -> Network:
    """Build a recipe's network with random weights."""
    network = recipe_config(recipe, *options)["model"]["init_args"]["network"]
    return ModelSpec(network=network, label_spaces={label_space.task: label_space}).build()


@contextmanager
def using_backend(name: Backend) -> Iterator[None]:
    """Use a sparse back end inside the block, and `auto` after it."""
    use_backend(name)
    try:
        yield
    finally:
        use_backend("auto")


def count_flops(job: Callable[[], Any]) -> int:
    """Count the FLOPs of a job's matrix products, convolutions and attention.

    A multiply-add is two FLOPs. A sparse convolution has one product for each pair of voxels.
    """
    aten = torch.ops.aten
    uncounted = {
        aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1],
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: (
            4 * q.numel() * k[-2]
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, k, *__, **___: (
            10 * q.numel() * k[-2]
        ),
    }
    with (
        using_backend("torch"),
        FlopCounterMode(display=False, custom_mapping=uncounted) as counter,
    ):
        job()
    return counter.get_total_flops()


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new process, so that the peak memory is that call's own."""
    # A spawned process would inherit this one's peak.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, _reset_start_method) as pool:
        return pool.submit(function, *args).result()


def _reset_start_method() -> None:
    """Let data loaders start their workers in the default way, as in a user's process."""
    multiprocessing.set_start_method(None, force=True)


def require_agreement(
    name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Raise unless each tensor is close to the expected one, relative to that one's norm."""
    for ours, theirs in zip(actual, expected, strict=True):
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm().clamp(min=1e-30)
        if not error < (1e-3 if dtype == torch.float32 else 0.1):
            raise RingvoxError(f"{name} disagrees by {error:.1e}, so its time would mean nothing.")


def times_and_ratios(seconds: Mapping[str, float]) -> Row:
    """Format each time in milliseconds, and as a multiple of the first."""
    unit = next(iter(seconds.values()))
    return {
        name: f"{1000 * value:,.{1 if value < 0.1 else 0}f} ms ({value / unit:.2f}x)"
        for name, value in seconds.items()
    }
