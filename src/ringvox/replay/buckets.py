"""Chooses the fixed sizes, or bucket, that a batch is padded to.

A bucket has a size for the points and one for each level's voxels. These do not rise and fall
together, so a fixed ladder of sizes would give hundreds of buckets. The batches themselves found
them instead.
"""

from collections.abc import Collection, Sequence
from math import ceil

Bucket = tuple[int, ...]

_MOST_PADDING = 0.15  # of a batch's rows; beyond this, a new bucket is worth its capture
_MULTIPLE = 128  # of every size, so that all buckets suit the same compiled kernels
# A new bucket's room above its first batch. Coarse levels vary most, and cost the fewest rows.
_FINE_ROOM, _COARSE_ROOM = 0.04, 0.15


def choose_bucket(sizes: Sequence[int], known: Collection[Bucket], may_add: bool = True) -> Bucket:
    """Return the smallest known bucket that holds `sizes`, or a new one if that would be wasteful.

    A bucket has at least one spare row in each size. Without `may_add`, a new bucket is made only
    if no known one is large enough.
    """
    fitting = (each for each in known if all(a < b for a, b in zip(sizes, each, strict=True)))
    best = min(fitting, key=sum, default=None)
    rooms = (_COARSE_ROOM + (_FINE_ROOM - _COARSE_ROOM) * size / max(*sizes, 1) for size in sizes)
    wanted = (size * (1 + room) + 1 for size, room in zip(sizes, rooms, strict=True))
    new = tuple(ceil(size / _MULTIPLE) * _MULTIPLE for size in wanted)
    if best is None:
        return new
    is_wasteful = sum(best) > max((1 + _MOST_PADDING) * sum(sizes), sum(new))
    return new if is_wasteful and may_add else best
