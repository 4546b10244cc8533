"""What training asks of a network. Subclass one of these to plug in your own."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringvox.option_rules import require_effect
from ringvox.options import Configurable
from ringvox.structures import Batch, Labels, LabelSpace, Occupancy, TaskName

Predictions = dict[TaskName, Sequence[Labels]]
"""For each task, each frame's labels."""


class Network(nn.Module, Configurable, ABC):
    """A network that knows its own losses, and may train in stages.

    Args:
        label_space: The benchmark's classes; for several tasks, a sequence of each one's.
        stages: Each stage's name and its share of the training steps, in order.
    """

    leading_arguments = 1

    def __init__(
        self,
        label_space: LabelSpace | Sequence[LabelSpace],
        stages: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        require_effect(self)
        spaces = [label_space] if isinstance(label_space, LabelSpace) else label_space
        self.label_space, self.label_spaces = spaces[0], {space.task: space for space in spaces}
        self.stages = dict(stages or {"all": 1.0})
        self.rate_factors = dict.fromkeys(self.stages, 1.0)  # on the optimiser's peak rate
        # It is saved with the weights, but is no buffer: weight averaging would average that.
        self.stage = list(self.stages)[-1]
        self.register_state_dict_post_hook(_save_stage)
        self.register_load_state_dict_pre_hook(_restore_stage)

    @property
    def stage_index(self) -> int:
        return list(self.stages).index(self.stage)

    @property
    def predicting_stage(self) -> str:
        """The stage whose weights make the predictions."""
        return self.stage

    def begin_stage(self, stage: str) -> None:
        """Called before the stage's first optimiser step."""
        self.stage = stage

    def load_pretrained(self) -> None:
        """Called when training starts. A part that has no weights yet may fetch published ones."""

    def parts(self) -> Mapping[TaskName, "Network"]:
        """The single-task networks that this one is made of, by task. Most networks have none."""
        return {}

    def frozen_tasks(self) -> Collection[TaskName]:
        """The tasks whose part is never trained, so that their labels teach the network nothing."""
        return ()

    def class_layers(self) -> Sequence[nn.Module]:
        """The layers that give the classes' logits, which fine-tuning starts afresh."""
        return []

    def adapt_state_dict(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """For `--init_from`: another network's `weights`, with any that this one adds to them."""
        return weights

    def idle_parts(self) -> Sequence[nn.Module]:
        """The parts that the current stage does not train. Under DDP they are frozen."""
        return []

    def slow_parts(self) -> Mapping[nn.Module, float]:
        """The parts that learn at a share of the optimiser's rate, such as a pretrained one."""
        return {}

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """The current stage's loss terms on a labelled batch, weighted, to be summed."""

    @abstractmethod
    def predictions(self, batch: Batch) -> Predictions: ...


def _save_stage(network: Network, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[f"{prefix}stage_index"] = torch.tensor(network.stage_index)


def _restore_stage(network: Network, state: dict[str, Any], prefix: str, *_: Any) -> None:
    index = state.pop(f"{prefix}stage_index", network.stage_index)
    network.stage = list(network.stages)[int(index)]


class SegmentationNetwork(Network):
    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """(N, num_classes) logits for the batch's points. Column c is class c + 1."""

    def predictions(self, batch: Batch) -> Predictions:
        return point_predictions(self(batch), batch)


def point_predictions(scores: Tensor, batch: Batch) -> Predictions:
    """From (N, num_classes) logits or votes."""
    return {"seg": (scores.argmax(1) + 1).split(list(batch.sizes))}


class OccupancyNetwork(Network):
    @abstractmethod
    def forward(self, batch: Batch) -> list[Occupancy]:
        """Each frame's occupancy on the label space's grid."""

    def predictions(self, batch: Batch) -> Predictions:
        return {"occ": self(batch)}
