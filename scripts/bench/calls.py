"""Times whole models through the calls that users make: `fit`, `predict` and `label`."""

import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

from lightning import Callback, Trainer

import ringvox
from drive import label_drive
from measure import Bench, Row, count_flops, in_new_process, recipe_config
from ringvox.cli import main
from ringvox.datasets import Reader
from ringvox.structures import Batch
from ringvox.training.loading import TrainingSampler

_RING = {"variant": "ring"}
_CLASS = {"class_share": 0.9}  # so that the timed steps are in the class stage
_PLAIN = {"variant": "unet", "interpolate": False}
# Each model's recipe, and the options that are changed in its network.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "small-R": ("seg/semantickitti-cpu", _RING),
    "small-C": ("seg/semantickitti-cpu", _CLASS),
    "small-PVP": ("occ/openoccupancy-cpu", {}),
    "small-joint": ("joint/nuscenes-cpu", {}),
    "R": ("seg/semantickitti", _RING),
    "R-at-2": ("seg/semantickitti", _RING),  # one GPU's part of the batch, when there are eight
    "C": ("seg/semantickitti", _CLASS),
    "PVP": ("occ/openoccupancy", {}),
    "fusion": ("occ/openoccupancy-fusion", {"camera.weights": "random"}),
    "joint": ("joint/nuscenes", {}),
    "MinkUNet34": ("seg/semantickitti", _PLAIN | {"raw_input": "round", "unet.head_strides": [1]}),
    "LitePT": ("seg/nuscenes-litept", _PLAIN),
}


class Clock(Callback):
    """Records when each batch ends, and the frames, peak memory and FLOPs of the last step.

    The command line builds the instance, so the results are kept on the class.
    """

    bench: ClassVar[Bench]
    batch_ends: ClassVar[list[float]] = []
    last_step: ClassVar[dict[str, int]] = {}

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        self.batch_ends.append(self.bench.now())

    def on_train_batch_end(
        self, trainer: Trainer, task: Any, _: Any, batch: Batch, *__: Any
    ) -> None:
        self.batch_ends.append(self.bench.now())
        if trainer.global_step == trainer.max_steps:
            peak = self.bench.peak_bytes()
            with trainer.precision_plugin.train_step_context():
                flops = count_flops(lambda: sum(task.losses(batch).values()).backward())
            Clock.last_step = {"frames": len(batch), "peak": peak, "step FLOPs": flops}


def calls(bench: Bench) -> Iterator[Row]:
    """Whole models, in ms and as multiples of the floor, or of `import torch` for a cold start."""
    flops_per_second = bench.dense_flops_per_second()
    import_torch = bench.median_seconds({"": partial(_time_python, "-c", "import torch")})[""]
    for name in bench.models:
        figures = in_new_process(_time_model, bench, name)
        row = {"model": name, "frames in a step": "", "step": "", "peak GB": ""}
        if "step" in figures:
            row["frames in a step"] = str(figures["frames"])
            row["step"] = _ms(figures["step"], figures["step FLOPs"] / flops_per_second)
            row["peak GB"] = f"{figures['peak'] / 1e9:.1f}"
        floor = figures["forward FLOPs"] / flops_per_second
        row["forward"] = _ms(figures["forward"], floor)
        row["predict"] = _ms(figures["predict"], floor)
        row["label"] = _ms(figures["label"])
        if "drive" in figures:
            row["label, in a drive"] = _ms(figures["drive"])
        row["label, cold"] = _ms(figures["cold"], import_torch)
        yield row


def _ms(seconds: float, unit: float | None = None) -> str:
    """Format a time in milliseconds, with its multiple of `unit` seconds if that is given."""
    text = f"{1000 * seconds:,.0f}"
    return f"{text} ({seconds / unit:.2f}x)" if unit else text


@contextmanager
def fitted(bench: Bench, name: str) -> Iterator[tuple[Path, Path, dict[str, float]]]:
    """Fit one of `MODELS` for a few steps, or take a checkpoint as it is.

    Yields the checkpoint, a temporary folder, and the figures of a training step if there was one.
    """
    bench.prepare()
    Clock.bench = bench
    for library in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(library).setLevel(logging.ERROR)
    os.environ |= {"WANDB_MODE": "disabled", "OMP_NUM_THREADS": str(bench.threads)}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        folder = Path(scratch)
        if name in MODELS:
            yield folder / "run/checkpoints/last.ckpt", folder, _time_fit(bench, name, folder)
        else:
            yield Path(name), folder, {}


