"""A checkpoint keeps its own grid, whatever its classes are called."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
import yaml

import ringvox as package
from ringvox.datasets import OpenOccupancyReader
from ringvox.errors import DataError
from ringvox.recipes import find_recipe
from ringvox.structures import Grid, Occupancy
from ringvox.training import LidarData

LAST = "run/checkpoints/last.ckpt"
OBLONG = Grid((96, 64, 16), (-19.2, -12.8, -3.2), 0.4)


class OblongReader(OpenOccupancyReader):
    label_space = replace(OpenOccupancyReader.label_space, grid=OBLONG, voxel_counts=())

    def truth(self, frame_id):
        full = super().truth(frame_id)
        return Occupancy.from_points(OBLONG, full.grid.centres(full.voxels), full.labels)


class OblongData(LidarData):
    readers: ClassVar = {"occ": OblongReader}


def test_a_dataset_with_openoccupancy_s_names_keeps_its_own_grid(ringvox, options, monkeypatch):
    monkeypatch.setitem(sys.modules, "oblong", sys.modules[__name__])
    monkeypatch.setattr(OblongData, "__module__", "oblong")
    recipe = yaml.safe_load(find_recipe("occ/sample").read_text())
    Path("own.yaml").write_text(
        yaml.safe_dump(recipe | {"data": {"class_path": "oblong.OblongData"}})
    )
    ringvox("fit", "-c", "own.yaml", *options["occ"][2:], "--trainer.max_steps=2", "--run_dir=run")
    predictor = package.load(LAST)
    assert predictor.label_space == OblongReader.label_space
    assert (
        predictor(np.random.default_rng(0).random((200, 4)) * [9, 9, 1, 1], sweeps=0).shape
        == OBLONG.shape
    )
    with pytest.raises(SystemExit, match="another grid"):
        ringvox(
            "validate", "--ckpt_path", LAST, "--trust_checkpoint=true", "--data=OpenOccupancyData"
        )

    # Format 1 had only the names, so there the grid is the data module's.
    checkpoint = torch.load(LAST)
    ours = checkpoint["ringvox"]
    ours["config"]["model"]["init_args"]["network"] = ours["model"]["network"]
    checkpoint["ringvox"] = ours | {"format": 1, "task": "occ", "length": {}}
    checkpoint["ringvox"] |= {"classes": list(predictor.label_space.names), "sensor": None}
    for name in ("imported.ckpt", "absent.ckpt"):
        torch.save(checkpoint, name)
    assert package.load("imported.ckpt").label_space.grid == OBLONG
    monkeypatch.delitem(sys.modules, "oblong")
    with pytest.raises(DataError, match=r"takes its grid from oblong\.OblongData"):
        package.load("absent.ckpt")
