"""Exact nearest neighbours within regions on a CPU, without an n x n matrix."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringvox.devices import in_threads
from ringvox.neighbours.azimuth_walk import walk_by_azimuth
from ringvox.neighbours.lanes import LANES
from ringvox.neighbours.tree_search import build_tree, search_tree

_LONGEST_WALK = 6000  # points in a region; a laser ring has fewer


class Gaps(NamedTuple):
    """From each point to its nearest others, nearest first. Column c is the point `order[c]`."""

    order: NDArray[np.int64]  # (N,)
    squared: NDArray[np.float32]  # (k, N) distances squared; inf where there is none in reach
    contrast: NDArray[np.float32]  # (k, N) differences in intensity, squared


def nearest_in_region(
    xyz: NDArray, intensity: NDArray, region: NDArray, k: int, reach: float
) -> Gaps:
    """Of two at the same distance, the one closer in `intensity` (N,), in [0, 1], comes first."""
    if region.dtype.kind in "iu" and len(region) and 0 <= region.min() <= region.max() < 2**16:
        region = region.astype(np.uint16)  # which sorts in linear time
    order = region.argsort(kind="stable")
    grouped = region[order]
    stops = [*(np.flatnonzero(grouped[1:] != grouped[:-1]) + 1), len(order)]
    squared, contrast = np.empty((2, k, len(order)), np.float32)
    # The largest first, so that the threads end together.
    spans = sorted(pairwise([0, *stops] if len(order) else []), key=lambda span: span[0] - span[1])
    remaining, trees = iter(spans), {}

    def walk_or_build(*_: int) -> None:
        for start, stop in remaining:
            if stop - start <= _LONGEST_WALK:
                walk_by_azimuth(xyz, intensity, order[start:stop], reach, squared, contrast, start)
            else:
                trees[start] = build_tree(xyz, intensity, order[start:stop])

    in_threads(walk_or_build, most=len(order) // 4096)
    for start, tree in trees.items():
        in_threads(
            search_tree, *tree, reach, squared, contrast, start, LANES, most=len(order) // 4096
        )
    return Gaps(order, squared, contrast)
