"""Scene-completion voxels from SemanticKITTI's scans: each with those that follow it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.datasets.reader import Reader, claim_for_densified
from ringvox.datasets.semantickitti.classes import COMPLETION_GRID as GRID
from ringvox.datasets.semantickitti.completion import write_mask
from ringvox.datasets.semantickitti.drive import frame_path
from ringvox.datasets.semantickitti.points import SPLITS, SemanticKittiReader, write_labels
from ringvox.datasets.semantickitti.visibility import mark_rays
from ringvox.errors import DataError
from ringvox.geometry import apply_pose
from ringvox.structures import NOISE, Occupancy

EVERY = 5  # the benchmark has voxels for every fifth scan
_WINDOW = 70  # scans superimposed; at 10 Hz and town speeds they cross the grid's 51.2 m
_FIRST_MOVING_ID = 252
_EGO_HALF_SIZE = (2.7, 1.1)  # metres around the sensor in x and y


@dataclass(frozen=True)
class Source:
    xyz: Tensor  # (N, 3), without the ego vehicle
    labels: Tensor  # (N,) uint8
    moving: Tensor  # (N,) bool


def densify(_: type[Reader], root: str, split: str, out: Path) -> tuple[int, Iterator[int]]:
    reader = SemanticKittiReader(root, split).announced()
    if split in SPLITS:
        reader.frame_ids = [name for name in reader.frame_ids if int(name[3:]) % EVERY == 0]
    if not reader.frame_ids:
        raise DataError(f"{root} has no fifth scan. List the frames in a --split file.")
    return len(reader.frame_ids), _written(reader, out)


def _written(reader: SemanticKittiReader, out: Path) -> Iterator[int]:
    for count, frame in enumerate(_completed(reader, reader.frame_ids)):
        if not count:
            claim_for_densified(out, "sequences")
        yield frame.write(out / "sequences")


def write_beside_scans(reader: SemanticKittiReader, frame_ids: Iterable[str]) -> None:
    """For the generated sample, which owns its root."""
    for frame in _completed(reader, frame_ids):
        frame.write(reader.sequences)


@dataclass(frozen=True)
class Completed:
    frame_id: str
    occupancy: Occupancy
    masks: dict[str, NDArray[np.bool_]]  # by the file's suffix

    def write(self, sequences: Path) -> int:
        path = frame_path(sequences, self.frame_id, "voxels", ".label")
        for suffix, mask in self.masks.items():
            write_mask(path.with_suffix(suffix), mask)
        write_labels(path, self.occupancy)
        return len(self.occupancy.labels)


def _completed(reader: SemanticKittiReader, frame_ids: Iterable[str]) -> Iterator[Completed]:
    """Only one window of scans is in memory, however long the sequence is."""

    @lru_cache(maxsize=_WINDOW + EVERY)
    def source(frame_id: str) -> Source:
        xyz, labels = reader.drive.xyz(frame_id), reader.point_labels(frame_id).byte()
        moving = torch.from_numpy(reader.raw_labels(frame_id) >= _FIRST_MOVING_ID)
        kept = (xyz[:, :2].abs() > xyz.new_tensor(_EGO_HALF_SIZE)).any(1)
        return Source(xyz[kept], labels.masked_fill(labels == 0, NOISE)[kept], moving[kept])

    for frame_id in sorted(frame_ids):
        sequence, first = frame_id[:2], int(frame_id[3:])
        later = (f"{sequence}/{number:06d}" for number in range(first, first + _WINDOW))
        window = [name for name in later if reader.drive.scan_path(name).is_file()]
        moves = reader.drive.relative_poses(window)
        yield _superimpose(frame_id, [source(name) for name in window], moves)


def _superimpose(frame_id: str, sources: list[Source], moves: NDArray[np.float64]) -> Completed:
    """The first source is the frame's own scan, and alone gives the moving objects."""
    seen, masks = np.zeros(GRID.shape, bool), {}
    voxels, labels = [], []
    for order, (source, move) in enumerate(zip(sources, moves, strict=True)):
        xyz = apply_pose(move, source.xyz)
        located = GRID.locate(xyz)
        kept = GRID.contains(located) & ~(source.moving & (order > 0))
        voxels.append(located[kept].short())
        labels.append(source.labels[kept])
        mark_rays(seen, GRID, move[:3, 3], xyz.numpy())
        seen[tuple(located[kept].numpy().T)] = True
        if not order:
            masks = {".bin": np.zeros_like(seen), ".occluded": ~seen}
            masks[".bin"][tuple(located[kept].numpy().T)] = True
    occupancy = Occupancy.by_majority(GRID, torch.cat(voxels).long(), torch.cat(labels).long())
    return Completed(frame_id, occupancy, masks | {".invalid": ~seen})
