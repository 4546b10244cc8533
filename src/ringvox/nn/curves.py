"""Space-filling curves, which put each scan's voxels in a line and keep neighbours close."""

from torch import Tensor

from ringvox.nn.pooling import group_max, group_min
from ringvox.sparse import VoxelSet
from ringvox.structures import MAX_FRAMES

CURVES = 4  # Z-order and Hilbert's, each also with x and y exchanged

_FRAME_SHIFT = 54  # three coordinates of 18 bits


def order_along(voxels: VoxelSet, curve: int) -> Tensor:
    """(V,) rows, frame by frame. A frame's order does not depend on the others."""
    frame = voxels.frame
    coords = voxels.coords - group_min(voxels.coords, frame, MAX_FRAMES)[frame]
    x, y, z = coords.unbind(1)
    axes = [y, x, z] if curve % 2 else [x, y, z]
    if curve >= 2:
        axes = _hilbert(axes, group_max(coords, frame, MAX_FRAMES).amax(1)[frame] + 1)
    first, second, third = map(spread_bits, axes)
    return (frame << _FRAME_SHIFT | first << 2 | second << 1 | third).argsort()


def _hilbert(axes: list[Tensor], size: Tensor) -> list[Tensor]:
    """Skilling's transform (2004): interleaved, the results are the place along the curve.

    Each voxel's curve fills the smallest cube of 2^n that is larger than its `size` (V,).
    """
    levels = (
        [1 << bit for bit in range(int(size.max()).bit_length() - 1, 0, -1)] if len(size) else []
    )
    for level in levels:
        lower = (size >= level) * (level - 1)
        for axis in range(3):
            inverted = (axes[axis] & level) != 0
            exchanged = (axes[0] ^ axes[axis]) & lower * ~inverted
            axes[axis] = axes[axis] ^ exchanged
            axes[0] = axes[0] ^ exchanged ^ lower * inverted
    x, y, z = axes[0], axes[0] ^ axes[1], axes[0] ^ axes[1] ^ axes[2]
    carry = z >> 1  # the parity of all the higher bits
    for shift in (1, 2, 4, 8, 16):
        carry = carry ^ carry >> shift
    return [x ^ carry, y ^ carry, z ^ carry]


def spread_bits(values: Tensor) -> Tensor:
    """With two zeros after each bit."""
    for shift, mask in _SPREADS:
        values = (values | values << shift) & mask
    return values


_SPREADS = [
    (2 * run, sum(1 << (bit // run * 3 * run + bit % run) for bit in range(_FRAME_SHIFT // 3)))
    for run in (16, 8, 4, 2, 1)
]
