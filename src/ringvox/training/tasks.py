"""The LightningModules: `Task`, and its subclasses for segmentation, occupancy and both."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from statistics import mean
from typing import Any, ClassVar, Self, cast

import torch
from jsonargparse import ArgumentParser
from lightning import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from numpy.random import SeedSequence
from torch import Tensor, nn, optim

from ringvox.checkpoint.file import read_checkpoint
from ringvox.checkpoint.spec import ModelSpec
from ringvox.checkpoint.trust import require_known
from ringvox.checkpoint.upgrade import FORMAT, upgrade
from ringvox.datasets.class_map import ClassMap
from ringvox.devices import uncompiled
from ringvox.errors import ConfigError
from ringvox.geometry import apply_pose, pose_between, rotate_z
from ringvox.metrics import BenchmarkConfusion, Scores
from ringvox.models import Joint, Network, OccupancyNetwork, SegmentationNetwork
from ringvox.models.network import Predictions, point_predictions
from ringvox.option_rules import Needs, OnlyIn, Within, already_vetted, require_effect
from ringvox.options import UNSTORED, Config, Configurable, Free, option_types, plain, with_args
from ringvox.replay import Replay
from ringvox.sensors import Provenance
from ringvox.sparse.norm import Norm
from ringvox.structures import Batch, LabelSpace
from ringvox.task_names import TaskChoice, TaskName, tasks_of
from ringvox.training import lightning_internals as internals
from ringvox.training.callbacks import OddFrames
from ringvox.training.data import LidarData
from ringvox.training.lightning_internals import IdleWeights
from ringvox.training.loading import run_seed
from ringvox.training.optimiser import TORCH_CLASSES, Optimiser
from ringvox.training.schedule import Schedule


class Task(LightningModule, Configurable):
    """Trains a network on its own losses, and scores each of its tasks by the benchmark's rule.

    Args:
        network: A network, or what builds one for `label_space`.
        optimiser: The optimiser and its schedule.
        label_space: The classes. The command line takes them from the data module.
    """

    task: ClassVar[TaskChoice]  # tells the command line which labels to read
    tta: int | None = None
    option_rules: ClassVar = (
        OnlyIn("fit", "optimiser.*"),
        Needs("a scheduler of your own", lambda o: o["optimiser.scheduler"], "optimiser.per_epoch"),
        Needs(
            "the built-in schedule, and not a scheduler",
            lambda o: not o["optimiser.scheduler"],
            "optimiser.warmup",
        ),
        Needs(
            "a `kind` without an lr of its own",
            lambda o: "optimiser.kind.lr" not in o,
            "optimiser.learning_rate",
        ),
        Needs(
            "a `kind` without a weight_decay of its own",
            lambda o: "optimiser.kind.weight_decay" not in o,
            "optimiser.weight_decay",
        ),
        Within("optimiser.learning_rate", "optimiser.weight_decay", least=0),
        Within("optimiser.warmup", "optimiser.frozen_norm", least=0, most=1),
    )

    def __init__(
        self,
        network: Callable[[LabelSpace], Network],
        optimiser: Optimiser = Optimiser(),
        label_space: LabelSpace | None = None,
    ) -> None:
        super().__init__()
        require_effect(self)
        if not isinstance(network, Network):
            if label_space is None:
                raise ConfigError(
                    "Give a ringvox network, such as RapidSeg(data.label_space). To compile it, "
                    "call torch.compile on the task."
                )
            network = network(label_space)
        self.network: Network = network
        self.replay = Replay(network)
        self.optimiser = optimiser if isinstance(optimiser, Optimiser) else Optimiser(optimiser)
        self.provenance = Provenance()  # of the frames that it was trained on
        self._seed = torch.initial_seed()
        self._command = ""  # the Trainer's method that is running
        self.confusions = self._new_confusions(network.label_spaces)
        self._frozen_norms: list[nn.Module] = []
        self._idle = IdleWeights()
        self._loaded_step: int | None = None  # the checkpoint's, until training goes on
        self._logged_terms: set[str] = set()
        self.class_map: ClassMap | None = None
        self.latencies: list[float] = []  # seconds for each frame of the latest evaluation
        self._timings: list[float] = []
        self.scores: dict[TaskName, Scores] = {}  # of the latest validation or test

    def forward(self, batch: Batch) -> Any:
        return self.network(batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the loss terms that are summed and logged. Override it to add one."""
        return self.network.losses(batch)

    def predict(self, batch: Batch) -> Predictions:
        """Predict the labels of each frame of a batch, by task."""
        return self.network.predictions(batch)

    @cached_property
    def schedule(self) -> Schedule:
        """The stages and learning rates of the `fit` in progress."""
        steps = self.trainer.estimated_stepping_batches
        return Schedule(self.network.stages, steps, self.optimiser.warmup)

    @property
    def has_stock_step(self) -> bool:
        """Whether a training step is just the network's own losses, and not a subclass's."""
        return (type(self).losses, type(self).training_step) == (Task.losses, Task.training_step)

    def setup(self, stage: str) -> None:
        """Check that the data module's classes are the network's, and adopt its scoring rules."""
        self._command = stage
        self.class_map = None
        self._idle.restore()  # after a `fit` that failed
        self.replay.release()
        vars(self).pop("schedule", None)
        if (data := self._data) is None:
            return
        spaces = data.label_space if data.task == "joint" else [data.label_space]
        given = {space.task: space for space in spaces}
        own = self.network.label_spaces
        if data.class_map:
            if stage not in ("validate", "test") or own.keys() != {"seg"}:
                raise ConfigError("class_map is for scoring a segmentation model. Leave it out.")
            self.class_map = ClassMap(data.class_map, own["seg"], given["seg"])
            self.confusions = self._new_confusions({"seg": self.class_map.label_space})
            return
        for task, space in given.items():
            if task not in own or not space.predicts_like(own[task]):
                raise ConfigError(
                    f"The network is for {own.get(task, self.network.label_space).benchmark}, and "
                    f"the data module has other classes: {space.benchmark}'s. Build it from the "
                    "module's label_space."
                )
        if self.network.parts().keys() - given.keys():
            raise ConfigError('The network has both tasks. Give the data module task="joint".')
        data.needs_voxels = "seg" in self.network.frozen_tasks()
        self.confusions = self._new_confusions(own | given)  # the benchmarks' own rules

    def configure_callbacks(self) -> list[Callback]:
        present = internals.callbacks_of(self.trainer)
        added = (
            self.optimiser.averaging_callbacks(present) if self.trainer.state.fn == "fit" else []
        )
        if not any(isinstance(callback, OddFrames) for callback in present):
            added.append(OddFrames())
        return added

    def configure_optimizers(self) -> Any:
        added = {n: w for n, w in self.named_parameters() if not n.startswith("network.")}
        optimiser = self.optimiser.build(self.network, added)
        schedule = self.schedule
        if self.optimiser.scheduler is not None:
            in_epoch = internals.steps_in_epoch(self.trainer)
            own = self.optimiser.build_scheduler(optimiser, schedule.steps, in_epoch)
            return {"optimizer": optimiser, "lr_scheduler": own}
        factors = self.network.rate_factors
        rates = optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: schedule.rate_factor(step) * factors[schedule.stage_at(step)]
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": rates, "interval": "step"}}

    def on_fit_start(self) -> None:
        self.network.load_pretrained()
        if UNSTORED in str(self.network.recorded_config):
            rank_zero_warn(
                "An argument of the network is not plain data, so `ringvox.load` will not open "
                "its checkpoints. Give classes or `functools.partial`, not lambdas or objects."
            )
        if self.trainer.enable_autolog_hparams:
            for logger in self.loggers:
                logger.log_hyperparams(self._config())

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Seed the step, begin its stage if that is new, and freeze the norms late in the run."""
        step = self.global_step
        network = self.network
        self.provenance = batch.provenance
        self._loaded_step = None
        # Random draws depend on the step alone, so a resumed run makes those that it would have.
        place = run_seed(self._seed), step, batch_idx, self.global_rank
        torch.manual_seed(int(SeedSequence(place).generate_state(1)[0]))
        if self.automatic_optimization:
            internals.log_at_step(self.trainer, step)
        stage = self.schedule.stage_at(step)
        # A stage begins only once, since beginning it may replace its weights.
        if step == 0 or list(network.stages).index(stage) > network.stage_index:
            for task in (self, *internals.averaged_copies(self.trainer)):
                task.network.begin_stage(stage)
        if self.has_stock_step:  # a subclass's own terms may reach any weight
            self._idle.leave_out(network.idle_parts(), self.trainer)
        if step / self.schedule.steps >= 1 - self.optimiser.frozen_norm:
            norms = (each for each in network.modules() if isinstance(each, Norm))
            self._frozen_norms += [norm.eval() for norm in norms if norm.training]
        else:
            while self._frozen_norms:  # by an earlier `fit`
                self._frozen_norms.pop().train()
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        values = {"train/lr": rate, "train/stage": float(network.stage_index)}
        self.log_dict(values, batch_size=len(batch))

    def on_train_end(self) -> None:
        self._idle.restore()
        self.replay.release()

    def on_validation_end(self) -> None:
        self.replay.release(training=False)  # the next evaluation may have other weights

    on_test_end = on_predict_end = on_validation_end

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # A graph allows only one forward and one backward pass in a step.
        with self.replay.active() if self.has_stock_step else nullcontext():
            terms = self.losses(batch)
        loss = torch.stack(list(terms.values())).sum()
        self._log_losses(loss, terms, len(batch))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Score a batch. It returns the `predictions`, and the `frames` that were their truth."""
        predictions = self._predict_key_frames(batch)
        frames = batch.frames()
        if "seg" in predictions:
            frames = [replace(frame, scan=frame.scan.key_frame()) for frame in frames]
        if self.class_map is not None:
            predictions = {"seg": [*map(self.class_map.of_predicted, predictions["seg"])]}
            frames = [self.class_map.with_shared_labels(frame) for frame in frames]
        for index, frame in enumerate(frames):
            for task in predictions.keys() & frame.labels.keys():
                guess = predictions[task][index]
                self.confusions[task].update(guess, frame.labels[task], frame.scan.rays())
        return {"predictions": predictions, "frames": frames}

    def test_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int) -> Predictions:
        return self._predict_key_frames(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    @property
    def miou(self) -> float:
        """The mIoU of the latest evaluation, averaged over the tasks."""
        return mean(scores.summary["miou"] or 0.0 for scores in self.scores.values())

    @property
    def trained_steps(self) -> int:
        """The number of optimiser steps behind these weights, also in an evaluation."""
        return self.global_step if self._loaded_step is None else self._loaded_step

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # `save_hyperparameters` would pickle objects, and the file would not open safely.
        for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            checkpoint[key] = {
                n: v for n, v in checkpoint[key].items() if isinstance(v, str | int | float)
            }
        config = self._config()
        checkpoint["ringvox"] = checkpoint.get("ringvox", {}) | {
            "format": FORMAT,
            "version": version("ringvox"),
            "model": plain(ModelSpec.of(self.network, self.provenance)),
            "config": config | {"model": with_args(config["model"], without=["network"])},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint, "The checkpoint")
        self._loaded_step = checkpoint["global_step"]
        self.provenance = spec = ModelSpec.from_plain(checkpoint["ringvox"]["model"])
        if self._command and self.strict_loading and (changed := spec.differences(self.network)):
            raise ConfigError(
                f"The checkpoint was trained with another {', '.join(changed)}. Open it with "
                "load_from_checkpoint, or to use it so, set the task's strict_loading to False."
            )
        if self._command == "fit" and self.automatic_optimization and (data := self._data):
            data.resume_at = internals.restate_progress(
                checkpoint, self.trainer.accumulate_grad_batches
            )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, *args: Any, trust: bool = False, **kwargs: Any
    ) -> Self:
        """Rebuild a task from a checkpoint. `trust` lets it import classes from outside ringvox."""
        saved = read_checkpoint(checkpoint_path, trust)
        if hasattr(cls, "task"):
            saved.require_tasks(tasks_of(cls.task))
        if "network" not in kwargs:
            kwargs["network"] = saved.new_network(trust)
        stored = saved.config["model"]["init_args"]
        wanted = stored.keys() & option_types(cls).keys() - kwargs.keys()
        if unstored := {name for name in wanted if UNSTORED in str(stored[name])}:
            rank_zero_warn(f"{saved.path} could not store {min(unstored)}. Give it again.")
        options = {name: stored[name] for name in wanted - unstored}
        if not trust:
            require_known(saved.path, plain(partial(cls, **options)), [cls, *TORCH_CLASSES])
        parser = ArgumentParser(exit_on_error=False)
        others = option_types(cls).keys() - options.keys()
        parser.add_class_arguments(cls, skip={*others}, fail_untyped=False)
        options = parser.instantiate(parser.parse_object(options)).as_dict()
        with nullcontext() if "optimiser" in kwargs else already_vetted():
            return super().load_from_checkpoint(saved.path, *args, **options | kwargs)

    @property
    def _data(self) -> LidarData | None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        return data if isinstance(data, LidarData) else None

    def _predict_key_frames(self, batch: Batch) -> Predictions:
        """Predict a batch without its labels, and drop the predictions for the sweeps' points."""
        batch = batch.without_labels()
        source, target = batch.provenance.sensor, self.provenance.sensor
        if self.class_map is not None and source and target:
            motion = partial(apply_pose, pose_between(source, target))
            batch = replace(batch, points=batch.points.moved(motion))
        start = self._clock()
        with self.replay.active():
            predictions = self.predict(batch)
        self._timings.append((self._clock() - start) / len(batch))
        if "seg" not in predictions or batch.points.origin is None:
            return predictions
        each = zip(predictions["seg"], batch.points.lag.split(list(batch.sizes)), strict=True)
        return predictions | {"seg": [cast(Tensor, labels)[lag == 0] for labels, lag in each]}

    def _clock(self) -> float:
        """Read the time in seconds, once the device has finished its work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _config(self) -> Config:
        """Give the options of the task and of its data module as plain data."""
        model = with_args(self.recorded_config, ["label_space"], network=plain(self.network))
        if self._data is None:
            return {"model": model}
        return {"model": model, "data": with_args(self._data.recorded_config, without=["task"])}

    def _new_confusions(self, label_spaces: dict[TaskName, LabelSpace]) -> Any:
        return nn.ModuleDict(
            {task: BenchmarkConfusion(each) for task, each in label_spaces.items()}
        )

    @uncompiled
    def _log_losses(self, loss: Tensor, terms: dict[str, Tensor], frames: int) -> None:
        self.log("train/loss", loss, prog_bar=True, batch_size=frames)
        by_key = {f"train/loss_{name}": term for name, term in terms.items()}
        self.log_dict(by_key, batch_size=frames)
        internals.stop_logging(self.trainer, self._logged_terms - by_key.keys())
        self._logged_terms = set(by_key)

    def _log_scores(self, prefix: str) -> None:
        if self.trainer.state.fn != "fit":
            internals.log_at_step(self.trainer, self.trained_steps)
        self.latencies = self._timings
        self._timings = []
        values: dict[str, float] = {}
        for task, confusion in self.confusions.items():
            self.scores[task] = confusion.scores()
            confusion.reset()
            group = f"{task}/" if len(self.confusions) > 1 else ""
            values |= {group + name: value for name, value in self.scores[task].by_key().items()}
        for name, value in (values | {"miou": self.miou}).items():
            # Every rank holds the same total already; "max" leaves it exact.
            shown = name.rpartition("/")[2] in ("miou", "iou")
            self.log(f"{prefix}/{name}", value, prog_bar=shown, sync_dist=True, reduce_fx="max")


class SegmentationTask(Task):
    """The task that labels every point of a scan.

    Args:
        network: A network, or what builds one for `label_space`.
        optimiser: The optimiser and its schedule.
        tta: Outside training, average the probabilities of this many rotated and flipped views.
        label_space: The classes. The command line takes them from the data module.
    """

    task = "seg"
    tta: int

    def __init__(
        self,
        network: Callable[[LabelSpace], SegmentationNetwork],
        optimiser: Optimiser = Optimiser(),
        tta: Free[int] = 1,
        label_space: LabelSpace | None = None,
    ) -> None:
        super().__init__(network, optimiser, label_space)
        self.tta = _require_views(tta)

    def predict(self, batch: Batch) -> Predictions:
        return (
            super().predict(batch)
            if self.tta == 1
            else _vote_over_views(self.network, batch, self.tta)
        )


class OccupancyTask(Task):
    """The task that labels every voxel around the vehicle.

    Args:
        network: A network, or what builds one for `label_space`.
        optimiser: The optimiser and its schedule.
        label_space: The classes and grid. The command line takes them from the data module.
    """

    task = "occ"

    def __init__(
        self,
        network: Callable[[LabelSpace], OccupancyNetwork],
        optimiser: Optimiser = Optimiser(learning_rate=3e-4),
        label_space: LabelSpace | None = None,
    ) -> None:
        super().__init__(network, optimiser, label_space)


class JointTask(Task):
    """The task that labels every point and every voxel. Its `val/miou` is the mean of the two.

    Args:
        network: A network, or what builds one for `label_space`.
        optimiser: The optimiser and its schedule.
        tta: Outside training, average the points' probabilities over this many views.
        label_space: Both tasks' classes. The command line takes them from the data module.
    """

    task = "joint"
    tta: int
    network: Joint

    def __init__(
        self,
        network: Callable[[Sequence[LabelSpace]], Joint],
        optimiser: Optimiser = Optimiser(),
        tta: Free[int] = 1,
        label_space: Any = None,
    ) -> None:
        super().__init__(cast(Any, network), optimiser, label_space)
        self.tta = _require_views(tta)

    def predict(self, batch: Batch) -> Predictions:
        if self.tta == 1:
            return super().predict(batch)
        points = _vote_over_views(self.network.seg, self.network.in_lidar_frame(batch), self.tta)
        return points if "occ" in batch.skipped else super().predict(batch) | points


def _require_views(tta: int) -> int:
    if tta < 1:
        raise ConfigError(f"tta is {tta}. Give a number of views; 1 switches it off.")
    return tta


def _vote_over_views(network: Network, batch: Batch, views: int) -> Predictions:
    """Label the points by their summed probabilities over rotated and flipped views."""
    points = batch.points
    yaws = math.ceil(views / 2)
    votes = points.xyz.new_zeros(len(points), network.label_space.num_classes)
    for view in range(views):
        xyz = rotate_z(points.xyz, view // 2 * math.tau / yaws, flip=view % 2 == 1)
        votes += network(replace(batch, points=replace(points, xyz=xyz))).softmax(1)
    return point_predictions(votes, batch)
