"""One frame's confusion of voxels, by range. Only listed voxels are visited: the rest are free."""

from functools import cache

import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.devices import on_host, tally
from ringvox.geometry import planar_range
from ringvox.jit import cached_jit
from ringvox.structures import FREE, Grid, Occupancy

_BAND = 10  # metres of range, seen from above
BANDS = ("0-10m", "10-20m", "20-30m", "30-40m", "40-50m", "50m+")


def count_listed(prediction: Occupancy, truth: Occupancy, classes: int) -> Tensor:
    """(bands, classes + 1, classes) by truth, whose last row is noise, and by prediction.

    The count of free against free means nothing.
    """
    grid, bands = truth.grid, _column_bands(truth.grid, truth.labels.device)
    counts = truth.labels.new_zeros(len(BANDS), classes + 1, classes)
    scratch = truth.labels.new_zeros(grid.shape, dtype=torch.uint8)
    if on_host(counts):
        arrays = prediction.voxels, prediction.labels, truth.voxels, truth.labels, bands, scratch
        _count(*(array.contiguous().numpy() for array in arrays), counts.numpy())
        return counts
    at_truth, at_guess = grid.flatten(truth.voxels), grid.flatten(prediction.voxels)
    guessed = scratch.view(-1).scatter_(0, at_guess, prediction.labels.byte())[at_truth]
    spurious = scratch.view(-1).scatter_(0, at_truth, FREE)[at_guess]
    pairs = torch.cat([truth.labels.clamp(max=classes) * classes + guessed, spurious])
    band = bands.view(-1)[torch.cat([at_truth, at_guess]) // grid.shape[2]].long()
    return tally(pairs.add_(band, alpha=counts[0].numel()), counts.numel()).view_as(counts)


@cached_jit(nogil=True, boundscheck=True)
def _count(
    guessed: NDArray,
    guesses: NDArray,
    actual: NDArray,
    truths: NDArray,
    bands: NDArray,
    scratch: NDArray,
    counts: NDArray,
) -> None:
    for row in range(len(guesses)):
        scratch[guessed[row, 0], guessed[row, 1], guessed[row, 2]] = guesses[row]
    for row in range(len(truths)):
        x, y, z = actual[row, 0], actual[row, 1], actual[row, 2]
        counts[bands[x, y], min(truths[row], counts.shape[2]), scratch[x, y, z]] += 1
        scratch[x, y, z] = FREE  # which leaves the predictions that truly are free
    for row in range(len(guesses)):
        x, y, z = guessed[row, 0], guessed[row, 1], guessed[row, 2]
        counts[bands[x, y], FREE, scratch[x, y, z]] += 1


@cache
def _column_bands(grid: Grid, device: torch.device) -> Tensor:
    """(X, Y) the range band of each column's centre."""
    bands = (planar_range(grid.columns(device)) / _BAND).byte().clamp(max=len(BANDS) - 1)
    return bands.view(grid.shape[:2])
