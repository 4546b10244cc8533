"""RayIoU (Liu et al., SparseOcc, 2024), which scores only the surfaces that a LiDAR would see."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from ringvox.devices import in_threads, tally, uncompiled
from ringvox.jit import cached_jit
from ringvox.structures import FREE, NOISE, LabelSpace, Occupancy, RayTruth

THRESHOLDS = (1, 2, 4)  # metres of error in depth
_HIGHEST_PITCH = 0.21  # radians; that of nuScenes' top beam
_MOST_THREADS = 16


class RayIoU(Metric):
    """RayIoU, pooled over all frames. Rays that are free or noise in the truth are not scored."""

    higher_is_better = True
    is_differentiable = False
    full_state_update = False
    counts: Tensor

    def __init__(self, label_space: LabelSpace, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("counts", no_rays(label_space), dist_reduce_fx="sum")

    def update(self, preds: Occupancy, target: Occupancy, origins: Tensor) -> None:
        """Add one frame, with a `target` that has no visibility mask, and its (K, 3) origins."""
        add_rays(self.counts, preds, RayTruth(target, origins))

    def compute(self) -> dict[str, Tensor]:
        """Return `rayiou_1m`, `_2m` and `_4m`, which are means over classes, and their mean."""
        return ray_figures(self.counts)


def no_rays(label_space: LabelSpace) -> Tensor:
    """Return zeroed ray counts of shape (5, classes + 1).

    The rows count rays in the truth, in the prediction, and correct within each threshold.
    """
    return torch.zeros(2 + len(THRESHOLDS), len(label_space.names), dtype=torch.long)


@uncompiled
def add_rays(counts: Tensor, prediction: Occupancy, truth: RayTruth) -> None:
    """Cast one frame's rays through its prediction and its truth, and add them to `counts`."""
    guess, guessed_depth = cast(prediction, truth.origins)
    actual, depth = cast(truth.occupancy, truth.origins)
    scored = (actual != FREE) & (actual != NOISE)
    right = scored & (guess == actual)
    error = (guessed_depth - depth).abs()
    rows = actual[scored], guess[scored], *(actual[right & (error < each)] for each in THRESHOLDS)
    tallies = torch.stack([tally(classes, NOISE + 1) for classes in rows])
    counts += tallies[:, : counts.shape[1]].to(counts.device)


def ray_figures(counts: Tensor) -> dict[str, Tensor]:
    """Turn ray counts into the mean IoU of the classes present at each threshold, and overall."""
    counts = counts[:, 1:].cpu().double()
    means = (counts[2:] / (counts[0] + counts[1] - counts[2:])).nanmean(1)
    each = {f"rayiou_{metres}m": mean for metres, mean in zip(THRESHOLDS, means, strict=True)}
    return {"rayiou": means.mean(), **each}


@cache
def directions() -> NDArray[np.float64]:
    """Return RayIoU's (14,040, 3) unit vectors: 39 pitches at each of 360 azimuths.

    The lowest ten pitches meet the road at even steps.
    """
    pitches = list(np.arctan(np.arange(1, 11)) - np.pi / 2)
    while pitches[-1] < _HIGHEST_PITCH:
        pitches.append(2 * pitches[-1] - pitches[-2])
    pitch, azimuth = np.meshgrid(pitches, np.radians(np.arange(360)), indexing="ij")
    parts = np.cos(pitch) * np.cos(azimuth), np.cos(pitch) * np.sin(azimuth), np.sin(pitch)
    return np.stack(parts, -1).reshape(-1, 3)


def cast(occupancy: Occupancy, origins: Tensor) -> tuple[Tensor, Tensor]:
    """Cast rays in all `directions` from each of (K, 3) origins, to the first occupied voxel.

    Returns two (K x 14,040,) CPU tensors: that voxel's class, or free if there is none, and the
    distance in metres at which the ray leaves it.
    """
    grid = occupancy.grid
    rays = directions()
    starts = (origins.cpu().double().numpy() - grid.origin) / grid.voxel_size
    classes = np.full((len(starts), len(rays)), FREE, np.uint8)
    depths = np.zeros(classes.shape)
    labels = occupancy.dense().cpu().numpy()
    in_threads(_walk, labels, starts, rays, classes, depths, most=_MOST_THREADS)
    metres = depths.ravel() * grid.voxel_size
    return torch.from_numpy(classes.ravel()).long(), torch.from_numpy(metres)


@cached_jit(nogil=True, error_model="numpy")
def _walk(
    labels: NDArray, starts: NDArray, rays: NDArray, classes: NDArray, depths: NDArray,
    thread: int, threads: int,
) -> None:  # fmt: skip
    """Fill `classes` and `depths` (in voxels) for this thread's rays, by Amanatides and Woo's walk.

    A ray may start outside the grid, and enter it later.
    """
    nx, ny, nz = labels.shape
    for origin in range(len(starts)):
        for ray in range(thread, len(rays), threads):
            x, step_x, next_x, gap_x = _start_on_axis(starts[origin, 0], rays[ray, 0])
            y, step_y, next_y, gap_y = _start_on_axis(starts[origin, 1], rays[ray, 1])
            z, step_z, next_z, gap_z = _start_on_axis(starts[origin, 2], rays[ray, 2])
            while not (
                _has_left(x, step_x, nx) or _has_left(y, step_y, ny) or _has_left(z, step_z, nz)
            ):
                if 0 <= x < nx and 0 <= y < ny and 0 <= z < nz and labels[x, y, z] != FREE:
                    classes[origin, ray] = labels[x, y, z]
                    depths[origin, ray] = min(next_x, next_y, next_z)
                    break
                if next_z <= next_x and next_z <= next_y:  # ties step z, then y
                    z, next_z = z + step_z, next_z + gap_z
                elif next_y <= next_x:
                    y, next_y = y + step_y, next_y + gap_y
                else:
                    x, next_x = x + step_x, next_x + gap_x


@numba.njit(inline="always", error_model="numpy")
def _start_on_axis(start: float, direction: float) -> tuple[int, int, float, float]:
    """Return a ray's index and step on one axis, and its lengths to and between voxel faces."""
    index = np.floor(start)
    gap = 1 / abs(direction)
    if direction >= 0:
        return int(index), 1, (index + 1 - start) * gap, gap
    return int(index), -1, (start - index) * gap, gap


@numba.njit(inline="always")
def _has_left(index: int, step: int, size: int) -> bool:
    return index >= size if step > 0 else index < 0
