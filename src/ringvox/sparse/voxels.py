"""The occupied voxels of a batch at one resolution, and the kernel maps that start from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from math import prod

import torch
from torch import Tensor

from ringvox.errors import ConfigError
from ringvox.sparse.kernel_map import KernelMap, Side

Shape = tuple[int, int, int]

# A key packs the frame and three coordinates into one int64 that sorts as they do.
_BITS = 18
_BIAS = 1 << (_BITS - 1)
_LIMIT = _BIAS - 64  # leaves room for a kernel's reach
_MAX_FRAMES = 1 << (63 - 3 * _BITS)


class VoxelSet:
    """V distinct voxels in sorted order. Each kernel map is built on first use and then kept.

    An axis with a period wraps: its coordinates count modulo the period. 0 means no wrapping.
    """

    def __init__(self, keys: Tensor, periods: Shape) -> None:
        self.keys = keys
        self.periods = periods
        self.frame = keys >> (3 * _BITS)  # (V,)
        fields = [keys >> (2 * _BITS), keys >> _BITS, keys]
        self.coords = (torch.stack(fields, 1) & ((1 << _BITS) - 1)) - _BIAS  # (V, 3)
        self._maps: dict[tuple[Shape, Shape], KernelMap] = {}
        self._coarser: dict[Shape, tuple[VoxelSet, Tensor]] = {}

    @classmethod
    def of(
        cls, frame: Tensor, coords: Tensor, periods: Shape = (0, 0, 0)
    ) -> tuple["VoxelSet", Tensor]:
        """The set that holds (N, 3) integer `coords`, and the row in it of each (N,).

        Coordinates beyond about 131,000 (6.5 km at 5 cm) count as that limit.
        """
        if len(frame) and int(frame.max()) >= _MAX_FRAMES:
            raise ConfigError(f"A device takes at most {_MAX_FRAMES} frames. Lower the batch size.")
        coords = coords.clamp(-_LIMIT, _LIMIT)
        keys = frame << (3 * _BITS)
        for axis in range(3):
            keys = keys + _key_field(coords[:, axis], axis, periods)
        keys, rows = keys.unique(return_inverse=True)
        return cls(keys, periods), rows

    def __len__(self) -> int:
        return len(self.keys)

    def coarser(self, stride: Shape) -> tuple["VoxelSet", Tensor]:
        """The set of floor(coords / stride), and the row in it of each of these voxels (V,)."""
        if stride not in self._coarser:
            if any(period % step for period, step in zip(self.periods, stride, strict=True)):
                raise ConfigError(f"Stride {stride} does not divide the periods {self.periods}.")
            a, b, c = (period // step for period, step in zip(self.periods, stride, strict=True))
            coords = self.coords // self.coords.new_tensor(stride)
            self._coarser[stride] = VoxelSet.of(self.frame, coords, (a, b, c))
        return self._coarser[stride]

    def around(self, frame: Tensor, anchors: Tensor, kernel: Shape) -> Iterator[Tensor]:
        """For each tap, the rows (Q,) at `anchors` + tap - (kernel - 1) // 2; -1 where empty."""
        steps = [
            [_key_field(anchors[:, axis] + tap - (size - 1) // 2, axis, self.periods)
             for tap in range(size)]
            for axis, size in enumerate(kernel)
        ]  # fmt: skip
        # The extra key is never wanted, and lets a search run off the end.
        padded = torch.cat([self.keys, self.keys.new_tensor([-1])])
        base = frame << (3 * _BITS)
        for first, second, third in product(*steps):
            wanted = base + first + second + third
            rows = torch.searchsorted(self.keys, wanted)
            yield torch.where(padded.index_select(0, rows) == wanted, rows, -1)

    def kernel_map(self, kernel: Shape, stride: Shape = (1, 1, 1)) -> KernelMap:
        """The map onto this same set at stride 1, else onto `coarser(stride)`."""
        if (kernel, stride) not in self._maps:
            self._maps[kernel, stride] = self._build_map(kernel, stride)
        return self._maps[kernel, stride]

    def _build_map(self, kernel: Shape, stride: Shape) -> KernelMap:
        target = self if stride == (1, 1, 1) else self.coarser(stride)[0]
        # In a centred kernel on one set, opposite taps hold the same pairs, reversed.
        centred = target is self and all(size % 2 for size in kernel)
        searched = prod(kernel) // 2 if centred else prod(kernel)
        anchors = target.coords * target.coords.new_tensor(stride)
        inputs, outputs = [], []
        for rows in islice(self.around(target.frame, anchors, kernel), searched):
            outputs.append((rows >= 0).nonzero()[:, 0])
            inputs.append(rows.index_select(0, outputs[-1]))
        if centred:
            none = self.keys[:0]
            inputs, outputs = [*inputs, none, *outputs[::-1]], [*outputs, none, *inputs[::-1]]
        identity_tap = searched if centred else None
        return KernelMap(Side(inputs, len(self)), Side(outputs, len(target)), identity_tap)


def _key_field(coordinate: Tensor, axis: int, periods: Shape) -> Tensor:
    if periods[axis]:
        coordinate = coordinate % periods[axis]
    return (coordinate + _BIAS) << ((2 - axis) * _BITS)


@dataclass(frozen=True)
class SparseTensor:
    features: Tensor  # (V, C)
    voxels: VoxelSet

    def with_features(self, features: Tensor) -> "SparseTensor":
        return SparseTensor(features, self.voxels)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        assert other.voxels is self.voxels
        return self.with_features(self.features + other.features)
