"""The occupied voxels of a batch at one resolution, and the kernel maps that start from them."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ringvox.devices import constant, on_host, tensor_cache, thinned, uncompiled
from ringvox.errors import ConfigError
from ringvox.sparse.choice import uses_triton
from ringvox.sparse.kernel_map import (
    KernelMap,
    Shape,
    find_around,
    find_around_on_cpu,
    pack,
    unpack,
    within_limits,
)
from ringvox.structures import MAX_FRAMES

NO_VOXEL = 2**63 - 1  # sorts after every key


class Downsampling(NamedTuple):
    """A step from one level of voxels to a coarser one, whose cells are `stride` voxels wide.

    A cell is occupied if its window holds a voxel. The window is the cell widened to `kernel`,
    which is as large as the stride or one larger. A larger one also reaches empty cells.
    """

    stride: Shape
    kernel: Shape
    shape: Shape | None = None  # of the coarser grid, beyond which a larger kernel reaches no cell

    @property
    def padding(self) -> list[int]:
        """The voxels by which a window starts before its cell, along each axis."""
        return [size - step for size, step in zip(self.kernel, self.stride, strict=True)]

    def periods(self, finer: Shape) -> Shape:
        """Return the coarser level's periods, from those of the finer one."""
        if any(period % step for period, step in zip(finer, self.stride, strict=True)):
            raise ConfigError(f"Stride {self.stride} does not divide the periods {finer}.")
        x, y, z = (period // step for period, step in zip(finer, self.stride, strict=True))
        return x, y, z

    def cells(self, coords: Tensor, periods: Shape) -> Tensor:
        """Return the (N, K, 3) cells whose windows hold (N, 1, 3) voxels. K is 1 unless it spreads.

        The K cells are the corners of a box. Given such corners in place of the voxels, it returns
        the corners of the box that they reach, so that steps can follow each other.
        """
        stride = constant(self.stride, coords)
        if self.shape is None or self.kernel == self.stride:
            return coords // stride
        shifts = [*chain(*product(*({0, before} for before in self.padding)))]
        limits = zip(self.shape, periods, strict=True)
        last = [NO_VOXEL if wraps else size - 1 for size, wraps in limits]
        cells = (coords + constant(shifts, coords).view(-1, 3)) // stride
        return cells.minimum(constant(last, coords))


HALVING = Downsampling((2, 2, 2), (2, 2, 2))


class VoxelSet:
    """The V occupied voxels of a batch, sorted by frame, x, y and z.

    A voxel's index in that order is its row. Kernel maps and coarser sets are built on first use
    and then cached.

    Attributes:
        keys: (V,) int64, each voxel's frame and coordinates packed into one number.
        periods: The length at which each axis wraps around, as azimuth does; 0 for no wrapping.
        count: None, unless the set is padded to a fixed size. Then it is the number of real voxels,
            as a scalar tensor. The other rows repeat one voxel of a frame after the batch's last.
        levels: The coarser sets that are known, by the step that leads to each.
    """

    def __init__(self, keys: Tensor, periods: Shape, count: Tensor | None = None) -> None:
        self.keys = keys
        self.periods = periods
        self.count = count
        self.levels: dict[Downsampling, VoxelSet] = {}
        self._maps: dict[tuple[Shape, Shape] | Downsampling, KernelMap] = {}
        self._coarser: dict[Shape, tuple[VoxelSet, Tensor]] = {}

    @property
    def frame(self) -> Tensor:
        """(V,) the frame of the batch that each voxel belongs to."""
        return self._unpacked[0]

    @property
    def coords(self) -> Tensor:
        """(V, 3) integer coordinates."""
        return self._unpacked[1]

    @cached_property
    def _unpacked(self) -> tuple[Tensor, Tensor]:
        return unpack(self.keys)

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

    @classmethod
    @uncompiled
    def with_levels(
        cls,
        frame: Tensor,
        coords: Tensor,
        steps: Sequence[Downsampling],
        periods: Shape = (0, 0, 0),
        wanted: Tensor | None = None,
    ) -> tuple["VoxelSet", Tensor]:
        """Do what `of` does, and also find the levels that `steps` lead to, one after the other.

        On a GPU, the host waits only once, for the sizes of all the levels. Inputs at which the
        (N,) mask `wanted` is false make no voxel, and get the row V.
        """
        if on_host(coords):  # where it is less work to find each level from the one before
            if wanted is None:
                return cls.of(frame, coords, periods)
            wanted_frame, wanted_coords = thinned(wanted, frame, coords)
            voxels, rows = cls.of(wanted_frame, wanted_coords, periods)
            return voxels, torch.full_like(frame, len(voxels)).masked_scatter_(wanted, rows)

        cells = within_limits(coords)[:, None]
        keys, all_periods = [pack(frame[:, None], cells, periods)], [periods]
        for step in steps:
            cells = step.cells(cells, periods)
            periods = step.periods(periods)
            keys.append(pack(frame[:, None], cells, periods))
            all_periods.append(periods)
        if wanted is not None:
            keys = [each.where(wanted[:, None], NO_VOXEL) for each in keys]
        levels = list(map(cls, _distinct(keys), all_periods))
        return linked(levels, steps), torch.searchsorted(levels[0].keys, keys[0].flatten())

    @staticmethod
    def full(frames: int, shape: Shape, periods: Shape, device: torch.device) -> "VoxelSet":
        """Return every cell of a dense (frames, *shape) volume. Callers share it and its maps."""
        return _cached_full(frames, shape, periods, device, _in_inference_mode())

    def __len__(self) -> int:
        return self.keys.shape[0]

    @uncompiled
    def coarser(self, stride: Shape) -> tuple["VoxelSet", Tensor]:
        """Return the voxels floor(coords / stride), and each voxel's parent row among them (V,)."""
        if stride not in self._coarser:
            step = Downsampling(stride, stride)
            keys = self._keys_reached(step)
            if step in self.levels:
                parent = torch.searchsorted(self.levels[step].keys, keys)
            else:
                parent = self._add_level(step, keys)
            self._coarser[stride] = self.levels[step], parent
        return self._coarser[stride]

    @uncompiled
    def level(self, step: Downsampling) -> "VoxelSet":
        """Return the coarser voxels that a step leads to."""
        if step in self.levels:
            return self.levels[step]
        if step.shape is None:
            return self.coarser(step.stride)[0]
        self._add_level(step, self._keys_reached(step))
        return self.levels[step]

    def strided(self, stride: Shape) -> "VoxelSet":
        """Return the output voxels of a convolution: these at stride 1, and else coarser ones."""
        return self if stride == (1, 1, 1) else self.level(Downsampling(stride, stride))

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
    def window_map(self, step: Downsampling) -> KernelMap:
        """Return the kernel map from each window of a step onto its cell of `level(step)`."""
        if step not in self._maps:
            cells = self.level(step)
            sizes = zip(step.kernel, step.padding, strict=True)
            middle = constant([(size - 1) // 2 - before for size, before in sizes], self.keys)
            anchors = middle.addcmul(cells.coords, constant(step.stride, self.keys))
            sources = self.around(cells.frame, anchors, step.kernel)
            self._maps[step] = KernelMap(sources, len(self), centred=False)
        return self._maps[step]

    def _keys_reached(self, step: Downsampling) -> Tensor:
        """List the keys of the cells that each voxel reaches in a step, with repeats."""
        cells = step.cells(self.coords[:, None], self.periods)
        return pack(self.frame[:, None], cells, step.periods(self.periods)).flatten()

    def _add_level(self, step: Downsampling, keys: Tensor) -> Tensor:
        """Make the distinct `keys` a level, and return each key's row in it."""
        assert self.count is None, "A padded set has only the levels that it was given."
        distinct, rows = keys.unique(return_inverse=True)
        self.levels[step] = VoxelSet(distinct, step.periods(self.periods))
        return rows

    def _build_map(self, kernel: Shape, stride: Shape) -> KernelMap:
        target = self.strided(stride)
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


def linked(levels: Sequence[VoxelSet], steps: Sequence[Downsampling]) -> VoxelSet:
    """Make each of the `levels` known to the one before it, and return the finest."""
    for finer, step, coarser in zip(levels, steps, levels[1:], strict=False):
        finer.levels[step] = coarser
    return levels[0]


def _distinct(key_sets: Sequence[Tensor]) -> list[Tensor]:
    """Return the sorted distinct keys of each set, without `NO_VOXEL`, after a single wait."""
    end = constant([NO_VOXEL], key_sets[0])
    ordered = [torch.cat([keys.flatten(), end]).sort().values for keys in key_sets]
    ranks = [(keys.diff(prepend=keys[:1]) > 0).cumsum(0) for keys in ordered]
    counts = torch.stack([rank[-1] for rank in ranks]).tolist()
    return [
        keys.new_empty(count + 1).scatter_(0, rank, keys)[:-1]
        for keys, rank, count in zip(ordered, ranks, counts, strict=True)
    ]


_in_inference_mode = uncompiled(torch.is_inference_mode_enabled)


@tensor_cache(8)
def _cached_full(
    frames: int, shape: Shape, periods: Shape, device: torch.device, inference_mode: bool
) -> VoxelSet:
    """Build a dense set. `inference_mode` keys the cache: training cannot use maps built in it."""
    return _DenseVoxels(frames, shape, periods, device)


class _DenseVoxels(VoxelSet):
    """Every cell of a (frames, *shape) volume. Its levels are dense too, and so of known size."""

    def __init__(self, frames: int, shape: Shape, periods: Shape, device: torch.device) -> None:
        cells = torch.cartesian_prod(
            *(torch.arange(size, device=device) for size in (frames, *shape))
        )
        super().__init__(pack(cells[:, 0], cells[:, 1:], periods), periods)
        self.frames, self.shape = frames, shape

    def _add_level(self, step: Downsampling, keys: Tensor) -> Tensor:
        x, y, z = (-(-size // cell) for size, cell in zip(self.shape, step.stride, strict=True))
        shape = step.shape or (x, y, z)
        level = _DenseVoxels(self.frames, shape, step.periods(self.periods), keys.device)
        self.levels[step] = level
        return level.around(*unpack(keys), (1, 1, 1))[0].long()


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
            untrimmed, parent = VoxelSet(self.keys, self.periods).coarser(stride)
            lengths = self.lengths // constant(stride, self.lengths)
            kept = (untrimmed.coords < lengths[untrimmed.frame]).all(1)
            rows = (kept.cumsum(0) - 1).where(kept, -1)
            self._coarser[stride] = TrimmedVoxels(untrimmed.keys[kept], lengths), rows[parent]
        return self._coarser[stride]
