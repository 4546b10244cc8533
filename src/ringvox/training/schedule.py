"""How the steps are shared among a network's stages, and the learning rate within each."""

import math
from collections.abc import Mapping

from ringvox.errors import ConfigError


class Schedule:
    """The steps of each stage. Every stage gets at least one, the last stages first."""

    def __init__(self, shares: Mapping[str, float], total_steps: float, warmup: float) -> None:
        if not 0 <= total_steps < math.inf:
            raise ConfigError("The schedule needs an end. Set --trainer.max_epochs or max_steps.")
        self.warmup, self.steps = warmup, int(total_steps)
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
