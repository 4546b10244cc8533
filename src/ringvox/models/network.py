"""What training asks of a network. Subclass one of these to plug in your own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ringvox.structures import Batch, LabelSpace, Occupancy


class Network(nn.Module, ABC):
    """A network that knows its own losses, and may train in stages.

    Args:
        label_space: The benchmark's classes.
        stages: Each stage's name and its share of the training steps, in order.
    """

    stage_index: Tensor

    def __init__(self, label_space: LabelSpace, stages: Mapping[str, float] | None = None) -> None:
        super().__init__()
        self.label_space = label_space
        self.stages = dict(stages or {"all": 1.0})
        self.rate_factors = dict.fromkeys(self.stages, 1.0)  # on the optimiser's peak rate
        # A buffer, so that a checkpoint predicts with the stage that it had reached.
        self.register_buffer("stage_index", torch.tensor(len(self.stages) - 1))
        self.stage = list(self.stages)[-1]  # the same, without asking the device
        self.register_load_state_dict_post_hook(_restore_stage)

    def begin_stage(self, stage: str) -> None:
        """Called before the stage's first optimiser step."""
        self.stage = stage
        self.stage_index.fill_(list(self.stages).index(stage))

    def class_layers(self) -> Sequence[nn.Module]:
        """The layers that give the classes' logits, which fine-tuning starts afresh."""
        return []

    def slow_parts(self) -> Mapping[nn.Module, float]:
        """The parts that learn at a share of the optimiser's rate, such as a pretrained one."""
        return {}

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """The current stage's loss terms on a labelled batch, weighted, to be summed."""


def _restore_stage(network: Network, _: object) -> None:
    network.stage = list(network.stages)[int(network.stage_index)]


class SegmentationNetwork(Network):
    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """(N, num_classes) logits for the batch's points. Column c is class c + 1."""


class OccupancyNetwork(Network):
    @abstractmethod
    def forward(self, batch: Batch) -> list[Occupancy]:
        """Each frame's occupancy on the label space's grid."""
