"""The occupied voxels of a batch at one resolution, and the kernel maps that start from them."""

from dataclasses import dataclass

from torch import Tensor

from ringvox.devices import constant, uncompiled
from ringvox.errors import ConfigError
from ringvox.sparse.kernel_map import KernelMap
from ringvox.sparse.keys import Shape, find_around, pack, unpack


class VoxelSet:
    """V distinct voxels in sorted order. Each kernel map is built on first use and then kept.

    An axis with a period wraps: its coordinates count modulo the period. 0 means no wrapping.
    """

    def __init__(self, keys: Tensor, periods: Shape) -> None:
        self.keys = keys
        self.periods = periods
        self.frame, self.coords = unpack(keys)  # (V,) and (V, 3)
        self._maps: dict[tuple[Shape, Shape], KernelMap] = {}
        self._coarser: dict[Shape, tuple[VoxelSet, Tensor]] = {}

    @classmethod
    @uncompiled
    def of(
        cls, frame: Tensor, coords: Tensor, periods: Shape = (0, 0, 0)
    ) -> tuple["VoxelSet", Tensor]:
        """The set that holds (N, 3) integer `coords`, and the row in it of each (N,).

        Coordinates beyond about 131,000 (6.5 km at 5 cm) count as that limit.
        """
        keys, rows = pack(frame, coords, periods).unique(return_inverse=True)
        return cls(keys, periods), rows

    def __len__(self) -> int:
        return len(self.keys)

    @uncompiled
    def coarser(self, stride: Shape) -> tuple["VoxelSet", Tensor]:
        """The set of floor(coords / stride), and the row in it of each of these voxels (V,)."""
        if stride not in self._coarser:
            if any(period % step for period, step in zip(self.periods, stride, strict=True)):
                raise ConfigError(f"Stride {stride} does not divide the periods {self.periods}.")
            a, b, c = (period // step for period, step in zip(self.periods, stride, strict=True))
            coords = self.coords // constant(stride, self.coords)
            self._coarser[stride] = VoxelSet.of(self.frame, coords, (a, b, c))
        return self._coarser[stride]

    @uncompiled
    def around(self, frame: Tensor, anchors: Tensor, kernel: Shape) -> Tensor:
        """(taps, Q): the rows at (Q, 3) `anchors` + tap - (kernel - 1) // 2; -1 where empty."""
        return find_around(self.keys, self.periods, frame, anchors, kernel, centred=False)

    @uncompiled
    def kernel_map(self, kernel: Shape, stride: Shape = (1, 1, 1)) -> KernelMap:
        """The map onto this same set at stride 1, else onto `coarser(stride)`."""
        if (kernel, stride) not in self._maps:
            self._maps[kernel, stride] = self._build_map(kernel, stride)
        return self._maps[kernel, stride]

    def _build_map(self, kernel: Shape, stride: Shape) -> KernelMap:
        target = self if stride == (1, 1, 1) else self.coarser(stride)[0]
        centred = target is self and all(size % 2 for size in kernel)
        anchors = self.coords if target is self else target.coords * constant(stride, self.coords)
        sources = find_around(self.keys, self.periods, target.frame, anchors, kernel, centred)
        return KernelMap(sources, len(self), centred)


@dataclass(frozen=True)
class SparseTensor:
    features: Tensor  # (V, C)
    voxels: VoxelSet

    def with_features(self, features: Tensor) -> "SparseTensor":
        return SparseTensor(features, self.voxels)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        assert other.voxels is self.voxels
        return self.with_features(self.features + other.features)
