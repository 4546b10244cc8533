"""Commands that need a user's own Python module: trusting a checkpoint, and finding the module."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from run_helpers import CHECKOUT, RELEASED

CHECKPOINT = RELEASED / "0.2.0/example/checkpoints/last.ckpt"  # of examples/point_mlp.py's model
TRUST = "--trust_checkpoint"


@pytest.mark.parametrize("command", ["label", "validate"])
@pytest.mark.parametrize("trust", [[TRUST], [TRUST, "true"], [f"{TRUST}=True"]], ids=" ".join)
def test_trust_checkpoint_works_bare_or_with_a_value(
    command, trust, ringvox, kitti_root, without_wandb, monkeypatch
):
    monkeypatch.syspath_prepend(CHECKOUT / "examples")
    scan = kitti_root / "sequences/08/velodyne/000000.bin"
    if command == "label":
        arguments = [CHECKPOINT, scan, "--out=out"]
        output = Path("out/000000.bin.pcd")
    else:
        points = np.fromfile(scan, np.float32).reshape(-1, 4)
        ones = np.ones(len(points), int)
        Path("root/val").mkdir(parents=True)
        np.savez("root/val/a.npz", points=points, rings=ones, labels=ones)
        arguments = ["--ckpt_path", CHECKPOINT, "--data.root=root", "--run_dir=out"]
        output = Path("out/metrics.json")
    with pytest.raises(SystemExit, match=f"add {TRUST}"):
        ringvox(command, TRUST, "false", *arguments)
    ringvox(command, *trust, *arguments)
    assert output.exists()


@pytest.mark.parametrize(
    "command",
    [
        ["fit", "-c", CHECKOUT / "examples/point_mlp.yaml"],
        ["fit", "-c", "seg/sample", "--model.optimiser.kind=point_mlp.Mine"],
        ["validate", "--ckpt_path", CHECKPOINT, TRUST],
        ["label", CHECKPOINT, "point_mlp.bin", "--out=out", TRUST],
    ],
    ids=["recipe", "optimiser", "validate", "label"],
)
def test_a_missing_module_is_named_and_pythonpath_is_advised_if_it_is_in_the_current_folder(
    command, ringvox, monkeypatch
):
    monkeypatch.delitem(sys.modules, "point_mlp", raising=False)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    Path("point_mlp.bin").touch()
    with pytest.raises(SystemExit, match="There is no module point_mlp"):
        ringvox(*command)

    shutil.copy(CHECKOUT / "examples/point_mlp.py", ".")
    with pytest.raises(SystemExit, match=r"in the current folder.* PYTHONPATH=\. before"):
        ringvox(*command)
