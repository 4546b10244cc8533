"""Global Represent Propagation (GRP), which brings scene-wide context into the dense volume.

A volume is (B, R, A, Z, C). Cut into windows of W cells, it is (B, R', A', Z', W, C). Position
enters the attention only as offsets between cells.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ringvox.devices import constant, on_host, tensor_cache
from ringvox.models.pvp.grids import CellGrid
from ringvox.sparse import Shape

HEADS = 4
_MOST_KEPT_VALUES = 2**22  # beyond this, a CPU recomputes the block, which would take 1 GB to keep
_OFFSET_CHANNELS = 5  # what `CellGrid.offsets` returns
_BIAS_WIDTH = 16  # the hidden layer of the MLP from an offset to a bias


class GRP(nn.Module):
    """One GRP block: condense each window, attend along r, theta and z, and propagate back.

    Args:
        channels: The volume's width.
        grid: The volume's cells.
        window: The size of a window, in those cells.
        drop_path: The probability that a training frame skips the propagation, or the MLP.
    """

    def __init__(
        self, channels: int, grid: CellGrid, window: Shape, drop_path: float = 0.0
    ) -> None:
        super().__init__()
        self.grid = grid
        self.window = window
        self.drop_path = drop_path
        self.condense = OffsetAttention(channels)
        self.lines = nn.ModuleList(OffsetAttention(channels) for _ in range(3))
        self.propagate = OffsetAttention(channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 2 * channels),
            nn.GELU(),
            nn.Linear(2 * channels, channels),
        )

    def forward(self, volume: Tensor) -> Tensor:
        if torch.is_grad_enabled() and on_host(volume) and volume.numel() > _MOST_KEPT_VALUES:
            return checkpoint(self._forward, volume, use_reentrant=False)
        return self._forward(volume)

    def _forward(self, volume: Tensor) -> Tensor:
        offsets = _window_offsets(self.grid, self.window, volume.device)
        cells = _to_windows(volume, self.window)

        # 1. Condense: the cell with the highest channel mean represents its window, and attends
        # over it.
        index = cells.mean(-1, keepdim=True).argmax(-2, keepdim=True)
        chosen = cells.take_along_dim(index, -2)
        _, rings, _, layers, size, _ = cells.shape
        first = torch.arange(0, rings * layers * size, size, device=index.device)
        from_chosen = offsets.within.flatten(0, 4)[first.view(rings, 1, layers, 1) + index[..., 0]]
        representatives = (chosen + self.condense(chosen, cells, from_chosen)).squeeze(-2)

        # 2. Global decomposed attention: among the representatives, along one axis at a time.
        for axis, attention, along in zip((1, 2, 3), self.lines, offsets.lines, strict=True):
            line = representatives.movedim(axis, -2)
            representatives = (line + attention(line, line, along)).movedim(-2, axis)

        # 3. Propagate back: each cell attends over the 3x3x3 representatives around its window.
        gather = partial(_neighbours, wraps=self.grid.wraps)
        context = self.propagate(cells, representatives, offsets.around, gather, offsets.mask)
        cells = self._add_branch(cells, context)
        cells = self._add_branch(cells, self.mlp(cells))
        return cells.unflatten(4, self.window).permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(volume.shape)

    def _add_branch(self, cells: Tensor, branch: Tensor) -> Tensor:
        """Add a residual branch, which each training frame skips with probability `drop_path`."""
        if not (self.training and self.drop_path):
            return cells + branch
        kept = F.dropout(branch.new_ones(len(branch), 1, 1, 1, 1, 1), self.drop_path)
        return cells.addcmul(branch, kept)


class OffsetAttention(nn.Module):
    """Pre-norm multi-head attention with a learned bias for each offset between cell centres."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels, bias=False)
        self.value = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, channels)
        self.bias = nn.Sequential(
            nn.Linear(_OFFSET_CHANNELS, _BIAS_WIDTH),
            nn.ReLU(),
            nn.Linear(_BIAS_WIDTH, HEADS, bias=False),
        )

    def forward(
        self,
        queries: Tensor,
        context: Tensor,
        offsets: Tensor,
        gather: Callable[[Tensor], Tensor] = lambda rows: rows,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Attend from (..., Q, C) `queries` to `gather(context)`, which is (..., K, C).

        `gather` runs after the key and value projections, so a row that it repeats is projected
        only once. `offsets` are (..., Q, K, 5), and `mask` is added to the scores.
        """
        normed = self.norm(context)
        queries = normed if queries is context else self.norm(queries)
        q, k, v = (
            part.unflatten(-1, (HEADS, -1)).transpose(-2, -3)
            for part in (self.query(queries), gather(self.key(normed)), gather(self.value(normed)))
        )
        bias = self.bias(offsets).movedim(-1, -3)
        attended = _attention(q, k, v, bias if mask is None else bias + mask)
        return self.output(attended.transpose(-2, -3).flatten(-2))


def _attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Compute `softmax(q k^T / sqrt(width) + bias) v` on (..., heads, rows, width) tensors."""
    *groups, _, _, width = q.shape
    if on_host(q) or torch.compiler.is_exporting():
        # The keys go down the columns, since a CPU's softmax is slow on short rows.
        scores = (k * width**-0.5) @ q.mT + bias.mT.contiguous()
        return (v.mT @ scores.softmax(-2).to(v.dtype)).mT
    # The fused kernels take four axes, and only widths that are multiples of 8.
    if width % 8:
        q, k, v = (F.pad(part, (0, -width % 8)) for part in (q, k, v))
    bias = bias.to(q.dtype).expand(*groups, -1, -1, -1)
    q, k, v, bias = (part.flatten(0, -4) for part in (q, k, v, bias))
    attended = F.scaled_dot_product_attention(q, k, v, bias, scale=width**-0.5)
    return attended[..., :width].unflatten(0, groups)


class _WindowOffsets(NamedTuple):
    """The (..., Q, K, 5) offsets for each of GRP's three steps."""

    within: Tensor  # between the cells of a window
    lines: list[Tensor]  # between the windows of a line, for each axis
    around: Tensor  # from each cell to the 27 windows around its own
    mask: Tensor  # -inf for those of the 27 that lie outside the grid, and otherwise 0


@tensor_cache(16)
def _window_offsets(grid: CellGrid, window: Shape, device: torch.device) -> _WindowOffsets:
    """Compute GRP's offsets, which depend only on the grid and the window."""

    def pairwise_offsets(origins: Tensor, others: Tensor) -> Tensor:
        """Return the (..., Q, K, 5) offsets from (..., Q, 3) centres to (..., K, 3) centres."""
        measures = grid.offsets(origins[..., :, None, :], others[..., None, :, :])
        return torch.stack(torch.broadcast_tensors(*measures), -1)

    sizes = zip(grid.shape, grid.cell_size, strict=True)
    axes = [(torch.arange(count, device=device) + 0.5) * size for count, size in sizes]
    centres = _to_windows(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[None], window)
    window_centres = centres.mean(-2)
    # Offsets are the same at every azimuth, so the first sector of windows gives them all.
    sector = centres[:, :, :1]
    lines = [
        window_centres[:, :, :1].movedim(1, -2),
        window_centres.movedim(2, -2),
        window_centres[:, :, :1].movedim(3, -2),
    ]
    steps = torch.cartesian_prod(*[constant((-1, 0, 1), centres)] * 3)
    steps = steps * (constant(grid.cell_size, centres) * constant(window, centres))
    in_grid = _neighbours(torch.ones_like(window_centres[..., :1]), grid.wraps)
    if grid.wraps:
        in_grid = in_grid[:, :, :1]
    return _WindowOffsets(
        within=pairwise_offsets(sector, sector),
        lines=[pairwise_offsets(line, line) for line in lines],
        around=pairwise_offsets(sector, sector.mean(-2, keepdim=True) + steps),
        mask=in_grid[..., None, None, :, 0].log(),
    )


def _neighbours(volume: Tensor, wraps: bool) -> Tensor:
    """Gather the 3x3x3 cells around each cell, as (B, R, A, Z, 27, C); zero beyond the grid."""
    if wraps:
        volume = torch.cat([volume[:, :, -1:], volume, volume[:, :, :1]], 2)
    theta_padding = 0 if wraps else 1
    padded = F.pad(volume, (0, 0, 1, 1, theta_padding, theta_padding, 1, 1))
    cubes = padded.unfold(1, 3, 1).unfold(2, 3, 1).unfold(3, 3, 1)
    return cubes.movedim(4, -1).flatten(4, 6)


def _to_windows(volume: Tensor, window: Shape) -> Tensor:
    """Cut a (B, R, A, Z, C) volume into windows of W cells, as (B, R', A', Z', W, C)."""
    batch, r, a, z, channels = volume.shape
    wr, wa, wz = window
    split = volume.reshape(batch, r // wr, wr, a // wa, wa, z // wz, wz, channels)
    return split.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4, 6)
