"""Triton kernels for CUDA GPUs, each beside the function that launches it.

No number of rows is a compile-time constant, so a new scan compiles nothing. No launch makes the
host wait for the GPU. A program is one instance of a kernel in its launch grid.
"""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Run a Triton kernel on the device of its `first` argument, even if another is current."""
    with torch.cuda.device(first.get_device()):
        kernel.run(first, *args, grid=grid, warmup=False, **options)


# triton.cdiv and triton.next_power_of_2 take microseconds when Python calls them.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
