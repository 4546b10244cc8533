"""Linear layers on many narrow rows. A CPU's BLAS is slow at those, and fuses no bias or ReLU."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ringvox.devices import uncompiled
from ringvox.sparse import Epilogue
from ringvox.sparse.choice import uses_numba


@uncompiled
def linear(rows: Tensor, weight: Tensor, epilogue: Epilogue = Epilogue()) -> Tensor:
    """(..., C_in) rows by a (C_out, C_in) weight."""
    if not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and uses_numba(rows):
        from ringvox.sparse import numba_backend

        if rows.shape[-1] == weight.shape[1]:  # or else torch raises
            epilogue.require_fit(len(flat := rows.flatten(0, -2)), len(weight))
            return numba_backend.linear(flat, weight.T, epilogue).unflatten(0, rows.shape[:-1])
    if epilogue.gain is None:
        return epilogue.after_norm(nn.functional.linear(rows, weight, epilogue.bias))
    return epilogue(nn.functional.linear(rows, weight))


class Linear(nn.Linear):
    def forward(self, input: Tensor, relu: bool = False) -> Tensor:
        return linear(input, self.weight, Epilogue(self.bias, relu=relu))


class Perceptron(nn.Sequential):
    """`Linear` layers between these `widths`, each with a ReLU; the last only if it is `rectified`."""

    def __init__(self, *widths: int, rectified: bool = False) -> None:
        layers = (layer for pair in pairwise(widths) for layer in (Linear(*pair), nn.ReLU()))
        super().__init__(*list(layers)[: None if rectified else -1])

    def forward(self, input: Tensor) -> Tensor:
        layers = list(self)
        for index in range(0, len(layers), 2):
            input = layers[index](input, relu=index + 1 < len(layers))
        return input