def _time_model(bench: Bench, name: str) -> dict[str, float]:
    with fitted(bench, name) as (checkpoint, folder, figures):
        predictor = ringvox.load(checkpoint, bench.device)
        *_, space = predictor.label_spaces.values()
        inputs = vars(predictor.spec.inputs) if space.task == "occ" else {}
        reader = bench.reader(space.benchmark, **inputs)
        frame_id = reader.frame_ids[-1]
        batch = Batch.collate([reader.frame(frame_id, False)]).to(bench.device)
        scan_file = reader.check_files(frame_id, False)[0]

        def forward() -> None:
            predictor.forward(batch)

        def label() -> None:
            result = ringvox.label(predictor, scan_file, tempfile.mkdtemp(dir=folder), sweeps=0)
            assert result.labelled == 1, result.failed

        figures["forward FLOPs"] = count_flops(forward)
        for _ in range(5 if bench.on_gpu else 1):  # to compile the kernels, and capture a graph
            forward()
        label()
        figures |= bench.median_seconds({"forward": forward, "label": label})
        if bench.on_gpu:  # where the forward pass is the least of it
            label_a_drive = partial(label_drive, bench, predictor, out="out")
            scans = label_a_drive()
            figures["drive"] = bench.median_seconds({"": label_a_drive})[""] / scans
        figures["predict"] = _time_predict(bench, checkpoint, reader, folder)
        options = [f"--out={folder / 'cold'}", "--sweeps=0", f"--device={bench.device}"]
        figures["cold"] = _time_python("-m", "ringvox", "label", checkpoint, scan_file, *options)
        return figures


def _time_fit(bench: Bench, name: str, folder: Path) -> dict[str, float]:
    """Time training steps with the recipe's batch and augmentation, on the same frames each time.

    On a CPU, a paper-size model gets one frame.
    """
    recipe, changes = MODELS[name]
    benchmark = recipe.split("/")[1].split("-")[0]
    joint = recipe.startswith("joint/")
    data = recipe_config(recipe)["data"]["init_args"]
    frames = data.get("device_batch_size") or data["batch_size"]
    if name == "R-at-2":
        frames = 2
    # The untimed steps let the loaders' head start run out, and pass each stage's slow first step.
    if changes is _CLASS:
        untimed = 3
    elif changes is _RING or joint:
        untimed = 2
    else:
        untimed = 1
    if bench.on_gpu:
        untimed, timed = 16, 16  # the first steps also capture the graphs
    elif recipe.endswith("-cpu"):
        timed = 5
    else:
        timed = frames = 1
    options = _common_options(bench, bench.reader(benchmark), folder, "train", "val")
    options += [f"--model.network.{name}={value}" for name, value in changes.items()]
    options += ["--model.optimiser.learning_rate=1e-9", "--model.optimiser.frozen_norm=0"]
    options += [f"--trainer.max_steps={untimed + timed}", "--trainer.limit_val_batches=0"]
    options += [f"--data.batch_size={frames}", "--data.epoch_size=1000"]
    if joint:  # give every frame the labels of both tasks
        options.append("--data.augment.points_only=0")
    frames_and_seeds = [(n % 2, n) for n in range(frames)] * (untimed + timed)
    with patch.object(TrainingSampler, "__iter__", lambda _: iter(frames_and_seeds)):
        main(["fit", "-c", recipe, *options, f"--run_dir={folder / 'run'}"])
    return Clock.last_step | {"step": (Clock.batch_ends[-1] - Clock.batch_ends[-1 - timed]) / timed}


def _time_predict(bench: Bench, checkpoint: Path, reader: Reader, folder: Path) -> float:
    """Time `ringvox predict` from the end of one frame to the end of the next."""
    options = [*_common_options(bench, reader, folder, "predict"), "--data.num_workers=0"]
    times: list[float] = []
    while not times or (sum(times) < bench.seconds and len(times) < 2):
        Clock.batch_ends.clear()
        main(["predict", f"--ckpt_path={checkpoint}", *options, f"--run_dir={folder}/{len(times)}"])
        times.append(Clock.batch_ends[1] - Clock.batch_ends[0])
    return min(times)


def _common_options(bench: Bench, reader: Reader, folder: Path, *splits: str) -> list[str]:
    """Return options that add the `Clock`, and set the `splits` to the reader's last two frames."""
    split_file = folder / "two.txt"
    split_file.write_text("\n".join(reader.frame_ids[-2:]))
    options = [
        *(f"--data.{name}_split={split_file}" for name in splits),
        f"--data.root={bench.root(reader.label_space.benchmark)}",
        f"--trainer.accelerator={'cuda' if bench.on_gpu else 'cpu'}",
        f"--trainer.callbacks+={__name__}.Clock",
    ]
    if not bench.on_gpu:
        options.append("--data.num_workers=0")
    return options


def _time_python(*args: object) -> float:
    """Return the seconds that a new Python process takes with these arguments."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)
    return time.perf_counter() - start
