"""Triton kernels for CUDA GPUs, each beside the function that launches it.

No number of rows is a compile-time constant, so a new scan compiles nothing. No launch makes the
host wait for the GPU. A program is one instance of a kernel in its launch grid.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a Triton kernel on the device of its first argument, even if another is current.

    Triton would work out anew in each call which compiled form suits the arguments. This remembers
    that, by all that it depends on: the device, the dtypes, the alignment and the constants.
    """
    if id(kernel) not in _KERNELS:
        _KERNELS[id(kernel)] = _Kernel.of(kernel, args)
    pointers, numbers, forms = _KERNELS[id(kernel)]
    device = args[0].get_device()
    facts = [*args, *options.values(), device]
    addresses = 0
    for place in pointers:
        if (tensor := args[place]) is not None:
            facts[place] = tensor.dtype
            addresses |= tensor.data_ptr()
    for place in numbers:
        facts[place] = args[place] < 2**31  # a larger one needs 64 bits
    key = None if addresses % 16 else tuple(facts)

    if key not in forms or device != driver.active.get_current_device():
        with torch.cuda.device(device):
            compiled = kernel.run(*args, grid=grid, warmup=False, **options)
        if key and compiled is not None:  # Triton's interpreter returns None
            forms[key] = compiled, [options[name] for name in kernel.arg_names[len(args) :]]
        return
    compiled, keywords = forms[key]
    stream = driver.active.get_current_stream(device)
    target = *(*grid, 1, 1)[:3], stream, compiled.function, compiled.packed_metadata
    compiled.run(*target, None, None, None, *args, *keywords)  # with no hooks for a profiler


class _Kernel(NamedTuple):
    """What `launch` has learnt of a kernel."""

    pointers: list[int]  # the places of the arguments that are tensors, or None
    numbers: list[int]  # the places of those whose values do not change the compiled form
    forms: dict[
        Any, tuple[Any, list[Any]]
    ]  # each compiled form, and its keyword arguments in order

    @classmethod
    def of(cls, kernel: Any, args: tuple[Any, ...]) -> "_Kernel":
        sizes = getattr(kernel, "do_not_specialize", ())
        named = list(enumerate(zip(kernel.arg_names, args, strict=False)))
        pointers = [n for n, (_, value) in named if value is None or isinstance(value, Tensor)]
        numbers = [n for n, (name, value) in named if name in sizes or isinstance(value, float)]
        return cls(pointers, numbers, {})


_KERNELS: dict[int, _Kernel] = {}  # by id, since a Triton function is slow to hash


# triton.cdiv and triton.next_power_of_2 take microseconds when Python calls them.
def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
