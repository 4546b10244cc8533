"""What another network has found out about the points, in the form that PVP takes it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

ClassPrior = Callable[[int, Tensor], Tensor]
"""From a frame's index and (Q, 3) positions, to (Q, classes) log-odds of the real classes."""


class Painting(NamedTuple):
    features: Tensor  # (N, the cells' width); a cell adds the mean of its points' to its own
    class_prior: ClassPrior
