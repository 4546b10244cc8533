"""Commands that need a user's own Python module: trusting a checkpoint, and finding the module."""

import shutil
import sys
from pathlib import Path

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
    if command == "label":
        arguments = [CHECKPOINT, kitti_root / "sequences/08/velodyne/000000.bin", "--out=out"]
    else:
        arguments = ["--ckpt_path", CHECKPOINT, f"--data.root={kitti_root}", "--run_dir=out"]
    with pytest.raises(SystemExit, match=f"add {TRUST}"):
        ringvox(command, TRUST, "false", *arguments)
    ringvox(command, *trust, *arguments)
    assert Path("out").is_dir()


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
