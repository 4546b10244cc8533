"""Linear layers on many narrow rows. A CPU's BLAS is slow at those, and fuses no bias or ReLU."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self, cast

import torch
from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.sparse import Epilogue, numba_backend
from ringvox.sparse.choice import uses_numba

Rows = Tensor | Sequence[Tensor]
"""(..., C); or several (V, C) that stand side by side."""


@uncompiled
def linear(rows: Rows, weight: Tensor, epilogue: Epilogue = Epilogue()) -> Tensor:
    """By a (C_out, C_in) weight."""
    parts = [rows] if isinstance(rows, Tensor) else rows
    shape = parts[0].shape[:-1]
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    served = plain and all(uses_numba(part) and part.shape[:-1] == shape for part in parts)
    # Shapes that do not fit are left to torch, which raises.
    if served and shape and sum(part.shape[-1] for part in parts) == weight.shape[1]:
        epilogue.require_fit(shape.numel(), len(weight))
        flat = [part.flatten(0, -2) for part in parts]
        return numba_backend.linear(flat, weight.T, epilogue).unflatten(0, shape)
    joined = torch.cat(list(parts), 1) if parts[1:] else parts[0]
    if epilogue.gain is None:
        return epilogue.after_norm(nn.functional.linear(joined, weight, epilogue.bias))
    return epilogue(nn.functional.linear(joined, weight))


class Linear(nn.Linear):
    def forward(self, input: Rows, relu: bool = False) -> Tensor:
        return linear(input, self.weight, Epilogue(self.bias, relu=relu))


class MLP(nn.Sequential):
    """`Linear` layers and ReLUs in turn. Each ReLU is fused into the layer before it."""

    @classmethod
    def of(cls, *widths: int, rectified: bool = False) -> Self:
        """The last layer has a ReLU only if it is `rectified`."""
        layers = [layer for pair in pairwise(widths) for layer in (Linear(*pair), nn.ReLU())]
        return cls(*layers[: None if rectified else -1])

    def forward(self, input: Rows) -> Tensor:
        layers, rows = list(self), cast(Tensor, input)
        for index in range(0, len(layers), 2):
            rows = layers[index](rows, relu=index + 1 < len(layers))
        return rows
