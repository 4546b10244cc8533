"""Which input row meets which output row under each tap of a kernel."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor


class Side:
    """The rows that the pairs of a map touch on one of its two sides."""

    def __init__(self, by_tap: Sequence[Tensor], num_rows: int) -> None:
        self.rows = torch.cat(list(by_tap))  # (P,), tap after tap
        self.by_tap = self.rows.split([len(rows) for rows in by_tap])
        self.num_rows = num_rows

    @cached_property
    def bags(self) -> tuple[Tensor, Tensor]:
        """The pairs ordered by row (P,), and where each row's run of them starts (num_rows,)."""
        counts = torch.bincount(self.rows, minlength=self.num_rows)
        return self.rows.int().argsort(stable=True), counts.cumsum(0) - counts


class KernelMap:
    """P pairs of rows, grouped by tap. Taps are in C order over the kernel's three axes.

    `identity_tap`, if any, pairs every row with itself, and its pairs are not listed.
    """

    def __init__(self, inputs: Side, outputs: Side, identity_tap: int | None = None) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.identity_tap = identity_tap

    def transposed(self) -> "KernelMap":
        return KernelMap(self.outputs, self.inputs, self.identity_tap)
