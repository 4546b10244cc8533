"""The occupied voxels of a batch at one resolution, and the kernel maps that start from them."""

from functools import lru_cache
from itertools import chain, product
from typing import Self

import torch
from torch import Tensor

from ringvox.devices import constant, on_host, uncompiled
from ringvox.errors import ConfigError
from ringvox.sparse.choice import uses_triton
from ringvox.sparse.kernel_map import (
    KernelMap,
    Shape,
    find_around,
    find_around_on_cpu,
    pack,
    unpack,
)
from ringvox.structures import MAX_FRAMES


class VoxelSet:
    """The V occupied voxels of a batch, sorted by frame, x, y and z.

    A voxel's index in that order is its row. Kernel maps and coarser sets are built on first use
    and then cached.

    Attributes:
        keys: (V,) int64, each voxel's frame and coordinates packed into one number.
        frame: (V,) the frame of the batch that each voxel belongs to.
        coords: (V, 3) integer coordinates.
        periods: The length at which each axis wraps around, as azimuth does; 0 for no wrapping.
    """

    def __init__(self, keys: Tensor, periods: Shape) -> None:
        self.keys = keys
        self.periods = periods
        self.frame, self.coords = unpack(keys)
        self._maps: dict[tuple[Shape, Shape], KernelMap] = {}
        self._coarser: dict[Shape, tuple[VoxelSet, Tensor]] = {}

    @classmethod
    @uncompiled
    def of(
        cls, frame: Tensor, coords: Tensor, periods: Shape = (0, 0, 0)
    ) -> tuple["VoxelSet", Tensor]:
        """Return the distinct voxels among (N, 3) integer `coords`, and each input's row (N,).

        Coordinates are clamped to about 131,000 either side of zero, which is 6.5 km at 5 cm.
        """
        keys, rows = pack(frame, coords, periods).unique(return_inverse=True)
        return cls(keys, periods), rows

    @staticmethod
    @uncompiled
    def full(frames: int, shape: Shape, periods: Shape, device: torch.device) -> "VoxelSet":
        """Return every cell of a dense (frames, *shape) volume. Callers share it and its maps."""
        return _cached_full(frames, shape, periods, device, torch.is_inference_mode_enabled())

    def __len__(self) -> int:
        return self.keys.shape[0]

    @uncompiled
    def coarser(self, stride: Shape) -> tuple["VoxelSet", Tensor]:
        """Return the voxels floor(coords / stride), and each voxel's parent row among them (V,)."""
        if stride not in self._coarser:
            periods = self._coarser_periods(stride)
            coords = self.coords // constant(stride, self.coords)
            self._coarser[stride] = VoxelSet.of(self.frame, coords, periods)
        return self._coarser[stride]

    @uncompiled
    def around(self, frame: Tensor, anchors: Tensor, kernel: Shape) -> Tensor:
        """Return the (taps, Q) rows of the voxels in a window around (Q, 3) `anchors`.

        Each tap looks at `anchor + tap - (kernel - 1) // 2`, and gives -1 if that voxel is empty.
        """
        return self._find_around(frame, anchors, kernel, centred=False)

    @uncompiled
    def kernel_map(self, kernel: Shape, stride: Shape = (1, 1, 1)) -> KernelMap:
        """Return the kernel map onto this set at stride 1, and else onto `coarser(stride)`."""
        if (kernel, stride) not in self._maps:
            self._maps[kernel, stride] = self._build_map(kernel, stride)
        return self._maps[kernel, stride]

    @uncompiled
    def reached(self, kernel: Shape, stride: Shape, shape: Shape) -> tuple["VoxelSet", KernelMap]:
        """Return the output voxels and the kernel map of a strided convolution that spreads.

        The outputs are the cells of the coarser grid, of size `shape`, whose window holds a voxel.
        A window is its cell widened to `kernel`, about equally on both sides, so a kernel larger
        than the stride also reaches empty cells. `kernel` is at most twice the stride.
        """
        step = constant(stride, self.coords)
        padding = [(size - cell + 1) // 2 for size, cell in zip(kernel, stride, strict=True)]
        if kernel == stride:
            cells, _ = self.coarser(stride)
        else:
            # Along an axis, these shifts move a voxel into the last and the first cell that see it.
            axes = zip(padding, kernel, stride, strict=True)
            extremes = ({before, before + cell - size} for before, size, cell in axes)
            shifts = constant([*chain(*product(*extremes))], step).view(-1, 3)
            coords = (self.coords[:, None] + shifts) // step
            wraps = constant(self.periods, step) > 0
            coords = coords.where(wraps, coords.clamp(min=0).minimum(constant(shape, step) - 1))
            frame = self.frame.repeat_interleave(len(shifts))
            periods = self._coarser_periods(stride)
            cells = VoxelSet(pack(frame, coords.flatten(0, 1), periods).unique(), periods)
        middle = [(size - 1) // 2 - before for size, before in zip(kernel, padding, strict=True)]
        sources = self.around(cells.frame, cells.coords * step + constant(middle, step), kernel)
        return cells, KernelMap(sources, len(self), centred=False)

    def _coarser_periods(self, stride: Shape) -> Shape:
        if any(period % step for period, step in zip(self.periods, stride, strict=True)):
            raise ConfigError(f"Stride {stride} does not divide the periods {self.periods}.")
        x, y, z = (period // step for period, step in zip(self.periods, stride, strict=True))
        return x, y, z

    def _build_map(self, kernel: Shape, stride: Shape) -> KernelMap:
        target = self if stride == (1, 1, 1) else self.coarser(stride)[0]
        centred = target is self and all(size % 2 for size in kernel)
        anchors = self.coords if target is self else target.coords * constant(stride, self.coords)
        sources = self._find_around(target.frame, anchors, kernel, centred)
        return KernelMap(sources, len(self), centred)

    def _find_around(self, frame: Tensor, anchors: Tensor, kernel: Shape, centred: bool) -> Tensor:
        if uses_triton(self.keys) and len(frame):
            from ringvox.sparse.backends.triton_backend import maps

            return maps.find_around(self.keys, self.periods, frame, anchors, kernel)
        if on_host(self.keys):
            return find_around_on_cpu(self.keys, self.periods, frame, anchors, kernel, centred)
        return find_around(self.keys, self.periods, frame, anchors, kernel)


@lru_cache(maxsize=8)
def _cached_full(
    frames: int, shape: Shape, periods: Shape, device: torch.device, inference_mode: bool
) -> VoxelSet:
    """Build a dense set. `inference_mode` only keys the cache: training cannot use such tensors."""
    cells = torch.cartesian_prod(*(torch.arange(size, device=device) for size in (frames, *shape)))
    return VoxelSet(pack(cells[:, 0], cells[:, 1:], periods), periods)


class TrimmedVoxels(VoxelSet):
    """Voxels that downsample as spconv's do, for networks that were trained with spconv.

    Each frame has a box from 0 to its row of `lengths` (frames, 3). A stride divides the lengths
    and rounds down, so the voxels in a last, partial layer of the box have no parent.
    """

    def __init__(self, keys: Tensor, lengths: Tensor) -> None:
        super().__init__(keys, (0, 0, 0))
        self.lengths = lengths

    @classmethod
    def like(cls, voxels: VoxelSet) -> Self:
        """Return the same voxels, with each frame in the smallest box that holds it."""
        frames = voxels.frame[:, None].expand(-1, 3)
        lengths = voxels.coords.new_zeros(MAX_FRAMES, 3)
        return cls(voxels.keys, lengths.scatter_reduce_(0, frames, voxels.coords + 1, "amax"))

    def coarser(self, stride: Shape) -> tuple[VoxelSet, Tensor]:
        """Return the coarser voxels in the boxes, and each voxel's parent row, or -1 for none."""
        if stride not in self._coarser:
            untrimmed, parent = super().coarser(stride)
            lengths = self.lengths // constant(stride, self.lengths)
            kept = (untrimmed.coords < lengths[untrimmed.frame]).all(1)
            rows = (kept.cumsum(0) - 1).where(kept, -1)
            self._coarser[stride] = TrimmedVoxels(untrimmed.keys[kept], lengths), rows[parent]
        return self._coarser[stride]
