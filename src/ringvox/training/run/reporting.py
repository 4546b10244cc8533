"""What a run leaves besides checkpoints: scores, charts, pictures and prediction files."""

from dataclasses import replace
from typing import Any, cast

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from ringvox.datasets import Reader
from ringvox.metrics import Report
from ringvox.options import Config
from ringvox.structures import Batch
from ringvox.task_names import TaskName, subfolder
from ringvox.training.loading import PADDING
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.tracking import Tracker
from ringvox.training.tasks import Task
from ringvox.viz.charts import write_charts
from ringvox.viz.scene import heading_of, labelled_scene


class Reporter(Callback):
    """Writes metrics.json and charts after each evaluation; logs them, and its first frame.

    The `checkpoint`'s path and the `data` module's options go into metrics.json. Without a `run`,
    the reports are only kept.
    """

    def __init__(
        self, run: RunDirectory | None, reader: Reader, checkpoint: str, data: Config
    ) -> None:
        self.run, self.reader, self.checkpoint, self.data = run, reader, checkpoint, data
        self.seen_in_training: bool | None = None
        self.tracker: Tracker | None = None
        self.reports: dict[TaskName, Report] = {}
        self.drawn: set[TaskName] = set()  # in this evaluation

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
        benchmarks = self.reader.benchmarks
        if trainer.sanity_checking or self.tracker is None or len(self.drawn) == len(benchmarks):
            return
        frame, step = batch.frames()[0], cast(Task, pl_module).trained_steps
        frame = replace(frame, scan=frame.scan.key_frame())
        for task in sorted(frame.labels.keys() - self.drawn):
            labels = outputs["predictions"][task][0], frame.labels[task]
            caption = frame.id + " (synthetic)" * self.reader.synthetic
            space = benchmarks[task].label_space
            heading = heading_of(space, self.reader.sensor)
            scene = labelled_scene(caption, frame.scan.xyz, *labels, space, heading)
            self.tracker.log_scene(self._prefix(trainer, task), scene, step)
            self.drawn.add(task)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.sanity_checking:
            return
        module = cast(Task, pl_module)
        step, self.drawn = module.trained_steps, set()
        network, inputs = module.network, self.reader.inputs
        for task, reader in self.reader.benchmarks.items():
            self.reports[task] = reader.report(
                module.scores[task],
                stage=network.predicting_stage if len(network.stages) > 1 else None,
                tta=module.tta if task == "seg" else None,
                inputs=inputs and str(inputs),
                seen_in_training=self.seen_in_training,
                data=self.data,
            )
        if self.run is None:
            return
        facts = {"step": step, "checkpoint": self.checkpoint}
        metrics = {task: report.as_dict() | facts for task, report in self.reports.items()}
        for task, own in metrics.items():
            folder = self.run.path / subfolder(task, metrics)
            charts = write_charts({self.run.path.absolute().name: own}, folder)
            if self.tracker is not None:
                self.tracker.log_charts(self._prefix(trainer, task), charts, step)
        self.run.write_metrics(metrics)

    on_test_end = on_validation_end

    def _prefix(self, trainer: Trainer, task: TaskName) -> str:
        split = "test" if trainer.testing else "val"
        return f"{split}/{subfolder(task, self.reader.benchmarks)}".rstrip("/")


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
        benchmarks = self.reader.benchmarks
        for task in benchmarks.keys() - batch.skipped:
            folder = self.run.predictions / subfolder(task, benchmarks)
            for frame_id, labels in zip(batch.frame_ids, predictions[task], strict=True):
                if frame_id != PADDING:
                    benchmarks[task].write_prediction(folder, frame_id, labels)
