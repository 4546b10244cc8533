"""The occupied voxels of a batch at one resolution, and the kernel maps that start from them."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product

import torch
from torch import Tensor

from ringvox.devices import constant, uncompiled
from ringvox.errors import ConfigError
from ringvox.sparse.autograd import Epilogue
from ringvox.sparse.backends import convolve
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

    @staticmethod
    @uncompiled
    def full(frames: int, shape: Shape, periods: Shape, device: torch.device) -> "VoxelSet":
        """Every cell of a dense (frames, *shape) volume, in C order. It is shared, maps and all."""
        # What is made in inference mode cannot be used in training.
        return _full(frames, shape, periods, device, torch.is_inference_mode_enabled())

    def __len__(self) -> int:
        return self.keys.shape[0]

    @uncompiled
    def coarser(self, stride: Shape) -> tuple["VoxelSet", Tensor]:
        """The set of floor(coords / stride), and the row in it of each of these voxels (V,)."""
        if stride not in self._coarser:
            periods = self._coarser_periods(stride)
            coords = self.coords // constant(stride, self.coords)
            self._coarser[stride] = VoxelSet.of(self.frame, coords, periods)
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

    @uncompiled
    def reached(self, kernel: Shape, stride: Shape, shape: Shape) -> tuple["VoxelSet", KernelMap]:
        """The cells of a coarser grid of `shape` whose window holds a voxel, and the map onto them.

        A window is its cell, widened about equally on both sides to `kernel`, which is at most
        twice the stride. So a kernel larger than the stride spreads into empty cells.
        """
        step = constant(stride, self.coords)
        before = [(size - each + 1) // 2 for size, each in zip(kernel, stride, strict=True)]
        if kernel == stride:
            cells, _ = self.coarser(stride)
        else:
            sides = zip(before, kernel, stride, strict=True)
            ends = ({lead, lead + each - size} for lead, size, each in sides)
            reaches = constant([*chain(*product(*ends))], step).view(-1, 3)
            coords = (self.coords[:, None] + reaches) // step
            wraps = constant(self.periods, step) > 0
            coords = coords.where(wraps, coords.clamp(min=0).minimum(constant(shape, step) - 1))
            frame = self.frame.repeat_interleave(len(reaches))
            periods = self._coarser_periods(stride)
            cells = VoxelSet(pack(frame, coords.flatten(0, 1), periods).unique(), periods)
        middle = [(size - 1) // 2 - lead for size, lead in zip(kernel, before, strict=True)]
        sources = self.around(cells.frame, cells.coords * step + constant(middle, step), kernel)
        return cells, KernelMap(sources, len(self), centred=False)

    def _coarser_periods(self, stride: Shape) -> Shape:
        if any(period % step for period, step in zip(self.periods, stride, strict=True)):
            raise ConfigError(f"Stride {stride} does not divide the periods {self.periods}.")
        a, b, c = (period // step for period, step in zip(self.periods, stride, strict=True))
        return a, b, c

    def _build_map(self, kernel: Shape, stride: Shape) -> KernelMap:
        target = self if stride == (1, 1, 1) else self.coarser(stride)[0]
        centred = target is self and all(size % 2 for size in kernel)
        anchors = self.coords if target is self else target.coords * constant(stride, self.coords)
        sources = find_around(self.keys, self.periods, target.frame, anchors, kernel, centred)
        return KernelMap(sources, len(self), centred)


@lru_cache(maxsize=8)
def _full(frames: int, shape: Shape, periods: Shape, device: torch.device, _: bool) -> VoxelSet:
    cells = torch.cartesian_prod(*(torch.arange(size, device=device) for size in (frames, *shape)))
    return VoxelSet(pack(cells[:, 0], cells[:, 1:], periods), periods)


@dataclass(frozen=True)
class SparseTensor:
    features: Tensor  # (V, C)
    voxels: VoxelSet

    def with_features(self, features: Tensor) -> "SparseTensor":
        return SparseTensor(features, self.voxels)

    def convolved(
        self, weight: Tensor, kernel: Shape, stride: Shape, epilogue: Epilogue = Epilogue()
    ) -> "SparseTensor":
        """On the same voxels at stride 1, else on `voxels.coarser(stride)`."""
        voxels = self.voxels if stride == (1, 1, 1) else self.voxels.coarser(stride)[0]
        kernel_map = self.voxels.kernel_map(kernel, stride)
        return SparseTensor(convolve(self.features, weight, kernel_map, epilogue), voxels)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        assert other.voxels is self.voxels
        return self.with_features(self.features + other.features)
