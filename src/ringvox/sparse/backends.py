"""A convolution, on whichever back end is in use. All take the same weights and maps."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ringvox.devices import uncompiled
from ringvox.sparse.autograd import Epilogue
from ringvox.sparse.choice import MODULES, backend_for
from ringvox.sparse.kernel_map import KernelMap


@uncompiled
def convolve(
    features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue = Epilogue()
) -> Tensor:
    """(V_in, C_in) to (V_out, C_out). `weight` is (taps, C_in, C_out), or (taps, C) depth-wise."""
    shape, taps = weight.shape, kernel_map.sources.shape[0]
    # The kernels would read past the end.
    if (shape[0], *features.shape) != (taps, kernel_map.num_inputs, shape[1]):
        raise ValueError(
            f"Features {tuple(features.shape)} and a weight {tuple(shape)} do not fit each "
            f"other and a map of {taps} taps on {kernel_map.num_inputs} voxels."
        )
    epilogue.require_fit(kernel_map.num_outputs, shape[-1])
    device = features.device.type
    if torch.is_autocast_enabled(device) and features.dtype != torch.get_autocast_dtype(device):
        features = features.to(torch.get_autocast_dtype(device))
    name = backend_for(features) if kernel_map.num_inputs and kernel_map.num_outputs else "torch"
    return _kernels(name)(features.contiguous(), weight, kernel_map, epilogue)


@cache
def _kernels(name: str) -> Any:
    return import_module(MODULES[name]).KERNELS
