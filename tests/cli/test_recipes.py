"""Each recipe takes optimiser steps through the real command line; fine-tuning elsewhere."""

from contextlib import nullcontext

import pytest
import torch
from published_files import save

from ringvox.cli.recipes import recipe_names
from ringvox.datasets import NuScenesReader
from ringvox.metrics.report import read_metrics
from ringvox.training.run import tracking

# The paper-size networks keep their depth and options here, but not their width.
SMALL_PVP = [
    "--model.network.polar_shape=[64, 128, 16]",
    "--model.network.dense_widths=[8, 8, 8, 8]",
    "--model.network.trained_voxels=1024",
    "--model.network.trained_blocks=0.05",
    "--model.network.split_threshold=1",  # one step would split all
]
SMALL_IMAGES = ["--model.network.camera.weights=random", "--data.image_size=[32, 64]"]
NARROWED = {
    "seg/semantickitti": ["--model.network.unet.width=0.25"],
    "seg/nuscenes": ["--model.network.unet.width=0.25"],
    "seg/nuscenes-litept": [
        "--model.network.backbone.down=[6, 6, 6, 18, 18]",
        "--model.network.backbone.up=[6, 6, 6, 6]",
    ],
}
for name in (name for name in recipe_names() if name.startswith("occ/")):
    small = name.endswith(("cpu", "sample"))
    NARROWED[name] = SMALL_PVP[-1 if small else 0 :] + SMALL_IMAGES * ("fusion" in name)
for name in (name for name in recipe_names() if name.startswith("joint/")):
    small = name.endswith(("cpu", "sample"))
    NARROWED[name] = [each.replace("network.", "network.occ.") for each in SMALL_PVP[-small:]]
    NARROWED[name] += ["--model.network.seg.unet.width=0.25"] * (not small)


@pytest.fixture(autouse=True)
def _without_wandb(monkeypatch):
    """Its start and finish would only add to each short run."""
    monkeypatch.setattr(tracking, "wandb_run", lambda *_: nullcontext())


@pytest.mark.parametrize("recipe", sorted({*recipe_names()} - {"seg/finetune", "occ/finetune"}))
def test_the_recipe_trains_and_validates(recipe, ringvox, kitti_root, nuscenes_root, tmp_path):
    kitti = recipe in ("seg/sample", "joint/sample") or "semantickitti" in recipe
    frame_id = "08/000000" if kitti else NuScenesReader(nuscenes_root).frame_ids[0]
    (tmp_path / "one.txt").write_text(frame_id)
    steps = {"seg": 3, "occ": 1, "joint": 2}[recipe.partition("/")[0]]  # one for each stage
    if warm := ["--init_from=imported.ckpt"] * recipe.endswith("warm"):
        ringvox(
            "import", save("torchsparse_v2" if kitti else "litept", "a.pth"), "--out=imported.ckpt"
        )
    ringvox(
        *("fit", "-c", recipe, "--run_dir=run", *warm, *NARROWED.get(recipe, [])),
        *("--data.root", kitti_root if kitti else nuscenes_root, "--data.val_split=one.txt"),
        *(
            "--data.num_workers=0",
            f"--data.batch_size={1 if 'occ3d' in recipe or 'surround' in recipe else 2}",
            "--data.device_batch_size=1",
            f"--trainer.max_steps={steps}",
        ),
    )
    checkpoint = torch.load(tmp_path / "run/checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == steps
    assert all(weight.isfinite().all() for weight in checkpoint["state_dict"].values())
    assert {scores["frames"] for scores in read_metrics(tmp_path / "run").values()} == {1}
