"""Helpers for code that runs on both a CPU and a GPU, and checks that torch can use the GPU.

On a GPU, each value that the host waits for stalls the step. `constant`, `tally` and `thinned`
avoid that. On a CPU, compiled loops run on torch's own threads through `in_threads`.
"""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ringvox.errors import ConfigError

HOST_DEVICES = {"cpu"}  # tests empty this set, to run the GPU's code paths on a CPU

KEPT: ContextVar[dict[Any, Any] | None] = ContextVar("kept", default=None)
"""The cached tensors that the CUDA graphs in use read, which must stay where they are."""

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's numbers for these `mallopt` settings
_TURING = (7, 5)  # the oldest compute capability that torch's builds after CUDA 12.6 support
_LEGACY_BUILD = "pytorch.org's cu126 build (CUDA 12.6) of torch 2.14 or earlier"
_MATCHING_BUILD = (
    "the builds that pytorch.org gives for the CUDA version that `nvidia-smi` shows; or for a "
    f"V100 or older GPU, {_LEGACY_BUILD}"
)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_OpenMPTask = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a function that `torch.compile` must not trace, such as one that calls numba.

    This is `torch.compiler.disable`, applied only once the compiler has been imported, because
    importing it takes seconds.
    """
    disabled: list[Callable[_Arguments, _Result]] = []

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return call


def on_host(tensor: Tensor) -> bool:
    """Check whether a tensor is on a CPU, where loops can beat whole-tensor operations.

    `torch.export` cannot trace a loop, so it takes the GPU's code on any device.
    """
    return tensor.device.type in HOST_DEVICES and not torch.compiler.is_exporting()


def tensor_cache(size: int) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Decorate a function that builds tensors from plain values, to keep its `size` last results.

    Training may use a result that a prediction built. A result that a CUDA graph reads is `KEPT`
    as long as that graph, and one that `torch.export` traces is not cached at all.
    """

    def decorate(build: Callable[..., _Result]) -> Callable[..., _Result]:
        cached = lru_cache(size)(torch.inference_mode(False)(build))

        @uncompiled
        @wraps(build)
        def call(*args: Any) -> _Result:
            if torch.compiler.is_exporting():
                return build(*args)
            kept = KEPT.get()
            if kept is None:
                return cached(*args)
            if (build, args) not in kept:
                kept[build, args] = cached(*args)
            return kept[build, args]

        return call

    return decorate


def constant(values: Sequence[float], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` as a tensor on the device of `like`, and by default in its dtype.

    The tensor is cached, so it is copied to the device only once. Never change it in place.
    """
    return _constant(tuple(values), dtype or like.dtype, like.device)


@tensor_cache(1024)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def thinned(wanted: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
    """Save work on a CPU, by keeping only the rows of the tensors at which (N,) `wanted` is true.

    A GPU keeps every row, since the host would have to wait for their number. So the caller must
    give the same result either way.
    """
    if not on_host(wanted):
        return tensors
    rows = wanted.nonzero()[:, 0]
    return [tensor.index_select(0, rows) for tensor in tensors]


def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    """Apply a function to `size` of the (N,) `rows` at a time, and join its results for each."""
    return torch.cat([function(chunk) for chunk in rows.split(size)])


def in_threads(kernel: Callable[..., _Result], *args: Any, most: int) -> list[_Result]:
    """Call `kernel(*args, thread, threads)` on each thread, and return the results in order.

    `threads` is torch's thread count, capped at `most`. The calls run on torch's own OpenMP
    threads, which spin between its operations and would take the cores from any other pool.
    """
    threads = min(torch.get_num_threads(), most)
    if threads <= 1 or _openmp_parallel() is None:
        return [kernel(*args, 0, 1)]
    remaining = iter(range(threads))
    results = {}
    errors = []

    def work(_: object) -> None:
        try:
            for thread in remaining:
                results[thread] = kernel(*args, thread, threads)
        except BaseException as error:  # an exception cannot propagate through C
            errors.append(error)

    _openmp_parallel()(_OpenMPTask(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return [results[thread] for thread in range(threads)]


@cache
def _openmp_parallel() -> Any:
    """Find the C function that starts a parallel region in torch's OpenMP; None without one."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def tally(values: Tensor, bins: int) -> Tensor:
    """Count how often each integer in [0, bins) occurs among (N,) `values`.

    This equals `torch.bincount`, which on a GPU would make the host wait for the largest value.
    """
    counts = values.new_zeros(bins, dtype=torch.long)
    return counts.index_add_(0, values, torch.ones_like(values, dtype=torch.long))


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory, so that each large tensor need not be paged in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def gpu_fault() -> str | None:
    """Explain why torch cannot use this machine's NVIDIA GPU, and how to mend that.

    Returns None if torch can use the GPU, or if there is none, or if it is hidden on purpose.
    """
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    remedy = _MATCHING_BUILD
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            capability = torch.cuda.get_device_capability()
            if _has_kernels_for(capability):
                return None
            gpu = torch.cuda.get_device_name()
            cause = "it has no kernels for that generation"
            if capability < _TURING:
                remedy = _LEGACY_BUILD
        elif gpu := _listed_gpu():
            cause = "it is a build for the CPU"
            if torch.version.cuda:
                cause = f"it needs a driver for CUDA {torch.version.cuda}"
        else:
            return None
    return (
        f"torch {torch.__version__} cannot use this machine's {gpu}: {cause}. Uninstall torch and "
        f"torchvision, and install {remedy}. To use the CPU, put CUDA_VISIBLE_DEVICES= before the "
        "command."
    )


def gpu_emulates_bf16() -> bool:
    """Check whether the GPU lacks native bfloat16, as those before Ampere (T4, V100) do."""
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def require_usable_gpu() -> None:
    """Raise if there is a GPU that torch cannot use, so that no run goes to the CPU unnoticed."""
    if fault := gpu_fault():
        raise ConfigError(fault)


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Check whether this build of torch can run on a GPU of this compute capability.

    Machine code (`sm_*`) runs on later GPUs of its generation, and PTX (`compute_*`) on any later.
    """
    for name in torch.cuda.get_arch_list():
        kind, number = name.split("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _listed_gpu() -> str:
    """Return the name of the first GPU that `nvidia-smi` lists, or an empty string."""
    if not shutil.which("nvidia-smi"):
        return ""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:  # a driver that has hung
        return "GPU"
    if "mismatch" in result.stdout:  # a driver that was updated without a restart
        return "GPU"
    return "" if result.returncode else result.stdout.partition("\n")[0].strip()
