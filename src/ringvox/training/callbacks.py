"""What happens around the steps: reports, pictures and prediction files."""

import time
from collections.abc import Sequence
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from ringvox.metrics import Report
from ringvox.structures import Batch, Labels
from ringvox.training.data import LidarData
from ringvox.training.run_directory import RunDirectory
from ringvox.training.tasks import Task
from ringvox.training.tracking import Tracker
from ringvox.viz.charts import write_charts
from ringvox.viz.scene import labelled_scene


class Reporter(Callback):
    """Writes metrics.json and charts after each evaluation; logs them, and its first frame."""

    def __init__(self, run: RunDirectory, data: LidarData, checkpoint: str | None) -> None:
        self.run, self.data = run, data
        self.checkpoint = checkpoint or str(run.last.absolute())
        self.report: Report | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # Validate after the last step, wherever it falls, so the report is that of last.ckpt.
        if trainer.global_step >= trainer.estimated_stepping_batches:
            trainer.check_val_every_n_epoch = 1
            trainer.should_stop = True

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if batch_idx or trainer.sanity_checking or not isinstance(trainer.logger, Tracker):
            return
        command, prefix = ("test", "test") if trainer.testing else ("validate", "val")
        frame, prediction = batch.frames()[0], outputs["predictions"][0]
        caption = frame.id + (" (synthetic)" if self.data.reader(command).synthetic else "")
        scene = labelled_scene(
            caption, frame.scan.xyz, prediction, frame.labels[self.data.task], self.data.label_space
        )
        trainer.logger.log_scene(prefix, scene, trainer.global_step)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = cast(Task, pl_module)
        if trainer.is_global_zero and not trainer.sanity_checking and task.scores is not None:
            reader = self.data.reader("test" if trainer.testing else "validate")
            self.report = reader.report(
                task.scores, tta=task.tta, inputs=reader.inputs and str(reader.inputs)
            )
            metrics = self.report.as_dict() | {"checkpoint": self.checkpoint}
            self.run.write_metrics(metrics)
            charts = write_charts({self.run.path.absolute().name: metrics}, self.run.path)
            if isinstance(trainer.logger, Tracker):
                for name, path in charts.items():
                    key = f"{'test' if trainer.testing else 'val'}/{name}"
                    trainer.logger.log_image(key, [str(path)], trainer.global_step)

    on_test_end = on_validation_end


class Throughput(Callback):
    """Logs the learning rate, and frames a second over all devices, loading included."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.since = time.perf_counter()

    on_train_start = on_validation_end = on_train_epoch_start

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int
    ) -> None:
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        pl_module.log("train/lr", rate, batch_size=len(batch))

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
    ) -> None:
        now = time.perf_counter()
        speed = len(batch) * trainer.world_size / (now - self.since)
        pl_module.log("train/frames_per_second", speed, batch_size=len(batch))
        self.since = now


class PredictionWriter(Callback):
    """Writes each frame in the benchmark's own format as soon as it is predicted."""

    def __init__(self, run: RunDirectory, data: LidarData) -> None:
        self.run, self.data = run, data

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = trainer.strategy.broadcast(self.run)  # rank 0 named it

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Sequence[Labels],
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.data.is_repeat("predict", batch_idx):
            return
        for frame_id, prediction in zip(batch.frame_ids, outputs, strict=True):
            self.data.reader("predict").write_prediction(self.run.predictions, frame_id, prediction)


class ProgressBar(TQDMProgressBar):
    """Shows the stage, and scores in percent."""

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        network = cast(Task, pl_module).network
        shown = {
            name: value if name.startswith("train/") else f"{100 * cast(float, value):.1f}%"
            for name, value in trainer.progress_bar_metrics.items()
        }
        return ({"stage": network.stage} if len(network.stages) > 1 else {}) | shown
