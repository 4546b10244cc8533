"""The same exact search for a GPU: by Triton's kernel, or else in whole-tensor operations.

Points are sorted by region and along a Z-order curve, and cut into runs. A point's own run bounds
its k-th distance, and then only runs whose boxes come within that bound are searched.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringvox.devices import constant
from ringvox.nn.curves import spread_bits
from ringvox.sparse.choice import uses_triton

_RUN = 64  # points
_SLAB = 4096  # pairs of runs compared at once, which takes 134 MB a tensor
_BOXES = 1 << 22  # pairs of boxes compared at once, which takes as much
_TIE_SCALE = 1e-5  # as a fourth coordinate, in metres, intensity then only breaks ties
_CURVE_STEP, _CURVE_BITS = 0.1, 12  # the curve spans 400 m; beyond it, the search is only slower


def nearest_on_device(
    xyz: Tensor, intensity: Tensor, region: Tensor, frame: Tensor, k: int, reach: float
) -> tuple[Tensor, Tensor]:
    """(N, k) squared distances, inf where none is in reach, and squared steps in intensity.

    Each `frame` (N,) has regions of its own. All of a batch's scans are searched at once.
    """
    order = (_curve(xyz) + (frame << 3 * _CURVE_BITS)).argsort()
    region, by_region = region[order].sort(stable=True)
    order = order[by_region]
    frame, points = frame[order], torch.column_stack([xyz, intensity])[order]
    group = pad(((region.diff() != 0) | (frame.diff() != 0)).cumsum(0), (1, 0))
    if uses_triton(group):
        from ringvox.sparse.fused.neighbours import nearest

        return nearest(points, group, order, k, constant([reach**2], points))
    others, in_reach = _search_runs(
        points * constant([1, 1, 1, _TIE_SCALE], points), group, order, k, reach
    )
    squared = (xyz[:, None] - xyz[others]).square().sum(2).where(in_reach, torch.inf)
    return squared.float(), (intensity[:, None] - intensity[others]).square().float()


def _search_runs(
    flat: Tensor, group: Tensor, order: Tensor, k: int, reach: float
) -> tuple[Tensor, Tensor]:
    """(N, k) in the points' own order: the neighbours' rows, and whether they are in reach."""
    count, size = len(flat), max(_RUN, 2 * k)
    # The last run is filled with NaN, which is nearer than nothing.
    points = pad(flat, (0, 0, 0, -count % size), value=torch.nan).view(-1, size, 4)
    regions = pad(group.double(), (0, -count % size), value=torch.nan).view(-1, size)

    def distances(runs: Tensor, others: Tensor) -> Tensor:
        steps = (points[runs, :, None, axis] - points[others, None, :, axis] for axis in range(4))
        total = sum(step.square_() for step in steps)
        return torch.where(regions[runs, :, None] == regions[others, None, :], total, torch.inf)

    runs = torch.arange(len(points), device=flat.device)
    itself = torch.eye(size, dtype=torch.bool, device=flat.device)
    slabs = (distances(part, part).masked_fill_(itself, torch.inf) for part in runs.split(_SLAB))
    own, within = map(torch.cat, zip(*(each.topk(k, largest=False) for each in slabs), strict=True))
    bound = own[..., -1].clamp(max=reach**2).masked_fill(regions.isnan(), 0)
    rows = torch.arange(own.shape[0] * size, device=flat.device).repeat_interleave(k)
    found = [(rows, (within + size * runs[:, None, None]).flatten(), own.flatten())]
    for slab in _runs_in_reach(points, regions, bound).split(_SLAB):
        near, far = slab.unbind(1)
        total = distances(near, far)
        pair, i, j = (total < bound[near, :, None]).nonzero().unbind(1)
        found.append((near[pair] * size + i, far[pair] * size + j, total[pair, i, j]))

    rows, others, totals = map(torch.cat, zip(*found, strict=True))
    ranked = totals.argsort()
    rows, by_row = rows[ranked].sort(stable=True)
    firsts = torch.searchsorted(rows, order.argsort())  # in the points' own order
    chosen = ranked[by_row[firsts[:, None] + torch.arange(k, device=flat.device)]]
    return order[others[chosen].clamp(max=count - 1)], totals[chosen] < reach**2


def _curve(xyz: Tensor) -> Tensor:
    """(N,) positions along a Z-order curve."""
    cells = (xyz / _CURVE_STEP + 2 ** (_CURVE_BITS - 1)).clamp(0, 2**_CURVE_BITS - 1).long()
    return (_spread(xyz.device)[cells] << constant((0, 1, 2), cells)).sum(1)


@cache
def _spread(device: torch.device) -> Tensor:
    """Each cell's `spread_bits`, so that a step needs one lookup."""
    return spread_bits(torch.arange(2**_CURVE_BITS, device=device))


def _runs_in_reach(points: Tensor, regions: Tensor, bound: Tensor) -> Tensor:
    """(P, 2) pairs of different runs that share a region, and whose boxes are within the bound."""
    values = torch.cat([points[..., :3], regions[..., None]], 2)
    low, high = values.nan_to_num(torch.inf).amin(1), values.nan_to_num(-torch.inf).amax(1)

    reach, pairs, runs = bound.amax(1), [], torch.arange(len(points), device=points.device)
    for part in runs.split(max(_BOXES // len(runs), 1)):
        gaps = torch.maximum(low - high[part, None], low[part, None] - high).clamp_(min=0)
        near = (gaps[..., :3].square_().sum(2) < reach[part, None]) & (gaps[..., 3] == 0)
        first, second = (near & (part[:, None] != runs)).nonzero().unbind(1)
        pairs.append(torch.stack([part[first], second], 1))
    return torch.cat(pairs)
