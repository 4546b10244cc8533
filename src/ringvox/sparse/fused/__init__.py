"""Triton kernels, each beside the function that launches it. Only the `triton` back end uses them.

No count of rows is compiled in, so a new scan compiles nothing. None waits for the device.
"""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **fixed: Any) -> None:
    """On the device of the `first` argument, which need not be the current one."""
    with torch.cuda.device(first.get_device()):
        kernel.run(first, *args, grid=grid, warmup=False, **fixed)


# Triton's own two are meant for kernels, and take microseconds when Python calls them.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
