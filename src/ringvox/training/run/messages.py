"""What a run says of itself at its start and its end."""

import shlex
from pathlib import Path
from typing import cast

from lightning import Callback, LightningModule, Trainer

from ringvox.datasets import READERS, Reader
from ringvox.models import Network
from ringvox.task_names import subfolder
from ringvox.training.run.directory import RunDirectory
from ringvox.training.tasks import Task


def describe_model(network: Network) -> str:
    count = sum(weight.numel() for weight in network.parameters())
    size = f"{count / 1e6:.1f} M" if count >= 1e6 else f"{count:,}"
    classes = (
        f"the {s.num_classes} classes of {s.benchmark}" for s in network.label_spaces.values()
    )
    return f"Model: {type(network).__name__} with {size} parameters, for {' and '.join(classes)}"


class StagePlan(Callback):
    """Prints the steps of each stage, which are known once the data is."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        spans = reversed(cast(Task, pl_module).schedule.spans.items())
        plan = (f"{name} (steps {s.start + 1:,}-{s.stop:,})" for name, s in spans if s)
        trainer.print(f"Stages: {', '.join(plan)}", flush=True)


def after_fit(run: RunDirectory, network: Network, reader: Reader, trust: bool) -> list[str]:
    lines = []
    if left := list(network.stages)[network.stage_index + 1 :]:
        lines.append(f"The run stopped in the stage `{network.stage}`, before `{left[0]}`.")
    if not run.last.exists():
        return lines
    lines.append(f"Checkpoint: {run.last}" + f" (the best: {run.best})" * run.best.exists())
    trusting = ["--trust_checkpoint"] * trust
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
    lines = [f"Predictions for the split {reader.split} are in {run.predictions}"]
    for task, own in reader.benchmarks.items():
        if (benchmark := own.label_space.benchmark) not in READERS:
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
