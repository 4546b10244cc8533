"""docs/lightning.md, from top to bottom."""

import re
import shlex
from itertools import product
from pathlib import Path

import yaml

from ringvox.checkpoint.file import read_checkpoint

PAGE = Path(__file__).parents[1] / "docs/lightning.md"


def test_the_page_runs(ringvox, kitti_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = PAGE.read_text().replace("@sample", str(kitti_root)), {"__name__": "__main__"}
    root = f"--data.root={kitti_root}"  # the sample, with fewer points
    for block in re.finditer(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if block[1] == "python":
            exec(block[2], names)
        elif block[1] == "yaml":
            name = re.findall(r"Save this as `(.*?)`", text[: block.start()])[-1]
            Path(name).write_text(block[2])
        else:
            ringvox(*shlex.split(block[2].replace("\\\n", ""))[1:], root)
    assert names["predictor"].label_space == names["data"].label_space
    assert "train/loss_size" in next(Path("logs").rglob("metrics.csv")).read_text()
    ringvox("validate", "--ckpt_path", names["trainer"].checkpoint_callback.best_model_path)

    sweep = yaml.safe_load(Path("sweep.yaml").read_text())
    grid = [[f"--{key}={v}" for v in each["values"]] for key, each in sweep["parameters"].items()]
    for trial in product(*grid):
        ringvox(*sweep["command"][1:-1], *trial, root)
    runs = [read_checkpoint(path) for path in Path("runs").glob("*/checkpoints/last.ckpt")]
    rates = [run.config["model"]["init_args"]["optimiser"]["learning_rate"] for run in runs]
    assert sorted(rates) == [0.002, 0.003, 0.01, 0.01]
