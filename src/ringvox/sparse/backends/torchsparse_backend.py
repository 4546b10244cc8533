"""Sparse convolution by torchsparse 2.1's gather-scatter kernels, on ringvox's kernel maps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchsparse.nn.functional.conv.func import GatherScatterConvolutionFuntion

from ringvox.sparse.backends import Epilogue, torch_backend
from ringvox.sparse.kernel_map import KernelMap

_NO_GROUPING = {"epsilon": 0.0, "mm_thresh": 0}


def convolve(features: Tensor, weight: Tensor, kernel_map: KernelMap, epilogue: Epilogue) -> Tensor:
    """Convolve with torchsparse's own autograd. Depth-wise layers, which it lacks, go to torch."""
    if weight.dim() == 2:
        return torch_backend.KERNELS(features, weight, kernel_map, epilogue)
    # torchsparse has no bfloat16 kernels, and on a CPU only float32 ones.
    half = features.is_cuda and features.dtype == torch.float16
    dtype = torch.float16 if half else torch.float32
    if not kernel_map.centred and kernel_map.num_inputs == kernel_map.num_outputs:
        # Given equal counts, it assumes that an odd kernel's middle tap pairs each row with itself.
        features = pad(features, (0, 0, 0, 1))
    maps = kernel_map.layout(_torchsparse_map) | {"sizes": (len(features), kernel_map.num_outputs)}
    with torch.autocast(features.device.type, enabled=False):
        result = GatherScatterConvolutionFuntion.apply(
            features.to(dtype), weight.to(dtype).contiguous(), maps, _NO_GROUPING
        )
    return epilogue(result.to(features.dtype))


def _torchsparse_map(kernel_map: KernelMap) -> dict[str, Any]:
    inputs, outputs, counts = kernel_map.pairs
    return {
        "nbmaps": torch.stack([inputs, outputs], 1),
        "nbsizes": torch.tensor(counts, dtype=torch.int32),
        "input_mask": inputs[:0],  # only torchsparse's tuned mode reads the masks
        "output_mask": inputs[:0],
    }
