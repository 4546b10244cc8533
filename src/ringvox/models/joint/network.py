"""The joint network: RAPiD-Seg runs once on the points, and PVP completes what it found."""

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
from ringvox.models.pvp.network import PVP
from ringvox.models.rapid_seg.network import RapidSeg
from ringvox.models.rapid_seg.segmenter import Segmented
from ringvox.option_rules import Needs, OnlyIn, Within
from ringvox.options import plain, with_args
from ringvox.structures import NOISE, Batch, LabelSpace, Occupancy, TaskName


class Joint(Network):
    """Labels the points and the voxels. It has the stages of `seg`.

    Args:
        label_space: Segmentation's classes, and then occupancy's.
        seg: The segmentation network. Its variant `ring` runs the backbone once, and `class` twice.
        occ: The occupancy network.
        seg_weight: Multiplies segmentation's loss terms.
        occ_weight: Multiplies occupancy's.
        backbone_rate: The share of the learning rate that all of `seg` gets. 0 freezes it, with
            its norm statistics, and then it has no loss and no stages.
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
        points, voxels = label_space
        segmentation = seg(points)
        super().__init__(label_space, segmentation.stages if backbone_rate else None)
        self.seg, self.occ = segmentation, occ(voxels)
        widths = self.seg.ring_segmenter.backbone.widths
        self.painter = Painter(widths, self.occ.cell_encoder.channels, points, voxels)
        self.loss_weights: dict[TaskName, float] = {"seg": seg_weight, "occ": occ_weight}
        self.backbone_rate = backbone_rate
        self.rate_factors |= self.seg.rate_factors
        self.seg.requires_grad_(backbone_rate > 0).train(backbone_rate > 0)
        # With every option of the parts, whatever built them.
        parts: dict[str, Any] = {"seg": plain(self.seg), "occ": plain(self.occ)}
        self.recorded_config = with_args(self.recorded_config, **parts)

    def forward(self, batch: Batch) -> dict[TaskName, Any]:
        """By task, what each network gives; no occupancy for a batch that has skipped it."""
        found = self.seg.segment(self.around_lidar(batch))
        outputs: dict[TaskName, Any] = {"seg": found.point_logits()}
        if "occ" not in batch.skipped:
            outputs["occ"] = self.occ(batch, self.painter(found, found.points.voxel, batch))
        return outputs

    def predictions(self, batch: Batch) -> Predictions:
        outputs = self(batch)
        return outputs | point_predictions(outputs["seg"], batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        found: Segmented | None
        batch = replace(batch, points=batch.points.labelled())
        completes = self.stage != "autoencoder" and _on_any_rank(bool(batch.occupancy), batch)
        if self.backbone_rate:
            found, terms = self.seg.training_pass(self.around_lidar(batch))
        else:
            with torch.no_grad():
                found, terms = self.seg.segment(self.around_lidar(batch)), {}
        by_task: dict[TaskName, dict[str, Tensor]] = {"seg": terms}
        if found is not None and (completes or not self.backbone_rate):  # a step needs a loss
            by_task["occ"] = self._occupancy_losses(batch, found)
        return {
            f"{task}_{name}": self.loss_weights[task] * term
            for task, own in by_task.items()
            for name, term in own.items()
        }

    def _occupancy_losses(self, batch: Batch, found: Segmented) -> dict[str, Tensor]:
        """On the frames that have voxels."""
        chosen = [index for index, truth in enumerate(batch.occupancy or ()) if truth is not None]
        stands_in, by_frame = not chosen, found.points.voxel.split(list(batch.sizes))
        voxel, batch = torch.cat([by_frame[n] for n in chosen or [0]]), batch.select(chosen or [0])
        if stands_in:  # other ranks' norms wait for this one's, forward and backward
            grid = self.occ.head.grid
            unknown = voxel.new_full(grid.shape, NOISE, dtype=torch.uint8)
            batch = replace(batch, occupancy=(Occupancy.from_dense(grid, unknown),))
        terms = self.occ.losses(batch, self.painter(found, voxel, batch))
        return {"stand_in": 0 * torch.stack([*terms.values()]).sum()} if stands_in else terms

    def around_lidar(self, batch: Batch) -> Batch:
        """As `seg` takes it, if the grid has a frame of its own."""
        if (pose := self.occ.label_space.lidar_from_grid) is None:
            return batch
        return replace(batch, points=batch.points.moved(partial(apply_pose, pose)))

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
        own = self.painter.from_classes, self.painter.votes
        return [*self.seg.class_layers(), *self.occ.class_layers(), *own]

    def idle_parts(self) -> list[nn.Module]:
        if type(self).losses is not Joint.losses:  # a subclass's terms may reach any weight
            return []
        waiting = [self.occ, self.painter] if self.stage == "autoencoder" else []
        return [*self.seg.idle_parts(), *waiting]

    def slow_parts(self) -> Mapping[nn.Module, float]:
        return {self.seg: self.backbone_rate, **self.occ.slow_parts()}


@uncompiled
def _on_any_rank(holds: bool, batch: Batch) -> bool:
    if not distributed.is_initialized():
        return holds
    count = batch.frame_index.new_full((1,), int(holds))
    distributed.all_reduce(count)
    return bool(count)
