"""Which kernels do a convolution's arithmetic. All take the same weights and maps."""

from importlib import import_module
from types import ModuleType
from typing import Literal, get_args

import torch
from torch import Tensor

from ringvox.devices import on_host, uncompiled
from ringvox.errors import ConfigError
from ringvox.sparse import numba_backend, torch_backend
from ringvox.sparse.kernel_map import KernelMap

Backend = Literal["auto", "torch", "numba", "triton", "torchsparse"]

_HOW_TO_GET = {
    "triton": "It comes with PyTorch's CUDA builds for Linux.",
    "torchsparse": "Build version 2.1 as in github.com/mit-han-lab/torchsparse#installation.",
}
_chosen: Backend = "auto"


def use_backend(name: Backend) -> None:
    """Choose for the whole process. `auto` is the fastest that has been verified on the device."""
    global _chosen
    if name not in get_args(Backend):
        raise ConfigError(
            f"There is no back end {name}. Choose from {', '.join(get_args(Backend))}."
        )
    if name in _HOW_TO_GET:
        try:
            import_module(f"ringvox.sparse.{name}_backend")
        # Without a GPU, importing torchsparse raises one of the last two.
        except (ImportError, AssertionError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"Cannot import {name} ({cause}). {_HOW_TO_GET[name]}") from None
    _chosen = name


@uncompiled
def convolve(features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
    """(V_in, C_in) to (V_out, C_out). `weight` is (taps, C_in, C_out), or (taps, C) depth-wise."""
    wanted = (len(kernel_map.sources), kernel_map.num_inputs, weight.shape[1])
    if (len(weight), *features.shape) != wanted:  # the kernels would read past the end
        raise ValueError(
            f"Features {tuple(features.shape)} and a weight {tuple(weight.shape)} do not fit each "
            f"other and a map of {wanted[0]} taps on {wanted[1]} voxels."
        )
    device = features.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        features, weight = features.to(dtype), weight.to(dtype)
    backend: ModuleType = torch_backend  # which alone has a depth-wise kernel
    if weight.dim() == 3 and _chosen != "torch" and len(features) and kernel_map.num_outputs:
        if _chosen != "auto":
            backend = import_module(f"ringvox.sparse.{_chosen}_backend")
        elif on_host(features) and features.dtype == torch.float32:
            backend = numba_backend
    with torch.autocast(device, enabled=False):
        return backend.convolve(features.contiguous(), weight, kernel_map)
