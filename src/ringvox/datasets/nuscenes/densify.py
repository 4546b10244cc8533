"""Makes occupancy labels by superimposing a nuScenes scene's key frames, with objects in boxes."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.dataset import DensifiedFrame
from ringvox.datasets.nuscenes.drive import blaming_tables, read_table
from ringvox.datasets.nuscenes.occupancy import NuScenesOccupancyReader
from ringvox.datasets.nuscenes.readers import NuScenesReader
from ringvox.errors import DataError
from ringvox.geometry import apply_pose, pose_matrices
from ringvox.structures import NOISE, Grid, Occupancy

_EGO_VEHICLE_ID = 31
_SCENERY_IDS = range(24, 31)  # ground, buildings and plants, which no box carries
_BOX_MARGIN = 0.2  # metres; boxes are drawn tight, and a moving object smears during a sweep


class Box(NamedTuple):
    """An object's annotated box in one key frame."""

    world_from_box: NDArray[np.float64]  # (4, 4); x is along its length
    half_size: Tensor  # (3,)


class RigidPart(NamedTuple):
    """Points of one scan that move together: one object, or all of the static scenery."""

    instance: str | None  # the object's token, or None for the scenery
    anchor_from_lidar: NDArray[np.float64]  # (4, 4) into the object's box, or into the world
    xyz: Tensor  # (N, 3) in the scan's LiDAR frame
    labels: Tensor  # (N,)


def make_occupancy(
    benchmark: type[NuScenesOccupancyReader], root: str, split: str
) -> tuple[int, Iterator[DensifiedFrame]]:
    """Make a benchmark's labels for every key frame of a split, from the lidarseg labels."""
    voxels = benchmark(root, split)
    voxels.print_notes()
    if voxels.drive.index.version == "v1.0-test":
        raise DataError("The test split has no labels to densify. Choose another --split.")
    return len(voxels), _densified_frames(NuScenesReader(root, split), voxels)


def _densified_frames(
    points: NuScenesReader, voxels: NuScenesOccupancyReader
) -> Iterator[DensifiedFrame]:
    """Yield the labels scene by scene, with only one scene's points in memory at a time."""
    index = points.drive.index
    boxes = _read_boxes(points.root / index.version)
    wanted = defaultdict(list)
    for frame in map(voxels.key_frame, voxels.frame_ids):
        wanted[frame.scene_token].append(frame)
    for scene, frames in wanted.items():
        tokens = (frame.token for frame in index.scenes[scene])
        parts = [part for token in tokens for part in _rigid_parts(points, token, boxes[token])]
        for frame in frames:
            grid_from_world = voxels.grid_from_world(frame)
            occupancy = _assemble(parts, boxes[frame.token], voxels.grid, grid_from_world)
            write = partial(voxels.write_labels, frame=frame, occupancy=occupancy)
            yield DensifiedFrame(occupancy, write)


def _read_boxes(folder: Path) -> dict[str, dict[str, Box]]:
    """Read a version's boxes, by sample token and then by instance token."""
    boxes: dict[str, dict[str, Box]] = defaultdict(dict)
    if records := read_table(folder, "sample_annotation"):
        with blaming_tables(folder):
            translations = [record["translation"] for record in records]
            poses = pose_matrices(translations, [record["rotation"] for record in records])
            sizes = torch.tensor([record["size"] for record in records])  # width, length, height
            for record, pose, half in zip(records, poses, sizes[:, [1, 0, 2]] / 2, strict=True):
                boxes[record["sample_token"]][record["instance_token"]] = Box(pose, half)
    return boxes


def _rigid_parts(reader: NuScenesReader, token: str, boxes: dict[str, Box]) -> Iterator[RigidPart]:
    """Split a key frame's scan into its boxed objects and the rest, without the ego vehicle."""
    key = reader.scan_key(token)
    xyz = reader.drive.xyz(key)
    raw = torch.from_numpy(reader.raw_labels(token))
    labels = reader.truth(token)
    labels = labels.masked_fill(labels == 0, NOISE)
    world_from_lidar = reader.drive.index.world_from_lidar[key]

    static = raw != _EGO_VEHICLE_ID
    movable = (static & ((raw < _SCENERY_IDS.start) | (raw >= _SCENERY_IDS.stop))).nonzero()[:, 0]
    if boxes:
        to_box = [np.linalg.inv(box.world_from_box) @ world_from_lidar for box in boxes.values()]
        outside_by = [
            (apply_pose(pose, xyz[movable]).abs() - box.half_size).amax(1)
            for pose, box in zip(to_box, boxes.values(), strict=True)
        ]
        distance, nearest = torch.stack(outside_by).min(0)
        for number, (instance, pose) in enumerate(zip(boxes, to_box, strict=True)):
            rows = movable[(nearest == number) & (distance <= _BOX_MARGIN)]
            if len(rows):
                static[rows] = False
                yield RigidPart(instance, pose, xyz[rows], labels[rows])
    yield RigidPart(None, world_from_lidar, xyz[static], labels[static])


def _assemble(
    parts: list[RigidPart], boxes: dict[str, Box], grid: Grid, grid_from_world: NDArray
) -> Occupancy:
    """Voxelise a scene's parts for one frame. An object without a box there is left out."""
    grid_from_anchor: dict[str | None, NDArray] = {None: grid_from_world}
    for instance, box in boxes.items():
        grid_from_anchor[instance] = grid_from_world @ box.world_from_box
    present = [part for part in parts if part.instance in grid_from_anchor]
    xyz = [apply_pose(grid_from_anchor[p.instance] @ p.anchor_from_lidar, p.xyz) for p in present]
    labels = torch.cat([part.labels for part in present])
    return Occupancy.from_points(grid, torch.cat(xyz), labels)
