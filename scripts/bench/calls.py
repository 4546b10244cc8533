"""What users call, on whole models: `fit`, `predict` and `label`, each beside its floor."""

import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import yaml
from lightning import Callback, Trainer

import ringvox
from measure import Bench, Row, count_flops, in_new_process
from ringvox.cli import main
from ringvox.cli.recipes import find_recipe
from ringvox.datasets import Reader
from ringvox.drives.recorded import RecordedDrive
from ringvox.drives.recording import Recording
from ringvox.inference.drive_labeller import DriveLabeller
from ringvox.inference.labelling import Copies
from ringvox.io.manifest import Manifest
from ringvox.structures import Batch
from ringvox.training.loading import Draws

_RING, _CLASS = {"variant": "ring"}, {"class_share": 0.9}  # so that most steps are in that stage
_PLAIN = {"variant": "unet", "interpolate": False}
# Each one's recipe, and what is changed in its network.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "small-R": ("seg/semantickitti-cpu", _RING),
    "small-C": ("seg/semantickitti-cpu", _CLASS),
    "small-PVP": ("occ/openoccupancy-cpu", {}),
    "small-joint": ("joint/nuscenes-cpu", {}),
    "R": ("seg/semantickitti", _RING),
    "C": ("seg/semantickitti", _CLASS),
    "PVP": ("occ/openoccupancy", {}),
    "fusion": ("occ/openoccupancy-fusion", {"camera.weights": "random"}),
    "joint": ("joint/nuscenes", {}),
    "MinkUNet34": ("seg/semantickitti", _PLAIN | {"raw_input": "round", "unet.head_strides": [1]}),
    "LitePT": ("seg/nuscenes-litept", _PLAIN),
}


class Clock(Callback):
    """When each batch ended; and the FLOPs of the last training step."""

    ends: ClassVar[list[float]] = []
    flops, frames, peak = 0, 0, 0
    bench: ClassVar[Bench]

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(self.bench.now())

    def on_train_batch_end(
        self, trainer: Trainer, task: Any, _: Any, batch: Batch, *__: Any
    ) -> None:
        self.ends.append(self.bench.now())
        if trainer.global_step == trainer.max_steps:
            Clock.frames, Clock.peak = len(batch), self.bench.peak_bytes()
            with trainer.precision_plugin.train_step_context():
                Clock.flops = count_flops(lambda: sum(task.losses(batch).values()).backward())


def calls(bench: Bench) -> Iterator[Row]:
    """In ms, and as multiples of the floor: the FLOPs of the products, at this device's dense rate.
    `label` gives a PVP one bare scan. When cold, it is beside `import torch`."""
    rate = bench.dense_flops_per_second()
    bare = bench.median_seconds({"": partial(_in_a_new_python, "-c", "import torch")})[""]
    for name in bench.models:
        each = in_new_process(_time_model, bench, name)
        row = {"model": name, "frames in a step": "", "step": "", "peak GB": ""}
        if "step" in each:
            row["frames in a step"], row["peak GB"] = (
                str(each["frames"]),
                f"{each['peak'] / 1e9:.1f}",
            )
            row["step"] = _ms(each["step"], each["step FLOPs"] / rate)
        row |= {
            call: _ms(each[call], each["forward FLOPs"] / rate) for call in ("forward", "predict")
        }
        yield row | {"label": _ms(each["label"]), "label, cold": _ms(each["cold"], bare)}


def _ms(seconds: float, unit: float | None = None) -> str:
    return f"{1000 * seconds:,.0f}" + (f" ({seconds / unit:.2f}x)" if unit else "")


