"""The neighbour search on a GPU: by the Triton kernel, or else in whole-tensor operations.

Points are sorted by region and along a Z-order curve, and cut into runs of equal length. The k-th
nearest point in a point's own run bounds the distance to its k-th neighbour. Only the runs whose
bounding boxes come within that bound are then searched.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringvox.devices import constant, tensor_cache
from ringvox.sparse.choice import uses_triton

_RUN_LENGTH = 64  # points
_RUN_PAIRS_AT_ONCE = 4096  # which takes 134 MB a tensor
_BOX_PAIRS_AT_ONCE = 1 << 22  # which takes as much
_TIE_SCALE = 1e-5  # metres; as a fourth coordinate at this scale, reflectivity only breaks ties
_CURVE_CELL = 0.1  # metres
_CURVE_BITS = 12  # the curve spans 400 m; beyond that the search is slower, but still exact


def nearest_on_gpu(
    xyz: Tensor, reflectivity: Tensor, region: Tensor, frame: Tensor, k: int, max_distance: float
) -> tuple[Tensor, Tensor]:
    """Run `neighbours.nearest_neighbours` on the tensors' device, for all scans at once."""
    order = (_z_order(xyz) + (frame << 3 * _CURVE_BITS)).argsort()
    region, by_region = region[order].sort(stable=True)
    order = order[by_region]
    points = torch.column_stack([xyz, reflectivity])[order]
    # Each region of each scan is a group with a number of its own.
    group = pad(((region.diff() != 0) | (frame[order].diff() != 0)).cumsum(0), (1, 0))
    if uses_triton(group):
        from ringvox.sparse.backends.triton_backend.neighbours import nearest

        return nearest(points, group, order, k, constant([max_distance**2], points))
    points = points * constant([1, 1, 1, _TIE_SCALE], points)
    neighbours, found = _search_runs(points, group, order, k, max_distance)
    distances = (xyz[:, None] - xyz[neighbours]).square().sum(2).where(found, torch.inf)
    differences = (reflectivity[:, None] - reflectivity[neighbours]).square()
    return distances.float(), differences.float()


def _z_order(xyz: Tensor) -> Tensor:
    """Return the (N,) positions of (N, 3) points along a Z-order curve."""
    cells = (xyz / _CURVE_CELL + 2 ** (_CURVE_BITS - 1)).clamp(0, 2**_CURVE_BITS - 1).long()
    return (_spread_table(xyz.device)[cells] << constant((0, 1, 2), cells)).sum(1)


@tensor_cache(16)
def _spread_table(device: torch.device) -> Tensor:
    """Tabulate every cell index of one axis with two zero bits inserted after each of its bits."""
    cells = torch.arange(2**_CURVE_BITS, device=device)[:, None]
    bits = torch.arange(_CURVE_BITS, device=device)
    return ((cells >> bits & 1) << 3 * bits).sum(1)


def _search_runs(
    points: Tensor, group: Tensor, order: Tensor, k: int, max_distance: float
) -> tuple[Tensor, Tensor]:
    """Find the neighbours of (N, 4) sorted points, where point i is row `order[i]` of the batch.

    Returns:
        Two (N, k) tensors in the batch's order: the neighbours' rows in the batch, and whether
        each neighbour is within `max_distance`.
    """
    count = len(points)
    device = points.device
    length = max(_RUN_LENGTH, 2 * k)
    # The last run is padded with NaN, which is never nearer than anything.
    runs = pad(points, (0, 0, 0, -count % length), value=torch.nan).view(-1, length, 4)
    groups = pad(group.double(), (0, -count % length), value=torch.nan).view(-1, length)

    def squared_distances(first: Tensor, second: Tensor) -> Tensor:
        """Compare P pairs of runs point by point. The result is (P, length, length)."""
        offsets = (runs[first, :, None, axis] - runs[second, None, :, axis] for axis in range(4))
        total = sum(offset.square_() for offset in offsets)
        return torch.where(groups[first, :, None] == groups[second, None, :], total, torch.inf)

    # A candidate is a point, a neighbour and their squared distance. First come each point's k
    # nearest in its own run.
    run_index = torch.arange(len(runs), device=device)
    itself = torch.eye(length, dtype=torch.bool, device=device)
    in_own_run = [
        squared_distances(chunk, chunk).masked_fill_(itself, torch.inf).topk(k, largest=False)
        for chunk in run_index.split(_RUN_PAIRS_AT_ONCE)
    ]
    distances, places = map(torch.cat, zip(*in_own_run, strict=True))
    rows = torch.arange(len(runs) * length, device=device).repeat_interleave(k)
    neighbours = places + length * run_index[:, None, None]
    candidates = [(rows, neighbours.flatten(), distances.flatten())]

    # Then come the points of other runs that are nearer than the k-th of those.
    bound = distances[..., -1].clamp(max=max_distance**2).masked_fill(groups.isnan(), 0)
    for pairs in _nearby_runs(runs, groups, bound).split(_RUN_PAIRS_AT_ONCE):
        first, second = pairs.unbind(1)
        distances = squared_distances(first, second)
        pair, i, j = (distances < bound[first, :, None]).nonzero().unbind(1)
        candidates.append(
            (first[pair] * length + i, second[pair] * length + j, distances[pair, i, j])
        )

    # Sort the candidates by point and then by distance, and take each point's first k.
    rows, neighbours, distances = map(torch.cat, zip(*candidates, strict=True))
    by_distance = distances.argsort()
    rows, by_row = rows[by_distance].sort(stable=True)
    starts = torch.searchsorted(rows, order.argsort())
    chosen = by_distance[by_row[starts[:, None] + torch.arange(k, device=device)]]
    return order[neighbours[chosen].clamp(max=count - 1)], distances[chosen] < max_distance**2


def _nearby_runs(runs: Tensor, groups: Tensor, bound: Tensor) -> Tensor:
    """List the (P, 2) pairs of different runs in which the second may hold neighbours of the first.

    Such runs share a group, and the squared distance between their bounding boxes is below the
    `bound` (runs, length) of some point in the first.
    """
    values = torch.cat([runs[..., :3], groups[..., None]], 2)
    low = values.nan_to_num(torch.inf).amin(1)
    high = values.nan_to_num(-torch.inf).amax(1)
    run_bound = bound.amax(1)
    run_index = torch.arange(len(runs), device=runs.device)
    pairs = []
    for chunk in run_index.split(max(_BOX_PAIRS_AT_ONCE // len(runs), 1)):
        gaps = torch.maximum(low - high[chunk, None], low[chunk, None] - high).clamp_(min=0)
        near = (gaps[..., :3].square_().sum(2) < run_bound[chunk, None]) & (gaps[..., 3] == 0)
        first, second = (near & (chunk[:, None] != run_index)).nonzero().unbind(1)
        pairs.append(torch.stack([chunk[first], second], 1))
    return torch.cat(pairs)
