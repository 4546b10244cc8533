"""A run's outputs besides checkpoints: scores, charts, prediction files and closing advice."""

import shlex
from collections import deque
from concurrent.futures import Future, wait
from pathlib import Path
from statistics import median_low
from typing import Any, cast

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter

from ringvox.datasets import READERS, Reader
from ringvox.metrics import Report
from ringvox.models import Network
from ringvox.options import Config, class_path
from ringvox.pipeline import Worker, has_spare_cores
from ringvox.structures import Batch
from ringvox.task_names import TaskName, subfolder
from ringvox.training.lightning_internals import validate_and_stop
from ringvox.training.loading import PADDING
from ringvox.training.run.directory import RunDirectory
from ringvox.training.run.tracking import Tracker
from ringvox.training.tasks import Task
from ringvox.viz.charts import write_charts
from ringvox.viz.scene import heading_of, labelled_scene

_UNWRITTEN_FRAMES = 4


class Reporter(Callback):
    """Prints the stages, writes metrics.json and charts after each evaluation, and logs pictures.

    The `checkpoint`'s path and the `data` module's options go into metrics.json. Without a `run`,
    nothing is written, and the scores are only kept in `reports`.
    """

    def __init__(
        self, run: RunDirectory | None, reader: Reader, checkpoint: str, data: Config
    ) -> None:
        self.run, self.reader, self.checkpoint, self.data = run, reader, checkpoint, data
        self.seen_in_training: bool | None = None
        self.recipe: str | None = None  # the built-in one that the training began from
        self.tracker: Tracker | None = None
        self.reports: dict[TaskName, Report] = {}
        self.drawn: set[TaskName] = set()  # the tasks whose first frame this evaluation has drawn

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        spans = reversed(cast(Task, pl_module).schedule.spans.items())
        plan = (f"{name} (steps {s.start + 1:,}-{s.stop:,})" for name, s in spans if s)
        trainer.print(f"Stages: {', '.join(plan)}", flush=True)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step >= trainer.estimated_stepping_batches:
            validate_and_stop(trainer)  # so that the report is that of last.ckpt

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
        module = cast(Task, pl_module)
        frame = outputs["frames"][0]
        for task in sorted(frame.labels.keys() - self.drawn):
            labels = outputs["predictions"][task][0], frame.labels[task]
            caption = f"{frame.id} (synthetic)" if self.reader.synthetic else frame.id
            space = module.confusions[task].label_space
            heading = heading_of(space, self.reader.sensor)
            scene = labelled_scene(caption, frame.scan.xyz, *labels, space, heading)
            self.tracker.log_scene(self._prefix(trainer, task), scene, module.trained_steps)
            self.drawn.add(task)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero or trainer.sanity_checking:
            return
        module = cast(Task, pl_module)
        step = module.trained_steps
        network = module.network
        inputs = self.reader.inputs
        self.drawn = set()
        for task, reader in self.reader.benchmarks.items():
            self.reports[task] = reader.report(
                module.scores[task],
                stage=network.predicting_stage if len(network.stages) > 1 else None,
                tta=module.tta if task == "seg" else None,
                inputs=inputs and str(inputs),
                seen_in_training=self.seen_in_training,
                data=self.data,
                model=network.title,
                recipe=self.recipe,
                parameters=count_parameters(network),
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
        if module.latencies:  # apart from the metrics, which are the same on any machine
            self.run.write_timing(1000 * median_low(module.latencies), _device_name(trainer))

    on_test_end = on_validation_end

    def _prefix(self, trainer: Trainer, task: TaskName) -> str:
        split = "test" if trainer.testing else "val"
        return f"{split}/{subfolder(task, self.reader.benchmarks)}".rstrip("/")


class PredictionWriter(BasePredictionWriter):
    """Writes each frame in the benchmark's own format while the next is predicted."""

    def __init__(self, run: RunDirectory, reader: Reader) -> None:
        super().__init__("batch")
        self.run, self.reader = run, reader
        self._writes = deque[Future]()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run = trainer.strategy.broadcast(self.run)  # rank 0 named it
        on_cpu = trainer.strategy.root_device.type == "cpu"
        self._worker = Worker(has_spare_cores() or not on_cpu, torch_threads=1)

    def write_on_batch_end(
        self, trainer: Trainer, _: object, predictions: Any, __: object, batch: Batch, *___: int
    ) -> None:
        benchmarks = self.reader.benchmarks
        for task in benchmarks.keys() - batch.skipped:
            folder = self.run.predictions / subfolder(task, benchmarks)
            for frame_id, labels in zip(batch.frame_ids, predictions[task], strict=True):
                if frame_id != PADDING:
                    write = benchmarks[task].write_prediction
                    self._writes.append(
                        self._worker.submit(write, folder, frame_id, labels.to("cpu"))
                    )
        self._finish_writes(leave=_UNWRITTEN_FRAMES)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._worker:
            self._finish_writes(leave=0)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, _: BaseException) -> None:
        if self._writes:
            with self._worker:
                wait(self._writes)

    def _finish_writes(self, leave: int) -> None:
        """Wait until at most `leave` files are unwritten, and raise any error of those written."""
        while self._writes and (len(self._writes) > leave or self._writes[0].done()):
            self._writes.popleft().result()


