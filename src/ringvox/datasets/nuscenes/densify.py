"""Occupancy labels from nuScenes-lidarseg: a scene's key frames, superimposed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.nuscenes.lidarseg import NuScenesReader
from ringvox.datasets.nuscenes.occupancy import NuScenesOccupancyReader
from ringvox.datasets.nuscenes.tables import read_table, whole_tables
from ringvox.datasets.reader import Reader, claim_for_densified
from ringvox.errors import DataError
from ringvox.geometry import apply_pose, pose_matrices
from ringvox.structures import NOISE, Grid, Occupancy

_EGO_VEHICLE = 31  # its raw id
_SCENERY = range(24, 31)  # the raw ids of ground, buildings and plants, which no box carries
_BOX_MARGIN = 0.2  # metres; boxes are drawn tight, and a moving object smears during a sweep


@dataclass(frozen=True)
class Box:
    world_from_box: NDArray[np.float64]  # (4, 4); x is along its length
    half_size: Tensor  # (3,)


@dataclass(frozen=True)
class Piece:
    """Points of one scan that move as one: the scenery, or one object."""

    instance: str | None  # the object's token
    anchor_from_points: NDArray[np.float64]  # into the object's box, or into the world
    xyz: Tensor
    labels: Tensor


def densify(benchmark: type[Reader], root: str, split: str, out: Path) -> tuple[int, Iterator[int]]:
    assert issubclass(benchmark, NuScenesOccupancyReader)
    reader = benchmark(root, split).announced()
    return len(reader.frame_ids), _written(reader, out)


def _written(reader: NuScenesOccupancyReader, out: Path) -> Iterator[int]:
    """One scene is in memory at a time."""
    index, wanted = reader.drive.index, defaultdict(list)
    boxes = read_boxes(reader.root / index.version)
    for frame in map(reader.key_frame, reader.frame_ids):
        wanted[frame.scene_token].append(frame)
    for scene, targets in wanted.items():
        tokens = (frame.token for frame in index.scenes[scene])
        pieces = [piece for token in tokens for piece in _cut(reader, token, boxes[token])]
        claim_for_densified(out)
        for frame in targets:
            pose = reader.grid_from_world(frame)
            occupancy = _assemble(pieces, boxes[frame.token], reader.grid, pose)
            reader.write_labels(out / reader.label_file(frame), occupancy)
            yield len(occupancy.labels)


def read_boxes(folder: Path) -> dict[str, dict[str, Box]]:
    """By sample token, then by instance token."""
    boxes: dict[str, dict[str, Box]] = defaultdict(dict)
    if records := read_table(folder, "sample_annotation"):
        with whole_tables(folder):
            poses = pose_matrices(
                *([r[key] for r in records] for key in ("translation", "rotation"))
            )
            halves = torch.tensor([r["size"] for r in records])[:, [1, 0, 2]] / 2  # width is first
            for record, pose, half in zip(records, poses, halves, strict=True):
                boxes[record["sample_token"]][record["instance_token"]] = Box(pose, half)
    return boxes


def _cut(reader: NuScenesReader, token: str, boxes: dict[str, Box]) -> Iterator[Piece]:
    if reader.drive.index.version == "v1.0-test":
        raise DataError("The test split has no labels to densify. Choose another --split.")
    xyz, raw = (
        reader.drive.xyz(reader.key_frame(token).row),
        torch.from_numpy(reader.raw_labels(token)),
    )
    labels = reader.point_labels(token)
    labels = labels.masked_fill(labels == 0, NOISE)
    world_from_lidar = reader.drive.index.world_from_lidar[reader.key_frame(token).row]

    scenery = raw != _EGO_VEHICLE
    movable = (scenery & ((raw < _SCENERY.start) | (raw >= _SCENERY.stop))).nonzero()[:, 0]
    if boxes:
        to_box = [np.linalg.inv(box.world_from_box) @ world_from_lidar for box in boxes.values()]
        beyond = [
            (apply_pose(pose, xyz[movable]).abs() - box.half_size).amax(1)
            for pose, box in zip(to_box, boxes.values(), strict=True)
        ]
        distance, nearest = torch.stack(beyond).min(0)
        for number, (instance, pose) in enumerate(zip(boxes, to_box, strict=True)):
            if len(rows := movable[(nearest == number) & (distance <= _BOX_MARGIN)]):
                scenery[rows] = False
                yield Piece(instance, pose, xyz[rows], labels[rows])
    yield Piece(None, world_from_lidar, xyz[scenery], labels[scenery])


def _assemble(
    pieces: list[Piece], boxes: dict[str, Box], grid: Grid, grid_from_world: NDArray
) -> Occupancy:
    """An object that has no box in this frame is not in it."""
    anchors: dict[str | None, NDArray] = {None: grid_from_world}
    anchors |= {instance: grid_from_world @ box.world_from_box for instance, box in boxes.items()}
    present = [piece for piece in pieces if piece.instance in anchors]
    xyz = [apply_pose(anchors[p.instance] @ p.anchor_from_points, p.xyz) for p in present]
    labels = torch.cat([piece.labels for piece in present])
    return Occupancy.from_points(grid, torch.cat(xyz), labels)
