"""The joint network: RAPiD-Seg labels the points, and PVP uses its results to label voxels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, distributed, nn

from ringvox.devices import uncompiled
from ringvox.errors import ConfigError
from ringvox.geometry import apply_pose
from ringvox.models.joint.painter import Painter
from ringvox.models.network import Network, Predictions, point_predictions
from ringvox.models.pvp.additions import ExtendedHead
from ringvox.models.pvp.network import PVP
from ringvox.models.rapid_seg.network import RapidSeg
from ringvox.models.rapid_seg.segmenter import Segmented
from ringvox.option_rules import Needs, OnlyIn, Within
from ringvox.options import plain, with_args
from ringvox.sparse import IndexedBatch
from ringvox.structures import NOISE, Batch, LabelSpace, Occupancy, TaskName


class Joint(Network):
    """A network that labels both points and voxels. It trains in the stages of `seg`.

    Args:
        label_space: The segmentation classes, followed by the occupancy classes.
        seg: The segmentation network. Its variant `ring` runs the backbone once, and `class` twice.
        occ: The occupancy network.
        seg_weight: The weight of the segmentation loss terms.
        occ_weight: The weight of the occupancy loss terms.
        backbone_rate: The learning rate of all of `seg`, as a fraction of the optimiser's. 0
            freezes `seg` and its norm statistics, and it then has no loss and no stages.
    """

    option_rules: ClassVar = (
        OnlyIn("fit", "seg_weight", "occ_weight", "backbone_rate"),
        Needs(
            "a backbone that trains, with a backbone_rate above 0",
            lambda options: options["backbone_rate"],
            "seg_weight",
        ),
        Within("seg_weight", "occ_weight", "backbone_rate", least=0),
    )

    def __init__(
        self,
        label_space: Sequence[LabelSpace],
        seg: Callable[[LabelSpace], RapidSeg] = RapidSeg,
        occ: Callable[[LabelSpace], PVP] = PVP,
        seg_weight: float = 1.0,
        occ_weight: float = 1.0,
        backbone_rate: float = 1.0,
    ) -> None:
        if not isinstance(label_space, Sequence) or [s.task for s in label_space] != ["seg", "occ"]:
            raise ConfigError(
                'Joint needs both tasks\' classes. Take them from a data module with task="joint".'
            )
        if not occ_weight and not (seg_weight and backbone_rate):
            raise ConfigError("Nothing would be learnt. Give an occ_weight above 0.")
        seg_labels, occ_labels = label_space
        seg_network = seg(seg_labels)
        super().__init__(label_space, seg_network.stages if backbone_rate else None)
        self.seg = seg_network
        self.occ = occ(occ_labels)
        if not isinstance(self.occ.head, ExtendedHead):
            raise ConfigError("Only PVP's own head takes the points' classes. Leave out occ.head.")
        widths = self.seg.ring_segmenter.backbone.widths
        self.painter = Painter(widths, self.occ.cell_encoder.channels, seg_labels, occ_labels)

        self.loss_weights: dict[TaskName, float] = {"seg": seg_weight, "occ": occ_weight}
        self.backbone_rate = backbone_rate
        self.rate_factors |= self.seg.rate_factors
        self.seg.requires_grad_(backbone_rate > 0).train(backbone_rate > 0)
        # Record every option of the two networks, even if a lambda or a partial built them.
        parts: dict[str, Any] = {"seg": plain(self.seg), "occ": plain(self.occ)}
        self.recorded_config = with_args(self.recorded_config, **parts)

    @property
    def title(self) -> str:
        return f"{super().title} of {self.seg.title}, and {self.occ.title}"

    def forward(self, batch: Batch) -> dict[TaskName, Any]:
        """Return the points' (N, classes) logits as `seg`, and each frame's occupancy as `occ`.

        `occ` is left out if the batch skips that task.
        """
        segmented = self.seg.segment(self._index(batch))
        outputs: dict[TaskName, Any] = {"seg": segmented.point_logits()}
        if "occ" not in batch.skipped:
            outputs["occ"] = self.occ(batch, self.painter(segmented, segmented.points.voxel, batch))
        return outputs

    def predictions(self, batch: Batch) -> Predictions:
        outputs = self(batch)
        return outputs | point_predictions(outputs["seg"], batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Compute both tasks' weighted loss terms, named `seg_<term>` and `occ_<term>`."""
        batch = replace(batch, points=batch.points.labelled())
        trains_occ = self.stage != "autoencoder" and _on_any_rank(bool(batch.occupancy), batch)

        segmented: Segmented | None
        terms_by_task: dict[TaskName, dict[str, Tensor]] = {}
        if self.backbone_rate:
            segmented, terms_by_task["seg"] = self.seg.training_pass(self._index(batch))
        else:
            with torch.no_grad():
                segmented = self.seg.segment(self._index(batch))
            trains_occ = True  # a step needs a loss, and a frozen `seg` has none
        if segmented is not None and trains_occ:
            terms_by_task["occ"] = self._occupancy_losses(batch, segmented)
        return {
            f"{task}_{name}": self.loss_weights[task] * term
            for task, terms in terms_by_task.items()
            for name, term in terms.items()
        }

    def _occupancy_losses(self, batch: Batch, segmented: Segmented) -> dict[str, Tensor]:
        """Compute PVP's losses on the frames that have voxel labels.

        If no frame has any, PVP runs on the first one for a loss of zero, because other ranks'
        synchronised norms wait for this rank's, both forward and backward.
        """
        labelled = [index for index, truth in enumerate(batch.occupancy or ()) if truth is not None]
        frames = labelled or [0]
        voxel_index_by_frame = segmented.points.voxel.split(list(batch.sizes))
        voxel_index = torch.cat([voxel_index_by_frame[frame] for frame in frames])
        batch = batch.select(frames)
        if not labelled:
            grid = self.occ.head.grid
            all_noise = voxel_index.new_full(grid.shape, NOISE, dtype=torch.uint8)
            batch = replace(batch, occupancy=(Occupancy.from_dense(grid, all_noise),))
        terms = self.occ.losses(batch, self.painter(segmented, voxel_index, batch))
        if not labelled:
            return {"stand_in": 0 * torch.stack([*terms.values()]).sum()}
        return terms

    def _index(self, batch: Batch) -> IndexedBatch:
        return self.seg.index(self.in_lidar_frame(batch))

    def in_lidar_frame(self, batch: Batch) -> Batch:
        """Move the points from the label grid's frame to the LiDAR's, in which `seg` takes them."""
        lidar_from_grid = self.occ.label_space.lidar_from_grid
        if lidar_from_grid is None:
            return batch
        return replace(batch, points=batch.points.moved(partial(apply_pose, lidar_from_grid)))

    # Hooks for the training code, which `Network` describes

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self.backbone_rate:
            self.seg.eval()
        return self

    @property
    def predicting_stage(self) -> str:
        return self.seg.predicting_stage

    def begin_stage(self, stage: str) -> None:
        super().begin_stage(stage)
        if self.backbone_rate:
            self.seg.begin_stage(stage)

    def load_pretrained(self) -> None:
        self.seg.load_pretrained()
        self.occ.load_pretrained()

    def parts(self) -> Mapping[TaskName, Network]:
        return {"seg": self.seg, "occ": self.occ}

    def frozen_tasks(self) -> Collection[TaskName]:
        return [] if self.backbone_rate else ["seg"]

    def class_layers(self) -> list[nn.Module]:
        painter_layers = [self.painter.from_classes, self.painter.votes]
        return [*self.seg.class_layers(), *self.occ.class_layers(), *painter_layers]

    def idle_parts(self) -> list[nn.Module]:
        if type(self).losses is not Joint.losses:  # a subclass's terms may reach any weight
            return []
        waiting = [self.occ, self.painter] if self.stage == "autoencoder" else []
        return [*self.seg.idle_parts(), *waiting]

    def slow_parts(self) -> Mapping[nn.Module, float]:
        return {self.seg: self.backbone_rate, **self.occ.slow_parts()}


@uncompiled
def _on_any_rank(condition: bool, batch: Batch) -> bool:
    """Return whether `condition` is true on any rank. `batch` only gives the device."""
    if not distributed.is_initialized():
        return condition
    count = batch.frame_index.new_full((1,), int(condition))
    distributed.all_reduce(count)
    return bool(count)
