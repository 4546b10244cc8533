"""Exact nearest neighbours within regions, without an n x n matrix.

Points are (x, y, z, w), where w is the reflectivity scaled so far down that it only breaks ties.
"""

import numba
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

_TIE_SCALE = 1e-5  # metres for the whole range of reflectivity
_LONGEST_WALK = 6000  # points in a region; a laser ring has fewer


def nearest_in_region(
    xyz: NDArray[np.float64], shade: NDArray[np.float64], region: NDArray, k: int, reach: float
) -> NDArray[np.int64]:
    """(N, k) rows of each point's nearest others within `reach`, nearest first; -1 for none.

    Of two at the same distance, the one closer in `shade` (N,), in [0, 1], comes first.
    """
    _, region, sizes = np.unique(region, return_inverse=True, return_counts=True)
    # By region, then by azimuth, which spans less than 8.
    order = np.argsort(region * 8.0 + np.arctan2(xyz[:, 1], xyz[:, 0]))
    points = np.column_stack([xyz, shade * _TIE_SCALE])[order]
    found = np.empty((len(xyz), k), np.int64)
    for stop, size in zip(sizes.cumsum(), sizes, strict=True):
        span = slice(stop - size, stop)
        search = _walk_by_azimuth if size <= _LONGEST_WALK else _search_tree
        found[order[span]] = np.append(order[span], -1)[search(points[span], k, reach)]
    return found


def _search_tree(points: NDArray[np.float64], k: int, reach: float) -> NDArray[np.int64]:
    tree = cKDTree(points, balanced_tree=False)
    _, rows = tree.query(points, k + 1, distance_upper_bound=reach)
    # The first is the point itself, or a twin in all four values, which comes to the same.
    return rows[:, 1:]


@numba.njit(cache=True, nogil=True)
def _walk_by_azimuth(points: NDArray[np.float64], k: int, reach: float) -> NDArray[np.int64]:
    """Walk outward both ways round `points`, which are sorted by azimuth.

    A point at planar range r is at least r sin(gap) from any point a gap further round, so a walk
    ends when that exceeds the k-th best distance.
    """
    count = len(points)
    found = np.full((count, k), -1, np.int64)
    best = np.empty(k)  # squared distances
    for row in range(count):
        x, y, z, w = points[row]
        best[:] = reach * reach
        ahead, behind, unseen = row, row, count - 1
        going_ahead = going_behind = True
        while unseen and (going_ahead or going_behind):
            forward = going_ahead and (unseen % 2 == 0 or not going_behind)
            other = ahead + 1 if forward else behind - 1
            other = 0 if other == count else count - 1 if other < 0 else other
            ox, oy, oz, ow = points[other, 0], points[other, 1], points[other, 2], points[other, 3]

            if x * ox + y * oy < 0:  # past a quarter turn, the axis itself is nearer
                too_far = x * x + y * y > best[k - 1]
            else:
                too_far = (x * oy - y * ox) ** 2 > best[k - 1] * (ox * ox + oy * oy)
            if forward:
                going_ahead, ahead = not too_far, other
            else:
                going_behind, behind = not too_far, other
            unseen -= 1

            distance = (x - ox) ** 2 + (y - oy) ** 2 + (z - oz) ** 2 + (w - ow) ** 2
            slot = k - 1
            if distance < best[slot]:
                while slot and distance < best[slot - 1]:
                    best[slot], found[row, slot] = best[slot - 1], found[row, slot - 1]
                    slot -= 1
                best[slot], found[row, slot] = distance, other
    return found
