"""How the steps are shared among a network's stages, and the learning rate within each."""

import math
from collections.abc import Mapping

from ringvox.errors import ConfigError


class Schedule:
    """Divides a run's optimiser steps among its stages, and gives the learning rate within each.

    Args:
        fractions: Each stage's fraction of the steps, in order. Every stage gets at least one
            step, and if there are too few, the last stages have priority.
        total_steps: The length of the run.
        warmup: The fraction of each stage that is spent warming up.
    """

    def __init__(self, fractions: Mapping[str, float], total_steps: float, warmup: float) -> None:
        if not 0 <= total_steps < math.inf:
            raise ConfigError("The schedule needs an end. Set --trainer.max_epochs or max_steps.")
        self.warmup = warmup
        self.steps = stop = int(total_steps)
        self.spans: dict[str, range] = {}  # from the last stage to the first
        for index, name in reversed(list(enumerate(fractions))):
            wanted = round(total_steps * sum(list(fractions.values())[:index]))
            start = max(min(max(wanted, index), stop - 1), 0)
            self.spans[name] = range(start, stop)
            stop = start

    def stage_at(self, step: int) -> str:
        return next(name for name, span in self.spans.items() if step >= span.start)

    def rate_factor(self, step: int) -> float:
        """Give the learning rate as a fraction of its peak: a linear warm-up, then a cosine."""
        span = self.spans[self.stage_at(step)]
        if step not in span:  # after the run's last step
            return 0.0
        done = step - span.start
        warm = int(self.warmup * len(span))
        if done < warm:
            return (done + 1) / (warm + 1)
        return (1 + math.cos(math.pi * (done - warm) / (len(span) - warm))) / 2
