"""What a run leaves besides checkpoints: scores, charts, pictures and prediction files."""

from typing import Any, cast

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from ringvox.datasets import Reader
from ringvox.metrics import Report
from ringvox.structures import Batch
from ringvox.training.loading import PADDING
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.tracking import Tracker
from ringvox.training.tasks import Task
from ringvox.viz.charts import write_charts
from ringvox.viz.scene import labelled_scene


class Reporter(Callback):
    """Writes metrics.json and charts after each evaluation; logs them, and its first frame.

    `facts` go into metrics.json. Without a `run`, the report is only kept.
    """

    def __init__(self, run: RunDirectory | None, reader: Reader, **facts: Any) -> None:
        self.run, self.reader, self.facts = run, reader, facts
        self.tracker: Tracker | None = None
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
        if batch_idx or trainer.sanity_checking or self.tracker is None:
            return
        frame, space = batch.frames()[0], self.reader.label_space
        labels = outputs["predictions"][space.task][0], frame.labels[space.task]
        caption = frame.id + " (synthetic)" * self.reader.synthetic
        scene = labelled_scene(caption, frame.scan.xyz, *labels, space)
        self.tracker.log_scene("test" if trainer.testing else "val", scene, trainer.global_step)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.sanity_checking:
            return
        task, reader, step = cast(Task, pl_module), self.reader, trainer.global_step
        self.report = reader.report(
            task.scores[reader.label_space.task],
            stage=task.network.predicting_stage if len(task.network.stages) > 1 else None,
            tta=task.tta,
            inputs=reader.inputs and str(reader.inputs),
        )
        if self.run is not None:
            metrics = self.report.as_dict() | {"step": step} | self.facts
            charts = write_charts({self.run.path.absolute().name: metrics}, self.run.path)
            self.run.write_metrics(metrics)
            if self.tracker is not None:
                self.tracker.log_charts("test" if trainer.testing else "val", charts, step)

    on_test_end = on_validation_end


class PredictionWriter(BasePredictionWriter):
    """Writes each frame in the benchmark's own format as soon as it is predicted."""

    def __init__(self, run: RunDirectory, reader: Reader) -> None:
        super().__init__("batch")
        self.run, self.reader = run, reader

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = trainer.strategy.broadcast(self.run)  # rank 0 named it

    def write_on_batch_end(
        self, trainer: Trainer, _: object, predictions: Any, __: object, batch: Batch, *___: int
    ) -> None:
        each = zip(batch.frame_ids, predictions[self.reader.label_space.task], strict=True)
        for frame_id, labels in each:
            if frame_id != PADDING:
                self.reader.write_prediction(self.run.predictions, frame_id, labels)
