"""DDP that reduces only the weights that the current stage trains."""

import gc
from collections.abc import Sequence

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn


class IdleWeights:
    """DDP chooses its weights when it is built, so each stage builds it again."""

    def __init__(self) -> None:
        self.parts: Sequence[nn.Module] = []
        self.frozen: list[Tensor] = []

    def leave_out(self, parts: Sequence[nn.Module], trainer: Trainer) -> None:
        """Every rank must call this, between optimiser steps."""
        strategy = trainer.strategy
        if list(parts) == self.parts or type(strategy) is not DDPStrategy:
            return
        self.restore()
        # Frozen, since a gradient that is not reduced would part the ranks' weights.
        self.parts = list(parts)
        self.frozen = [
            w.requires_grad_(False) for part in parts for w in part.parameters() if w.requires_grad
        ]
        strategy.model = trainer.lightning_module
        gc.collect()  # the last one, with its buckets and its hooks
        strategy.configure_ddp()

    def restore(self) -> None:
        for weight in self.frozen:
            weight.requires_grad_()
        self.parts, self.frozen = [], []
