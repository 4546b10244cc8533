"""The examples in docs/lightning.md work, when they are run from top to bottom."""

import re
import shlex
from itertools import product
from pathlib import Path

import yaml
from run_helpers import CHECKOUT, VALIDATE_ONE_FRAME, saved

CODE_BLOCK = re.compile(r"```(?P<language>\w+)\n(?P<code>.*?)```", re.DOTALL)


def test_every_example_on_the_lightning_page_runs(ringvox, kitti_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The tests' root is the generated sample with fewer points.
    page = (CHECKOUT / "docs/lightning.md").read_text().replace("@sample", str(kitti_root))
    smaller = [f"--data.root={kitti_root}", "--data.batch_size=1", VALIDATE_ONE_FRAME]
    variables = {"__name__": "__main__"}
    for block in CODE_BLOCK.finditer(page):
        if block["language"] == "python":
            exec(block["code"], variables)
        elif block["language"] == "yaml":
            name = re.findall(r"Save this as `(.*?)`", page[: block.start()])[-1]
            Path(name).write_text(block["code"])
        else:
            _, *arguments = shlex.split(block["code"].replace("\\\n", ""))
            ringvox(*arguments, *smaller)
    assert variables["predictor"].label_space == variables["data"].label_space
    assert "train/loss_size" in next(Path("logs").rglob("metrics.csv")).read_text()
    ringvox("validate", "--ckpt_path", variables["trainer"].checkpoint_callback.best_model_path)

    # Run the sweep's trials as W&B's agent would, with each one's options in place of `${args}`.
    sweep = yaml.safe_load(Path("sweep.yaml").read_text())
    _, *command, _ = sweep["command"]
    choices = [
        [f"--{option}={value}" for value in parameter["values"]]
        for option, parameter in sweep["parameters"].items()
    ]
    for trial in product(*choices):
        ringvox(*command, *trial, *smaller)

    learning_rates = []
    for checkpoint in Path("runs").glob("*/checkpoints/last.ckpt"):
        config = saved(checkpoint.parents[1])["ringvox"]["config"]
        learning_rates.append(config["model"]["init_args"]["optimiser"]["learning_rate"])
    assert sorted(learning_rates) == [0.002, 0.003, 0.01, 0.01]
