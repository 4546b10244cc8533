"""Which input row meets which output row under each tap of a kernel."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import on_host
from ringvox.jit import cached_jit

Layout = TypeVar("Layout")


class Pairs(NamedTuple):
    """A map's P pairs of rows, by tap and then by output row."""

    inputs: Tensor  # (P,) int32
    outputs: Tensor  # (P,) int32
    counts: list[int]  # for each tap


class KernelMap:
    """`sources` (taps, V_out) int32 is the input row under each tap of each output, or -1.

    Taps are in C order over the kernel's three axes. In a `centred` map, inputs and outputs are
    one set, and the middle tap pairs each row with itself.
    """

    def __init__(self, sources: Tensor, num_inputs: int, centred: bool) -> None:
        self.sources, self.centred = sources, centred
        self.num_inputs, self.num_outputs = num_inputs, sources.shape[1]
        self._layouts: dict[Callable, Any] = {}

    @cached_property
    def pairs(self) -> Pairs:
        if on_host(self.sources):
            inputs, outputs, counts = _list_pairs(self.sources.numpy())
            return Pairs(torch.from_numpy(inputs), torch.from_numpy(outputs), counts.tolist())
        found = self.sources >= 0
        taps, rows = found.nonzero().unbind(1)
        return Pairs(self.sources[taps, rows], rows.int(), found.sum(1).tolist())

    @cached_property
    def transposed(self) -> "KernelMap":
        """With inputs and outputs swapped."""
        # A source of -1 is written to a spare first column.
        targets = self.sources.new_full((len(self.sources), 1 + self.num_inputs), -1)
        rows = torch.arange(self.num_outputs, dtype=torch.int32, device=self.sources.device)
        targets.scatter_(1, self.sources.long() + 1, rows.expand_as(self.sources))
        return KernelMap(targets[:, 1:].contiguous(), self.num_outputs, self.centred)

    def layout(self, arrange: Callable[["KernelMap"], Layout]) -> Layout:
        """`arrange(self)`, kept: the map in the form that a back end wants."""
        if arrange not in self._layouts:
            self._layouts[arrange] = arrange(self)
        return self._layouts[arrange]

    def backward(self, weight: Tensor) -> tuple[Tensor, "KernelMap"]:
        """The weight and map of the convolution that takes an output's gradient to the input's."""
        weight = weight if weight.dim() == 2 else weight.mT
        # A centred map is its own transpose, with its taps reversed.
        return (weight.flip(0), self) if self.centred else (weight, self.transposed)


@cached_jit(nogil=True)
def _list_pairs(sources: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    counts = np.zeros(len(sources), np.int64)
    for tap in range(len(sources)):
        for row in range(sources.shape[1]):
            counts[tap] += sources[tap, row] >= 0
    inputs, outputs = np.empty((2, counts.sum() + 1), np.int32)
    listed = 0
    for tap in range(len(sources)):
        for row in range(sources.shape[1]):
            inputs[listed], outputs[listed] = sources[tap, row], row
            listed += sources[tap, row] >= 0  # else the next one overwrites it; no branch
    return inputs[:listed], outputs[:listed], counts