def _time_model(bench: Bench, name: str) -> dict[str, float]:
    """`name` may also be a checkpoint, which is not trained further."""
    bench.prepare()
    Clock.bench = bench
    for library in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(library).setLevel(logging.ERROR)
    os.environ |= {"WANDB_MODE": "disabled", "OMP_NUM_THREADS": str(bench.threads)}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        folder, figures = Path(scratch), {}
        checkpoint = folder / "run/checkpoints/last.ckpt" if name in MODELS else Path(name)
        if name in MODELS:
            figures = _time_fit(bench, *MODELS[name], folder)
        predictor = ringvox.load(checkpoint, bench.device)
        (*_, space), inputs = predictor.label_spaces.values(), predictor.spec.inputs
        reader = bench.reader(space.benchmark, **vars(inputs) if space.task == "occ" else {})
        batch = Batch.collate([reader.frame(reader.frame_ids[-1], False)]).to(bench.device)
        forward, source = (
            partial(predictor.forward, batch),
            reader.check_files(batch.frame_ids[0], False)[0],
        )
        figures["forward FLOPs"] = count_flops(forward)

        def label() -> None:
            out, job = Manifest(folder / "out"), {"checkpoint": predictor.digest}
            copies = Copies(predictor.label_spaces, {source: out.folder}, out, job, True)
            conventions, recording = predictor.conventions, Recording([source], source.parent)
            drive = RecordedDrive(recording, predictor.sensor(conventions), conventions)
            labeller, step = DriveLabeller(predictor, drive.mount, 0), next(drive.steps())[1]()
            copies.start(drive)
            copies.write(step, labeller.predict(step, labeller.take(step)))

        forward(), label()  # which compiles their kernels
        figures |= bench.median_seconds({"forward": forward, "label": label})
        figures["predict"] = _time_predict(bench, checkpoint, reader, folder)
        cold = [
            "label",
            checkpoint,
            source,
            "--out",
            folder / "cold",
            "--sweeps=0",
            "--device",
            bench.device,
        ]
        return figures | {"cold": _in_a_new_python("-m", "ringvox", *cold)}


def _time_fit(bench: Bench, recipe: str, changes: dict[str, Any], folder: Path) -> dict[str, float]:
    """The recipe's own batch and augmentation, but the same draws at every step. At paper size, a
    CPU takes one frame."""
    benchmark, joint = recipe.split("/")[1].split("-")[0], recipe.startswith("joint/")
    small = recipe.endswith("-cpu")
    options = _options(bench, bench.reader(benchmark), folder, "train", "val")
    timed = 16 if bench.on_gpu else 5 if small else 1
    # The loaders are ahead at first, and each stage's first step is slow.
    steps = timed + (
        12 if bench.on_gpu else 1 + 2 * (changes is _CLASS) + (changes is _RING or joint)
    )
    options += [f"--model.network.{name}={value}" for name, value in changes.items()]
    options += ["--model.optimiser.learning_rate=1e-9", "--model.optimiser.frozen_norm=0"]
    options += [f"--trainer.max_steps={steps}", "--trainer.limit_val_batches=0"]
    options += ["--data.augment.points_only=0"] * joint  # so that each frame has both tasks
    options += ["--data.epoch_size=1000", f"--run_dir={folder / 'run'}"]
    frames = yaml.safe_load(find_recipe(recipe).read_bytes())["data"]["init_args"]
    frames = frames.get("device_batch_size", frames["batch_size"]) if bench.on_gpu or small else 1
    draws = [(n % 2, n) for n in range(frames)] * steps
    with patch.object(Draws, "__iter__", lambda _: iter(draws)):
        main(["fit", "-c", recipe, *options, f"--data.batch_size={frames}"])
    seconds = (Clock.ends[-1] - Clock.ends[-1 - timed]) / timed
    return {"step": seconds, "step FLOPs": Clock.flops, "frames": Clock.frames, "peak": Clock.peak}


def _time_predict(bench: Bench, checkpoint: Path, reader: Reader, folder: Path) -> float:
    """From one frame's end to the next's, with reading and writing."""
    times: list[float] = []
    while not times or (sum(times) < bench.seconds and len(times) < 2):
        Clock.ends.clear()
        options = [*_options(bench, reader, folder, "predict"), f"--run_dir={folder}/{len(times)}"]
        main(["predict", f"--ckpt_path={checkpoint}", *options, "--data.num_workers=0"])
        times.append(Clock.ends[1] - Clock.ends[0])
    return min(times)


def _options(bench: Bench, reader: Reader, folder: Path, *splits: str) -> list[str]:
    (split := folder / "two.txt").write_text("\n".join(reader.frame_ids[-2:]))
    options = [
        *(f"--data.{name}_split={split}" for name in splits),
        f"--data.root={bench.root(reader.label_space.benchmark)}",
        f"--trainer.accelerator={'cuda' if bench.on_gpu else 'cpu'}",
    ]
    return [
        *options,
        f"--trainer.callbacks+={__name__}.Clock",
        *["--data.num_workers=0"] * (not bench.on_gpu),
    ]


def _in_a_new_python(*args: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, args)], check=True, capture_output=True)
    return time.perf_counter() - start
