"""The optimiser, its parameter groups, and the schedule of its learning rate."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from jsonargparse import get_loader
from lightning import Callback
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities.types import LRSchedulerConfigType
from torch import Tensor, nn, optim
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ringvox.errors import ConfigError, explain_missing_module
from ringvox.models import Network

if TYPE_CHECKING:
    OptimizerChoice = str | dict[str, Any] | OptimizerCallable
    SchedulerChoice = str | dict[str, Any] | LRSchedulerCallable
else:  # for a callable, the parser would fill in the class's own `lr`, and demand its `max_lr`
    OptimizerChoice = SchedulerChoice = str | dict

TORCH_CLASSES = [
    each for module in (optim, optim.lr_scheduler) for each in vars(module).values()
    if isinstance(each, type) and issubclass(each, (optim.Optimizer, LRScheduler))
]  # fmt: skip
_BY_NAME: dict[str, Callable[..., optim.Optimizer]] = {
    "adamw": partial(optim.AdamW, foreach=True),
    "sgd": partial(optim.SGD, momentum=0.9, nesterov=True),
}


class MovingAverage(WeightAveraging):
    """Keeps an exponential moving average of the weights, whose decay rises to `decay`."""

    def __init__(self, decay: float) -> None:
        super().__init__(multi_avg_fn=partial(_update_average, decay))


def _update_average(
    decay: float, averaged: list[Tensor], current: list[Tensor], steps: Tensor
) -> None:
    get_ema_multi_avg_fn(min(decay, float((1 + steps) / (10 + steps))))(averaged, current, steps)


@dataclass(frozen=True)
class ParameterGroup:
    """A set of weights with their own learning rate and weight decay.

    Args:
        match: A pattern for their names in the network, such as `*.backbone.*` or `*.bias`.
        rate: Multiplies their learning rate.
        weight_decay: Their weight decay; by default the optimiser's.
    """

    match: str
    rate: float = 1.0
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        if min(self.rate, self.weight_decay or 0) < 0:
            raise ConfigError(f"Give the group {self.match} a rate and a decay of 0 or more.")


@dataclass(frozen=True)
class Optimiser:
    """The optimiser and its schedule: by default a linear warm-up and a cosine in each stage.

    Args:
        kind: `adamw`; `sgd` with Nesterov momentum 0.9; or any optimiser's `class_path`, perhaps
            with `init_args`, which override `learning_rate` and `weight_decay`.
        learning_rate: The peak learning rate.
        weight_decay: Applied to every weight.
        warmup: The fraction of a stage's steps spent warming up.
        frozen_norm: The last fraction of the run, in which batch norm uses its running
            statistics. A network that trains on one frame at a time otherwise comes to rely on
            that frame's own, which evaluation does not give it.
        scheduler: Any scheduler's `class_path`, for the whole run, in place of each stage's
            warm-up and cosine. It is told the run's length and the peak learning rate, if it
            takes them.
        per_epoch: Step that scheduler after each epoch, and not after each optimiser step.
        groups: Weights with settings of their own. Each joins the first group that it matches.
        moving_average: Validate and save a moving average of the weights, with this decay,
            such as 0.999. The decay is lower at first, so that it forgets the random start.
    """

    kind: Literal["adamw", "sgd"] | OptimizerChoice = "adamw"
    learning_rate: float = 0.008
    weight_decay: float = 0.01
    warmup: float = 0.05
    frozen_norm: float = 0.0
    scheduler: SchedulerChoice | None = None
    per_epoch: bool = False
    groups: tuple[ParameterGroup, ...] = ()
    moving_average: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.moving_average < 1:
            raise ConfigError(f"moving_average is {self.moving_average}. Give 0 to below 1.")
        _constructor(self.kind, optim.Optimizer)
        if self.scheduler is not None:
            _constructor(self.scheduler, LRScheduler)

    def averaging_callbacks(self, callbacks: Iterable[Callback]) -> list[Callback]:
        """Give the callback for `moving_average`, unless `callbacks` has it already."""
        present = [each for each in callbacks if isinstance(each, WeightAveraging)]
        if self.moving_average and not all(isinstance(each, MovingAverage) for each in present):
            raise ConfigError("Give moving_average or a WeightAveraging callback, and not both.")
        return [MovingAverage(self.moving_average)] if self.moving_average and not present else []

    def build(
        self, network: Network, added: dict[str, nn.Parameter] | None = None
    ) -> optim.Optimizer:
        """Build the optimiser for the network's weights, and for any that a task has `added`."""
        construct = _constructor(self.kind, optim.Optimizer)
        offered = {"lr": self.learning_rate, "weight_decay": self.weight_decay}
        groups = self._groups(network, dict(network.named_parameters()) | (added or {}))
        optimiser = _construct(construct, [options for options, _ in groups], offered)
        for group, (_, factor) in zip(optimiser.param_groups, groups, strict=True):
            group["lr"] *= factor
        return optimiser

    def build_scheduler(
        self, optimiser: optim.Optimizer, steps: int, steps_in_epoch: int
    ) -> LRSchedulerConfigType:
        """Build the user's `scheduler` for a run of `steps`, in the form that Lightning takes."""
        construct = _constructor(self.scheduler, LRScheduler)
        plateau = construct.func is ReduceLROnPlateau
        length = -(-steps // steps_in_epoch) if self.per_epoch else steps
        peaks = [group["lr"] for group in optimiser.param_groups]
        if isinstance(peak := construct.keywords.get("max_lr"), int | float):
            factors = (rate / optimiser.defaults["lr"] for rate in peaks)
            construct = partial(construct, max_lr=[peak * factor for factor in factors])
        if parts := construct.keywords.get("schedulers"):  # as in SequentialLR
            built = [_construct(_constructor(part, LRScheduler), optimiser, {}) for part in parts]
            construct = partial(construct, schedulers=built)
        offered = dict.fromkeys(("total_steps", "total_iters", "T_max"), length)
        scheduler = _construct(
            construct, optimiser, offered | {"max_lr": peaks} | ({"mode": "max"} if plateau else {})
        )
        if isinstance(scheduler, ReduceLROnPlateau):
            return {"scheduler": scheduler, "monitor": "val/miou", "strict": False}
        return {"scheduler": scheduler, "interval": "epoch" if self.per_epoch else "step"}

    def _groups(
        self, network: Network, weights: dict[str, nn.Parameter]
    ) -> list[tuple[dict[str, Any], float]]:
        """List each parameter group with the factor on its learning rate, the default one first."""
        slow: dict[nn.Parameter, tuple[int, float]] = {}
        for index, (part, factor) in enumerate(network.slow_parts().items(), 1):
            slow |= dict.fromkeys(part.parameters(), (index, factor))
        named = [ParameterGroup("*"), *self.groups]
        members: dict[tuple[int, int, float], list[nn.Parameter]] = {}  # by group and slow part
        for name, weight in weights.items():
            matches = (n for n, group in enumerate(named) if n and fnmatchcase(name, group.match))
            members.setdefault((next(matches, 0), *slow.get(weight, (0, 1.0))), []).append(weight)
        if unused := {*range(1, len(named))} - {number for number, *_ in members}:
            raise ConfigError(
                f"No weight is left for the group {named[min(unused)].match}. Give a pattern for "
                f"names like {next(iter(weights))}."
            )
        groups = []
        for (number, _, factor), own in sorted(members.items()):
            decay = named[number].weight_decay
            options = {"params": own} | ({} if decay is None else {"weight_decay": decay})
            groups.append((options, named[number].rate * factor))
        return groups


def _constructor(given: Any, base: type) -> partial:
    """Turn a name, a `class_path` config or a callable into a constructor of a `base`."""
    if callable(given):
        return partial(given)
    named: Any = {"class_path": given} if isinstance(given, str) else given
    path = named.get("class_path")
    options = dict(named.get("init_args") or {})
    # The parser leaves a typed `kind.init_args.lr 0.1` as a dotted key and a string.
    for key in named.keys() - {"class_path", "init_args"}:
        options[key.removeprefix("init_args.")] = get_loader("yaml")(str(named[key]))
    if path is None:
        raise ConfigError("Name the class too, as in --model.optimiser.scheduler.class_path.")
    try:
        own = base is optim.Optimizer and path in _BY_NAME
        construct: Any = partial(_BY_NAME[path] if own else resolve_name(path), **options)
        if not issubclass(construct.func, base):
            raise TypeError(f"give the class_path of a torch {base.__name__}")
        inspect.signature(construct.func).bind_partial(**options)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        example = "SGD" if base is optim.Optimizer else "lr_scheduler.OneCycleLR"
        advice = explain_missing_module(error) if "." in path else None
        advice = advice or f"{error}. One is torch.optim.{example}."
        raise ConfigError(f"Cannot use {path}: {advice}") from None
    return construct


def _construct(construct: partial, first: Any, offered: dict[str, Any]) -> Any:
    """Call a constructor with those of the `offered` arguments that it takes and lacks."""
    wanted = inspect.signature(construct).parameters.keys() - construct.keywords.keys()
    try:
        return construct(first, **{name: offered[name] for name in offered.keys() & wanted})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Cannot build {construct.func.__name__}: {error}") from None
