"""What an error advises works."""

import shutil
import sys
from pathlib import Path

import pytest

from ringvox.checkpoint.file import read_checkpoint
from ringvox.training import Task
from ringvox.training.run.run import Run

TOP = Path(__file__).parents[2]
CHECKPOINT = TOP / "tests/released/0.2.0/example/checkpoints/last.ckpt"
FLAG = "--trust_checkpoint"


@pytest.fixture
def commands(kitti_root, monkeypatch):
    monkeypatch.setattr(Run, "execute", lambda _: Path("out").mkdir())
    scan = kitti_root / "sequences/08/velodyne/000000.bin"
    return {"label": [CHECKPOINT, scan, "--out=out"], "validate": ["--ckpt_path", CHECKPOINT]}


@pytest.mark.parametrize("command", ["label", "validate"])
@pytest.mark.parametrize("words", [[FLAG], [FLAG, "true"], [f"{FLAG}=True"]], ids=" ".join)
def test_every_command_takes_trust_in_every_form(command, words, commands, ringvox, monkeypatch):
    monkeypatch.syspath_prepend(TOP / "examples")
    with pytest.raises(SystemExit, match=f"add {FLAG}"):
        ringvox(command, FLAG, "false", *commands[command])
    ringvox(command, *words, *commands[command])
    assert Path("out").is_dir()


@pytest.mark.parametrize(
    "words",
    [
        ["fit", "-c", TOP / "examples/point_mlp.yaml"],
        ["fit", "-c", "seg/sample", "--model.optimiser.kind=point_mlp.Mine"],
        ["validate", "--ckpt_path", CHECKPOINT, FLAG],
        ["label", CHECKPOINT, "point_mlp.bin", "--out=out", FLAG],
    ],
    ids=["recipe", "optimiser", "validate", "label"],
)
def test_a_module_in_the_current_folder_is_explained(words, ringvox, monkeypatch):
    monkeypatch.delitem(sys.modules, "point_mlp", raising=False)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", ".")])
    Path("point_mlp.bin").touch()
    with pytest.raises(SystemExit, match="There is no module point_mlp"):
        ringvox(*words)
    shutil.copy(TOP / "examples/point_mlp.py", ".")
    with pytest.raises(SystemExit, match=r"in the current folder.* PYTHONPATH=\. before"):
        ringvox(*words)


def test_a_training_step_may_skip_a_batch(ringvox, options, monkeypatch):
    step = Task.training_step
    monkeypatch.setattr(Task, "training_step", lambda t, b, i: None if i == 1 else step(t, b, i))
    ringvox("fit", *options["seg"], "--trainer.max_steps=3", "--run_dir=run")
    assert read_checkpoint("run/checkpoints/last.ckpt").step == 3
