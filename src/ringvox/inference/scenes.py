"""What `ringvox show` draws: a benchmark's frame, or a file that may have been labelled."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ringvox.datasets import Reader
from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY, SURROUNDOCC
from ringvox.datasets.predictions import predictions_in
from ringvox.errors import DataError
from ringvox.inference.sidecars import classes_beside
from ringvox.io.clouds import SUFFIXES, find_clouds, is_bag, read_cloud
from ringvox.io.clouds.cloud import has_return
from ringvox.io.voxel_rows import Axes, read_occupancy
from ringvox.structures import LabelSpace
from ringvox.viz.scene import Scene, bare_scene, labelled_scene

_FAR = 100.0  # from the origin; beyond it things are drawn nearer, or float32 would show as steps
_GRID_NAMES = tuple(f"{suffix}.npy" for suffix in SUFFIXES)  # as `label` names them


def frame_scene(reader: Reader, frame_id: str | None, predictions: Path | None = None) -> Scene:
    frame_id = frame_id or reader.frame_ids[0]
    if frame_id not in reader.frame_ids:
        raise DataError(f"The split {reader.split} has no frame {frame_id}. Give its --split.")
    scan = reader.scan(frame_id)
    truth = None if reader.split == "test" else reader.truth(frame_id)
    folder = predictions and predictions_in(predictions, reader.label_space.task)
    prediction = reader.read_prediction(folder, frame_id) if folder else None
    title = f"{reader.label_space.benchmark} {frame_id}{' (synthetic)' * reader.synthetic}"
    return labelled_scene(title, scan.xyz, prediction, truth, reader.label_space)


def file_scene(path: Path, truth_field: str | None) -> Scene:
    """Of a folder, its first scan; of a bag, its first message."""
    path = next(iter(find_clouds(path)[0]), path) if not is_bag(path) else path
    label_space = classes_beside(path) if path.name.endswith(_GRID_NAMES) else None
    axes: Axes = "zyx"
    if path.suffix == ".npz":
        raise DataError(f"{path} is no scan. For Occ3D's files, give: show occ3d ROOT PREDICTIONS.")
    if path.suffix == ".npy" and path.parent.name == "occupancy":
        label_space = label_space or OPENOCCUPANCY
    elif path.name.endswith(".pcd.bin.npy") and path.parent.name == "samples" and not label_space:
        label_space, axes = SURROUNDOCC, "xyz"
    if label_space and label_space.grid:
        voxels = read_occupancy(path, "Give a grid that ringvox wrote.", label_space, axes)
        if max(map(abs, voxels.grid.origin)) > _FAR:
            voxels = replace(voxels, grid=replace(voxels.grid, origin=(0.0, 0.0, 0.0)))
        return labelled_scene(path.name, torch.zeros(0, 3), voxels, None, label_space)
    cloud = read_cloud(path)
    columns = {name.lower(): column for name, column in cloud.columns.items()}
    if missing := [name for name in [*"xyz", truth_field] if name and name.lower() not in columns]:
        raise DataError(f"{path} has no field {missing[0]}. It has: {', '.join(cloud.columns)}.")
    stored = np.stack([columns[axis] for axis in "xyz"], 1).astype(np.float64)
    returned = has_return(stored)
    middle = np.median(stored[returned], 0) if returned.any() else np.zeros(3)
    xyz = torch.from_numpy(stored[returned] - middle * (np.abs(middle).max() > _FAR)).float()
    ours = [name for name in columns if name.replace("ringvox_", "") == "label"]
    label_space = classes_beside(path) if ours else None
    if label_space is None:
        if truth_field:
            raise DataError(f"{path} has no labels with a classes.csv. Run `ringvox label` first.")
        return bare_scene(path.name, xyz)

    def classes(name: str, ids: LabelSpace) -> torch.Tensor:
        found = ids.classes_of(columns[name.lower()][returned])
        if (found < 0).any():
            raise DataError(f"{path} has ids in {name} that its classes.csv lacks. Add them there.")
        return found

    plain_ids = tuple((label,) for label in range(len(label_space.names)))
    prediction = classes(ours[-1], replace(label_space, raw_ids=plain_ids))
    truth = classes(truth_field, label_space) if truth_field else None
    return labelled_scene(path.name, xyz, prediction, truth, label_space)
