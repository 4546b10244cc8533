"""Scene-completion voxels from SemanticKITTI's scans: each with those that follow it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets.reader import Reader, claim_for_densified
from ringvox.datasets.semantickitti.classes import COMPLETION_GRID as GRID
from ringvox.datasets.semantickitti.completion import write_mask
from ringvox.datasets.semantickitti.drive import frame_path
from ringvox.datasets.semantickitti.points import SPLITS, SemanticKittiReader, write_labels
from ringvox.datasets.superimposing import Source, beyond_vehicle, superimpose
from ringvox.errors import DataError
from ringvox.structures import Occupancy

EVERY = 5  # the benchmark has voxels for every fifth scan
_WINDOW = 70  # scans superimposed; at 10 Hz and town speeds they cross the grid's 51.2 m
_FIRST_MOVING_ID = 252
_EGO_HALF_SIZE = (2.7, 1.1)  # metres around the sensor in x and y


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
        moving = torch.from_numpy(reader.raw_labels(frame_id) >= _FIRST_MOVING_ID)
        kept = beyond_vehicle(xyz := reader.drive.xyz(frame_id), "x", _EGO_HALF_SIZE)
        return Source.of(xyz, reader.point_labels(frame_id), moving, kept)

    for frame_id in sorted(frame_ids):
        sequence, first = frame_id[:2], int(frame_id[3:])
        later = (f"{sequence}/{number:06d}" for number in range(first, first + _WINDOW))
        window = [name for name in later if reader.drive.scan_path(name).is_file()]
        moves = reader.drive.relative_poses(window)
        occupancy, hit, in_view, seen = superimpose(GRID, [*map(source, window)], moves)
        yield Completed(
            frame_id, occupancy, {".bin": hit, ".occluded": ~in_view, ".invalid": ~seen}
        )
