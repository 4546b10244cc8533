"""What differs between a CPU and a GPU, where each value that the host waits for stalls a step."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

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
