"""The two LightningModules."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from lightning import LightningModule
from numpy.random import SeedSequence
from torch import Tensor

from ringvox.errors import ConfigError
from ringvox.geometry import rotate_z
from ringvox.metrics import BenchmarkConfusion, Scores
from ringvox.models import Network, OccupancyNetwork, SegmentationNetwork
from ringvox.structures import Batch, Labels, LabelSpace, Occupancy, TaskName
from ringvox.training.data import LidarData
from ringvox.training.schedule import Optimiser, Schedule


class Task(LightningModule, ABC):
    """Trains a network on its own losses, and scores it by the benchmark's rule."""

    task: ClassVar[TaskName]
    tta: int | None = None

    def __init__(self, network: Network, optimiser: Optimiser) -> None:
        super().__init__()
        self.network, self.optimiser = network, optimiser
        self.label_space = network.label_space
        self.confusion = BenchmarkConfusion(self.label_space)
        self.scores: Scores | None = None  # of the latest validation or test

    @abstractmethod
    def predict(self, batch: Batch) -> Sequence[Labels]:
        """One prediction for each frame of an unlabelled batch."""

    def configure_optimizers(self) -> Any:
        steps = self.trainer.estimated_stepping_batches
        self.schedule = Schedule(self.network.stages, steps, self.optimiser.warmup)
        optimiser = self.optimiser.build(self.network)
        rates = torch.optim.lr_scheduler.LambdaLR(optimiser, self._rate_factor)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": rates, "interval": "step"}}

    def _rate_factor(self, step: int) -> float:
        return (
            self.schedule.rate_factor(step)
            * self.network.rate_factors[self.schedule.stage_at(step)]
        )

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Chance depends on the step alone, so a resumed run draws what it would have.
        place = (
            int(os.environ.get("PL_GLOBAL_SEED", 0)),
            self.global_step,
            batch_idx,
            self.global_rank,
        )
        torch.manual_seed(int(SeedSequence(place).generate_state(1)[0]))
        stage, order = self.schedule.stage_at(self.global_step), list(self.network.stages)
        # Never back, and never twice: beginning a stage may replace its weights.
        if self.global_step == 0 or order.index(stage) > order.index(self.network.stage):
            self.network.begin_stage(stage)
        done = self.global_step / self.trainer.estimated_stepping_batches
        if done >= 1 - self.optimiser.frozen_norm:
            for module in self.network.modules():
                if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                    module.eval()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        terms = self.network.losses(batch)
        loss = torch.stack(list(terms.values())).sum()
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch))
        values = {f"train/loss_{name}": term for name, term in terms.items()}
        values["train/stage"] = self.network.stage_index.float()
        self.log_dict(values, batch_size=len(batch))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Sequence[Labels]]:
        predictions = self.predict(batch.without_labels())
        data = cast(LidarData, self.trainer.datamodule)  # type: ignore[attr-defined]
        if not data.is_repeat("test" if self.trainer.testing else "validate", batch_idx):
            for prediction, frame in zip(predictions, batch.frames(), strict=True):
                self.confusion.update(prediction, frame.labels[self.task])
        return {"predictions": predictions}

    def test_step(self, batch: Batch, batch_idx: int) -> dict[str, Sequence[Labels]]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int) -> Sequence[Labels]:
        return self.predict(batch.without_labels())

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, prefix: str) -> None:
        self.scores = self.confusion.scores()
        self.confusion.reset()
        per_class = {f"class_iou/{name}": iou for name, iou in self.scores.per_class.items()}
        by_range = {
            f"range_{key}/{band}": value
            for band, figures in self.scores.by_range.items()
            for key, value in figures.items()
        }
        for name, value in (self.scores.summary | per_class | by_range).items():
            if value is not None:
                # Every rank holds the same total already; "max" leaves it exact.
                shown = name in ("miou", "iou")
                self.log(f"{prefix}/{name}", value, prog_bar=shown, sync_dist=True, reduce_fx="max")


class SegmentationTask(Task):
    """Labels every point.

    Args:
        label_space: The classes. The command line takes them from the data module.
        network: Builds the network for those classes.
        optimiser: The optimiser and its schedule.
        tta: Outside training, average the probabilities of this many turned and mirrored views.
    """

    task = "seg"
    tta: int

    def __init__(
        self,
        label_space: LabelSpace,
        network: Callable[[LabelSpace], SegmentationNetwork],
        optimiser: Optimiser = Optimiser(),
        tta: int = 1,
    ) -> None:
        super().__init__(network(label_space), optimiser)
        if tta < 1:
            raise ConfigError(f"tta is {tta}. Give a number of views; 1 switches it off.")
        self.tta = tta

    def predict(self, batch: Batch) -> Sequence[Tensor]:
        points, yaws = batch.points, math.ceil(self.tta / 2)
        votes = points.xyz.new_zeros(len(points), self.label_space.num_classes)
        for view in range(self.tta):
            xyz = rotate_z(points.xyz, view // 2 * math.tau / yaws, flip=view % 2 == 1)
            votes += self.network(replace(batch, points=replace(points, xyz=xyz))).softmax(1)
        return (votes.argmax(1) + 1).split(list(batch.sizes))


class OccupancyTask(Task):
    """Labels every voxel around the vehicle.

    Args:
        label_space: The classes and grid. The command line takes them from the data module.
        network: Builds the network for them.
        optimiser: The optimiser and its schedule.
    """

    task = "occ"

    def __init__(
        self,
        label_space: LabelSpace,
        network: Callable[[LabelSpace], OccupancyNetwork],
        optimiser: Optimiser = Optimiser(learning_rate=3e-4),
    ) -> None:
        super().__init__(network(label_space), optimiser)

    def predict(self, batch: Batch) -> Sequence[Occupancy]:
        return self.network(batch)
