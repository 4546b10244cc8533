"""Makes scene-completion voxels by superimposing a SemanticKITTI scan with those that follow it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets.dataset import DensifiedFrame
from ringvox.datasets.reader import Reader
from ringvox.datasets.semantickitti.classes import COMPLETION_GRID
from ringvox.datasets.semantickitti.readers import (
    SPLITS,
    SemanticKittiReader,
    frame_path,
    write_labels,
)
from ringvox.datasets.superimposing import Source, Superimposed, beyond_vehicle, superimpose
from ringvox.errors import DataError
from ringvox.io.files import write_file

_FRAME_STEP = 5  # the benchmark has voxels for every fifth scan
_WINDOW = 70  # scans superimposed; at 10 Hz and town speeds they cross the grid's 51.2 m
_FIRST_MOVING_ID = 252
_EGO_HALF_SIZE = (2.7, 1.1)  # metres around the sensor in x and y


def make_occupancy(_: type[Reader], root: str, split: str) -> tuple[int, Iterator[DensifiedFrame]]:
    """Make voxels for every fifth scan of an official split, or for every scan in a split file."""
    reader = SemanticKittiReader(root, split)
    reader.print_notes()
    frame_ids = reader.frame_ids
    if split in SPLITS:
        frame_ids = [each for each in frame_ids if int(each[3:]) % _FRAME_STEP == 0]
    if not frame_ids:
        raise DataError(f"{root} has no fifth scan. List the frames in a --split file.")
    return len(frame_ids), densified_frames(reader, frame_ids)


def densified_frames(
    reader: SemanticKittiReader, frame_ids: Iterable[str]
) -> Iterator[DensifiedFrame]:
    """Yield the voxels of these frames. Only one window of scans is in memory at a time."""

    @lru_cache(maxsize=_WINDOW + _FRAME_STEP)
    def read(frame_id: str) -> Source:
        moving = torch.from_numpy(reader.raw_labels(frame_id) >= _FIRST_MOVING_ID)
        xyz = reader.drive.xyz(frame_id)
        kept = beyond_vehicle(xyz, "x", _EGO_HALF_SIZE)
        return Source.of(xyz, reader.truth(frame_id), moving, kept)

    for frame_id in sorted(frame_ids):
        sequence, first = frame_id[:2], int(frame_id[3:])
        later = (f"{sequence}/{number:06d}" for number in range(first, first + _WINDOW))
        window = [key for key in later if reader.drive.scan_path(key).is_file()]
        poses = reader.drive.relative_poses(window)
        voxels = superimpose(COMPLETION_GRID, [read(key) for key in window], poses)
        yield DensifiedFrame(voxels.occupancy, partial(_write_frame, frame_id, voxels))


def _write_frame(frame_id: str, voxels: Superimposed, sequences: Path) -> None:
    path = frame_path(sequences, frame_id, "voxels", ".label")
    write_mask(path.with_suffix(".bin"), voxels.hit)
    write_mask(path.with_suffix(".occluded"), ~voxels.in_view)
    write_mask(path.with_suffix(".invalid"), ~voxels.seen)
    write_labels(path, voxels.occupancy)


def write_mask(path: Path, mask: NDArray[np.bool_]) -> None:
    """Write an (X, Y, Z) mask with a bit for each voxel, the most significant first."""
    write_file(path, np.packbits(mask).tobytes())
