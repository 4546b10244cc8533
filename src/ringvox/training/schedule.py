"""The optimiser, and how the steps are shared among a network's stages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ringvox.errors import ConfigError
from ringvox.models import Network


@dataclass(frozen=True)
class Optimiser:
    """Each stage warms up linearly to the peak rate, then follows a cosine to zero.

    Args:
        kind: AdamW, or SGD with Nesterov momentum 0.9.
        learning_rate: The peak rate.
        weight_decay: Applied to every weight.
        warmup: The share of a stage's steps spent warming up.
        frozen_norm: The share of the run, at its end, in which batch norm uses its running
            statistics. A network that trains on one frame at a time otherwise comes to rely on
            that frame's own, which evaluation does not give it.
    """

    kind: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 0.008
    weight_decay: float = 0.01
    warmup: float = 0.05
    frozen_norm: float = 0.0

    def build(self, network: Network) -> torch.optim.Optimizer:
        rate, decay = self.learning_rate, self.weight_decay
        slow: list[dict[str, Any]] = [
            {"params": list(part.parameters()), "lr": rate * share}
            for part, share in network.slow_parts().items()
        ]
        taken = {weight for group in slow for weight in group["params"]}
        weights = [{"params": [w for w in network.parameters() if w not in taken]}, *slow]
        if self.kind == "sgd":
            return torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=decay, nesterov=True)
        return torch.optim.AdamW(weights, rate, weight_decay=decay, foreach=True)


class Schedule:
    """The steps of each stage. Every stage gets at least one, the last stages first."""

    def __init__(self, shares: Mapping[str, float], total_steps: float, warmup: float) -> None:
        if not 0 <= total_steps < math.inf:
            raise ConfigError("The schedule needs an end. Set --trainer.max_epochs or max_steps.")
        self.warmup = warmup
        self.spans: dict[str, range] = {}
        stop = int(total_steps)
        for earlier, name in reversed(list(enumerate(shares))):
            wanted = round(total_steps * sum(list(shares.values())[:earlier]))
            start = max(min(max(wanted, earlier), stop - 1), 0)
            self.spans[name], stop = range(start, stop), start

    def stage_at(self, step: int) -> str:
        # `spans` runs from the last stage to the first.
        return next(name for name, span in self.spans.items() if step >= span.start)

    def rate_factor(self, step: int) -> float:
        span = self.spans[self.stage_at(step)]
        if step not in span:  # after the run's last step
            return 0.0
        done, warm = step - span.start, int(self.warmup * len(span))
        if done < warm:
            return (done + 1) / (warm + 1)
        return (1 + math.cos(math.pi * (done - warm) / (len(span) - warm))) / 2
