"""From the gaps between neighbours to RAPiD's rows: once for a CPU, and once for a GPU."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringvox.jit import cached_jit

_COLUMNS = 256  # points at once, in loops that the compiler vectorises


def scan_range(lows: Tensor, highs: Tensor, frame: Tensor, frames: int) -> tuple[Tensor, Tensor]:
    """(N,) each: the least of the `lows` in a point's scan, and the greatest of the `highs`."""
    if frames == 1:
        return lows.min(), highs.max()
    offsets = torch.searchsorted(frame, torch.arange(frames + 1, device=frame.device))
    least = torch.segment_reduce(lows, "min", offsets=offsets, unsafe=True)
    return least[frame], torch.segment_reduce(highs, "max", offsets=offsets, unsafe=True)[frame]


def rows_on_device(
    squared: Tensor,
    contrast: Tensor,
    counts: Tensor,
    frame: Tensor,
    frames: int,
    reach: float,
    geometry: bool,
) -> Tensor:
    """(N, k) from (N, k) squared gaps in space and in intensity, and each point's own k (N,)."""
    slots = torch.arange(squared.shape[1], device=squared.device)
    wanted = slots < counts[:, None]
    found = wanted & (squared < torch.inf)
    least, greatest = scan_range(
        squared[:, 0], (squared * found).nan_to_num(0).amax(1), frame, frames
    )
    slope_of_g = (greatest.sqrt() - least.sqrt())[..., None]
    rho = (slope_of_g.square() * contrast).add_(squared, alpha=int(geometry))
    rho = rho.sqrt_().masked_fill_(~found, reach).clamp_(max=reach)
    rho = rho.masked_fill_(~wanted, torch.inf).sort(1).values
    return rho.gather(1, slots.minimum(counts[:, None] - 1))


@cached_jit(nogil=True, error_model="numpy")
def rows_on_host(
    order: NDArray,
    squared: NDArray,
    contrast: NDArray,
    counts: NDArray,
    reach: float,
    geometry: bool,
) -> NDArray[np.float32]:
    """The same, from `neighbours.Gaps`."""
    (k, count), counts = squared.shape, counts[order]
    least, greatest = np.inf, 0.0
    for point in range(count):
        last = counts[point] - 1
        while last and squared[last, point] == np.inf:
            last -= 1
        if squared[last, point] < np.inf:
            least, greatest = min(least, squared[0, point]), max(greatest, squared[last, point])
    slope_of_g = math.sqrt(greatest) - math.sqrt(least) if least < np.inf else 0.0

    rows, rho = np.empty((count, k), np.float32), np.empty((k, _COLUMNS), np.float32)
    weight, far, endless = np.float32(slope_of_g**2), np.float32(reach), np.float32(np.inf)
    new = np.empty(_COLUMNS, np.float32)
    for first in range(0, count, _COLUMNS):
        span, width = slice(first, first + _COLUMNS), min(_COLUMNS, count - first)
        wanted, targets = counts[span], order[span]
        for slot in range(k):
            gaps, contrasts = squared[slot, span], contrast[slot, span]
            for i in range(width):
                value = np.sqrt(gaps[i] * np.float32(geometry) + weight * contrasts[i])
                new[i] = value if value < far else far  # NaN is not
            for i in range(width):
                new[i] = new[i] if slot < wanted[i] else endless
            for place in range(slot):  # an insertion sort
                for i in range(width):
                    a, b = rho[place, i], new[i]
                    rho[place, i], new[i] = (b if b < a else a), (a if b < a else b)
            for i in range(width):
                rho[slot, i] = new[i]
        for i in range(width):
            target, last = np.uint64(targets[i]), wanted[i] - 1
            for slot in range(k):
                rows[target, slot] = rho[np.uint64(min(slot, last)), i]
    return rows