def _device_name(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, {trainer.precision}"
    return f"CPU x{torch.get_num_threads()}" if device.type == "cpu" else device.type


def count_parameters(network: Network) -> int:
    return sum(weight.numel() for weight in network.parameters())


def describe_model(network: Network) -> str:
    """Give one line with the network's title, its parameter count and its classes."""
    count = count_parameters(network)
    size = f"{count / 1e6:.1f} M" if count >= 1e6 else f"{count:,}"
    classes = (
        f"the {s.num_classes} classes of {s.benchmark}" for s in network.label_spaces.values()
    )
    return f"Model: {network.title}; {size} parameters, for {' and '.join(classes)}"


def after_fit(run: RunDirectory, network: Network, reader: Reader, trust: bool) -> list[str]:
    """Give the lines that end a training: its checkpoint, and the commands to run next."""
    lines = []
    if left := list(network.stages)[network.stage_index + 1 :]:
        lines.append(f"The run stopped in the stage `{network.stage}`, before `{left[0]}`.")
    if not run.last.exists():
        return lines
    best = f" (the best: {run.best})" if run.best.exists() else ""
    lines.append(f"Checkpoint: {run.last}{best}")
    trusting = ["--trust_checkpoint"] if trust else []
    if reader.subset:
        whole = _command("validate", "--ckpt_path", run.last, *trusting)
        lines.append(f"Next, to score the whole split: {whole}")
    own = _command("label", run.last, "SCANS", "--out", "labelled", *trusting)
    if (inputs := reader.provenance.inputs).cameras:
        return [*lines, f"Next, to label your scans, which lack its other inputs: {own} --sweeps 0"]
    if inputs.exceed_one_scan:
        return [*lines, f"Next, to label a drive of yours, in a bag or a folder: {own}"]
    return [*lines, f"Next, to label your scans: {own}"]


def after_predict(run: RunDirectory, reader: Reader, root: str, labels: str | None) -> list[str]:
    """Give the lines that end `predict`: its folder, and how to score or submit that."""
    lines = [f"Predictions for the split {reader.split} are in {run.predictions}"]
    for task, own in reader.benchmarks.items():
        benchmark = own.label_space.benchmark
        if not type(own).__module__.startswith("ringvox."):
            benchmark = class_path(type(own))
        elif benchmark not in READERS:
            continue
        places = benchmark, root, run.predictions / subfolder(task, reader.benchmarks)
        if own.split != "test":
            voxels = ["--occupancy_root", labels] if labels and task == "occ" else []
            lines.append(f"Next: {_command('score', *places, '--split', own.split, *voxels)}")
        elif own.has_leaderboard and not own.leaderboard_caveat:
            lines.append(f"Next: {_command('submit', *places, '--out', f'{benchmark}.zip')}")
    return lines


def _command(*words: str | Path) -> str:
    return shlex.join(["ringvox", *map(str, words)])
