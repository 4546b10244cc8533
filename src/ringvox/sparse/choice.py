"""Which back end does the arithmetic on a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Literal, get_args

import torch
from torch import Tensor

from ringvox.devices import on_host
from ringvox.errors import ConfigError

Backend = Literal["auto", "torch", "numba", "triton", "torchsparse"]

MODULES = {
    "torch": "ringvox.sparse.torch_backend",
    "numba": "ringvox.sparse.numba_backend",
    "triton": "ringvox.sparse.fused.convolution",
    "torchsparse": "ringvox.sparse.torchsparse_backend",
}
_HOW_TO_GET = {
    "triton": "It comes with PyTorch's CUDA builds for Linux.",
    "torchsparse": "Build version 2.1 as in github.com/mit-han-lab/torchsparse#installation.",
}
_chosen: Backend = "auto"
_verdicts: dict[torch.device, Backend] = {}


def use_backend(name: Backend) -> None:
    """Choose for the whole process. On a GPU, `auto` is the fastest that passes a check there."""
    global _chosen
    if name not in get_args(Backend):
        raise ConfigError(
            f"There is no back end {name}. Choose from {', '.join(get_args(Backend))}."
        )
    if name in _HOW_TO_GET:
        try:
            import_module(MODULES[name])
        # Without a GPU, importing torchsparse raises one of the last two.
        except (ImportError, AssertionError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"Cannot import {name} ({cause}). {_HOW_TO_GET[name]}") from None
    _chosen = name


@contextmanager
def using_backend(name: Backend) -> Iterator[None]:
    before = _chosen
    use_backend(name)
    try:
        yield
    finally:
        use_backend(before)


def backend_for(tensor: Tensor) -> Backend:
    """Never `auto`."""
    if tensor.dtype == torch.float64:  # which no other has kernels for
        return "torch"
    if tensor.is_cuda:
        if _chosen == "numba":
            raise ConfigError("The numba back end runs on a CPU only. Use `auto`.")
        if _chosen == "auto" and tensor.device not in _verdicts:
            from ringvox.sparse.trial import fastest_that_agrees

            _verdicts[tensor.device] = fastest_that_agrees(tensor.device)
        return _verdicts[tensor.device] if _chosen == "auto" else _chosen
    if _chosen == "triton" and not import_module("triton").knobs.runtime.interpret:
        raise ConfigError("The triton back end needs a CUDA GPU. Use `auto`.")
    if _chosen != "auto":
        return _chosen
    return "numba" if on_host(tensor) and tensor.dtype == torch.float32 else "torch"


def uses_triton(tensor: Tensor) -> bool:
    """Whether to take the kernels in `sparse.fused`. None of them is for an empty tensor."""
    return backend_for(tensor) == "triton" and tensor.numel() > 0


def uses_numba(tensor: Tensor) -> bool:
    """Whether to take a loop that is for float32 alone."""
    return tensor.dtype == torch.float32 and backend_for(tensor) == "numba"
