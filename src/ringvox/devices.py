"""What differs between a CPU and a GPU, where each value that the host waits for stalls a step."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ringvox.errors import ConfigError

HOST_DEVICES = {"cpu"}  # tests empty it, to run on a CPU what a GPU would

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps `torch.compile` out of numba's loops, our caches and the sparse layers between them.

    It is `torch.compiler.disable`, put off because importing the compiler takes seconds.
    """
    disabled: list[Callable[_Arguments, _Result]] = []

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return call


def on_host(tensor: Tensor) -> bool:
    """Whether loops and early exits suit this tensor better than whole-tensor operations."""
    return tensor.device.type in HOST_DEVICES


@uncompiled
def constant(values: Sequence[float], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_tensor(values)`, copied to the device only once. It is shared: never change it."""
    return _constant(tuple(values), dtype or like.dtype, like.device)


@lru_cache(maxsize=1024)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it may be used in training later
        return torch.tensor(values, dtype=dtype, device=device)


def in_threads(kernel: Callable[..., _Result], *args: Any, most: int) -> list[_Result]:
    """`kernel(*args, thread, threads)` on as many threads as torch may use, and at `most` so many.

    They are torch's own OpenMP threads. Those spin between its operations, so any others would
    have to fight them for the cores.
    """
    threads = min(torch.get_num_threads(), most)
    if threads <= 1 or _openmp_parallel() is None:
        return [kernel(*args, 0, 1)]
    remaining, results, errors = iter(range(threads)), {}, []

    def work(_: object) -> None:
        try:
            for thread in remaining:
                results[thread] = kernel(*args, thread, threads)
        except BaseException as error:  # it cannot pass through C
            errors.append(error)

    _openmp_parallel()(_Work(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return [results[thread] for thread in range(threads)]


@cache
def _openmp_parallel() -> Any:
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def tally(values: Tensor, bins: int) -> Tensor:
    """`bincount` of (N,) values below `bins`, which on a GPU would ask for their maximum."""
    counts = values.new_zeros(bins, dtype=torch.long)
    return counts.index_add_(0, values, torch.ones_like(values, dtype=torch.long))


_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TURING = (7, 5)  # the oldest compute capability that torch's builds after CUDA 12.6 support
_LEGACY_BUILD = "pytorch.org's cu126 build (CUDA 12.6) of torch 2.14 or earlier"
_MATCHING_BUILD = (
    "the builds that pytorch.org gives for the CUDA version that `nvidia-smi` shows; or for a "
    f"V100 or older GPU, {_LEGACY_BUILD}"
)


def gpu_fault() -> str | None:
    """Why torch cannot use an NVIDIA GPU that is here, with the remedy. None if all is well."""
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    remedy = _MATCHING_BUILD
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            if _has_kernels_for(capability := torch.cuda.get_device_capability()):
                return None
            gpu, cause = torch.cuda.get_device_name(), "it has no kernels for that generation"
            if capability < _TURING:
                remedy = _LEGACY_BUILD
        elif gpu := _listed_gpu():
            needs = f"it needs a driver for CUDA {torch.version.cuda}"
            cause = needs if torch.version.cuda else "it is a build for the CPU"
        else:
            return None
    return (
        f"torch {torch.__version__} cannot use this machine's {gpu}: {cause}. Uninstall torch and "
        f"torchvision, and install {remedy}. To use the CPU, put CUDA_VISIBLE_DEVICES= before the "
        "command."
    )


def gpu_emulates_bf16() -> bool:
    """Whether the GPU is older than Ampere, as a T4, an RTX 20xx and a V100 are."""
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def require_usable_gpu() -> None:
    """If there is one. Training would otherwise go to the CPU unnoticed."""
    if fault := gpu_fault():
        raise ConfigError(fault)


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on any later one."""
    for name in torch.cuda.get_arch_list():
        kind, number = name.split("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _listed_gpu() -> str:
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


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Otherwise every big tensor is paged in afresh."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
