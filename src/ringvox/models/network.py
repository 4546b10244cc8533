"""The base classes of all networks. Subclass one to train a network of your own."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringvox.option_rules import require_effect
from ringvox.options import Configurable
from ringvox.replay import ACTIVE, Phase
from ringvox.sparse import IndexedBatch
from ringvox.structures import Batch, Labels, LabelSpace, Occupancy, TaskName

Predictions = dict[TaskName, Sequence[Labels]]
"""The predicted labels of each frame of a batch, by task."""


class Network(nn.Module, Configurable, ABC):
    """A network that computes its own losses and predictions, and may train in stages.

    Args:
        label_space: The benchmark's classes. A network for several tasks takes one for each task.
        stages: Each stage's name and its fraction of the training steps, in order.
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
        self.label_space = spaces[0]
        self.label_spaces = {space.task: space for space in spaces}
        self.stages = dict(stages or {"all": 1.0})
        # Each stage's factor on the optimiser's peak learning rate.
        self.rate_factors = dict.fromkeys(self.stages, 1.0)
        # The stage is saved with the weights. It is no buffer, since weight averaging mixes those.
        self.stage = list(self.stages)[-1]
        self.register_state_dict_post_hook(_save_stage)
        self.register_load_state_dict_pre_hook(_restore_stage)

    @property
    def title(self) -> str:
        """The name under which a run and its tables show the network."""
        return type(self).__name__

    @property
    def stage_index(self) -> int:
        """The position of the current stage in `stages`."""
        return list(self.stages).index(self.stage)

    @property
    def predicting_stage(self) -> str:
        """The stage whose weights make the predictions."""
        return self.stage

    def begin_stage(self, stage: str) -> None:
        """Switch to a training stage. The task calls this before the stage's first step."""
        self.stage = stage

    def load_pretrained(self) -> None:
        """Fetch published weights for parts that have none yet, when training starts."""

    def parts(self) -> Mapping[TaskName, "Network"]:
        """Return the single-task networks inside a joint network, by task. Others have none."""
        return {}

    def frozen_tasks(self) -> Collection[TaskName]:
        """List the tasks whose part of the network is never trained, and so needs no labels."""
        return ()

    def class_layers(self) -> Sequence[nn.Module]:
        """List the layers that output class logits. Fine-tuning on new classes resets them."""
        return []

    def adapt_state_dict(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Fit another network's weights to this one, for `--init_from`. The default keeps them."""
        return weights

    def idle_parts(self) -> Sequence[nn.Module]:
        """List the modules that the current stage does not train. Under DDP they are frozen."""
        return []

    def slow_parts(self) -> Mapping[nn.Module, float]:
        """Map each module that learns more slowly to its fraction of the learning rate."""
        return {}

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the current stage's weighted loss terms, by name. Training sums them."""

    @abstractmethod
    def predictions(self, batch: Batch) -> Predictions:
        """Predict the labels of each frame of the batch, by task."""


def _save_stage(network: Network, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[f"{prefix}stage_index"] = torch.tensor(network.stage_index)


def _restore_stage(network: Network, state: dict[str, Any], prefix: str, *_: Any) -> None:
    index = state.pop(f"{prefix}stage_index", network.stage_index)
    network.stage = list(network.stages)[int(index)]


class TwoPhases(nn.Module, ABC):
    """A mix-in for a network that indexes a batch first, and then computes with fixed sizes."""

    _ahead: IndexedBatch | None = None

    @abstractmethod
    def build_index(self, batch: Batch) -> IndexedBatch:
        """Run the index phase: find all that depends on the points, and not on the weights."""

    @abstractmethod
    def takes_padding(self) -> bool:
        """Tell whether the tensor phase now has fixed sizes, so that a graph can replay it."""

    def index(self, batch: Batch) -> IndexedBatch:
        """Return a batch's index, which `index_ahead` may have built already."""
        if self._ahead is None or self._ahead.batch.points.xyz is not batch.points.xyz:
            return self.build_index(batch)
        indexed = self._ahead
        self._ahead = None
        return indexed

    def index_ahead(self, batch: Batch | None) -> None:
        """Index the batch that comes next, which must not change meanwhile."""
        self._ahead = None if batch is None else self.build_index(batch)

    def tensor_phase(self, phase: Phase, indexed: IndexedBatch) -> dict[str, Tensor]:
        """Return `phase(indexed)`. Under a `Replay`, the results may end in padded rows."""
        replay = None if torch.compiler.is_compiling() else ACTIVE.get()
        if replay is None or replay.network is not self:
            return phase(indexed)
        if not self.takes_padding():
            replay.release()  # an earlier stage's graphs, whose memory the plain path cannot use
            return phase(indexed)
        return replay.run(phase, indexed)


class SegmentationNetwork(Network):
    """The base class of networks that label every point of a scan."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return (N, num_classes) logits for the batch's points. Column c is class c + 1."""

    def predictions(self, batch: Batch) -> Predictions:
        return point_predictions(self(batch), batch)


def point_predictions(scores: Tensor, batch: Batch) -> Predictions:
    """Turn a batch's (N, num_classes) logits or votes into each frame's point labels."""
    return {"seg": (scores.argmax(1) + 1).split(list(batch.sizes))}


class OccupancyNetwork(Network):
    """The base class of networks that label every voxel around the vehicle."""

    @abstractmethod
    def forward(self, batch: Batch) -> list[Occupancy]:
        """Predict each frame's occupancy on the label space's grid."""

    def predictions(self, batch: Batch) -> Predictions:
        return {"occ": self(batch)}
